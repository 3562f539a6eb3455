"""No result or gradient may depend on the order in which a GPU's threads add."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trajops
from tests.whole import calls
from trajops._runtime import rows

# Or the mode would see each of the library's ops, and not the torch ops of its body.
pytestmark = pytest.mark.usefixtures("bodies_on_meta")


class AtomicSums(TorchDispatchMode):
    """`names` gains each op that a GPU runs atomically, if it adds two unequal floats to one element."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        adds = name in ("index_add", "scatter_add") or (
            name == "scatter_reduce" and args[4] in ("sum", "mean")
        )
        if adds and args[0].is_floating_point():
            target, axis, index, terms = args[:4]
            if name == "index_add":
                index = index.view(-1, *[1] * (terms.ndim - 1 - axis % terms.ndim)).expand_as(terms)
            least, most = (
                torch.full_like(target, unused).scatter_reduce(
                    axis, index, terms.masked_fill(terms == 0, unused), how
                )
                for how, unused in (("amin", torch.inf), ("amax", -torch.inf))
            )
            if (least < most).any():
                self.names.add(name)
        return function(*args, **kwargs or {})


def shared_cost(x, y):
    """Unlike a usual cost, it gives padding a gradient."""
    return (x + x.flip(1).cumsum(1).flip(1))[..., :1].sub(y[..., 0].unsqueeze(1)).square()


def looped_fields(x):
    """Times and frames that share rows of a field that is being learned."""
    library, clip = trajops.MotionLibrary([{"root_pos": x}], fps=10), torch.zeros(20, dtype=torch.int64)
    at, frames = (
        library.at(clip, torch.rand(20, generator=seeded()), loop=True),
        library.frames(clip, torch.arange(20), loop=True),
    )
    return (at["root_pos"] + frames["root_pos"],)


def seeded():
    return torch.Generator().manual_seed(0)


def one(function):
    return lambda **arguments: (function(**arguments),)


def cases():
    found = calls.build(scale=2)
    pair, pairwise, stack = (found[name][1] for name in ("soft_dtw", "pairwise_dtw", "stack_frames"))
    return found | {
        "pairwise_dtw of one set": (one(trajops.pairwise_dtw), {"x": pairwise["x"], "gamma": 0.5}),
        "pairwise_dtw with a cost": (one(trajops.pairwise_dtw), pairwise | {"cost": shared_cost}),
        "soft_dtw with a cost": (one(trajops.soft_dtw), pair | {"cost": shared_cost}),
        "barycenter by DBA": (found["barycenter"][0], found["barycenter"][1] | {"gamma": 0}),
        "MotionLibrary's fields": (looped_fields, {"x": torch.randn(5, 3, generator=seeded())}),
        "stack_frames with zeros": (calls.stack_frames, stack | {"padding": "constant"}),
    }


def run(name):
    function, arguments = cases()[name]
    if name not in calls.DIFFERENTIABLE and (name in calls.NAMES or name.startswith("barycenter")):
        return function(**arguments)
    x = arguments["x"].clone().requires_grad_()
    results = function(**arguments | {"x": x})
    upstream = torch.randn(results[0].shape, generator=seeded())
    return *results, *torch.autograd.grad(results[0], x, upstream)


@pytest.mark.parametrize("name", cases())
def test_the_ops_that_a_gpu_takes_add_in_a_fixed_order(name, monkeypatch):
    with trajops.use_backend("torch"):
        expected = run(name)
        monkeypatch.setattr(rows, "_sorts", lambda tensor: True)
        with AtomicSums() as atomic:
            found = run(name)
    assert atomic.names == set()
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "op"), [("pairwise_dtw", "index_add"), ("stack_frames at", "index_add"), ("reduce", "index_add")]
)
def test_the_ops_of_the_cpu_would_not(name, op):
    with trajops.use_backend("torch"), AtomicSums() as atomic:
        run(name)
    assert atomic.names == {op}
