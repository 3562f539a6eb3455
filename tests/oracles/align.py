"""Soft-DTW and DTW from their definitions, one float64 cell at a time."""

import math
from fractions import Fraction
from itertools import pairwise

import numpy as np


def kept(i, j, n, m, band):
    if band is None or min(n, m) == 1:
        return True
    (k, shorter), (other, longer) = sorted([(i, n), (j, m)], key=lambda side: side[1])
    slope = Fraction(longer - 1, shorter - 1)
    return abs(other - k * slope) <= max(band, slope / 2)


def cost_and_slopes(a, b, cost):
    """The cost of two frames, and its gradients in each."""
    if cost == "cosine":
        norms = np.linalg.norm(a), np.linalg.norm(b)
        if 0 in norms:
            return 1.0, 0 * a, 0 * b
        u, v = a / norms[0], b / norms[1]
        return 1 - u @ v, (u * (u @ v) - v) / norms[0], (v * (u @ v) - u) / norms[1]
    difference = a - b
    if cost == "sqeuclidean":
        value, slope = difference @ difference, 2 * difference
    elif cost == "manhattan":
        value, slope = np.abs(difference).sum(), np.sign(difference)
    else:
        value = math.sqrt(difference @ difference)
        slope = difference / value if value else difference
    return value, slope, -slope


def from_costs(costs, gamma, band=None):
    """The value and the alignment. At gamma 0, ties go diagonal, up, left."""
    n, m = costs.shape
    total, shares = {(-1, -1): 0.0}, {}
    for i in range(n):
        for j in range(m):
            sources = [cell for cell in ((i - 1, j - 1), (i - 1, j), (i, j - 1)) if cell in total]
            if not sources or costs[i, j] == math.inf or not kept(i, j, n, m, band):
                continue
            best = min(sources, key=total.get)
            weights = {c: math.exp((total[best] - total[c]) / gamma) for c in sources} if gamma else {best: 1}
            shares[i, j] = {cell: weight / sum(weights.values()) for cell, weight in weights.items()}
            total[i, j] = costs[i, j] + total[best] - gamma * math.log(sum(weights.values()))
    alignment = np.zeros((n + 1, m + 1))  # Index -1 is the cell before the first.
    alignment[n - 1, m - 1] = (n - 1, m - 1) in total
    for cell in reversed(shares):
        for source, share in shares[cell].items():
            alignment[source] += alignment[cell] * share
    return total.get((n - 1, m - 1), math.inf), alignment[:n, :m]


def from_series(x, y, gamma, band=None, cost="sqeuclidean"):
    """The value, the alignment, and the gradients in x and in y."""
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    cells = [[cost_and_slopes(a, b, cost) for b in y] for a in x]
    costs, x_slopes, y_slopes = (np.array([[cell[k] for cell in row] for row in cells]) for k in range(3))
    value, alignment = from_costs(costs, gamma, band)
    return (
        value,
        alignment,
        np.einsum("ij,ijd->id", alignment, x_slopes),
        np.einsum("ij,ijd->jd", alignment, y_slopes),
    )


def all_paths(n, m):
    """Every path from (0, 0) to (n - 1, m - 1)."""
    if n < 1 or m < 1:
        return []
    if n == m == 1:
        return [[(0, 0)]]
    return [[*path, (n - 1, m - 1)] for a, b in ((1, 1), (1, 0), (0, 1)) for path in all_paths(n - a, m - b)]


MOVES = {
    "symmetric1": [(1, 1), (1, 0), (0, 1)],
    "symmetric2": [(1, 1), (1, 0), (0, 1)],
    "asymmetric": [(1, 1), (1, 0), (1, 2)],
    "monotonic": [(1, 1), (0, 1)],
}


def paths_under(n, m, steps="symmetric1", band=None, open_begin=False, open_end=False):
    """Every allowed path, in the order in which they win ties."""

    def to(i, j):
        if i < 0 or j < 0 or not kept(i, j, n, m, band):
            return []
        begun = [[]] if i == 0 and (open_begin or j == 0) else []
        return [[*path, (i, j)] for path in begun + [p for a, b in MOVES[steps] for p in to(i - a, j - b)]]

    return [path for j in (range(m) if open_end else [m - 1]) for path in to(n - 1, j)]


def counts_of(path, shape, steps):
    """How often each cell's cost counts, and the number of steps that are not diagonal."""
    counts, others = np.zeros(shape), 0
    counts[path[0]] = 1
    for before, (i, j) in pairwise(path):
        diagonal = before == (i - 1, j - 1)
        counts[i, j] = 2 if diagonal and steps == "symmetric2" else 1
        others += not diagonal
    return counts, others


