"""The one backward scan behind `gae` and `vtrace`, and its portable body.

    following[t] = values[t + 1] inside an episode; at its end 0, or final_values[t] after a time limit
    error[t]     = rewards[t] + gamma * following[t] - values[t]
    later[t]     = gain[t + 1] inside an episode, and 0 at its end
    gain[t]      = rho[t] * error[t] + gamma * lam * c[t] * later[t]
    target[t]    = values[t] + gain[t]

GAE has rho = c = 1, and its advantage is the gain. V-trace clips exp(log_ratios) to get rho and c, and its
advantage is rho[t] * (error[t] + gamma * lam * later[t]). A factor of 0 on later[t] keeps even a NaN out of
gain[t].

An episode ends at a done or at a terminated step, which is not a done if an extra step follows it. An extra
step has no error and no gain, and its own value follows it. So a time limit before it needs no case of its
own.

GAE may have a mask. A false step takes following[t] as its value and later[t] as its gain, and so hands both
on unchanged. Its results are 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import at_this_size
from trajops._runtime.ops import define_op
from trajops._runtime.vmap import mapped_first
from trajops.episodes.layout import dones_from, over_features


class ReturnsJob(NamedTuple):
    rewards: Tensor
    values: Tensor
    last_value: Tensor
    log_ratios: Tensor | None  # None for GAE, which ignores the clips.
    terminated: Tensor | None  # Bool, and shaped as the flags, as are `extra` and `mask`.
    extra: Tensor | None  # It comes with `terminated`, and so does `final_values`.
    final_values: Tensor | None
    mask: Tensor | None
    flags: Tensor  # This and the next two are the episodes' `Marks`.
    are_dones: bool
    edge: Tensor | None
    time_dim: int
    gamma: float
    lam: float
    gammas: Tensor | None  # Shaped as the values. If given, these two replace the numbers above.
    lams: Tensor | None
    rho_clip: float
    c_clip: float

    def result_dtype(self) -> torch.dtype:
        dtype = self.values.dtype
        return dtype if self.rewards.dtype == dtype else torch.promote_types(self.rewards.dtype, dtype)

    def dones(self) -> Tensor:
        return dones_from(self.flags, self.are_dones, self.edge, self.time_dim)


class Estimates(NamedTuple):
    advantages: Tensor
    targets: Tensor


def empty_estimates(scan: ReturnsJob) -> Estimates:
    advantages = scan.values.new_empty(scan.values.shape, dtype=scan.result_dtype())
    return Estimates(advantages, torch.empty_like(advantages))


def _as_more_rows(
    op: Callable[[ReturnsJob], Estimates], size: int, in_dims: Any, scan: ReturnsJob
) -> tuple[Any, Any]:
    return op(mapped_first(scan, in_dims, size)._replace(time_dim=scan.time_dim + 1)), (0, 0)


returns_op = define_op(
    "scan_returns",
    ReturnsJob,
    results=Estimates,
    bodies={
        "torch": "trajops.rollout.returns.op:scan_returns",
        "numba": "trajops.rollout.returns.cpu:scan_returns",
        "triton": "trajops.rollout.returns.gpu:scan_returns",
    },
    fake=empty_estimates,
    vmap=_as_more_rows,
    detaches=True,
)


def scan_returns(scan: ReturnsJob) -> Estimates:
    dtype = compute_dtype(scan.result_dtype())

    def time_first(tensor: Tensor) -> Tensor:
        return at_this_size(tensor, scan.time_dim).to(dtype).movedim(scan.time_dim, 0)

    def is_set(flags: Tensor) -> Tensor:
        return over_features(flags, scan.values).movedim(scan.time_dim, 0)

    def as_result(tensor: Tensor) -> Tensor:
        return tensor.movedim(0, scan.time_dim).to(scan.result_dtype()).contiguous()

    values, dones = time_first(scan.values), is_set(scan.dones())
    gamma = scan.gamma if scan.gammas is None else time_first(scan.gammas)
    decay = gamma * (scan.lam if scan.lams is None else time_first(scan.lams))
    at_end = values.new_zeros(())
    if scan.terminated is not None and scan.final_values is not None:
        at_end = torch.where(is_set(scan.terminated), 0, time_first(scan.final_values))
    extra = None if scan.extra is None else is_set(scan.extra)
    if scan.terminated is not None and extra is not None:
        dones, at_end = dones | is_set(scan.terminated), torch.where(extra, values, at_end)
    following = torch.where(dones, at_end, torch.cat([values, scan.last_value.to(dtype)[None]])[1:])
    kept = None if scan.mask is None else is_set(scan.mask)
    if kept is not None:
        passes = ~dones & ~torch.cat([kept[1:], torch.ones_like(kept[:1])])
        following = _discounted_sums(torch.where(passes, 0, following), passes.to(dtype))
    error = time_first(scan.rewards) + gamma * following - values
    error = error if extra is None else torch.where(extra, 0, error)

    if kept is not None:
        decay = torch.where(dones, 0, torch.where(kept, decay, values.new_ones(())))
        advantages = gain = torch.where(kept, _discounted_sums(torch.where(kept, error, 0), decay), 0)
        values = torch.where(kept, values, 0)
    elif scan.log_ratios is None:
        advantages = gain = _discounted_sums(error, torch.where(dones, values.new_zeros(()), decay))
    else:
        ratios = time_first(scan.log_ratios).exp()
        if extra is not None:  # Whatever an extra step holds, even a NaN, is not read.
            ratios, decay = torch.where(extra, 0, ratios), torch.where(extra, values.new_zeros(()), decay)
        # Not `clamp`, which refuses a limit that the dtype cannot hold.
        rho, c = (ratios.minimum(ratios.new_ones(()) * clip) for clip in (scan.rho_clip, scan.c_clip))
        gain = _discounted_sums(rho * error, torch.where(dones, 0, decay * c))
        later = torch.where(dones, 0, torch.cat([gain[1:], torch.zeros_like(gain[:1])]))
        advantages = rho * (error + decay * later)
    return Estimates(as_result(advantages), as_result(values + gain))


def _discounted_sums(sums: Tensor, decay: Tensor) -> Tensor:
    """`sums[t] += decay[t] * sums[t + 1]` from the end, in place. A decay of 0 stops even a NaN.

    The portable `linear_scan` would give the same sums, but it copies at each pass to be differentiable, and
    works in float64 to allow gates of any size.
    """
    reach = 1
    while reach < len(sums):
        weight = decay[:-reach]
        ended = weight == 0
        sums[:-reach] += (weight * sums[reach:]).masked_fill_(ended, 0)
        weight.copy_((weight * decay[reach:]).masked_fill_(ended, 0))
        reach *= 2
    return sums
