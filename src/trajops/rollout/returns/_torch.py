"""The scan in torch's own ops: log2(T) passes, each of which doubles the steps that a sum covers."""

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.modes import at_this_size
from trajops.episodes._layout import over_features
from trajops.rollout.returns._op import Estimates, Scan


def scan_returns(scan: Scan) -> Estimates:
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
