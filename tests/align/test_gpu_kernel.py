"""The GPU kernel with tiles so small that every input spans several, and its builds."""

import itertools
import math

import pytest
import torch

from tests.align.batches import TOLERANCE, ragged
from tests.gpu_build import build
from tests.gpu_watch import watched
from tests.oracles import align as oracle
from trajops.align import portable
from trajops.align.op import AlignJob

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_matches_portable(tiles, x, y, n, m, cost, gamma, band, mode, steps=()):
    """Lengths go unchecked, as on a GPU. The portable body has its own tests against the oracle."""
    tensors = x.detach(), y if y is None else y.detach(), torch.tensor(n), torch.tensor(m)
    settings = cost, gamma, band, mode, *steps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trajops.align.op.check_lengths", lambda *_: None)
        expected = portable.align(AlignJob(*tensors, *settings))
        with watched():
            actual = tiles.align(AlignJob(*(t if t is None else t.to(DEVICE) for t in tensors), *settings))
    tolerance = TOLERANCE[x.dtype] / 10
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
    )
    return actual


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "m", "channels", "cost", "gamma", "band", "mode", "dtype"),
    [
        ([10, 4, 1], [9, 8, 6], 2, "sqeuclidean", 2, 10, "gradient", torch.float32),
        ([9], [6], 19, "euclidean", 1, 9, "gradient", torch.float32),
        ([6, 9], [9, 3], 5, "manhattan", 0.5, 1, "gradient", torch.float64),
        ([13], [14], 1, "sqeuclidean", 0, 14, "gradient", torch.float32),
        ([17, 5], [17, 18], 2, "sqeuclidean", 1, 0, "gradient", torch.float32),
        ([22], [19], 2, "sqeuclidean", 30, 5, "alignment", torch.float32),
        ([13, 2], [10, 9], 2, "euclidean", 0, 3, "path", torch.float64),
        ([14, 19], [15, 1], 2, "manhattan", 1, 19, "value", torch.float32),
    ],
)
def test_series_across_tiles(tiles, n, m, channels, cost, gamma, band, mode, dtype):
    x, y = ragged(n, channels, dtype), ragged(m, channels, dtype)
    assert_matches_portable(tiles, x, y, n, m, cost, gamma, band, mode)


@pytest.mark.slow
@pytest.mark.parametrize(("gamma", "mode"), [(1, "gradient"), (0, "gradient"), (1, "alignment")])
def test_nan_inf_and_lengths_out_of_range(tiles, gamma, mode):
    x, y = torch.randn(2, 5, 6, 1)
    x[0, 1], x[1, 2], y[1, 2] = math.nan, math.inf, math.inf
    n, m = [5, 5, 2**40, 3, 2], [6, 5, 2, 7, 3]
    values, *_ = assert_matches_portable(tiles, x, y, n, m, "sqeuclidean", gamma, 1, mode)
    assert values.isnan().tolist() == [True, False, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gamma", "steps"),
    [
        (1, ("symmetric2", 0.5, True, True)),
        (0, ("asymmetric", 0, False, True)),
        (1, ("monotonic", 0, True, False)),
    ],
)
def test_other_steps_with_a_nan_off_every_path_an_infinite_frame_and_a_bad_length(tiles, gamma, steps):
    x, y = torch.randn(5, 5, 1), torch.randn(5, 6, 1)
    y[0, 5], y[1, 0], y[2, 5 if steps[-1] else 0], x[3, 1] = math.nan, math.nan, math.inf, math.inf
    n, m = [5, 2, 2, 2, 0], [6, 6, 6, 3, 2]
    values, *_ = assert_matches_portable(tiles, x, y, n, m, "sqeuclidean", gamma, None, "gradient", steps)
    assert values.nan_to_num(-1, -2)[[0, 1, 3, 4]].tolist() == [-1, -1, -2, -1]
    assert values[2].isfinite()


@pytest.mark.parametrize("pattern", ["asymmetric", "monotonic"])
def test_a_bad_cost_from_which_no_step_leads_to_the_last_tile(tiles, pattern):
    costs, sizes = torch.zeros(2, 5, 9), ([5, 5], [9, 9])
    costs[0, 4, 0], costs[1, 0, 8] = math.nan, -math.inf
    values, *_ = assert_matches_portable(tiles, costs, None, *sizes, "given", 0, None, "value", (pattern,))
    assert values.isnan().all()


def test_lengths_below_one(tiles):
    x = torch.ones(2, 6, 1)
    values, *_ = assert_matches_portable(tiles, x, x, [0, 3], [6, -(2**40)], "sqeuclidean", 1, 6, "alignment")
    assert values.isnan().all()


