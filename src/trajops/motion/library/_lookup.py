"""A lookup's job, and the steps in which the portable and the CPU bodies take it, a field at a time."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trajops.motion._clips import ANGLES, MARKERS, ORDERS, PLAIN, QPOS, QUATERNIONS, ROTATION_VECTORS
from trajops.motion.library import _places, _torch
from trajops.motion.library._places import Locate, Places
from trajops.motion.library._torch import Blend, Gather

# Jobs and kernels give a field's kind as its place here.
CODES = (PLAIN, *ORDERS, ROTATION_VECTORS, ANGLES, QPOS, MARKERS)
_CODE_OF = {kind: code for code, kind in enumerate(CODES)} | {QUATERNIONS: 1}  # Slerp needs no order.


class Lookup(NamedTuple):
    """Its result is `[clip.numel(), ...]` for each field.

    A NaN time gives NaN, or the first frame of a field that cannot hold one.
    """

    clip: Tensor  # int64. On the CPU it must be in range; elsewhere it is clamped.
    position: Tensor  # Of the same shape: int64 frames, or with `fps`, seconds of any real dtype.
    fps: Tensor | None  # One number, of the `wide_dtype`.
    first: Tensor  # int64 [clips]: the row at which each begins
    last: Tensor  # int64 [clips]: the number of its last frame
    fields: list[Tensor]  # Each is [all frames, ...].
    kinds: tuple[int, ...]  # For each field, from `codes_of`.
    points: tuple[int, ...]  # For each field, how many triples at a frame's start move on with the root.
    loop: bool = False  # These four are as in `Locate`.
    root: Tensor | None = None
    column: int = 0
    up: int = 2


class Steps(NamedTuple):
    locate: Callable[[Locate], Places]
    gather: Callable[[Gather], Tensor]
    blend: Callable[[Blend], Tensor]


def codes_of(names: Iterable[str], kinds: Mapping[str, str]) -> tuple[int, ...]:
    return tuple(_CODE_OF.get(kinds.get(name, PLAIN), 0) for name in names)


def read(job: Lookup) -> list[Tensor]:
    """The portable body, which is differentiable."""
    return read_in_steps(job, Steps(_places.locate, _torch.gather, _torch.blend))


def read_in_steps(job: Lookup, steps: Steps) -> list[Tensor]:
    clip = job.clip if job.clip.is_cpu else job.clip.clamp(0, len(job.first) - 1)
    position = job.position if job.fps is None else job.position.to(job.fps.dtype) * job.fps
    where = Locate(
        job.first, job.last, clip.reshape(-1), position.reshape(-1), job.loop, job.root, job.column, job.up
    )
    lower, upper, fraction, shift = steps.locate(where)
    results = []
    for values, kind, points in zip(job.fields, job.kinds, job.points, strict=True):
        moves = shift if points else None
        if job.fps is None:
            found = steps.gather(Gather(values, lower, moves, points))
        elif values.is_floating_point():
            found = steps.blend(Blend(values, lower, upper, fraction, CODES[kind], moves, points))
        elif points:
            frames = (where.position.detach() + 0.5).floor().nan_to_num(0, 0, 0).long()
            nearest = steps.locate(where._replace(position=frames))
            found = steps.gather(Gather(values, nearest.lower, nearest.shift, points))
        else:
            found = steps.gather(Gather(values, torch.where(fraction >= 0.5, upper, lower)))
        results.append(found)
    return results
