"""What can be shown of the stack's and the returns' GPU paths without a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.gpu_build import build
from trajops import Episodes, FrameStack, gae, stack_frames, use_backend, vtrace

pytest.importorskip("triton")


def call_everything(steps, rows, device):
    """Calls that between them take every branch of both kernels."""
    flags = torch.empty(steps, rows, dtype=torch.bool, device=device)
    dones = Episodes.from_dones(flags, time_dim=0, first=True)
    starts = Episodes.from_starts(flags.float(), time_dim=1, last=False)
    values = torch.empty(steps, rows, device=device)
    ends = {"terminated": flags, "final_values": values}
    gae(values, values, dones, last_value=0)
    gae(values.double(), values.bfloat16(), starts, last_value=0, **ends)
    gae(values, values, starts, last_value=0, mask=flags, **ends)
    vtrace(values, values, values, dones, last_value=0, **ends)
    vtrace(values, values, values, starts, last_value=0)
    row = values[:, 0]
    vtrace(row, row, row, Episodes.from_dones(flags[:, 0], time_dim=0), last_value=0)

    images = torch.empty(steps, rows, 84, 84, 1, dtype=torch.uint8, device=device)
    vectors, at = values.new_empty(steps, rows, 6), (flags[0].long(), flags[0].long())
    history = stack_frames(vectors, dones, 4, padding="constant")[-1]
    stack_frames(vectors, dones, 4, history=history, next_frames=vectors)
    stack_frames(images, starts, 4, dim=-1, at=at, circular=True, next_frames=images)
    stack = FrameStack(4, dim=-3)
    stack.push(images[0])
    assert stack.push(images[0], flags[0]).shape == (rows, 336, 84, 1)


def launches():
    with use_backend("triton"):
        for steps, rows in ((24, 4096), (1, 1), (2**33, 17)):
            call_everything(steps, rows, "meta")


@pytest.mark.slow
def test_each_call_is_one_launch_that_no_size_recompiles_and_none_spills():
    variants = build(launches)
    assert sorted((v.name, v.launches) for v in variants) == [("_scan", 3)] * 6 + [("_stack", 3)] * 3 + [
        ("_stack", 6)
    ]
    assert [variant.spilled_bytes for variant in variants] == [0] * 10


def test_the_portable_bodies_read_no_value(bodies_on_meta):
    call_everything(5, 3, "meta")


def test_the_ops_take_fake_tensors():
    with FakeTensorMode():
        call_everything(5, 3, "cpu")
