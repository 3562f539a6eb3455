"""`linear_scan`."""

import torch
from torch import Tensor

from trajops._runtime.checks import check_bool, check_device, check_float_tensor, check_tensor, from_array
from trajops._runtime.dtypes import as_dtype, compute_dtype
from trajops._runtime.modes import needs_gradient
from trajops.episodes.episodes import Episodes, fitted
from trajops.episodes.layout import over_features, without_time
from trajops.rollout.scan.op import ScanJob, scan_op


def linear_scan(
    gates: Tensor, x: Tensor, episodes: Episodes, state: Tensor | None = None, *, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """A linear recurrence that begins anew in every episode. Returns `(h, state)`::

        h[t] = gates[t] * h[t - 1] + x[t]      and h[t] = x[t] at a start
        h[t] = gates[t] * h[t + 1] + x[t]      and h[t] = x[t] at a done, with `reverse`

    It is the core of minGRU, LRU, S5 and Mamba, and in reverse of every discounted sum. It takes real or
    complex numbers, and is differentiable in `gates`, `x` and `state`, to any order.

    The GPU kernel and the portable path multiply runs of gates together, in float64 if the device has it.
    They give NaN or inf if such a product overflows.

    Args:
        gates: shaped as `x`, or as one step's features if all steps share them.
        x: `[*episodes.shape, ...]`.
        episodes: the boundaries and the layout.
        state: h before step 0, or with `reverse` after step T-1: `x`'s shape less its time axis. Zero by
            default.
        reverse: run from step T-1 to step 0.

    Returns:
        h, shaped as `x`, and the state for the next window, or with `reverse` for the one before. That is
        zero in rows that meet a boundary there.

    >>> episodes = Episodes.from_dones([0, 1, 0], time_dim=0)
    >>> linear_scan(torch.tensor(0.5), torch.ones(3), episodes, torch.tensor(8.0))
    (tensor([5.0000, 3.5000, 1.0000]), tensor(1.))
    """
    gates, x, state = from_array(gates), from_array(x), from_array(state)
    episodes = fitted(episodes, "x", x)
    shape, axis = episodes.shape, episodes.time_dim
    features, rows = x.shape[len(shape) :], without_time(x.shape, axis)
    reverse = check_bool("reverse", reverse)
    if check_tensor("gates", gates).shape != x.shape and gates.shape != features:
        raise ValueError(
            f"gates must have x's shape {list(x.shape)}, or one step's, {list(features)}, "
            f"got shape {list(gates.shape)}"
        )
    if state is not None and check_tensor("state", state).shape != rows:
        raise ValueError(
            f"state must have x's shape less its time axis, {list(rows)}, got shape {list(state.shape)}"
        )
    dtype = x.dtype
    for name, tensor in ("x", x), ("gates", gates), ("state", state):
        if tensor is not None:
            if not tensor.is_complex():
                check_float_tensor(name, tensor)
            check_device(name, tensor, x.device, "x")
            dtype = torch.promote_types(dtype, tensor.dtype)
    if shape[axis] == 0:
        state = x.new_zeros(rows) if state is None else state
        return (gates * x).to(dtype), state.to(dtype, copy=True)

    wide = compute_dtype(dtype)
    if state is not None and needs_gradient(x, gates, state):  # The caller may overwrite what autograd saves.
        state = state.clone()
    job = ScanJob(
        x=as_dtype(wide, x),
        gates=as_dtype(wide, gates),
        cuts=episodes.dones if reverse else episodes.starts,
        state=None if state is None else as_dtype(wide, state),
        time_dim=axis,
        reverse=reverse,
    )
    h = as_dtype(dtype, scan_op(job))
    final, edge = h.select(axis, 0 if reverse else -1), episodes.first if reverse else episodes.last
    return h, final.clone() if edge is None else torch.where(over_features(edge, final), 0, final)
