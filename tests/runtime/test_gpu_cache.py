"""Triton's cache must see all that a kernel depends on, or an edit or an upgrade would run stale code.

Its key holds the source of each jitted function that a kernel reaches, and the value of each constexpr
that one reads by a bare name. It holds nothing that is read as `module.NAME`, nor a parameter's default.
"""

import ast
import inspect
import textwrap
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import trajops

triton = pytest.importorskip("triton")
tl = triton.language

PLAIN, SEEN = 1, tl.constexpr(1)


def is_jitted(value):
    return isinstance(value, triton.KernelInterface | triton.runtime.jit.ConstexprFunction)


def jitted_functions():
    package = Path(trajops.__file__).parent
    for path in package.rglob("*.py"):
        if "import triton" in path.read_text():
            module = import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
            yield from (value.fn for value in vars(module).values() if is_jitted(value))


def is_safe(value):
    """A NamedTuple with no defaults holds no value of its own, only names, which are in the source."""
    is_record = getattr(value, "_field_defaults", None) == {} and isinstance(value, type)
    return is_jitted(value) or is_record


def unseen_by_the_cache(function):
    """The globals that `function` reads and whose value is not in the key."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    scope = {
        key: value for key, value in function.__globals__.items() if key not in function.__code__.co_varnames
    }
    unseen = set()
    for nodes, by_name in (
        (definition.body, tl.constexpr | ModuleType),
        (definition.args.defaults, ModuleType),
    ):
        for node in ast.walk(ast.Module(nodes, [])):
            if isinstance(node, ast.Name) and node.id in scope:
                if not (is_safe(scope[node.id]) or isinstance(scope[node.id], by_name)):
                    unseen.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = scope.get(node.value.id)
                if is_editable(owner) and not is_safe(getattr(owner, node.attr)):
                    unseen.add(ast.unparse(node))
    return unseen


def is_editable(module):
    return isinstance(module, ModuleType) and module.__name__.partition(".")[0] not in ("triton", "math")


def test_no_kernel_reads_a_global_that_the_cache_misses():
    found = {f"{f.__module__}.{f.__name__}": unseen_by_the_cache(f) for f in jitted_functions()}
    assert "trajops.motion.sampler.gpu._update" in found
    assert {name: unseen for name, unseen in found.items() if unseen} == {}


def by_a_bare_name(x):
    return x + SEEN


def through_a_module(x):
    return x + trajops.SEEN


def not_a_constexpr(x):
    return x + PLAIN


def as_a_default(x, step=SEEN):
    return x + step


@pytest.mark.parametrize("function", [by_a_bare_name, through_a_module, not_a_constexpr, as_a_default])
def test_the_rule_is_that_of_the_installed_triton(monkeypatch, function):
    keys = set()
    for value in 1, 2:
        monkeypatch.setitem(globals(), "PLAIN", value)
        monkeypatch.setitem(globals(), "SEEN", tl.constexpr(value))
        monkeypatch.setattr(trajops, "SEEN", tl.constexpr(value), raising=False)
        keys.add(triton.JITFunction(function).cache_key)
    assert (len(keys) == 2) == (not unseen_by_the_cache(function)) == (function is by_a_bare_name)
