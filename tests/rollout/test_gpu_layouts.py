"""How the compiled kernels lie over memory. Versions of Triton choose differently, so run this on each.

It uses no fixture, so with `--noconftest` it needs only pytest and the library's own dependencies.
"""

import math

import pytest
import torch

from tests.gpu_build import build
from trajops import Episodes, gae, use_backend, vtrace

pytest.importorskip("triton")


def returns_in_both_layouts():
    values = torch.empty(256, 256, device="meta")
    flags = values.bool()
    with use_backend("triton"):
        gae(values, values, Episodes.from_dones(flags, time_dim=0), last_value=0)
        for time_dim in 0, 1:
            episodes = Episodes.from_starts(flags, time_dim=time_dim, last=False)
            vtrace(values, values, values, episodes, last_value=0, terminated=flags, final_values=values)
            gae(values, values, episodes, last_value=0, mask=flags)


@pytest.mark.slow
def test_the_returns_coalesce():
    variants = build(returns_in_both_layouts, ["sm_90"])
    assert len(variants) == 5
    for variant in variants:
        tiles = [access for access in variant.accesses if math.prod(access.shape) > 32]
        assert {access.argument for access in tiles} >= {"rewards", "values", "flags", "targets"}
        for access in tiles:  # A tile's last axis is the one that is contiguous in memory.
            assert access.axis == len(access.shape) - 1, access
            assert access.run >= 16, access
