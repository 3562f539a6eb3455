"""The alignment cases. A plain version is a Python loop around one compiled step.

Those that choose a path or a neighbour get whole numbers, so that rounding cannot break a tie.
"""

from functools import partial

import torch
from torch.nn.functional import pad

import trajops
from benchmarks.bench_align import matmul_cost
from benchmarks.gpu.work import Case, Work, size, with_gradients

FAR = 1e30  # inf would give NaN gradients.


def smallest(options, soft):
    return -(-options).logsumexp(0) if soft else options.amin(0)


def shifted(sums, places=1):
    return pad(sums, (places, 0), value=FAR)[:, :-places]


def by_diagonals(compile, soft, steps="symmetric1", penalty=0.0):
    """Soft sums are float64, as trajops's are: float32 loses the gradient of a long series."""

    @compile
    def step(costs, last, before):
        across = shifted(before) + costs if steps == "symmetric2" else shifted(before)
        return costs + smallest(torch.stack([across, shifted(last) + penalty, last + penalty]), soft)

    def values(costs):
        batch, rows, columns = costs.shape
        skewed = pad(costs, (0, rows), value=FAR).flatten(1)[:, :-rows].view(batch, rows, rows + columns - 1)
        first, *others = skewed.permute(2, 0, 1).contiguous().unbind()
        last = first.double() if soft else first
        before = 0 * last + FAR
        for diagonal in others:
            last, before = step(diagonal, last, before), last
        return last[:, -1].to(costs.dtype)

    return values


def by_rows(compile, soft, **_):
    """Asymmetric steps, with both ends open."""

    @compile
    def step(costs, last):
        return costs + smallest(torch.stack([shifted(last), last, shifted(last, 2)]), soft)

    def values(costs):
        first, *others = costs.transpose(0, 1).contiguous().unbind()
        last = first.double() if soft else first
        for row in others:
            last = step(row, last)
        return smallest(last.T, soft).to(costs.dtype)

    return values


def whole(device, *shape):
    return (2 * torch.randn(shape, device=device)).round()


def soft_dtw(batch, length, channels, device, _, sweep=by_diagonals, **options):
    shape = size(device, (batch, length, channels), (1, 3, 2))

    def plain(compile):
        values = sweep(compile, soft=True, **options)
        return lambda *series: with_gradients(lambda x, y: values(matmul_cost(x, y)), series)

    return Work(
        lambda: [torch.randn(shape, device=device) for _ in "xy"],
        lambda *series: with_gradients(partial(trajops.soft_dtw, **options), series),
        plain,
    )


def ragged(device, _):
    batch, length, _ = shape = size(device, (32, 512, 16), (2, 3, 2))

    def ours(x, y, n, m):
        return with_gradients(partial(trajops.soft_dtw, x_lengths=n, y_lengths=m), [x, y])

    return Work(
        lambda: [
            *torch.randn(2, *shape, device=device),
            *1 + torch.randint(length, (2, batch), device=device),
        ],
        ours,
    )


def from_cost(device, _):
    shape = size(device, (32, 512, 512), (1, 3, 3))
    return Work(
        lambda: [torch.rand(shape, device=device)],
        lambda *costs: with_gradients(trajops.soft_dtw_from_cost, costs),
        lambda compile: partial(
            lambda values, *costs: with_gradients(values, costs), by_diagonals(compile, True)
        ),
    )


def on_a_pair(function, device, _):
    shape = size(device, (32, 256, 16), (1, 3, 2))
    return Work(lambda: [whole(device, *shape) for _ in "xy"], function)


def dtw(device, _):
    def plain(compile):
        values = by_diagonals(compile, soft=False)
        return lambda x, y: [values(matmul_cost(x, y))]

    shape = size(device, (32, 512, 16), (1, 3, 2))
    return Work(lambda: [whole(device, *shape) for _ in "xy"], lambda x, y: [trajops.dtw(x, y)], plain)


def all_pairs(compile):
    values = by_diagonals(compile, soft=False)

    def matrix(x, y):
        costs = matmul_cost(x.repeat_interleave(len(y), 0), y.repeat(len(x), 1, 1))
        return values(costs).view(len(x), len(y))

    return matrix


def pairwise(device, _):
    def plain(compile):
        matrix = all_pairs(compile)
        return lambda x, y: [matrix(x, y)]

    p, q, length = size(device, (100, 100, 100), (1, 2, 3))
    return Work(
        lambda: [whole(device, p, length, 2), whole(device, q, length, 2)],
        lambda x, y: [trajops.pairwise_dtw(x, y)],
        plain,
    )


def nearest(device, _):
    def plain(compile):
        matrix = all_pairs(compile)
        return lambda x, y: [part[:, :k] for part in matrix(x, y).sort(stable=True)]

    p, q, length, k = size(device, (16, 1500, 64, 5), (1, 2, 3, 1))
    return Work(
        lambda: [whole(device, p, length, 2), whole(device, q, length, 2)],
        lambda x, y: list(trajops.nearest_dtw(x, y, k=k)),
        plain,
    )


