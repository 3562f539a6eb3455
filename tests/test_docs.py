"""The manual's code runs, its links lead somewhere, and the docstrings' examples hold."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import trajops
import trajops.plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# tests_interop runs these two, where their packages are.
INTEROP, TRAINERS = ROOT / "docs" / "interop.md", ROOT / "docs" / "trainers.md"


def run_page(page):
    """Its Python blocks from top to bottom, in one namespace, with the page's line numbers in tracebacks."""
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in (INTEROP, TRAINERS)], ids=lambda page: page.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


PUBLIC = {
    name: getattr(module, name)
    for module in (trajops, trajops.plot)
    for name in module.__all__
    if callable(getattr(module, name))
}
RESULTS = {"Batches", "InflightBatch", "ReplayBatch"}  # Only trajops builds these.


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^\.\. auto\w+:: (\w+)", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - RESULTS))
def test_a_docstring_names_each_argument_and_has_an_example(name):
    text = inspect.getdoc(PUBLIC[name])
    assert ">>> " in text
    if name != "Episodes":  # Its class methods build it.
        assert set(inspect.signature(PUBLIC[name]).parameters) <= set(re.findall(r"\w+", text))


@pytest.mark.slow
def test_docstring_examples():
    pytest.importorskip("matplotlib").use("agg")
    package = Path(trajops.__file__).parent
    sources = [path for path in package.rglob("*.py") if ">>> " in path.read_text("utf-8")]
    names = [".".join(path.relative_to(package.parent).with_suffix("").parts) for path in sources]
    modules = [import_module(name.removesuffix(".__init__")) for name in names]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
