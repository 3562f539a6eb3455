"""The CPU kernel of a stack's gradient, which adds each slot's gradient to that of the frame in the slot."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime import memory
from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.parallel import parallel_for
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span, lanes_of, load_first, store_first
from trajops._runtime.threads import Team, team_for
from trajops.rollout.stack import _torch
from trajops.rollout.stack._job import Slots

_ELEMENTS_PER_MICROSECOND = 3000


class _Sum(NamedTuple):
    gradient: Span  # [stacks, chunks, n, elements]
    sources: Span  # [stacks, n]
    sums: Span  # [frames, chunks, elements]
    stacks: int
    chunks: int
    n: int
    elements: int
    frames: int


def add_to_frames(job: Slots) -> Tensor:
    if job.gradient.dtype not in (torch.float32, torch.float64):
        return _torch.add_to_frames(job)
    stacks, chunks, n, elements = job.gradient.shape
    sums, pointers = memory.empty((job.frames, chunks, elements), job.gradient.dtype).zero_(), Pointers()
    operands = _Sum(
        gradient=pointers.to(job.gradient),
        sources=pointers.to(job.sources),
        sums=pointers.to(sums),
        stacks=stacks,
        chunks=chunks,
        n=n,
        elements=elements,
        frames=job.frames,
    )
    _add_slots(team_for(job.gradient.numel() / _ELEMENTS_PER_MICROSECOND), operands)
    return sums


@kernel
def _add_slots(team: Team, operands: _Sum) -> None:
    parallel_for(team, _add_share, team.size, (team.size, spans(operands)))


@routine
def _add_share(task: int, worker: int, tasks: int, operands: _Sum) -> None:
    """Each task owns a range of the frames, so no two add to the same one, and sums have a fixed order."""
    chunks, n, elements = operands.chunks, operands.n, operands.elements
    begin, end = operands.frames * task // tasks, operands.frames * (task + 1) // tasks
    for stack in range(operands.stacks):
        for slot in range(n):
            frame = operands.sources[stack * n + slot]
            for chunk in range(chunks if begin <= frame < end else 0):
                part = operands.gradient + ((stack * chunks + chunk) * n + slot) * elements
                total = operands.sums + (frame * chunks + chunk) * elements
                for i in range(0, elements, lanes_of(total)):
                    rest = elements - i
                    store_first(total, i, load_first(total, i, rest) + load_first(part, i, rest), rest)
