"""The one backward scan behind `gae` and `vtrace`.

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

from trajops._runtime.ops import define_op
from trajops._runtime.vmap import mapped_first
from trajops.episodes._layout import dones_from


class Scan(NamedTuple):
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


def empty_estimates(scan: Scan) -> Estimates:
    advantages = scan.values.new_empty(scan.values.shape, dtype=scan.result_dtype())
    return Estimates(advantages, torch.empty_like(advantages))


def _as_more_rows(op: Callable[[Scan], Estimates], size: int, in_dims: Any, scan: Scan) -> tuple[Any, Any]:
    return op(mapped_first(scan, in_dims, size)._replace(time_dim=scan.time_dim + 1)), (0, 0)


scan_returns = define_op(
    "scan_returns",
    Scan,
    results=Estimates,
    bodies={
        "torch": "trajops.rollout.returns._torch:scan_returns",
        "numba": "trajops.rollout.returns._numba:scan_returns",
        "triton": "trajops.rollout.returns._triton:scan_returns",
    },
    fake=empty_estimates,
    vmap=_as_more_rows,
)
