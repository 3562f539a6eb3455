"""The op's CPU body."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.cpu.arrays import as_array
from trajops._runtime.memory import check_fits, scratch
from trajops._runtime.recycling import recycled
from trajops._runtime.threads import ALONE, team_for
from trajops.align._numba.cells import SMALLEST_GAMMA
from trajops.align._numba.groups import align_groups
from trajops.align._numba.layout import COST_CODES, WANT_CODES, lengths_array
from trajops.align._numba.plan import plan_full, plan_ragged
from trajops.align._op import check_call, new_results, padded_sizes, settle_non_finite
from trajops.align._series import Series

_FLOAT32_GAMMAS = 1e-20, 1e20
_RECYCLED_FROM = 1 << 20


def align(
    x: Tensor,
    y: Tensor | None,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    cost: str,
    gamma: float,
    band: int,
    want: str,
) -> tuple[Tensor, Tensor, Tensor]:
    check_call(x, y, x_lengths, y_lengths, want)
    tensors, settings = (x, y, x_lengths, y_lengths), (cost, gamma, band, want)
    narrow = x.dtype == torch.float32
    if narrow and (want == "path" or not (gamma == 0 or _FLOAT32_GAMMAS[0] < gamma < _FLOAT32_GAMMAS[1])):
        return _in_float64(tensors, settings)
    results = _run_kernel(*tensors, *settings)
    if math.isfinite(sum(results[0].tolist())):
        return results
    if y is not None:  # To the kernel, a NaN frame is a row or a column that no path can cross.
        for series in (Series(x, x_lengths), Series(y, y_lengths)):
            results[0].masked_fill_(series.zero_padded().isnan().any((1, 2)), math.nan)
    settle_non_finite(results, x_lengths, y_lengths, want)
    if narrow and gamma > 0:
        # Costs over gamma may have overflowed. Given costs are seldom that large: they just leave no path.
        again = results[0].isinf()
        if y is None:
            again &= x.nan_to_num(0, 0, 0).abs().amax((1, 2)) > 1e25 * gamma
        if again.any():
            chosen = [None if tensor is None else tensor[again] for tensor in tensors]
            for result, better in zip(results, _in_float64(chosen, settings), strict=True):
                result[again] = better
    return results


def _recycled_result(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return recycled(size, dtype, smallest=_RECYCLED_FROM)


def _in_float64(
    tensors: Sequence[Any], settings: tuple[str, float, int, str]
) -> tuple[Tensor, Tensor, Tensor]:
    x, y, x_lengths, y_lengths = tensors
    values, x_result, y_result = align(
        x.double(), None if y is None else y.double(), x_lengths, y_lengths, *settings
    )
    return values, x_result.float() if x_result.is_floating_point() else x_result, y_result.float()


def _run_kernel(
    x: Tensor,
    y: Tensor | None,
    x_lengths: Tensor | None,
    y_lengths: Tensor | None,
    cost: str,
    gamma: float,
    band: int,
    want: str,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, rows, columns = padded_sizes(x, y)
    channels = 0 if y is None else x.shape[2]
    elements = batch * (rows * columns if want == "alignment" else max(rows, columns) * channels)
    empty = _recycled_result if elements * x.itemsize >= _RECYCLED_FROM else torch.empty
    results = values, x_result, y_result = new_results(x, y, want, empty)
    if not batch:
        return results
    work = channels, x.itemsize, band, WANT_CODES[want], team_for(math.inf)[1]
    if x_lengths is None and y_lengths is None:
        plan = plan_full(batch, rows, columns, *work)
    else:
        plan = plan_ragged(
            lengths_array(x_lengths, batch, rows), lengths_array(y_lengths, batch, columns), *work
        )
    team = team_for(plan.microseconds)
    takers = 1 if plan.shared else min(plan.groups, team[1])
    check_fits("the working memory", takers * plan.group_bytes, x.device)

    first = as_array(x)
    if want == "path":
        x_result.fill_(-1)
    elif want == "alignment":
        x_result.zero_()
    align_groups(
        *((ALONE, team) if plan.shared else (team, ALONE)),
        plan.geometry,
        plan.order,
        scratch(takers * plan.group_bytes).reshape(takers, -1),
        first,
        first if y is None else as_array(y),
        plan.x_lengths,
        plan.y_lengths,
        (rows, columns, channels),
        COST_CODES[cost],
        gamma and max(gamma, SMALLEST_GAMMA),
        band,
        WANT_CODES[want],
        (values.data_ptr(), x_result.data_ptr(), y_result.data_ptr()),
        (values.nbytes, x_result.nbytes, y_result.nbytes),
    )
    return results
