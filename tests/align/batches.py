"""Ragged batches for the tests, and their comparison with the oracle."""

import math

import numpy as np
import torch

import trajops
from tests.oracles import align as oracle

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}


def ragged(lengths, channels, dtype=torch.float32, device="cpu"):
    """Random series, padded with NaN."""
    frames = torch.randn(len(lengths), max(lengths), channels, dtype=dtype)
    for series, length in zip(frames, lengths, strict=True):
        series[length:] = math.nan
    return frames.to(device).requires_grad_()


def series(*values, device="cpu", dtype=torch.float32):
    """A batch of one series of one channel."""
    return torch.tensor(values, dtype=dtype, device=device).view(1, -1, 1).requires_grad_()


def assert_near(actual, expected, tolerance):
    np.testing.assert_allclose(actual.numpy(force=True), expected, rtol=tolerance, atol=tolerance)


def assert_search_is_exact(queries, stream, k, **options):
    found = trajops.dtw_search(queries, stream, k=k, **options)
    queries, stream = (torch.as_tensor(given).numpy(force=True) for given in (queries, stream))
    for query, *parts in zip(queries, *(part.tolist() for part in found), strict=True):
        oracle.check_search(zip(*parts, strict=True), query, stream, **options)
    return found


def assert_matches_oracle(n, m, channels, gamma, band, cost, dtype=torch.float32, device="cpu"):
    """Values, gradients, and the alignment or the path, of a random batch with lengths `n` and `m`."""
    x, y, tolerance = ragged(n, channels, dtype, device), ragged(m, channels, dtype, device), TOLERANCE[dtype]
    options = {"band": band, "cost": cost, "x_lengths": n, "y_lengths": m}
    if gamma:
        values = trajops.soft_dtw(x, y, gamma=gamma, **options)
        alignments = trajops.soft_alignment(x, y, gamma=gamma, **options)
    else:
        values, alignments = trajops.dtw(x, y, **options), x.new_zeros(len(n), max(n), max(m))
        for alignment, path in zip(alignments, trajops.dtw_path(x, y, **options), strict=True):
            alignment[path[:, 0], path[:, 1]] = 1
    upstream = torch.rand_like(values) + 0.5
    x_gradients, y_gradients = torch.autograd.grad(values, (x, y), upstream)
    assert values.dtype == alignments.dtype == dtype
    for b, (rows, columns) in enumerate(zip(n, m, strict=True)):
        value, alignment, x_gradient, y_gradient = oracle.from_series(
            x[b, :rows].numpy(force=True), y[b, :columns].numpy(force=True), gamma, band, cost
        )
        assert_near(values[b], value, tolerance / 10)
        assert_near(alignments[b, :rows, :columns], alignment, tolerance)
        assert_near(x_gradients[b, :rows] / upstream[b], x_gradient, tolerance)
        assert_near(y_gradients[b, :columns] / upstream[b], y_gradient, tolerance)
        for padding in (
            x_gradients[b, rows:],
            y_gradients[b, columns:],
            alignments[b, rows:],
            alignments[b, :, columns:],
        ):
            assert not padding.any()
