"""The example of docs/design.md keeps the promises that the page makes for an op."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

LENGTHS = [3, 0, 5]


@pytest.fixture
def reverse(backend, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module("new_op").reverse


@pytest.fixture
def x():
    return torch.randn(3, 5, 2, dtype=torch.float64)


def oracle(x):
    return torch.stack([torch.cat([row[:n].flip(0), row[n:]]) for row, n in zip(x, LENGTHS, strict=True)])


def test_values(reverse, x):
    assert torch.equal(reverse(x, LENGTHS), oracle(x))


def test_derivatives(reverse, x):
    assert torch.autograd.gradcheck(lambda x: reverse(x, LENGTHS), x.requires_grad_())
    assert torch.autograd.gradgradcheck(lambda x: reverse(x, LENGTHS), x)


@pytest.mark.slow
def test_vmap_and_compile(reverse, x):
    lengths = torch.tensor(LENGTHS)
    assert torch.equal(torch.vmap(reverse, (0, None))(torch.stack([x, -x]), lengths)[1], oracle(-x))
    assert torch.equal(torch.compile(reverse, backend="eager", fullgraph=True)(x, lengths), oracle(x))


def test_a_length_out_of_range_is_refused(reverse, x):
    with pytest.raises(ValueError, match="lengths must be from 0 to 5, got 6"):
        reverse(x, [1, 6, 2])
