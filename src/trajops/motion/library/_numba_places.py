"""The CPU body that finds rows: one pass, where torch would take a dozen small ones."""

from typing import NamedTuple

import torch

from trajops._runtime.cpu.jit import inline, kernel
from trajops._runtime.cpu.pointers import Pointers, spans
from trajops._runtime.cpu.span import Span
from trajops._runtime.dtypes import compute_dtype
from trajops._runtime.memory import empty
from trajops.motion.library import _places
from trajops.motion.library._places import Locate, Places


class _Arguments(NamedTuple):
    """A `Locate` and its `Places`, as the kernel takes them."""

    first: Span
    last: Span
    clip: Span
    frame: Span  # The positions, if they are integers.
    position: Span  # The positions, if they are not.
    root: Span
    lower: Span
    upper: Span
    fraction: Span  # Float64, as the positions are on a CPU: a converted copy would lose what is written.
    shift: Span
    places: int
    between: bool  # Whether the positions are floats.
    loop: bool
    root_width: int  # 0 without a root.
    column: int
    up: int


def locate(job: Locate) -> Places:
    root, between, pointers = job.root, job.position.is_floating_point(), Pointers()
    if root is not None and root.dtype not in (torch.float32, torch.float64):
        return _places.locate(job)
    count = len(job.clip)
    places = Places(
        lower=empty((count,), torch.int64),
        upper=empty((count * between,), torch.int64),
        fraction=empty((count * between,), job.position.dtype),
        shift=empty((0, 3), torch.float32) if root is None else empty((count, 3), compute_dtype(root.dtype)),
    )
    arguments = _Arguments(
        first=pointers.to(job.first),
        last=pointers.to(job.last),
        clip=pointers.to(job.clip),
        frame=pointers.to(None if between else job.position, torch.int64),
        position=pointers.to(job.position if between else None, torch.float64),
        root=pointers.to(root, places.shift.dtype),
        lower=pointers.to(places.lower),
        upper=pointers.to(places.upper),
        fraction=pointers.to(places.fraction if between else None, torch.float64),
        shift=pointers.to(places.shift),
        places=count,
        between=between,
        loop=job.loop,
        root_width=0 if root is None else root.shape[1:].numel(),
        column=job.column,
        up=job.up,
    )
    _locate(arguments)
    return places


@kernel
def _locate(arguments: _Arguments) -> None:
    job = spans(arguments)
    for i in range(job.places):
        first, last = job.first[job.clip[i]], job.last[job.clip[i]]
        period, periods = max(last, 1), 0.0
        if job.between:
            position = job.position[i]
            if job.loop and not 0 <= position < period:
                periods, position = divmod(position, float(period))
            whole, fraction = _split(position, period if job.loop else last, period - 1 if job.loop else last)
            wraps = job.loop and whole == period - 1
            job.lower[i], job.upper[i] = first + whole, first if wraps else first + min(whole + 1, last)
            job.fraction[i] = fraction
            periods += fraction * wraps
        elif job.loop:
            frame = job.frame[i]
            cycles, frame = (0, frame) if 0 <= frame < period else divmod(frame, period)  # Dividing is slow.
            job.lower[i], periods = first + frame, float(cycles)
        else:
            job.lower[i] = first + min(max(job.frame[i], 0), last)
        if job.root_width:
            start = job.root + (first * job.root_width + job.column)
            for axis in range(3):
                travel = start[last * job.root_width + axis] - start[axis]
                job.shift[3 * i + axis] = periods * travel * (axis != job.up)


@inline
def _split(position: float, end: int, last_whole: int) -> tuple[int, float]:
    """The whole frames and the rest, of a position that is first cut to [0, end]. A NaN stays in the rest."""
    if position != position:
        return 0, position
    position = min(max(position, 0.0), float(end))
    whole = min(int(position), last_whole)
    return whole, position - whole
