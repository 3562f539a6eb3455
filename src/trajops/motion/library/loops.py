"""What moves on when a clip repeats, and how far. A library works this out once, from its values."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from trajops._runtime.dtypes import compute_dtype
from trajops.motion import rotations
from trajops.motion.clips import (
    ANGLES,
    AXES,
    MARKERS,
    ORDERS,
    QPOS,
    QUATERNIONS,
    ROTATION_VECTORS,
    WORLD_RATES,
    WRAPS,
    Clips,
)
from trajops.motion.library.world import local_rotations, parents_of, root_joint
from trajops.motion.meaning import VELOCITIES, WORLD_POSITIONS, Role, named, names_in, role_in, role_of

_MOVING = Role.ROOT_POSITION, Role.SMPL_TRANSLATION, Role.BODY_POSITIONS, Role.MARKER_POSITIONS
_PROBES = 9  # The frames of a clip that show whether a field travels.


class Loop(NamedTuple):
    root: Tensor | None  # The field whose travel the lookup carries on,
    column: int  # and the column at which the root's position begins in a frame of it.
    points: Mapping[str, int]  # For a field, how many triples at the start of a frame move with the root.
    shifts: Mapping[str, Tensor]  # For a field that moves in another way: [clips, ...], its move in a cycle.
    refusal: str = ""  # Why these clips cannot loop.


NO_LOOP = Loop(None, 0, {}, {})


class _CannotLoopError(Exception):
    pass


def plan_loop(clips: Clips, first: Tensor, last: Tensor) -> Loop:
    """`first` is each clip's first row, and `last` the number of its last frame."""
    try:
        return _plan(clips, first, last)
    except _CannotLoopError as error:
        return NO_LOOP._replace(refusal=str(error))


def cycles_passed(position: Tensor, last: Tensor) -> Tensor:
    """How many cycles lie before each position. In a cycle's last interval it rises evenly to the next."""
    period = last.clamp(min=1)
    whole = position.detach().div(period, rounding_mode="floor")
    return whole + (position - whole * period - (period - 1)).clamp(min=0)


def _plan(clips: Clips, first: Tensor, last: Tensor) -> Loop:
    vectors = {name: x for name, x in clips.fields.items() if _holds_points(x, clips.kinds.get(name))}
    poses = [name for name, kind in clips.kinds.items() if kind == QPOS]
    points = {name: math.prod(vectors[name].shape[1:-1]) for name in named(vectors, *_MOVING)}
    points |= dict.fromkeys(named(poses, Role.JOINTS, Role.ROOT_STATE), 1)
    skeleton = named(vectors, Role.SKELETON_POSITIONS)
    if skeleton and root_joint(clips.metadata) == 0:
        points[skeleton[0]] = 1
    name = next((name for name in points if role_of(name) is not Role.MARKER_POSITIONS), None)
    root = None if name is None else clips.fields[name]
    if first.is_meta:
        return Loop(root, 0, points, {})
    if cut := sorted(set(clips.cycles) - set(closed_cycles(clips) if clips.cycles else ())):
        raise _CannotLoopError(
            f"{clips.names[cut[0]]!r} was a closed cycle, and resampling has cut it short; "
            "keep it at its own rate, and read it with at(..., loop=True)"
        )
    shifts = _skeleton_shifts(clips, skeleton[0], first, last) if skeleton and skeleton[0] in points else {}
    column = 0
    if name is not None and role_of(name) is Role.BODY_POSITIONS and not shifts:
        column = 3 * _first_body(clips, _moves(vectors[name], first, last, clips.up))
    unknown = {
        name: x
        for name, x in vectors.items()
        if name not in points and x.is_floating_point() and clips.kinds.get(name, WRAPS) == WRAPS
        if role_in(name, x) in (None, Role.OTHER_POSITIONS, Role.SKELETON_POSITIONS)
    }
    unknown |= {name: clips.fields[name][:, :3] for name in poses if name not in points}
    if unknown and root is not None:
        travel = _moves(root.flatten(1)[:, column : column + 3], first, last, clips.up)
        if travel.any():
            for name, shift in _followers(unknown, travel, first, last, clips.up).items():
                shifts[name] = pad(shift, (0, clips.fields[name].shape[-1] - 3))
            unknown = {}
    for name, values in unknown.items():
        if _travels(values, first, last, clips.up):
            raise _CannotLoopError(
                f"{name!r} ends far from where it begins, and no field is known as a root that travels; "
                "if it is the root's position, name it root_pos, and else pass it in plain"
            )
    return Loop(root, column, points if root is not None else {}, shifts)


def _holds_points(values: Tensor, kind: str | None) -> bool:
    shaped = values.ndim > 1 and values.shape[-1] == 3 and values.numel() > 0
    return shaped and values.dtype != torch.bool and kind not in (ROTATION_VECTORS, ANGLES)


def _level(vectors: Tensor, up: str) -> Tensor:
    return vectors * (torch.arange(3, device=vectors.device) != AXES.index(up))


def _moves(values: Tensor, first: Tensor, last: Tensor, up: str) -> Tensor:
    """`[clips, points, 3]`: the horizontal way from each clip's first frame to its last."""
    ends = values[torch.stack([first, first + last])].to(compute_dtype(values.dtype))
    return _level((ends[1] - ends[0]).reshape(len(first), -1, 3), up)


def _near(moves: Tensor, travel: Tensor) -> Tensor:
    """For each point, whether over all clips its moves are about `travel`, `[clips, 1, 3]`."""
    return (moves - travel).norm(dim=-1).sum(0) <= 0.25 * travel.norm(dim=-1).sum(0)


