"""`trajops convert`: a robot's clips as the npz files that motion-tracking trainers read."""

import argparse
import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trajops._runtime.npz import write_npz
from trajops._runtime.terminal import printable
from trajops.cli._options import USER_ERRORS, add_reading, fail, load, positive

_LONGEST_NAME = 255  # In bytes, on most file systems.


def add(commands: Any) -> None:
    summary = "write a robot's clips in the tracking format, with body poses and velocities"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument("clips", nargs="+", metavar="CLIPS", help="files, folders or globs")
    parser.add_argument("--model", type=Path, required=True, metavar="ROBOT.xml", help="a MuJoCo model")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for one npz a clip")
    parser.add_argument("--fps", type=positive, default=50, help="the rate to write (default: 50)")
    for part in "joints", "bodies":
        parser.add_argument(
            f"--{part}",
            type=lambda names: names.split(","),
            metavar="A,B,...",
            help=f"the {part} to write, in this order (default: all, in the model's)",
        )
    parser.add_argument(
        "--with-world", action="store_true", help="write the world as body 0, as UniLab needs"
    )
    add_reading(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        from trajops.interop.mujoco import mujoco, to_tracking

        if not options.model.is_file():
            raise FileNotFoundError(f"{options.model}: no such file")
        try:
            model = mujoco.MjModel.from_xml_path(str(options.model))
        except ValueError as error:
            raise ValueError(f"{options.model}: {error}") from None
        library = to_tracking(load(options, options.fps), model)
        joints = _chosen("joints", options.joints, library.metadata.get("joint_names", []))
        bodies = _chosen("bodies", options.bodies, library.metadata["body_names"])
        files = _files(library.names, options.out, options.clips)
        options.out.mkdir(parents=True, exist_ok=True)
        shared = {"fps": [options.fps]} | _names(library.metadata, joints, bodies, options.with_world)
        for file, clip in zip(files, library, strict=True):
            write_npz(file, _arranged(clip, joints, bodies, options.with_world) | shared)
    except USER_ERRORS as error:
        return fail(error)
    world = "after the world" if options.with_world else "without the world (UniLab needs --with-world)"
    print(
        f"Wrote {len(files)} clip{'s' * (len(files) > 1)} at {options.fps} fps "
        f"to {printable(str(options.out))}: {len(joints)} joints, and {len(bodies)} bodies {world}."
    )
    return 0


def _chosen(part: str, wanted: list[str] | None, names: list[str]) -> list[int]:
    if unknown := [name for name in wanted or () if name not in names]:
        raise ValueError(f"--{part} has {unknown[0]!r}, but the model's are {', '.join(names)}")
    return list(range(len(names))) if wanted is None else [names.index(name) for name in wanted]


def _names(
    metadata: Mapping[str, Any], joints: list[int], bodies: list[int], with_world: bool
) -> dict[str, list[str]]:
    names = {"body_names": ["world"] * with_world + [metadata["body_names"][body] for body in bodies]}
    return names | ({"joint_names": [metadata["joint_names"][joint] for joint in joints]} if joints else {})


def _arranged(
    clip: dict[str, Tensor], joints: list[int], bodies: list[int], with_world: bool
) -> dict[str, np.ndarray]:
    arrays = {}
    for name, values in clip.items():
        is_body = name.startswith("body")
        arrays[name] = values.numpy().take(bodies if is_body else joints, 1)
        if is_body and with_world:
            world = (1, 0, 0, 0) if name == "body_quat_w" else 0
            arrays[name] = np.insert(arrays[name].astype(np.float32), 0, world, 1)
    return arrays


def _files(names: Sequence[str], out: Path, sources: Sequence[str]) -> list[Path]:
    """One file in `out` for each clip. A name is text, so nothing in it may act as a path."""
    read = [
        Path(match) for x in map(os.path.expanduser, sources) for match in (x, *glob.glob(x, recursive=True))
    ]
    read_from = {path.resolve() for path in read}
    if out.is_dir() and out.resolve() in read_from:  # Its clips would be overwritten, or no longer agree.
        raise ValueError(f"{out} is among CLIPS; choose another --out")
    files: dict[str, Path] = {}
    for name in names:
        file = out / (re.sub(r'^\.|[<>:"/\\|?*\x00-\x1f]', "_", name or "_") + ".npz")
        if len(os.fsencode(file.name)) > _LONGEST_NAME:
            raise ValueError(f"the name of the clip {name[:40]!r}... is too long for a file")
        if files.setdefault(file.name.casefold(), file) is not file:
            raise ValueError(f"two clips would both be written to {file}; convert them apart")
        if file.resolve() in read_from:
            raise ValueError(f"{file} is among CLIPS, and would be overwritten; choose another --out")
    return list(files.values())
