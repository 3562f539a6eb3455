"""The GPU kernel of `monotonic_alignment`, with strips so low that inputs span several, and its builds."""

import math

import pytest
import torch
from torch.testing import assert_close

import trajops
from tests.gpu_build import build
from tests.gpu_ops import DeviceOps
from tests.gpu_watch import watched
from tests.oracles import align as oracle

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def paths_of(monkeypatch):
    from trajops.align.gpu import monotonic as gpu_monotonic

    monkeypatch.setattr(gpu_monotonic, "STRIP", 4)
    monkeypatch.setattr(gpu_monotonic, "check_lengths", lambda *_: None)  # As on a GPU.

    def paths_of(scores, n, m):
        n, m = torch.tensor([n, m], device=DEVICE)
        with trajops.use_backend("triton"), watched():
            return trajops.monotonic_alignment(scores.to(DEVICE), x_lengths=n, y_lengths=m).cpu()

    return paths_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_path_and_its_ties(paths_of, dtype):
    n, m = [10, 4, 1, 5], [19, 16, 3, 5]
    scores, expected = torch.full((4, 19, 10), math.nan).mT, torch.zeros(4, 10, 19, dtype=dtype)
    for b, (rows, columns) in enumerate(zip(n, m, strict=True)):
        scores[b, :rows, :columns] = torch.randint(-1, 2, (rows, columns))
        scores[0, 3, 5:8] = -math.inf
        expected[b, :rows, :columns] = torch.tensor(oracle.monotonic(scores[b, :rows, :columns].numpy()))
    assert_close(paths_of(scores.to(dtype), n, m), expected, rtol=0, atol=0)


def test_a_large_sum_hides_no_small_score(paths_of):
    scores = torch.tensor([[[1e9, 1e-3, 0], [0, 0, 0]]])
    assert paths_of(scores, [2], [3]).tolist() == [[[1, 1, 0], [0, 0, 1]]]


def test_nan_for_no_path_a_bad_score_or_a_length_out_of_range(paths_of):
    n, m = [5, 5, 5, 2, 2**40, 2, 0, 2, 1], [4, 6, 6, 6, 6, 8, 3, -(2**40), 2]
    scores, expected = torch.zeros(2, 9, 6, 7)
    scores[1, 0, 5], scores[2, 4, 0], scores[3, :, 2] = math.nan, math.inf, -math.inf  # Off every path.
    for b, (rows, columns) in enumerate(zip(n, m, strict=True)):
        expected[b, :rows, : max(columns, 0)] = math.nan if b < 8 else 1
    assert_close(paths_of(scores, n, m), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_torch_runs_at_most_one_op_for_each_side_of_lengths(bodies_on_meta, dtype):
    scores = torch.empty(3, 800, 600, dtype=dtype, device="meta", requires_grad=True).mT
    strided, narrow = scores.new_empty(6, dtype=torch.int64)[::2], scores.new_empty(3, dtype=torch.int32)

    def ops(n, m):
        with trajops.use_backend("triton"), DeviceOps() as seen:
            trajops.monotonic_alignment(scores, x_lengths=n, y_lengths=m)
        return seen.names

    assert ops(None, None) == ops(*torch.empty(2, 3, dtype=torch.int64, device="meta")) == []
    assert len(ops([1, 2, 3], [4, 5, 6])) == len(ops(strided, narrow)) == 2


def launches():
    with trajops.use_backend("triton"):
        for shape in (32, 160, 800), (1, 1, 1), (3, 2**17, 2**20 + 1):
            scores = torch.empty(shape, device="meta")
            lengths = scores.new_empty(shape[0], dtype=torch.int64)
            trajops.monotonic_alignment(scores, x_lengths=lengths, y_lengths=lengths)
            trajops.monotonic_alignment(scores.bfloat16().mT)


@pytest.mark.slow
def test_a_call_is_one_launch_that_no_size_recompiles_and_none_spills():
    assert [(variant.launches, variant.spilled_bytes) for variant in build(launches)] == [(3, 0)] * 2
