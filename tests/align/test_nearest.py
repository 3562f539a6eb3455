import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.align.batches import ragged
from trajops.align import nearest


def every_pair(x, y, x_lengths, y_lengths, **options):
    """By another kernel than that of `pairwise_dtw`."""
    i, j = torch.cartesian_prod(torch.arange(len(x)), torch.arange(len(y))).T
    values = trajops.dtw(
        x[i].double(), y[j].double(), x_lengths=x_lengths[i], y_lengths=y_lengths[j], **options
    )
    return values.view(len(x), len(y)).to(x.dtype)


@pytest.mark.contract
@given(
    queries=st.sampled_from([1, 3, 18]),
    longest=st.tuples(st.integers(1, 80), st.integers(1, 150)),
    spread=st.sampled_from([0, 0.1, 1]),
    channels=st.integers(1, 3),
    k=st.integers(1, 5),
    band=st.none() | st.integers(0, 9),
    cost=st.sampled_from(["sqeuclidean", "manhattan", "euclidean"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_the_smallest_of_each_row(queries, longest, spread, channels, k, band, cost, dtype):
    """Whole numbers make sums exact, and ties many."""
    torch.manual_seed(0)
    n, m = (
        size - (torch.rand(count) * spread * size).long()
        for size, count in zip(longest, (queries, 150), strict=True)
    )
    x, y = (ragged(lengths.tolist(), channels, dtype).detach().cumsum(1).round() for lengths in (n, m))
    y[140, 0] = math.inf
    options = {"x_lengths": n, "y_lengths": m, "band": band, "cost": cost}
    expected = every_pair(x, y, **options)
    assert_close(trajops.pairwise_dtw(x, y, **options), expected, equal_nan=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nearest, "_FIRST_CANDIDATES", 9)
        values, indices = trajops.nearest_dtw(x, y, k=k, **options)
    smallest = expected.sort(stable=True)
    assert_close(values, smallest.values[:, :k])
    assert_close(expected.gather(1, indices), values)
    assert cost == "euclidean" or indices.equal(smallest.indices[:, :k])


@pytest.mark.parametrize("band", [0, 3, None])
def test_a_ragged_set_against_itself(band):
    n = torch.randint(1, 100, (45,))
    x = ragged(n.tolist(), 2).detach()
    found = trajops.pairwise_dtw(x, x_lengths=n, band=band)
    assert_close(found, every_pair(x, x, n, n, band=band))
    assert found.equal(found.T)


def test_known_values(every_backend, device):
    y = torch.tensor([[math.inf, 0], [1, 0], [0, 1], [0, 0]], device=device)[..., None]
    values, indices = trajops.nearest_dtw(y[3:], y, k=4)
    assert_close(values.cpu(), torch.tensor([[0, 1, 1, math.inf]]))
    assert indices.tolist() == [[3, 1, 2, 0]]


def test_inf_comes_last_across_blocks(backend, monkeypatch):
    monkeypatch.setattr(nearest, "_FIRST_CANDIDATES", 1)
    y = torch.full((40, 2, 1), math.inf)
    y[20], y[30] = 2, 1
    values, indices = trajops.nearest_dtw(torch.cat([y[30:31], y[:1]]), y, k=3)
    assert values.tolist() == [[0, 2, math.inf], [math.inf] * 3]
    assert indices.tolist() == [[30, 20, 0], [0, 1, 2]]


@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine", lambda x, y: torch.cdist(x, y).nan_to_num()])
@pytest.mark.parametrize(("series", "time"), [(3, 0), (290, 17), (599, 38), (599, 39)])
def test_a_nan_is_found_in_a_candidate_that_a_bound_rules_out(backend, cost, series, time):
    y = torch.randn(600, 40, 2)
    y[series] += 100
    y[series, time, 1] = math.nan
    with pytest.raises(ValueError, match=f"^y may hold NaN only as padding .* series {series} at {time}$"):
        trajops.nearest_dtw(y[:2], y, band=2, cost=cost)


def test_opposite_infinities_are_not_taken_for_a_nan(backend):
    y = torch.randn(600, 40, 1)
    y[290, 17], y[290, 18] = math.inf, -math.inf
    values, indices = trajops.nearest_dtw(y[:2], y, k=600, band=2)
    assert indices[:, -1].tolist() == [290, 290]
    assert values[:, -1].tolist() == [math.inf, math.inf]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_a_memory_map_is_read_a_piece_at_a_time(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(nearest, "_PIECE_ELEMENTS", 100)
    x, y, lengths = (
        torch.randn(3, 5, requires_grad=True),
        torch.randint(3, (50, 9)),
        torch.randint(1, 10, (50,)),
    )
    np.save(tmp_path / "y.npy", y.numpy().astype(dtype))
    mapped, options = np.load(tmp_path / "y.npy", mmap_mode="r"), {"k": 20, "band": 0.3, "y_lengths": lengths}
    expected = trajops.nearest_dtw(x, y.float(), **options)

    sizes, as_set_pair = [], nearest.as_set_pair
    monkeypatch.setattr(
        nearest, "as_set_pair", lambda *given: sizes.append(given[1].size) or as_set_pair(*given)
    )
    found = trajops.nearest_dtw(x, mapped, **options)
    assert_close(*((*each, torch.autograd.grad(each[0].sum(), x)) for each in (found, expected)))
    assert max(sizes) == 99


def test_a_nan_in_a_later_piece_is_named(monkeypatch):
    monkeypatch.setattr(nearest, "_PIECE_ELEMENTS", 100)
    y = np.zeros((50, 9), np.float16)
    y[47, 2] = np.nan
    with pytest.raises(ValueError, match="series 47 at 2"):
        trajops.nearest_dtw(y[:1], y)


@pytest.mark.parametrize("cost", ["cosine", lambda x, y: torch.cdist(x, y, p=3)])
def test_other_costs_and_gradients(cost, backend, monkeypatch):
    monkeypatch.setattr(nearest, "_FIRST_CANDIDATES", 4)
    monkeypatch.setattr(nearest, "_QUERIES", 2)
    x, y = (torch.randn(count, 6, 2, dtype=torch.float64, requires_grad=True) for count in (3, 20))
    found, expected = (
        trajops.nearest_dtw(x, y, k=2, cost=cost),
        trajops.pairwise_dtw(x, y, cost=cost).topk(2, largest=False),
    )
    assert_close(found, tuple(expected))
    assert_close(*(torch.autograd.grad(values.square().sum(), (x, y)) for values, _ in (found, expected)))


def test_euclidean_distances_whose_squares_overflow():
    x, y = torch.randn(2, 5, 2), torch.randn(600, 5, 2)
    values, indices = trajops.nearest_dtw(x * 1e25, y * 1e25, cost="euclidean")
    assert_close((values / 1e25, indices), trajops.nearest_dtw(x, y, cost="euclidean"))


def test_arrays_progress_and_refusals(capsys):
    y = torch.randn(5, 4, 1).numpy()
    assert trajops.nearest_dtw(list(y), y, progress=True)[1].flatten().tolist() == [0, 1, 2, 3, 4]
    assert "25/25" in capsys.readouterr().err
    assert trajops.nearest_dtw(y[:0], y, k=2)[0].shape == (0, 2)
    with pytest.raises(ValueError, match="k must be at most the number of series in y, 5, got 6"):
        trajops.nearest_dtw(y, y, k=6)
    with pytest.raises(ValueError, match="y_lengths must be from 1 to 4, got 5 at index 4"):
        trajops.nearest_dtw(y, y, y_lengths=[1, 2, 3, 4, 5])


def test_the_gradient_of_a_neighbour_that_many_share_repeats_bit_for_bit(threads):
    x, y = torch.randn(3000, 8, 4), torch.randn(2, 8, 4, requires_grad=True)
    threads(2)
    values, _ = trajops.nearest_dtw(x, y)
    first, *others = (torch.autograd.grad(values.sum(), y, retain_graph=True)[0] for _ in range(20))
    assert all(other.equal(first) for other in others)