def _first_body(clips: Clips, moves: Tensor) -> int:
    """The root among the bodies: it follows the world, and any fixed ones that leave the others behind."""
    if (names_in(clips.metadata, Role.BODY_NAMES) or [])[:1] == ["world"] and moves.shape[1] > 1:
        return 1
    body = int(moves.any(2).any(0).int().argmax())
    return body if body and _near(moves[:, body:], moves[:, body, None]).all() else 0


def _followers(
    fields: Mapping[str, Tensor], travel: Tensor, first: Tensor, last: Tensor, up: str
) -> dict[str, Tensor]:
    """The shifts of the fields in which a point travels with the root. Only their fixed points stay."""
    moves = {name: _moves(values, first, last, up) for name, values in fields.items()}
    return {
        name: (travel * move.any(2).any(0)[:, None]).reshape(len(first), *fields[name].shape[1:])
        for name, move in moves.items()
        if _near(move, travel).any()
    }


def _travels(values: Tensor, first: Tensor, last: Tensor, up: str) -> bool:
    """Whether a point's way over a clip is fairly straight. In a few frames, noise can be too."""
    frames = torch.arange(_PROBES, device=first.device)[:, None] * last // (_PROBES - 1)
    way = _level(values.detach()[first + frames].double().reshape(_PROBES, len(first), -1, 3), up)
    share = torch.where(last >= _PROBES - 1, 0.5, torch.where(last > 1, 0.95, 2.0))[:, None]
    return bool(((way[-1] - way[0]).norm(dim=-1) > share * way.diff(dim=0).norm(dim=-1).sum(0)).any())


def _skeleton_shifts(clips: Clips, name: str, first: Tensor, last: Tensor) -> dict[str, Tensor]:
    """Where a skeleton's root is fixed, the first joint whose position changes travels in its place."""
    local, shifts = clips.fields[name], dict[str, Tensor]()
    if local.ndim != 3 or not local.is_floating_point():
        return shifts
    for clip in (local[first, 0] == local[first + last, 0]).all(1).nonzero()[:, 0].tolist():
        rows = slice(int(first[clip]), int(first[clip] + last[clip]) + 1)
        joint = int((local[rows] != local[rows][0]).any(2).any(0).int().argmax())
        if not joint:
            continue
        turn, below = _frame_above(clips, joint, rows, clips.names[clip])
        travel = _level(
            rotations.rotate(turn, (local[rows][-1, joint] - local[rows][0, joint]).to(turn)), clips.up
        )
        moved = {name: ([joint], rotations.rotate(rotations.conjugate(turn), travel))}
        for bodies in named(clips.fields, Role.BODY_POSITIONS):
            names = names_in(clips.metadata, Role.BODY_NAMES)
            joints = names_in(clips.metadata, Role.JOINT_NAMES)
            if names is not None and joints is not None and names != joints:
                moved[bodies] = [i for i, x in enumerate(names) if x in {joints[j] for j in below}], travel
            elif clips.fields[bodies].shape[1:] == local.shape[1:]:
                moved[bodies] = below, travel
        for field, (points, shift) in moved.items():
            shape = len(first), *clips.fields[field].shape[1:]
            shifts.setdefault(field, turn.new_zeros(shape))[clip, points] = shift
    return shifts


def _frame_above(clips: Clips, joint: int, rows: slice, label: str) -> tuple[Tensor, list[int]]:
    """The orientation of a joint's parent, which must not change, and the joint with all that it carries."""
    try:
        local = local_rotations(clips, rows)
        parents = parents_of(clips, local.shape[1])
    except ValueError:
        raise _CannotLoopError(f"joint {joint} of {label!r} travels, but the skeleton is not known") from None
    turn, above, below = local.new_tensor([1.0, 0, 0, 0]), parents[joint], [joint]
    while above >= 0:
        if (local[:, above] @ local[0, above]).abs().min() < 1 - 1e-5:
            raise _CannotLoopError(f"joint {joint} of {label!r} travels, but below a joint that turns")
        turn, above = rotations.multiply(local[0, above], turn), parents[above] if above else -1
    for other in range(joint + 1, len(parents)):
        below += [other] * (parents[other] in below)
    return turn, below


def closed_cycles(clips: Clips) -> list[int]:
    """The clips that end on their first pose: most of what moves is back within part of a step."""
    device = next(iter(clips.fields.values())).device
    if device.type == "meta":
        return []
    last = torch.tensor(clips.lengths, device=device) - 1
    first = torch.tensor([0, *accumulate(clips.lengths[:-1])], device=device)
    frames = torch.stack([0 * last, last, last.clamp(max=1), (last - 1).clamp(min=0)])
    moving = closing = torch.zeros_like(last)
    for name, values in clips.fields.items():
        kind, role = clips.kinds.get(name), role_of(name)
        if (
            not values.is_floating_point()
            or not values.numel()
            or role in VELOCITIES
            or kind in (MARKERS, WORLD_RATES)
        ):
            continue
        probes = values.detach()[first + frames].to(compute_dtype(values.dtype))
        if role in WORLD_POSITIONS and _holds_points(values, kind):
            probes = probes[..., AXES.index(clips.up)]
        elif kind in (*ORDERS, QUATERNIONS):
            probes = probes * (probes * probes[0]).sum(-1, keepdim=True).sign()
        start, end, second, next_to_last = probes.reshape(4, len(last), -1)
        gap, steps = end - start, torch.stack([second - start, end - next_to_last])
        if kind == ANGLES:
            gap, steps = rotations.wrap(gap), rotations.wrap(steps)
        step = steps.abs().amax(0)
        moving, closing = moving + (step > 0).sum(1), closing + (gap.abs() < 0.2 * step).sum(1)
    return ((2 * closing >= moving) & (closing > 0) & (last > 1)).nonzero()[:, 0].tolist()
