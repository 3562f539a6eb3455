"""What is released, and which way the imports point."""

import ast
import inspect
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import trajops
from trajops import cli

PACKAGE = Path(trajops.__file__).parent
FAMILIES = {"rollout", "align", "motion", "batching"}
CONTAINER_METHODS = {"__contains__", "__getitem__", "__iter__", "__len__", "__setitem__"}
READING = (
    "--angles --degrees --header --no-degrees --plain --quat-order --rotation-vectors --skip --source-fps "
    "--up"
)
FLAGS = {
    "trajops": "--version",
    "trajops check": "--backend --dtype --repeats",
    "trajops convert": f"{READING} --bodies --for --force --fps --joints --model --out --with-world",
    "trajops demo": f"{READING} --out --seed --updates",
    "trajops info": READING,
}
LEVELS = [
    {"_runtime"},
    {"episodes"},
    FAMILIES,
    {"__init__"},
    {"interop", "plot"},
    {"demo", "check"},
    {"cli"},
    {"__main__"},
]


def imports():
    """Each file of the package, with each module of the package that it imports."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                modules = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            yield from ((path, module) for module in modules if module.split(".")[0] == "trajops")


def test_imports_point_one_way():
    level = {part: index for index, parts in enumerate(LEVELS) for part in parts}
    for path, module in imports():
        own, used = path.relative_to(PACKAGE).with_suffix("").parts[0], [*module.split("."), ""][1]
        used = used if used in level else "__init__"
        assert used == own or level[used] < level[own], f"{path} imports {module}"
        if level[own] > level["__init__"] and used in FAMILIES | {"episodes"}:
            assert "._" not in module, f"{path} imports the private {module}"


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    script = "import sys, torch; before = set(sys.modules); import trajops; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.split(".")[0] for name in loaded} - set(sys.stdlib_module_names) <= {"trajops", "torch"}


def signature_of(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def members_of(kind):
    """The names that the class defines or its methods set on `self`, with those of a container."""
    names = set(vars(kind))
    for method in filter(inspect.isfunction, vars(kind).values()):
        if Path(method.__code__.co_filename).is_relative_to(PACKAGE):
            names.update(
                node.attr
                for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method))))
                if isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            )
    return {name for name in names if not name.startswith("_") or name in CONTAINER_METHODS}


def surface(module):
    """A line for each public function, class and member."""
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path + (signature_of(value) if callable(value) else "")
        own = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("trajops")]
        for member in sorted({member for base in own for member in members_of(base)}):
            attribute = getattr(value, member, None)
            yield f"{path}.{member}" + (signature_of(attribute) if callable(attribute) else "")


def assert_released(modules, record):
    """To keep programs working, the record may only gain lines, and its lines only keywords with defaults."""
    assert [line for module in modules for line in surface(module)] == record.read_text("utf-8").splitlines()


def test_the_public_names_and_signatures():
    import trajops.plot

    assert_released([trajops, trajops.plot], Path(__file__).with_name("public_api.txt"))


@pytest.mark.parametrize("command", FLAGS)
def test_the_released_flags(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command.split()[1:], "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(re.findall(r"--[\w-]+", usage)) == set(FLAGS[command].split())


def test_one_module_names_the_private_api_of_torch():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "_runtime" / "torch_internals.py"}:
        # The pickle reader compares these names with a file's text, and imports none of them.
        source = re.sub(
            r'"torch\.(_utils\._rebuild_\w+|storage\._load_from_bytes)"', "", path.read_text("utf-8")
        )
        assert not re.search(r"\btorch(\.\w+)*(\.| import )_(?!_)", source), path


def test_only_triton_code_takes_eight_positional_parameters():
    """Triton has no keyword-only parameters, but `launch` passes all by name."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef) and "gpu" not in str(path.relative_to(PACKAGE)):
                assert len([a for a in node.args.args if a.arg != "self"]) < 8, f"{path}: {node.name}"


def test_public_classes_pickle_under_their_public_names():
    classes = [x for x in map(vars(trajops).get, trajops.__all__) if isinstance(x, type)]
    assert len(classes) > 10
    for kind in classes:
        assert pickle.dumps(kind, 0).startswith(f"ctrajops\n{kind.__name__}\n".encode())
