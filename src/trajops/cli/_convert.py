"""`trajops convert`: a robot's clips as the npz files that motion-tracking trainers read."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops import MotionLibrary, relative_poses
from trajops._runtime.npz import writable, write_npz
from trajops._runtime.terminal import printable
from trajops.cli._options import USER_ERRORS, add_reading, fail, positive, printing_warnings, reading
from trajops.motion.meaning import Role, named

_LONGEST_NAME = 255  # In bytes, on most file systems.
_SOURCE = "trajops_source"  # The array that holds the path which a file was converted from.
_BEYOND_RANGE = 1.0  # Good clips pass a joint's range by up to 0.6 rad.
_HIGHEST = 20  # In metres, or in sizes of the robot if that is more.


class _Trainer(NamedTuple):
    order: str = "wxyz"
    # Isaac Lab compares the velocities of centres of mass, and has its own order of joints and bodies.
    in_isaac_lab: bool = False
    with_world: bool = False  # Whether it picks bodies by MuJoCo's ids, where 0 is the world.


_TRAINERS = {
    "mjlab": _Trainer(),
    "unilab": _Trainer(with_world=True),
    "beyondmimic": _Trainer(in_isaac_lab=True),
    "isaaclab3": _Trainer("xyzw", in_isaac_lab=True),
}


def add(commands: Any) -> None:
    summary = "write a robot's clips in the tracking format, with body poses and velocities"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument("clips", nargs="+", metavar="CLIPS", help="files, folders or globs")
    parser.add_argument("--model", type=Path, required=True, metavar="ROBOT.xml", help="a MuJoCo model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for one npz a clip")
    parser.add_argument(
        "--for", dest="trainer", choices=_TRAINERS, default="mjlab", help="the trainer (default: mjlab)"
    )
    parser.add_argument("--fps", type=positive, default=50, help="the rate to write (default: 50)")
    for part in "joints", "bodies":
        parser.add_argument(
            f"--{part}",
            type=lambda names: names.split(","),
            metavar="A,B,...",
            help=f"the {part} to write, in this order (default: all, in the model's)",
        )
    parser.add_argument("--with-world", action="store_true", help="write the world as body 0, as for unilab")
    parser.add_argument("--force", action="store_true", help="also replace files not made from the same clip")
    add_reading(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    trainer = _TRAINERS[options.trainer]
    trainer = trainer._replace(with_world=trainer.with_world or options.with_world)
    try:
        from trajops.motion.adapters import load_by_rate

        model = _read_model(options.model)
        branches = len(set(model.body_parentid[1:])) < model.nbody - 1  # A chain has only one order.
        if trainer.in_isaac_lab and branches and not (options.joints and options.bodies):
            raise ValueError(
                f"--for {options.trainer} needs --joints and --bodies: it reads them by index, and Isaac "
                "Lab's order is not MuJoCo's. Pass its robot.joint_names and robot.body_names"
            )
        with printing_warnings():
            groups = load_by_rate(options.clips, options.fps, **reading(options))
        sources = [Path(os.path.realpath(file)) for _, files in groups for file in files]
        names = [name for library, _ in groups for name in library.names]
        out = Path(os.path.realpath(options.out))
        files = _files(names, sources, out, options)
        libraries = [_convert(library, files, model, trainer, options) for library, files in groups]
        out.mkdir(parents=True, exist_ok=True)
        shared = _shared(libraries[0], trainer) | {"fps": [options.fps]}
        clips = (clip for library in libraries for clip in library)
        for file, source, clip in zip(files, sources, clips, strict=True):
            write_npz(file, _arranged(clip, trainer) | shared | {_SOURCE: str(source)})
    except USER_ERRORS as error:
        return fail(error)
    joints, bodies = (libraries[0].fields[name].shape[1] for name in ("joint_pos", "body_pos_w"))
    print(
        f"Wrote {len(files)} clip{'s' * (len(files) > 1)} at {options.fps} fps to "
        f"{printable(str(options.out))}: {joints} joints, and {bodies} bodies "
        f"{'after' if trainer.with_world else 'without'} the world, for {options.trainer}."
    )
    return 0


def _read_model(file: Path) -> Any:
    from trajops.interop.mujoco import mujoco

    if not file.is_file():
        raise FileNotFoundError(f"{file}: no such file")
    try:
        return mujoco.MjModel.from_xml_path(str(file))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _convert(
    library: MotionLibrary, files: list[Path], model: Any, trainer: _Trainer, options: argparse.Namespace
) -> MotionLibrary:
    from trajops.interop.mujoco import to_tracking

    if "parents" in library.metadata and not named(library.fields, Role.JOINTS):
        raise ValueError(
            f"{files[0]}: it holds a skeleton's rotations, and not the robot's joint angles. Retarget it "
            "to the robot first. For the skeleton's own body poses, see MotionLibrary.with_bodies"
        )
    if library.up != "z":
        raise ValueError(
            f"{files[0]}: it is {library.up}-up, and the trainers are z-up; turn it with "
            "MotionLibrary.with_up"
        )
    try:
        tracking = to_tracking(library, model, fps=options.fps, centres_of_mass=trainer.in_isaac_lab)
    except ValueError as error:
        raise ValueError(f"{files[0]}{' and the others' * (len(set(files)) > 1)}: {error}") from None
    for file, clip in zip(files, tracking, strict=True):
        _check_clip(file, clip, model, options.fps)
        if options.quat_order and model.nq > clip["joint_pos"].shape[1]:  # It has a floating root.
            _check_upright(file, clip, model, options.quat_order)
    for part, key in ("joints", "joint_names"), ("bodies", "body_names"):
        names = tracking.metadata.get(key, [])
        if unknown := [name for name in getattr(options, part) or () if name not in names]:
            raise ValueError(f"--{part} has {unknown[0]!r}, but the model's are {', '.join(names)}")
    return tracking.select(joints=options.joints, bodies=options.bodies)


def _check_clip(file: Path, clip: dict[str, Tensor], model: Any, fps: int) -> None:
    """Refuse what the model cannot do, which most often means other units or another order of the joints."""
    joints = clip["joint_pos"]
    ids = np.arange(model.njnt - joints.shape[1], model.njnt)
    low, high = torch.from_numpy(model.jnt_range[ids].T.copy())
    beyond = torch.maximum(low - joints, joints - high) * torch.from_numpy(model.jnt_limited[ids] != 0)
    if beyond.numel() and beyond.max() > _BEYOND_RANGE:
        frame, joint = divmod(int(beyond.argmax()), len(ids))
        raise ValueError(
            f"{file}, at {frame / fps:.2f} s: {model.joint(ids[joint]).name!r} is "
            f"{joints[frame, joint]:.3g}, and its range is {low[joint]:.3g} to {high[joint]:.3g}; check the "
            "order of the joints, or if a csv is in degrees, pass degrees=True"
        )
    lowest = float(clip["body_pos_w"][..., 2].min()) if clip["body_pos_w"].numel() else 0
    if lowest > _HIGHEST * max(1, model.stat.extent):
        raise ValueError(
            f"{file}: the robot never comes below {lowest:.0f} m; if its positions are not in metres, "
            "say so in the file, as with a first line '# units: mm'"
        )


def _check_upright(file: Path, clip: dict[str, Tensor], model: Any, order: str) -> None:
    """The wrong order of quaternions turns most clips upside down."""
    root = clip["body_quat_w"][:, model.jnt_bodyid[0] - 1]
    rotations = torch.cat([torch.tensor(model.qpos0[None, 3:7]).to(root), root])
    up = root.new_tensor([0, 0, 1]).expand(len(rotations), 3)
    ups, _ = relative_poses(up, None, 0 * up, rotations, order="wxyz", heading_only=False)
    if (ups[1:] @ ups[0] < -0.5).all():
        raise ValueError(
            f"{file}: with --quat-order {order}, the robot is upside down in every frame. Try the other "
            "order. If it is meant so, state the order in the file, and leave the option out"
        )


def _shared(library: MotionLibrary, trainer: _Trainer) -> dict[str, Any]:
    names = {"body_names": ["world"] * trainer.with_world + library.metadata["body_names"]}
    return dict(library.metadata) | names | {"quat_order": trainer.order}


def _arranged(clip: dict[str, Tensor], trainer: _Trainer) -> dict[str, np.ndarray]:
    arrays = {name: values.numpy() for name, values in clip.items()}
    for name in [name for name in arrays if name.startswith("body") and trainer.with_world]:
        arrays[name] = np.insert(arrays[name], 0, (1, 0, 0, 0) if name == "body_quat_w" else 0, 1)
    if trainer.order == "xyzw":
        arrays["body_quat_w"] = np.roll(arrays["body_quat_w"], -1, -1)
    return arrays


def _files(
    names: Sequence[str], sources: Sequence[Path], out: Path, options: argparse.Namespace
) -> list[Path]:
    """A file in `out` for each clip, safe to write. A name is text, so nothing in it may act as a path."""
    folders = [x for x in map(os.path.expanduser, options.clips) if os.path.isdir(x)]
    if out.exists() and any(map(out.samefile, folders)):  # Its clips would no longer agree.
        raise ValueError(f"{options.out} is among CLIPS; choose another --out")
    inputs = {_identity(file) for file in {*sources, options.model}}
    files: dict[str, Path] = {}
    for name, source in zip(names, sources, strict=True):
        shown = options.out / (re.sub(r'^\.|[<>:"/\\|?*\x00-\x1f]', "_", name or "_") + ".npz")
        if len(os.fsencode(shown.name)) > _LONGEST_NAME:
            raise ValueError(f"the name of the clip {name[:40]!r}... is too long for a file")
        if (out / shown.name).exists() and _identity(out / shown.name) in inputs:
            raise ValueError(f"{shown} is among CLIPS, and would be overwritten; choose another --out")
        file = writable(out / shown.name)
        if files.setdefault(str(file).casefold(), file) is not file:
            raise ValueError(f"two clips would both be written to {shown}; convert them apart")
        if file.exists() and not options.force and _source_of(file) != str(source):
            raise ValueError(
                f"{shown} exists, and was not converted from {source}; choose another --out, or pass --force"
            )
    return list(files.values())


def _identity(file: Path) -> tuple[int, int]:
    """The same for all links to a file."""
    status = file.stat()
    return status.st_dev, status.st_ino


def _source_of(file: Path) -> str | None:
    try:
        with file.open("rb") as stream, np.load(stream) as arrays:
            return str(arrays[_SOURCE])
    except Exception:  # It may be any file at all.
        return None
