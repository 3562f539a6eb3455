"""The op's CPU body."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.cpu.arrays import as_array
from trajops._runtime.lending import lent
from trajops._runtime.memory import scratch
from trajops._runtime.threads import team_for
from trajops.align._numba.cells import SAFE_FLOAT32_COST, SMALLEST_GAMMA
from trajops.align._numba.groups import align_groups
from trajops.align._numba.layout import COST_CODES, WANT_CODES, lengths_array
from trajops.align._numba.plan import plan_full, plan_ragged
from trajops.align._op import check_call, new_results, padded_sizes, settle_non_finite
from trajops.align._series import Series

_FLOAT32_GAMMAS = 1e-20, 1e20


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
            again &= x.nan_to_num(0, 0, 0).abs().amax((1, 2)) > SAFE_FLOAT32_COST * gamma
        if again.any():
            chosen = [None if tensor is None else tensor[again] for tensor in tensors]
            for result, better in zip(results, _in_float64(chosen, settings), strict=True):
                result[again] = better
    return results


def _lent_result(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return lent(size, dtype)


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
    if not batch:
        return new_results(x, y, want)
    work = rows, columns, 0 if y is None else x.shape[2], x.itemsize, band, WANT_CODES[want]
    team = team_for(math.inf)
    if x_lengths is None and y_lengths is None:
        plan = plan_full(batch, work, team)
    else:
        plan = plan_ragged(
            lengths_array(x_lengths, batch, rows), lengths_array(y_lengths, batch, columns), work, team
        )

    results = values, x_result, y_result = new_results(
        x, y, want, _lent_result if plan.large else torch.empty
    )
    if want == "path":
        x_result.fill_(-1)
    elif want == "alignment":
        x_result.zero_()
    first = as_array(x)
    align_groups(
        *plan.arguments,
        scratch(plan.scratch_bytes),
        first,
        first if y is None else as_array(y),
        COST_CODES[cost],
        gamma and max(gamma, SMALLEST_GAMMA),
        (
            values.data_ptr(),
            values.nbytes,
            x_result.data_ptr(),
            x_result.nbytes,
            y_result.data_ptr(),
            y_result.nbytes,
        ),
    )
    return results
