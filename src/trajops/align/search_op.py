"""The ops that score a piece of a stream, with their portable bodies. All their floats are `wide_dtype`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.align.pairwise import pairwise_dtw
from trajops.align.series import cost_of

_WINDOW_ELEMENTS = 1 << 22


class Stretch(NamedTuple):
    """Finite queries [Q, N, D], and the frames [M, D] of a stream from `offset` on."""

    queries: Tensor
    stream: Tensor
    column: Tensor  # [Q, 2, N]: for each row, the best sum at the frame before, and where its path starts.
    offset: int
    cost: str
    penalty: float


class Ends(NamedTuple):
    values: Tensor  # [Q, M]: the value of the best match that ends at each frame.
    starts: Tensor  # [Q, M]
    column: Tensor


class SearchWindows(NamedTuple):
    """Gives [Q, M - N + 1]. A window that holds a NaN gets NaN or inf."""

    queries: Tensor
    stream: Tensor
    limits: Tensor  # [Q]: a value above it may come as inf.
    band: int | None
    normalize: bool
    cost: str


def normalized(windows: Tensor) -> Tensor:
    """[B, N, D] with mean 0 and deviation 1 along N, or all 0."""
    centred = windows - windows[:, :1]  # So that a constant channel is exactly 0.
    centred = centred - centred.mean(1, keepdim=True)
    deviation = centred.square().mean(1, keepdim=True).sqrt()
    return centred * torch.where(deviation > 0, 1 / deviation, 0)


def score_copied_windows(job: SearchWindows, penalty: float = 0.0, starts: Tensor | None = None) -> Tensor:
    """The values of every window, or of the windows at `starts`."""
    windows = job.stream.unfold(0, job.queries.shape[1], 1).mT
    size = max(_WINDOW_ELEMENTS // windows[0].numel(), 1)
    parts = windows.split(size) if starts is None else (windows[some] for some in starts.split(size))
    prepared = map(normalized, parts) if job.normalize else parts
    return torch.cat(
        [pairwise_dtw(job.queries, part, band=job.band, cost=job.cost, penalty=penalty) for part in prepared],
        1,
    )


def _match_by_rows(job: Stretch) -> Ends:
    """Place 0 of a row is the frame before the stretch."""
    queries, stream, column = job.queries, job.stream, job.column.clone()
    sums = queries.new_zeros(len(queries), len(stream) + 1)
    starts = sums + torch.arange(job.offset, job.offset + len(stream) + 1, device=stream.device)
    for row in range(queries.shape[1]):
        costs = cost_of(queries[:, row, None] - stream, job.cost).nan_to_num(math.inf, math.inf)
        up, diagonal = sums[:, 1:] + job.penalty, sums[:, :-1]
        sums, starts = up.minimum(diagonal), torch.where(up < diagonal, starts[:, 1:], starts[:, :-1])
        sums = torch.cat([column[:, 0, row, None], sums + costs], 1)
        starts = torch.cat([column[:, 1, row, None], starts], 1)
        # Runs of steps along the row, whose length doubles. Once none gains, no longer one can.
        costs, run = costs + job.penalty, 1
        while run <= len(stream) and (gains := (through := sums[:, :-run] + costs) < sums[:, run:]).any():
            sums[:, run:] = torch.where(gains, through, sums[:, run:])
            starts[:, run:] = torch.where(gains, starts[:, :-run], starts[:, run:])
            costs, run = costs[:, :-run] + costs[:, run:], 2 * run
        column[:, 0, row], column[:, 1, row] = sums[:, -1], starts[:, -1]
    return Ends(sums[:, 1:].contiguous(), starts[:, 1:].contiguous(), column)


match_ends = define_op(
    "match_ends",
    Stretch,
    results=Ends,
    bodies={
        "torch": _match_by_rows,
        "numba": "trajops.align.cpu.subsequence:match_ends",
        "triton": "trajops.align.gpu.subsequence:match_ends",
    },
    fake=lambda job: Ends._make(
        [
            *(job.stream.new_empty(len(job.queries), len(job.stream)) for _ in range(2)),
            torch.empty_like(job.column),
        ]
    ),
    on_host=torch.float64,
)
score_windows = define_op(
    "score_windows",
    SearchWindows,
    results=Tensor,
    bodies={"torch": score_copied_windows, "numba": "trajops.align.cpu.across.windows:score_windows"},
    fake=lambda job: job.stream.new_empty(len(job.queries), len(job.stream) - job.queries.shape[1] + 1),
    on_host=torch.float64,
)