def averages(function, device, _):
    """Averages are not whole numbers, but their paths are found in float64."""
    shape = size(device, (64, 128, 2), (2, 3, 2))
    return Work(lambda: [torch.randn(shape, device=device)], function)


def search(fixed_length, device, _):
    def plain(compile):
        matrix = all_pairs(compile)

        def best(queries, stream):
            values, starts = matrix(queries, stream.unfold(0, length, 1).mT).min(1, keepdim=True)
            return [values, starts, starts + length]

        return best

    count, length, frames = size(device, (4, 32, 25_000 if fixed_length else 250_000), (1, 3, 4))
    return Work(
        lambda: [whole(device, count, length, 2), whole(device, frames, 2)],
        lambda queries, stream: list(trajops.dtw_search(queries, stream, fixed_length=fixed_length)),
        plain if fixed_length else None,
    )


def monotonic(device, _):
    def plain(compile):
        @compile
        def onward(costs, last):
            return costs + torch.minimum(shifted(last), last), shifted(last) < last

        @compile
        def back(row, came_down):
            return row - came_down.gather(1, row).long()

        def alignment(scores):
            first, *others = (-scores).permute(2, 0, 1).contiguous().unbind()
            last, moves = pad(first[:, :1], (0, first.shape[1] - 1), value=FAR), []
            for column in others:
                last, came_down = onward(column, last)
                moves.append(came_down)
            rows = [torch.full((len(scores), 1), scores.shape[1] - 1, device=device)]
            for came_down in reversed(moves):
                rows.append(back(rows[-1], came_down))
            return [torch.zeros_like(scores).scatter_(1, torch.stack(rows[::-1], 2), 1)]

        return alignment

    shape = size(device, (32, 200, 800), (1, 3, 5))
    return Work(lambda: [whole(device, *shape)], lambda scores: [trajops.monotonic_alignment(scores)], plain)


CASES = [
    Case(
        "soft_dtw.n512",
        "B 32, N 512, D 64, with gradients",
        partial(soft_dtw, 32, 512, 64),
        {"call": 2e-3, "peak": 64e6},
    ),
    Case(
        "soft_dtw.n4096", "B 1, N 4,096, D 16, with gradients", partial(soft_dtw, 1, 4096, 16), {"call": 5e-3}
    ),
    Case("soft_dtw.n100", "B 128, N 100, D 2, with gradients", partial(soft_dtw, 128, 100, 2)),
    Case(
        "soft_dtw.symmetric2",
        "B 32, N 256, D 16, a penalty, with gradients",
        partial(soft_dtw, 32, 256, 16, steps="symmetric2", penalty=0.5),
    ),
    Case(
        "soft_dtw.open",
        "B 32, N 256, D 16, asymmetric, with gradients",
        partial(soft_dtw, 32, 256, 16, sweep=by_rows, steps="asymmetric", open_begin=True, open_end=True),
    ),
    Case("soft_dtw.ragged", "B 32, N up to 512, D 16, with gradients", ragged, compiled=False),
    Case("soft_dtw_from_cost", "B 32, 512 x 512, with gradients", from_cost),
    Case(
        "soft_alignment",
        "B 32, N 256, D 16",
        partial(on_a_pair, lambda x, y: [trajops.soft_alignment(x, y, gamma=10)]),
        compiled=False,
    ),
    Case("dtw", "B 32, N 512, D 16", dtw),
    Case("dtw_path", "B 32, N 256, D 16", partial(on_a_pair, trajops.dtw_path), compiled=False, on_host=True),
    Case("monotonic_alignment", "B 32, 200 x 800", monotonic),
    Case("pairwise_dtw", "100 x 100 series, N 100, D 2", pairwise),
    Case("nearest_dtw", "5 of 1,500 for 16 series, N 64, D 2", nearest),
    Case(
        "barycenter",
        "64 series, N 128, D 2, 3 iterations",
        partial(averages, lambda x: [trajops.barycenter(x, init=x[0], max_iter=3, tol=0)]),
        compiled=False,
        on_host=True,
    ),
    Case(
        "dtw_kmeans",
        "2 of 64 series, N 128, D 2, 1 iteration",
        partial(averages, lambda x: list(trajops.dtw_kmeans(x, 2, init=x[:2], max_iter=1))),
        compiled=False,
        on_host=True,
    ),
    Case("dtw_search.fixed", "4 queries of 32 in 25,000 frames", partial(search, True), on_host=True),
    Case(
        "dtw_search.any",
        "4 queries of 32 in 250,000 frames",
        partial(search, False),
        compiled=False,
        on_host=True,
    ),
]
