"""The CPU kernel of `FrameStack`, which stores a step's frames and writes its stacks in one pass."""

from typing import NamedTuple

from torch import Tensor

from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.moves import bytes_at, copy
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.memory import recycled
from trajops._runtime.threads import Team, team_for
from trajops.rollout.stack.ring import PushJob, store_then_stack

_BYTES_PER_MICROSECOND = 30_000


class _Operands(NamedTuple):
    """The addresses of the tensors, 0 for one that is absent, and their sizes. Frames are moved as bytes."""

    out: int
    frames: int
    starts: int
    constant: int
    new_frame: int
    new_starts: int
    n: int
    rows: int
    frame_bytes: int
    slot: int
    every_row: bool


def push_frame(job: PushJob) -> Tensor:
    frames, frame = job.ring.frames, job.new_frame.contiguous()
    n, rows = job.ring.starts.shape
    if not job.end_to_end or frame.dtype != frames.dtype:
        return store_then_stack(job)
    out = recycled(job.stack_shape, frame.dtype)
    new_starts = None if job.new_starts is None else job.new_starts.contiguous()
    operands = _Operands(
        out=out.data_ptr(),
        frames=frames.data_ptr(),
        starts=job.ring.starts.data_ptr(),
        constant=0 if job.constant is None else job.constant.data_ptr(),
        new_frame=frame.data_ptr(),
        new_starts=0 if new_starts is None else new_starts.data_ptr(),
        n=n,
        rows=rows,
        frame_bytes=frame.nbytes // max(rows, 1),
        slot=job.slot,
        every_row=job.every_row,
    )
    _push(team_for(out.nbytes / _BYTES_PER_MICROSECOND), tuple(operands))
    return out


@kernel
def _push(team: Team, operands: tuple) -> None:
    """Numba finds the type of a plain tuple in a fraction of the time of a named one."""
    parallel_for(team, _push_rows, team.size, (team.size, _Operands(*operands)))


@routine
def _push_rows(task: int, worker: int, tasks: int, operands: _Operands) -> None:
    n, rows, size, newest = operands.n, operands.rows, operands.frame_bytes, operands.slot
    out, frames = bytes_at(operands.out, rows * n * size), bytes_at(operands.frames, n * rows * size)
    starts, constant = bytes_at(operands.starts, n * rows), bytes_at(operands.constant, size)
    frame, new_starts = bytes_at(operands.new_frame, rows * size), bytes_at(operands.new_starts, rows)

    for row in range(rows * task // tasks, rows * (task + 1) // tasks):
        started = operands.new_starts != 0 and new_starts[row] != 0
        if operands.every_row or started:
            copy(frames + (newest * rows + row) * size, frame + row * size, size)
            starts[newest * rows + row] = started
        # Walk back from the newest frame, and stop at the episode's first.
        slot, padded = newest, False
        for place in range(n - 1, -1, -1):
            source = constant if padded and operands.constant else frames + (slot * rows + row) * size
            copy(out + (row * n + place) * size, source, size)
            padded = starts[slot * rows + row] != 0
            if not padded:
                slot = (slot or n) - 1
