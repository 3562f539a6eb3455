"""The CPU kernel of `FrameStack`, which stores a step's frames and writes its stacks in one pass."""

from typing import NamedTuple

from torch import Tensor

from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.launch import (
    Bytes,
    Flags,
    launch,
    unpack,
)
from trajops._runtime.cpu.moves import copy
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.memory import recycled
from trajops.rollout.stack.ring import PushJob, store_then_stack

_BYTES_PER_MICROSECOND = 30_000


class _Push(NamedTuple):
    out: Bytes
    frames: Bytes
    starts: Flags
    constant: Bytes
    frame: Bytes
    new_starts: Flags
    n: int
    rows: int
    frame_bytes: int
    slot: int
    has_constant: bool
    has_new_starts: bool
    every_row: bool


def push_frame(job: PushJob) -> Tensor:
    (frames, starts, _), constant, _, shape, end_to_end, _, slot, frame, new_starts, every_row = job
    if not end_to_end or frame.dtype != frames.dtype:
        return store_then_stack(job)
    (n, rows), out, size = starts.shape, recycled(shape, frame.dtype), frame.nbytes
    numbers = n, rows, rows and size // rows, slot, constant is not None, new_starts is not None, every_row
    operands = _Push(out, frames, starts, constant, frame, new_starts, *numbers)
    launch(_push, operands, microseconds=n * size / _BYTES_PER_MICROSECOND)
    return out


@kernel
def _push(given: tuple) -> None:
    threads, operands = unpack(given, _Push)
    parallel_for(threads, _push_rows, threads.size, (threads.size, operands))


@routine
def _push_rows(task: int, worker: int, tasks: int, operands: _Push) -> None:
    out, frames, starts, constant, frame, new_starts, n, rows, size, newest = operands[:10]
    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        started = operands.has_new_starts and new_starts[row] != 0
        if operands.every_row or started:
            copy(frames + (newest * rows + row) * size, frame + row * size, size)
            starts[newest * rows + row] = started
        # Walk back from the newest frame, and stop at the episode's first.
        slot, padded = newest, False
        for place in range(n - 1, -1, -1):
            source = constant if padded and operands.has_constant else frames + (slot * rows + row) * size
            copy(out + (row * n + place) * size, source, size)
            padded = starts[slot * rows + row] != 0
            if not padded:
                slot = (slot or n) - 1
