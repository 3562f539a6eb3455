"""GAE with steps cut out.

A false step is given a reward of 0, a gamma and a lam of 1, and the value of what follows it. Its error is
then 0, and it hands the next value and the next advantage on unchanged.
"""

import torch
from torch import Tensor

from trajops._runtime.dtypes import compute_dtype
from trajops.episodes._layout import over_features
from trajops.rollout.returns._op import Estimates, Scan, scan_returns
from trajops.rollout.scan._autograd import scan as run_scan
from trajops.rollout.scan._job import Recurrence


def masked_scan(scan: Scan, mask: Tensor) -> Estimates:
    result_dtype = scan.result_dtype()
    dtype, kept = compute_dtype(result_dtype), over_features(mask, scan.values)
    zero, one = scan.values.new_zeros((), dtype=dtype), scan.values.new_ones((), dtype=dtype)
    dones, at_end = scan.dones(), zero
    if scan.terminated is not None and scan.final_values is not None:
        timed_out = dones & ~scan.terminated.bool()
        at_end = torch.where(over_features(timed_out, scan.values), scan.final_values.to(dtype), zero)
    filling = Recurrence(
        x=torch.where(kept, scan.values.to(dtype), at_end),
        gates=one.expand(scan.values.shape[mask.ndim :]),
        cuts=mask | dones,
        state=scan.last_value.to(dtype),
        time_dim=scan.time_dim,
        reverse=True,
    )

    def where_kept(number: float, by_step: Tensor | None) -> Tensor:
        factor = one * number if by_step is None else by_step.to(dtype)
        return torch.where(kept, factor, one).expand(scan.values.shape)

    results = scan_returns(
        scan._replace(
            rewards=torch.where(kept, scan.rewards.to(dtype), zero),
            values=run_scan(filling),
            gammas=where_kept(scan.gamma, scan.gammas),
            lams=where_kept(scan.lam, scan.lams),
        )
    )
    return Estimates._make(
        torch.where(kept, result, zero).to(result_dtype).contiguous() for result in results
    )
