import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trajops
from tests.oracles import align as oracle


def test_known_values(every_backend, device):
    scores = torch.tensor(
        [[[1.0, 3, 0, 0], [9, 1, 2, 1]]], device=device, dtype=torch.half, requires_grad=True
    )
    path = trajops.monotonic_alignment(scores)
    assert (path.tolist(), path.dtype, path.requires_grad) == (
        [[[1, 1, 0, 0], [0, 0, 1, 1]]],
        torch.half,
        False,
    )
    assert trajops.monotonic_alignment(scores * 0).tolist() == [[[1, 0, 0, 0], [0, 1, 1, 1]]]
    assert trajops.monotonic_alignment(scores[:0]).shape == (0, 2, 4)


@pytest.mark.contract
@given(
    sizes=st.lists(
        st.tuples(st.integers(1, 40), st.integers(0, 9) | st.integers(100, 140)), min_size=1, max_size=3
    ),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_the_path_and_its_ties(sizes, dtype, backend):
    torch.manual_seed(0)
    n, m = [rows for rows, _ in sizes], [rows + spare for rows, spare in sizes]
    scores, expected = (
        torch.full((len(n), max(n), max(m)), math.nan, dtype=dtype),
        np.zeros((len(n), max(n), max(m))),
    )
    for b, (rows, columns) in enumerate(zip(n, m, strict=True)):
        scores[b, :rows, :columns] = torch.randint(-2, 3, (rows, columns))
        expected[b, :rows, :columns] = oracle.monotonic(scores[b, :rows, :columns].numpy())
    np.testing.assert_array_equal(trajops.monotonic_alignment(scores, x_lengths=n, y_lengths=m), expected)


def test_pairs_with_no_path_or_a_nan(backend):
    scores = torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match="pair 1 is 3 x 2, and each row needs a column"):
        trajops.monotonic_alignment(scores, y_lengths=[4, 2])
    scores[1, :, 1] = -math.inf
    with pytest.raises(ValueError, match="pair 1 is 3 x 4, and every path crosses -inf"):
        trajops.monotonic_alignment(scores)
    scores[1, 0, 2] = math.nan
    path = trajops.monotonic_alignment(scores, y_lengths=[4, 3])
    assert (path[0].sum(), path[1].isnan().sum(0).tolist()) == (4, [3, 3, 3, 0])
