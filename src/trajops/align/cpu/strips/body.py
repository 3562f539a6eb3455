"""From a job to the kernels."""

import math

import torch
from torch import Tensor

from trajops._runtime.cpu.launch import bytes_to_carve, launch
from trajops._runtime.memory import check_fits, empty, recycled, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.cells import SMALLEST_GAMMA
from trajops.align.cpu.job import COST_CODES, MODE_CODES, lengths_array
from trajops.align.cpu.strips.hard import align_hard
from trajops.align.cpu.strips.layout import (
    CHUNK,
    HEIGHT,
    MARGIN,
    StripOperands,
    StripScratch,
    workspace_bytes,
)
from trajops.align.cpu.strips.soft import align_soft
from trajops.align.op import (
    AlignJob,
    AlignResults,
    band_width,
    check_job,
    new_results,
    padded_sizes,
    settle_non_finite,
)
from trajops.align.paths import Scores, settle_scores

_HARD_NS, _SOFT_NS, _CHANNEL_NS = 0.3, 1.5, 0.02  # For a cell, roughly.
_SHARED_FROM = 4 * CHUNK  # Steps of a strip. A thread runs a chunk or two behind the one above.


def align(job: AlignJob) -> AlignResults:
    results = _run(job, new_results(job, empty), scores=False)
    if not math.isfinite(sum(results.values.tolist())):
        settle_non_finite(job, results)
    return results


def monotonic(given: Scores) -> Tensor:
    job = given.job()
    check_job(job)
    results = new_results(job, recycled)
    paths = settle_scores(job, _run(job, results, scores=True) if len(job.x) else results)
    return paths.to(given.scores.dtype)


def _run(job: AlignJob, results: AlignResults, *, scores: bool) -> AlignResults:
    batch, rows, columns = padded_sizes(job.x, job.y)
    channels, band = 0 if job.y is None else job.x.shape[2], band_width(job.band, rows, columns)
    if job.mode != "value":
        results.x_result.fill_(-1 if job.mode == "path" else 0)
        results.y_result.zero_()
    dtype = job.x.dtype
    x_lengths = lengths_array(job.x_lengths, batch, rows)
    y_lengths = lengths_array(job.y_lengths, batch, columns)
    problem = StripOperands(
        x=job.x,
        y=job.y,
        x_lengths=x_lengths,
        y_lengths=y_lengths,
        padded_rows=rows,
        padded_columns=columns,
        size=job.x.numel(),
        channels=channels,
        cost=COST_CODES[job.cost],
        gamma=max(job.gamma, SMALLEST_GAMMA),
        band=band,
        mode=MODE_CODES[job.mode],
        values=results.values,
        x_result=results.x_result.view(dtype) if job.mode == "path" else results.x_result,
        y_result=results.y_result,
        up_penalty=math.inf if job.pattern == "monotonic" else job.penalty,
        third_penalty=job.penalty,
        skips=job.pattern == "asymmetric",
        doubles=job.pattern == "symmetric2",
        scores=scores,
        open_begin=job.open_begin,
        open_end=job.open_end,
    )
    strips = -(-rows // HEIGHT)
    # No pair takes more steps. A band's diagonal covers the columns once, and its least width once more.
    steps = min(strips * (columns + 2 * HEIGHT), 2 * columns + strips * 2 * (band + HEIGHT + 1))
    microseconds = (
        batch * steps * HEIGHT * ((_SOFT_NS if job.gamma else _HARD_NS) + channels * _CHANNEL_NS) / 1000
    )
    threads, order = threads_for(microseconds), (-x_lengths * y_lengths).argsort(kind="stable")
    shares_strips = not job.gamma and batch < threads.size and steps >= strips * _SHARED_FROM
    sizes = _scratch_for(job, channels, steps, 1 if shares_strips else min(batch, threads.size))
    size = sizes.workspaces_at + threads.size * sizes.workspace_bytes
    check_fits("the working memory", size, torch.device("cpu"))
    memory = scratch(size)
    if job.gamma:
        launch(align_soft, problem, dtype, microseconds, threads, (order, sizes, memory))
    else:
        launch(align_hard, problem, dtype, microseconds, threads, (order, shares_strips, sizes, memory))
    return results


def _scratch_for(job: AlignJob, channels: int, steps: int, pairs: int) -> StripScratch:
    _, rows, columns = padded_sizes(job.x, job.y)
    strips, line = -(-rows // HEIGHT), -(-columns // HEIGHT) * HEIGHT + MARGIN
    backward, soft = job.mode != "value", job.gamma > 0
    gradient = channels * (job.mode == "gradient")
    widest = line if job.band is None else min(line, steps)
    buffers = (
        channels * line,
        gradient * (line if soft else 2 * HEIGHT),
        gradient * (rows if soft else 1),
        (3 if soft else 1) * line,
        strips,
        strips,
        backward * (2 * (steps + 2 * strips) if soft else steps // 2 + 1),
        backward * soft * 3 * HEIGHT * widest,
    )
    pair_bytes = bytes_to_carve(buffers, 8)
    return StripScratch(line, buffers, pair_bytes, pairs * pair_bytes, workspace_bytes(channels))
