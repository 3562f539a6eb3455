"""The GPU kernel of `dtw_search`, across tiles of 4 x 4 and short segments, and what neighbours launch."""

import math

import pytest
import torch
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_search_is_exact
from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.oracles import align as oracle
from trajops.align.search_op import SearchWindows, Stretch, match_ends, score_windows

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def kernel(tiles, monkeypatch):
    from trajops.align.gpu import subsequence

    monkeypatch.setattr(subsequence, "TILE", 4)
    monkeypatch.setattr(subsequence, "LEAD", 1)  # So that some guesses are wrong.
    with trajops.use_backend("triton"), watched():
        yield subsequence


def walks(*shape):
    """Whole numbers, which tie often."""
    return torch.randint(-1, 2, shape).cumsum(-2).double()


def assert_as_oracle(queries, stream, k, **options):
    return assert_search_is_exact(queries.to(DEVICE), stream.to(DEVICE), k, **options)


@pytest.mark.parametrize(
    ("shape", "frames", "cost", "penalty"),
    [((2, 3, 1), 14, "sqeuclidean", 0), ((1, 6, 2), 15, "manhattan", 0.5), ((1, 1, 5), 9, "euclidean", 0)],
)
def test_matches_and_their_ties(kernel, shape, frames, cost, penalty, small_blocks):
    small_blocks(4, 999)
    stream = walks(frames, shape[2])
    stream[6, 0] = math.nan
    assert_as_oracle(walks(*shape), stream, 4, cost=cost, penalty=penalty)


@pytest.mark.parametrize("cycle", [[0.0, 1, 3], [0.0] * 3])
def test_matches_that_lie_back_to_back(kernel, cycle, small_blocks):
    small_blocks(4, 1)
    query, stream = torch.tensor([0.0, 3, 0]).double(), torch.tensor(cycle * 6).double()
    assert_as_oracle(query[None, :, None], stream[:, None], 5, penalty=0.1 * cycle[1])


def test_a_match_that_outlasts_several_segments_and_pieces(kernel, small_blocks):
    small_blocks(4, 1)
    stream = torch.tensor([9.0, 1, *[5] * 24, 2, 9]).double()[:, None]
    found = assert_as_oracle(torch.tensor([[[1.0], [5], [2]]]).double(), stream, 2)
    assert [part[0, 0] for part in found] == [0, 1, 27]


def test_every_end_and_the_last_column_past_32_bits_of_frames(kernel):
    column = torch.stack([torch.randint(4, (2, 5)), 2**40 - torch.arange(1, 6).expand(2, 5)], 1).double()
    job = Stretch(walks(2, 5, 1), walks(11, 1), column, 2**40, "manhattan", 0.25)
    on_device = Stretch(*(tensor.to(DEVICE) for tensor in job[:3]), *job[3:])
    assert_close(match_ends(on_device), match_ends(job, "torch"), rtol=0, atol=0, check_device=False)


def test_windows_and_neighbours(kernel):
    queries, stream, candidates = walks(1, 5, 1), walks(7, 1), walks(3, 6, 1)
    assert_as_oracle(queries, stream, 2, fixed_length=True, band=1, penalty=0.5)
    values, indices = trajops.nearest_dtw(queries.to(DEVICE), candidates.to(DEVICE), k=2)
    every = sorted((oracle.from_series(queries[0], y, 0)[0], index) for index, y in enumerate(candidates))
    assert list(zip(values[0].tolist(), indices[0].tolist(), strict=True)) == every[:2]


def stretch(count, length, frames, channels=3, cost="sqeuclidean"):
    queries = torch.empty(count, length, channels, dtype=torch.float64, device="meta")
    column = queries.new_empty(count, 2, length)
    return Stretch(queries, queries.new_empty(frames, channels), column, frames, cost, 0.5)


def test_no_wait_for_the_host_and_no_more_torch_ops_for_longer_series(bodies_on_meta):
    def ops(length):
        job = stretch(2, length, 10 * length + 100)
        with trajops.use_backend("triton"), DeviceOps() as seen:
            match_ends(job)
            score_windows(SearchWindows(job.queries, job.stream, job.column[:, 0, 0], 2, True, job.cost))
            trajops.nearest_dtw(job.queries, job.stream.view(10, -1, 3), k=2)
        return seen.names

    assert ops(2) == ops(100)


def launches():
    for sizes in (1, 128, 2**22), (16, 1, 65, 1), (1, 2**20, 3):
        match_ends(stretch(*sizes, cost="euclidean"), "triton")


@pytest.mark.slow
def test_two_launches_that_no_size_recompiles_and_neither_spills():
    variants = build(launches)
    assert [(v.programs, v.spilled_bytes) for v in variants] == [([1024, 32, 1], 0), ([1, 16], 0)]
