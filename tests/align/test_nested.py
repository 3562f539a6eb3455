"""A jagged nested tensor is read whole, in the same ops for any number of series."""

import math

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import trajops
from tests.gpu_ops import DeviceOps
from trajops import Episodes

FORMS = {
    "plain": {"offsets": [0, 3, 4, 9]},
    "equal lengths": {"offsets": [0, 3, 6, 9]},
    "one series": {"offsets": [0, 9]},
    "unused ends": {"offsets": [1, 3, 7]},
    "equal lengths, an unused end": {"offsets": [0, 4, 8]},
    "gaps": {"offsets": [0, 3, 6, 9], "lengths": [2, 1, 3]},
    "overlaps": {"offsets": [0, 1, 2, 9], "lengths": [4, 3, 7]},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_results_and_gradients_are_those_of_a_list(form, integers):
    values, offsets = torch.randn(2, 9, dtype=torch.float64).T.requires_grad_(), form["offsets"]
    lengths = form.get("lengths", torch.tensor(offsets).diff().tolist())
    given = {name: torch.tensor(numbers, dtype=integers) for name, numbers in form.items()}
    y = torch.randn(len(lengths), 4, 2, dtype=torch.float64)

    def results(x):
        loss = trajops.soft_dtw(x, y).square().sum()
        return trajops.soft_alignment(x, y), torch.autograd.grad(loss, values)

    listed = [values[begin : begin + length] for begin, length in zip(offsets, lengths, strict=False)]
    with trajops.use_backend("torch"):
        assert_close(results(nested_tensor_from_jagged(values, **given)), results(listed))


def test_a_nan_stays_in_its_own_series():
    values = torch.tensor([1, math.nan, 2, 3, 4]).view(5, 1).requires_grad_()
    with trajops.use_backend("torch"):
        found = trajops.soft_dtw(Episodes.from_lengths([1, 1, 3]).nested(values), torch.zeros(3, 2, 1))
    assert found.isnan().tolist() == [False, True, False]
    assert torch.autograd.grad(found.sum(), values)[0].isnan().flatten().tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("lengths", "values", "error", "message"),
    [
        (
            [2, 0, 1],
            torch.ones(3, 2),
            ValueError,
            r"x\[1\] must be \[time, channels\] or \[time\] and not empty",
        ),
        ([2, 1], torch.ones(3, 0), ValueError, r"x\[0\] must be .* and not empty"),
        ([2, 1], torch.ones(3, 2, dtype=torch.bool), TypeError, r"x\[0\]"),
    ],
)
def test_a_faulty_series_is_named(lengths, values, error, message):
    with pytest.raises(error, match=message):
        trajops.pairwise_dtw(Episodes.from_lengths(lengths).nested(values))


def device_ops(call, series):
    """On meta tensors, where a wait for the host raises."""
    values = torch.empty(2 * series, 2, device="meta", requires_grad=True)
    offsets = torch.empty(series + 1, dtype=torch.int64, device="meta")
    with DeviceOps() as ops:
        x = nested_tensor_from_jagged(values, offsets, min_seqlen=1, max_seqlen=3)
        torch.autograd.grad(call(x, x).sum(), values)
    return ops.names


@pytest.mark.parametrize(
    "call",
    [trajops.soft_dtw_divergence, trajops.dtw, trajops.soft_alignment, trajops.pairwise_dtw, trajops.warp],
)
def test_the_ops_do_not_depend_on_the_batch_and_none_waits(call):
    few = device_ops(call, 3)
    assert "index_select" in few
    assert device_ops(call, 181) == few


def test_a_list_takes_the_same_ops_for_any_batch():
    def ops_of(series):
        x = [torch.empty(1 + index % 3, 2, device="meta", requires_grad=True) for index in range(series)]
        with DeviceOps() as ops:
            torch.autograd.grad(trajops.soft_dtw(x, x[0].new_empty(series, 3, 2)).sum(), x)
        return ops.names

    assert ops_of(3) == ops_of(181) != []


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    def loss(x):
        return trajops.soft_dtw_divergence(x, 2 * x)

    values, compiled = (
        torch.randn(6, 2, requires_grad=True),
        torch.compile(loss, fullgraph=True, backend="aot_eager"),
    )
    for lengths in [2, 3, 1], [1, 1, 4]:
        with trajops.use_backend("torch"):
            found = [each(Episodes.from_lengths(lengths).nested(values)) for each in (compiled, loss)]
        assert_close(*((result, torch.autograd.grad(result.sum(), values)) for result in found))


def test_episodes_nest_and_unnest_in_the_same_ops_for_any_batch():
    def ops_of(series):
        episodes, x = Episodes.from_lengths([1, 2] * series), torch.randn(3 * series, 2, requires_grad=True)
        with DeviceOps("cpu") as ops:
            gaps = nested_tensor_from_jagged(x, episodes.offsets, episodes.lengths)
            found = episodes.unnest(gaps) + episodes.unnest(episodes.nested(x))
            (gradient,) = torch.autograd.grad(found.sum(), x)
        assert_close((found, gradient), (2 * x, torch.full_like(x, 2)))
        return ops.names

    assert ops_of(2) == ops_of(90) != []
