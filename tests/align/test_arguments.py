"""The forms of input, and what is refused."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import trajops
from trajops import soft_dtw

X, Y = torch.zeros(2, 4, 3), torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        lambda items: pack_sequence(items, enforce_sorted=False),
        lambda items: torch.nested.as_nested_tensor(items, layout=torch.jagged),
    ],
)
def test_every_ragged_form_gives_each_pair_its_own_result(form):
    xs, ys = ([torch.randn(n, 2, requires_grad=True) for n in lengths] for lengths in ([3, 7, 1], [6, 2, 4]))
    values = trajops.soft_dtw_divergence(form(xs), form(ys))
    expected = torch.cat([trajops.soft_dtw_divergence(x[None], y[None]) for x, y in zip(xs, ys, strict=True)])
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), xs + ys) for result in (values, expected)))


def test_lengths_of_any_integer_kind():
    x, y = torch.randn(2, 4, 3), torch.randn(2, 5, 3)
    for lengths in (
        torch.tensor([3, 1], dtype=torch.uint8),
        torch.tensor([3, 1]).numpy()[::-1][::-1],
        (3, 1),
    ):
        assert torch.equal(soft_dtw(x, y, x_lengths=lengths), soft_dtw([x[0, :3], x[1, :1]], y))


def test_empty_lists():
    assert soft_dtw([], []).shape == (0,)
    assert trajops.pairwise_dtw([], X).shape == (0, 2)
    other = torch.zeros(3, 4, 2, dtype=torch.float64)
    nothing = torch.empty(0, 3, dtype=torch.float64)
    torch.testing.assert_close(trajops.pairwise_dtw([], other), nothing)
    torch.testing.assert_close(trajops.pairwise_dtw(other, []), nothing.T)
    torch.testing.assert_close(soft_dtw([], other[:0]), nothing[:, 0])


@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine"])
def test_an_empty_batch_needs_no_frames_and_no_channels(backend, cost):
    none = torch.empty(0, 0, 0)
    assert trajops.soft_dtw_divergence(none, none, cost=cost).shape == (0,)
    assert trajops.soft_alignment(none, none, cost=cost).shape == (0, 0, 0)
    assert trajops.dtw_path(none, none, cost=cost) == []


def test_a_cost_function_sees_padding_as_the_last_frame():
    x, seen = torch.tensor([1, 2, math.nan]).view(1, 3, 1), []

    def cost(x, y):
        seen.append(x)
        return (x - y.mT).square()

    torch.testing.assert_close(
        soft_dtw(x, Y[:1, :, :1], x_lengths=[2], cost=cost), soft_dtw(x[:, :2], Y[:1, :, :1])
    )
    assert seen[0].flatten().tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[..., 0]}, ValueError, r"x must be \[batch, time, channels\].*\[2, 4\].*unsqueeze\(-1\)"),
        ({"x": "series"}, TypeError, "x must be a tensor"),
        ({"x": X.bool()}, TypeError, "x must hold floats or integers.*bool"),
        ({"x": X[:, :0]}, ValueError, "x must have at least one frame"),
        ({"x": [X[0], X[0, :0]]}, ValueError, r"x\[1\] must be .* not empty"),
        ({"x": [X[0], X[0, :, :2]]}, ValueError, r"x\[1\] must have the channels"),
        ({"x": list(X), "x_lengths": [4, 4]}, ValueError, "x_lengths must be None"),
        ({"y": Y[:1]}, ValueError, "y must hold as many series as x, 2, got 1"),
        ({"y": Y[..., :1]}, ValueError, "y must have as many channels as x, 3"),
        ({"y": Y.cfloat().numpy()}, TypeError, "y must hold floats or integers.*complex"),
        ({"y": Y.to("meta")}, ValueError, "y must be on cpu"),
        ({"x_lengths": [4, 0]}, ValueError, "x_lengths must be from 1 to 4, got 0 at index 1"),
        ({"y_lengths": [6, 1]}, ValueError, "y_lengths must be from 1 to 5, got 6 at index 0"),
        ({"y_lengths": [2]}, ValueError, r"y_lengths must have shape \[2\]"),
        ({"y_lengths": [2.0, 1.5]}, TypeError, "y_lengths must hold integers"),
        ({"gamma": 0}, ValueError, "gamma must be positive"),
        ({"gamma": math.inf}, ValueError, "gamma must be finite"),
        ({"gamma": "1"}, TypeError, "gamma must be a number"),
        ({"band": -1}, ValueError, "band must be at least 0"),
        ({"band": 0.1}, TypeError, "band must be an integer"),
        ({"cost": "l2"}, ValueError, "cost must be one of .* got 'l2'"),
        ({"cost": lambda x, y: x @ x.mT}, ValueError, r"the result of cost must have shape \[2, 4, 5\]"),
    ],
)
def test_bad_input_is_named(backend, changes, error, message):
    with pytest.raises(error, match=message):
        soft_dtw(**{"x": X, "y": Y} | changes)


def test_a_huge_band_keeps_every_cell(backend):
    x, y = torch.randn(2, 4, 3), torch.randn(2, 9, 3)
    assert torch.equal(soft_dtw(x, y, band=10**30), soft_dtw(x, y))


def test_dense_results_that_cannot_fit_are_refused_with_their_size(backend):
    long = torch.zeros(1, 1, 1).expand(1, 3_000_000, 1)
    with pytest.raises(ValueError, match=r"1 x 3,000,000 x 3,000,000 cells needs 36,000\.0 GB"):
        trajops.soft_alignment(long, long)
    with pytest.raises(ValueError, match=r"a cost matrix .* GB"):
        soft_dtw(long, long, cost=torch.cdist)
    with pytest.raises(ValueError, match=r"3,000,000 x 3,000,000 pairs needs .* GB"):
        trajops.pairwise_dtw(long.transpose(0, 1))


class LearnedCost(torch.nn.Linear):
    def forward(self, x, y):
        return torch.cdist(super().forward(x), super().forward(y)).square()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_module(reduction):
    x, y, cost = torch.randn(2, 4, 3), torch.randn(2, 5, 3), LearnedCost(3, 2)
    loss = trajops.SoftDTWLoss(0.3, band=2, divergence=True, cost=cost, reduction=reduction)
    values = trajops.soft_dtw_divergence(x, y, gamma=0.3, band=2, cost=cost, x_lengths=[3, 4])
    expected = {"mean": values.mean(), "sum": values.sum(), "none": values}[reduction]
    for module in (loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert torch.equal(module(x, y, [3, 4]), expected)
    loss(x, y).sum().backward()
    assert loss.get_parameter("cost.weight").grad.any()
    assert "gamma=0.3, band=2" in repr(loss)


def test_the_loss_module_checks_at_construction():
    with pytest.raises(ValueError, match="reduction must be one of"):
        trajops.SoftDTWLoss(reduction="average")
