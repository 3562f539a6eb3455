"""The op's CPU body. Best paths and steps other than the plain ones have kernels of their own."""

import math

import torch

from trajops._runtime.cpu.launch import launch
from trajops._runtime.memory import empty, scratch
from trajops._runtime.threads import threads_for
from trajops.align.cpu.cells import SAFE_FLOAT32_COST, SMALLEST_GAMMA
from trajops.align.cpu.groups.kernel import align_groups
from trajops.align.cpu.groups.layout import GroupOperands
from trajops.align.cpu.groups.plan import Call, GroupPlan, plan_full, plan_ragged
from trajops.align.cpu.job import COST_CODES, MODE_CODES, lengths_array
from trajops.align.cpu.strips import body as strips
from trajops.align.op import (
    AlignJob,
    AlignResults,
    band_width,
    check_job,
    is_plain,
    new_results,
    padded_sizes,
    settle_non_finite,
)
from trajops.align.series import Series

_LEAST_FLOAT32_GAMMA, _MOST_FLOAT32_GAMMA = 1e-20, 1e20


def align(job: AlignJob) -> AlignResults:
    check_job(job)
    x, y, gamma = job.x, job.y, job.gamma
    if not len(x):
        return new_results(job)
    if not is_plain(job) or (not gamma and (job.mode != "value" or y is None)):
        return strips.align(job)
    narrow = x.dtype == torch.float32
    if narrow and gamma and not _LEAST_FLOAT32_GAMMA < gamma < _MOST_FLOAT32_GAMMA:
        return _in_float64(job)
    results = run_kernel(job, _plan_for(job))
    if math.isfinite(sum(results.values.tolist())):
        return results
    if y is not None:  # To the kernel, a NaN frame is a row or a column that no path can cross.
        for series in (Series(x, job.x_lengths), Series(y, job.y_lengths)):
            results.values.masked_fill_(series.zero_padded().isnan().any((1, 2)), math.nan)
    settle_non_finite(job, results)
    if narrow:
        # Costs, or costs over gamma, may have overflowed. Given ones seldom do: they just leave no path.
        again = results.values.isinf()
        if y is None:
            again &= x.nan_to_num(0, 0, 0).abs().amax((1, 2)) > SAFE_FLOAT32_COST * gamma
        if again.any():
            chosen = AlignJob._make(
                field[again] if isinstance(field, torch.Tensor) else field for field in job
            )
            for result, better in zip(results, _in_float64(chosen), strict=True):
                result[again] = better
    return results


def _in_float64(job: AlignJob) -> AlignResults:
    wide = job._replace(x=job.x.double(), y=None if job.y is None else job.y.double())
    values, x_result, y_result = align(wide)
    return AlignResults(values, x_result.float(), y_result.float())


def _plan_for(job: AlignJob) -> GroupPlan:
    batch, rows, columns = padded_sizes(job.x, job.y)
    call = Call(
        channels=0 if job.y is None else job.x.shape[2],
        itemsize=job.x.itemsize,
        band=band_width(job.band, rows, columns),
        mode=MODE_CODES[job.mode],
        workers=threads_for(math.inf).size,
    )
    if job.x_lengths is None and job.y_lengths is None:
        return plan_full(call, batch, rows, columns)
    x_lengths = lengths_array(job.x_lengths, batch, rows)
    y_lengths = lengths_array(job.y_lengths, batch, columns)
    return plan_ragged(call, x_lengths, y_lengths)


def run_kernel(job: AlignJob, plan: GroupPlan) -> AlignResults:
    _, rows, columns = padded_sizes(job.x, job.y)
    results, dtype = new_results(job, empty), job.x.dtype
    if job.mode == "alignment":
        results.x_result.zero_()
    given, in_panels = job.y is None, plan.groups.geometry.in_panels
    problem = GroupOperands(
        x=job.x,
        y=job.y,
        x_lengths=plan.x_lengths,
        y_lengths=plan.y_lengths,
        padded_rows=rows,
        padded_columns=columns,
        channels=plan.call.channels,
        cost=COST_CODES[job.cost],
        gamma=max(job.gamma, SMALLEST_GAMMA) if job.gamma else 0.0,
        band=plan.call.band,
        mode=plan.call.mode,
        values=results.values,
        x_result=results.x_result,
        y_result=results.y_result,
        given=given or None,
        packed=not (given or in_panels) or None,
        panels=in_panels or None,
    )
    launch(
        align_groups,
        problem,
        dtype,
        plan.microseconds,
        plan.threads,
        (plan.groups, scratch(plan.scratch_bytes)),
    )
    return results