def with_steps(costs, gamma, band=None, steps="symmetric1", penalty=0, open_begin=False, open_end=False):
    """The value, the alignment and the gradient in the costs, by the recurrence."""
    (n, m), total, shares = costs.shape, {}, {}

    def soft_minimum(options):
        best = min(options, key=options.get)
        weights = (
            {c: math.exp((options[best] - v) / gamma) for c, v in options.items()} if gamma else {best: 1}
        )
        mass = sum(weights.values())
        return options[best] - gamma * math.log(mass), {c: weight / mass for c, weight in weights.items()}

    for i, j in np.ndindex(n, m):
        options = {None: 0.0} if i == 0 and (open_begin or j == 0) else {}
        for a, b in MOVES[steps]:
            if (i - a, j - b) in total:
                extra = penalty if (a, b) != (1, 1) else costs[i, j] if steps == "symmetric2" else 0
                options[i - a, j - b] = total[i - a, j - b] + extra
        if options and costs[i, j] < math.inf and kept(i, j, n, m, band):
            lowest, shares[i, j] = soft_minimum(options)
            total[i, j] = lowest + costs[i, j]
    ends = {(i, j): value for (i, j), value in total.items() if i == n - 1 and (open_end or j == m - 1)}
    alignment, twice = np.zeros((n, m)), np.zeros((n, m))
    value, end_shares = soft_minimum(ends) if ends else (math.inf, {})
    for cell, share in end_shares.items():
        alignment[cell] = share
    for i, j in reversed(shares):
        for source, share in shares[i, j].items():
            if source is not None:
                alignment[source] += alignment[i, j] * share
        twice[i, j] = alignment[i, j] * shares[i, j].get((i - 1, j - 1), 0) * (steps == "symmetric2")
    return value, alignment, alignment + twice


def cost_matrix(x, y, cost="sqeuclidean"):
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    return np.array([[cost_and_slopes(a, b, cost)[0] for b in y] for a in x])


def normal(series):
    """With exact means and variances."""
    result = np.zeros(series.shape)
    for channel, values in enumerate(series.T):
        exact = [Fraction(float(value)) for value in values]
        centred = [value - sum(exact) / len(exact) for value in exact]
        if deviation := math.sqrt(sum(value**2 for value in centred) / len(exact)):
            result[:, channel] = [float(value) / deviation for value in centred]
    return result


def every_match(query, stream, fixed_length=False, band=None, normalize=False, cost="sqeuclidean", penalty=0):
    """`[start, end]`: the DTW of the query with `stream[start:end]`, or inf if that can be no match."""
    n, m, prepare = len(query), len(stream), normal if normalize else np.asarray
    values = np.full((m + 1, m + 1), math.inf)
    if fixed_length:
        for start in range(m - n + 1):
            if np.isfinite(window := stream[start : start + n]).all():
                costs = cost_matrix(prepare(query), prepare(window), cost)
                values[start, start + n] = with_steps(costs, 0, band, penalty=penalty)[0]
        return values
    np.fill_diagonal(values, 0)  # The recurrence of `dtw`, for all starts at once.
    for costs in np.nan_to_num(cost_matrix(query, stream, cost), nan=math.inf, posinf=math.inf):
        above, values = values, np.full_like(values, math.inf)
        for end in range(1, m + 1):
            sideways = np.minimum(above[:end, end], values[:end, end - 1]) + penalty
            values[:end, end] = costs[end - 1] + np.minimum(above[:end, end - 1], sideways)
    return values


def check_search(found, query, stream, **options):
    """Each of `found`, (value, start, end), must be the best match that those before it leave.

    Of equal matches it must be one with the earliest end.
    """
    values = every_match(query, stream, **options)
    for value, start, end in found:
        if (best := values.min()) == math.inf:
            assert (value, start, end) == (math.inf, -1, -1)
            continue
        assert end == values.min(0).argmin()
        np.testing.assert_allclose([value, values[start, end]], best, rtol=1e-9, atol=1e-12)
        values[:end, start + 1 :] = math.inf


def monotonic(scores):
    """The best path's cells as 0 and 1, or None. Read from the end, a tie stays in its row."""
    n, m = scores.shape
    total = np.full((n + 1, m + 1), -math.inf)  # Index -1 lies before the first.
    total[-1, -1] = 0
    for j, i in np.ndindex(m, n):
        total[i, j] = scores[i, j] + max(total[i, j - 1], total[i - 1, j - 1])
    if total[n - 1, m - 1] == -math.inf:
        return None
    path, i = np.zeros((n, m)), n - 1
    for j in reversed(range(m)):
        path[i, j] = 1
        i -= total[i - 1, j - 1] > total[i, j - 1]
    return path