def test_given_costs_across_tiles(tiles):
    costs = torch.randn(3, 10, 7).mT
    costs[0, 3:5, 3:6], costs[1, 0, 3], costs[2, 4] = math.inf, -math.inf, math.inf
    values, *_ = assert_matches_portable(
        tiles, costs, None, [7, 5, 6], [10, 6, 5], "given", 1, 3, "alignment"
    )
    assert values[0].isfinite()
    assert values[1].isnan()
    assert values[2] == math.inf


def test_a_large_sum_costs_no_precision(tiles):
    """As at the end of a very long path, the sums dwarf gamma, and the differences that matter."""
    costs = torch.rand(1, 9, 9) * 0.02
    costs[0, 0, 0] = 1e6
    assert_matches_portable(tiles, costs, None, [9], [9], "given", 0.01, 9, "alignment")


@pytest.mark.skipif(DEVICE == "cpu", reason="it takes minutes in the interpreter")
@pytest.mark.parametrize("gamma", [0.01, 1, 100])
def test_float32_at_length_2000_is_accurate_and_repeats_bit_for_bit(gamma):
    from trajops.align.gpu.tiles import align

    (x, y), settings = torch.randn(2, 3, 2000, 16) + 1e4, (None, None, "sqeuclidean", gamma, 2000, "gradient")
    first, second = (align(AlignJob(x.to(DEVICE), y.to(DEVICE), *settings)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for narrow, wide in zip(first, portable.align(AlignJob(x.double(), y.double(), *settings)), strict=True):
        assert (narrow.cpu() - wide).norm() < 1e-4 * wide.norm()


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(), ("asymmetric", 0, False, True)], ids=["plain", "open"])
@pytest.mark.parametrize("gamma", [5e-324, 1e-8, 1e300])
def test_any_gamma(tiles, gamma, steps):
    x, y = torch.randn(2, 1, 6, 2) * 1e15
    _, alignment, _ = assert_matches_portable(
        tiles, x, y, [6], [6], "sqeuclidean", gamma, 6, "alignment", steps
    )
    assert gamma > 1 or alignment.unique().tolist() == [0, 1]


def test_every_cell_of_a_band_leads_on_to_the_last():
    """The kernel relies on it to carry a NaN to the value."""
    for n, m, band in itertools.product(range(1, 14), range(1, 14), range(3)):
        kept = {cell for cell in itertools.product(range(n), range(m)) if oracle.kept(*cell, n, m, band)}
        assert all(kept & {(i + 1, j), (i, j + 1), (i + 1, j + 1)} for i, j in kept - {(n - 1, m - 1)})


def allocated(length, band, mode):
    """The bytes that the body asks for. On meta tensors, where reading a value would raise."""
    from trajops.align.gpu import tiles

    sizes, x = [], torch.empty(32, length, 64, device="meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "launch", lambda *_, x, y, **others: sizes.append(others.values()))
        tiles.align(AlignJob(x, x, None, None, "sqeuclidean", 1, band, mode))
    return sum(a.nbytes for a in sizes[-1] if isinstance(a, torch.Tensor))


def test_memory_is_linear_for_values_and_follows_the_band_for_gradients():
    assert allocated(8192, 8192, "value") <= 2 * allocated(4096, 4096, "value")
    assert allocated(8192, 50, "gradient") <= 2 * allocated(4096, 50, "gradient")


VARIANTS = [
    ("sqeuclidean", 1, "gradient", torch.float32),
    ("euclidean", 1, "gradient", torch.float64),
    ("manhattan", 0, "path", torch.float32),
    ("given", 1, "alignment", torch.float32),
]


def launches():
    from trajops.align.gpu import tiles

    for cost, gamma, mode, dtype in VARIANTS:
        for batch, rows, columns, band in ((32, 128, 128, 128), (1, 1, 65, 0), (2**33, 70, 17, 1)):
            x = torch.empty(batch, rows, columns if cost == "given" else 64, dtype=dtype, device="meta")
            y = None if cost == "given" else x.new_empty(batch, columns, 64)
            lengths = x.new_empty(batch, dtype=torch.int64) if band else None
            tiles.align(AlignJob(x, y, lengths, None, cost, gamma, band, mode))


@pytest.mark.slow
def test_a_launch_for_each_diagonal_of_tiles_that_no_size_recompiles_and_none_spills():
    variants = build(launches)
    assert [(v.launches, v.spilled_bytes) for v in variants] == [(2 + 1 + 1, 0), (3 + 2 + 2, 0)] * len(
        VARIANTS
    )
