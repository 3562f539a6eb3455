"""The manual's code runs, its links lead somewhere, and the docstrings' examples hold."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from scipy.spatial.transform import Rotation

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
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    tests = [test for module in modules for test in finder.find(module, extraglobs={"torch": torch})]
    # A public class gives `trajops` as its module, so the finder has passed over it.
    for kind in vars(trajops).values():
        if isinstance(kind, type):
            tests += finder.find(kind, module=False, globs=vars(trajops) | {"torch": torch})
    for test in tests:
        runner.run(test)
    assert runner.tries == sum(path.read_text("utf-8").count(">>> ") for path in sources)
    assert runner.failures == 0


def test_the_anchor_recipe_turns_by_the_yaw_of_the_relative_rotation(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    on_robot = run_page(ROOT / "docs" / "kinematics.md")["on_robot"]
    body, reference, robot = (Rotation.random(50, rng=seed) for seed in range(3))
    pos, ref_pos, robot_pos = torch.randn(3, 50, 3).double()
    quat, ref_quat, robot_quat = (
        torch.tensor(x.as_quat(scalar_first=True)) for x in (body, reference, robot)
    )
    found = on_robot(pos[:, None], quat[:, None], ref_pos, ref_quat, robot_pos, robot_quat)
    yaw = Rotation.from_euler("z", (robot * reference.inv()).as_euler("ZYX")[:, :1])
    origin = torch.cat([robot_pos[:, :2], ref_pos[:, 2:]], 1)
    torch.testing.assert_close(found[0][:, 0], origin + torch.tensor(yaw.apply((pos - ref_pos).numpy())))
    assert Rotation.from_quat(found[1][:, 0], scalar_first=True).approx_equal(yaw * body).all()


def test_the_mirror_recipe_mirrors_the_g1s_bodies(data, tmp_path, monkeypatch):
    mujoco = pytest.importorskip("mujoco")
    from trajops.interop.mujoco import with_bodies

    monkeypatch.chdir(tmp_path)
    model, recipe = (
        mujoco.MjModel.from_xml_path(str(data / "robots/g1.xml")),
        run_page(ROOT / "docs/motion.md"),
    )
    clips = trajops.MotionLibrary.load(data / "motion/g1", source_fps=30, quat_order="wxyz")
    clips = clips.map(lambda clip: {"root_quat_wxyz": clip.pop("root_quat")} | clip)
    names = [model.joint(joint).name for joint in range(1, model.njnt)]
    mirrored = recipe["mirrored"](clips, names)
    ours, theirs = with_bodies(mirrored, model), with_bodies(clips, model)
    swapped = theirs.select(bodies=[*map(recipe["other_side"], theirs.metadata["body_names"])])
    expected = swapped.fields["body_pos_w"] * torch.tensor([1, -1, 1])
    torch.testing.assert_close(ours.fields["body_pos_w"], expected, atol=1e-3, rtol=0)
