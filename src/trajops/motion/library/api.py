"""Clips laid end to end, read at frames or at times."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from types import MappingProxyType
from typing import Any, Self, overload

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, check_bool, check_choice, check_float, describe
from trajops._runtime.dtypes import wide_dtype
from trajops.motion.clips import ANGLES, AXES, KINDS, ORDERS, ROTATION_VECTORS, Clips, check_blendable
from trajops.motion.files.paths import PathLike
from trajops.motion.library import arguments, axes, edits, world
from trajops.motion.library.edits import resample
from trajops.motion.library.loops import NO_LOOP, cycles_passed, plan_loop
from trajops.motion.library.op import LookupJob, codes_of, lookup_op


class MotionLibrary:
    """Motion clips of unequal length at one frame rate, on one device.

    `library[name_or_index]` is one clip, as views `{field: [T, ...]}`. A list, a slice or a mask gives a
    smaller library.

    The kinds that you do not state follow from names and values:

    - Quaternions keep their order, sign and length, and q and -q are the same rotation. A name states an
      order if it has `quat` or `rot`, and ends in `_wxyz` or `_xyzw`. A length more than 0.02 from 1 is an
      error.
    - Other 4-vectors within 0.1 of unit length in every frame are quaternions of unknown order, unless they
      are flags of 0 and 1, or a robot's four joints. Velocities and `with_up` need the order: give it to
      `map`.
    - A qpos has a quaternion within 0.1 of unit length in columns 3 to 6. It is a field named `qpos`, a
      `joint_pos` with 7 more columns than `joint_names`, or any other field in which that quaternion turns.
    - A column or a 3-vector *wraps* if, in some clip, it stays within π, has a median step under 0.5, and
      once steps by more than 2π - 1. It is refused when it is interpolated or differenced. So are quaternions
      among other numbers, as in `[T, B, 7]`, if their sign flips.
    - Interpolated rotation vectors have an angle of at most π, unless the frame before has a larger one. A
      component above 2^24 is an error. Angles continue from the frame before, so they may lie outside ±π.
      Markers are NaN inside a gap.

    Args:
        clips: a list of `{field: [T, ...]}`, all with the same fields. They are copied.
        fps: their frame rate, in frames per second.
        names: a name for each clip.
        quaternions: `{field: "wxyz" or "xyzw"}`. By default, the fields whose names state an order.
        rotation_vectors: the fields whose last axis holds one or more axis-angle vectors of three numbers.
        angles: the fields that hold radians which wrap around. They are interpolated along the shorter arc.
        plain: the fields that are plain numbers, whatever they look like.
        up: the vertical axis, `"x"`, `"y"` or `"z"`.
        metadata: a dict of text or arrays that apply to all clips, such as `joint_names`.
        clip_metadata: one such dict for each clip.

    >>> library = MotionLibrary([{"x": [0.0, 1.0, 4.0]}, {"x": [7.0, 9.0]}], fps=10)
    >>> library.frames(0, [1, 2, 3])
    {'x': tensor([1., 4., 4.])}
    >>> library.at([0, 1], 0.05)
    {'x': tensor([0.5000, 8.0000])}
    """

    def __init__(
        self,
        clips: Sequence[Mapping[str, TensorLike]],
        *,
        fps: float,
        names: Sequence[str] | None = None,
        quaternions: Mapping[str, str] | None = None,
        rotation_vectors: Iterable[str] = (),
        angles: Iterable[str] = (),
        plain: Iterable[str] = (),
        up: str = "z",
        metadata: Mapping[str, Any] | None = None,
        clip_metadata: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        fps, up = check_float("fps", fps, positive=True), check_choice("up", up, AXES)
        fields, lengths = arguments.join_clips(clips)
        shared = arguments.check_metadata("metadata", metadata)
        stated = arguments.stated_kinds(fields, quaternions, rotation_vectors, angles, plain)
        kinds = arguments.checked_kinds(stated, fields, lengths, shared)
        names = arguments.check_names(names, len(lengths))
        own = arguments.check_clip_metadata(clip_metadata, len(lengths))
        self._adopt(Clips(fields, lengths, names, fps, kinds, shared, own, up))

    def _adopt(self, clips: Clips) -> Self:
        with torch.inference_mode(False):
            fields = {name: x.clone() if x.is_inference() else x for name, x in clips.fields.items()}
            self._clips = replace(clips, fields=fields)
            self._device = next(iter(fields.values())).device
            lengths = torch.tensor(clips.lengths, device=self._device)
            self._first, self._last = lengths.cumsum(0) - lengths, lengths - 1
            self._fps = torch.tensor(clips.fps, dtype=wide_dtype(self._device), device=self._device)
            self._rows = [0, *accumulate(clips.lengths)]
            self._whole = self._part(fields)
            self._loop = plan_loop(self._clips, self._first, self._last)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._adopt(self._clips)

    @classmethod
    def _of(cls, clips: Clips) -> Self:
        return cls.__new__(cls)._adopt(clips)

    @classmethod
    def load(
        cls,
        paths: PathLike | Iterable[PathLike],
        *,
        fps: float | None = None,
        source_fps: float | None = None,
        quat_order: str | None = None,
        device: torch.device | str | None = None,
        skip: Iterable[str] = (),
        max_bytes: int = 64 << 30,
        progress: bool | None = None,
        rotation_vectors: Iterable[str] | None = None,
        angles: Iterable[str] = (),
        plain: Iterable[str] = (),
        up: str | None = None,
        degrees: bool | None = None,
        header: str = "check",
    ) -> Self:
        """Read npz, csv, BVH or pickled clips, or a saved library.

        The rate, up axis, quaternion order and units that a file states are used. Floats become float32,
        unless they need float64's digits. A pickle is read as data: nothing that it names is imported or
        called.

        - A folder, or a glob that ends in `*` or `**`, gives its clips of every format, in the order of their
          names. Subfolders of a folder are not read. Of files with one stem, an `.npz` or `.csv` is read in
          place of its source. A `.txt` or `.tsv` counts only if it is a table. A model's weights, a bare
          array or JSON is left out with a warning. A saved library among loose clips is an error.
        - The clips in a dict are named by their keys, after the file's name if files repeat a key. A file's
          only clip is named after the file if its key is an absolute path.
        - A float64 field stays so if float32 would change a step by over 1% of its largest.
        - An entry that is used leaves the metadata. A `quat_order` that contradicts a file is an error, and
          so is such a `source_fps` if no file needs it. An npz's unit is an error if a field's name does not
          show whether it applies.
        - A rounded frame time stands for a usual one: 0.01667 means 60 fps. In BVH, pickles and AMASS, a rate
          within 0.01% of an integer is that integer.
        - In a csv, a comment counts only if it is about the file, and one that mentions both quaternion
          orders names neither. Uneven times are an error. So are degrees for only some joints, and headers
          that differ between files. The header's joints are the clip's metadata `joint_columns`.
        - A BVH is z-up if its median posed extent along z is over 1.75 times that along y. Rotations are
          intrinsic, in the order of their channels. Position channels replace a joint's `OFFSET`, and below
          the root they add the field `local_pos [T, J, 3]`. There may be one more row than `Frames:` says.
        - In a pickle, `None` and ProtoMotions' `StateConversion` are left out. Quaternions within 0.1 of unit
          length are normalised, but for poselib's.
        - Outside AMASS, an npz's array of objects is an error until you `skip` it.

        Args:
            paths: a file, a folder, a glob, or a list of them.
            fps: the library's rate; by default the highest among the files.
            source_fps: the rate of files that state none.
            quat_order: `"wxyz"` or `"xyzw"`, for quaternion fields whose name states none.
            device: where the fields go.
            skip: the names of arrays to leave out, or of clips in a file that holds several. `"fps"` sets
                aside the rate that a file of any format states.
            max_bytes: the limit on the memory for unpacking, parsing and resampling the files.
            progress: whether to show a bar; by default, on a terminal for 100 files or more.
            rotation_vectors: as for the constructor; by default SMPL's, such as `poses` and `root_orient`.
            angles, plain: as for the constructor.
            up: the vertical axis; by default what the files state or a BVH's skeleton shows, and else `"z"`.
            degrees: whether a csv's joints are in degrees; by default, if the file says so. False also keeps
                the degrees that another format states.
            header: `"check"` a csv's header against the expected columns, or `"ignore"` one that is wrong.
        """
        from trajops.motion.files.load import load_clips  # The readers would double the time to import.

        clips = load_clips(
            paths,
            fps=fps,
            source_fps=source_fps,
            quat_order=quat_order,
            skip=skip,
            max_bytes=max_bytes,
            progress=progress,
            rotation_vectors=rotation_vectors,
            angles=angles,
            plain=plain,
            up=up,
            degrees=degrees,
            header=header,
        )
        library = cls._of(clips)
        if device is not None:
            return library.to(device)
        default = torch.get_default_device()
        return library if default.type == "meta" else library.to(default)  # "meta" would lose the values.

    @classmethod
    def cat(cls, libraries: Iterable["MotionLibrary"]) -> Self:
        """One library with copies of the clips of several.

        They must agree in fields, kinds, rate, up, device, and the names and parents of joints and bodies,
        and no two may have a clip of the same name. Other metadata that differs goes to `clip_metadata`.
        """
        listed = list(libraries) if isinstance(libraries, Iterable) else []
        if not listed or not all(isinstance(library, MotionLibrary) for library in listed):
            raise TypeError(f"libraries must be a list of one or more libraries, got {describe(libraries)}")
        return cls._of(edits.cat([library._clips for library in listed]))

    def save(self, file: PathLike) -> None:
        """Write one pickle-free file that `load` restores in full. If interrupted, the old file remains."""
        from trajops.motion.files.npz import save_clips

        save_clips(self._clips, file)

    def __len__(self) -> int:
        return len(self._clips.lengths)

    @overload
    def __getitem__(self, key: str | int) -> dict[str, Tensor]: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, key: slice | Sequence[str | int] | Tensor) -> Self: ...

    def __getitem__(self, key: Any) -> dict[str, Tensor] | Self:
        """A clip by name or number, as views `{field: [T, ...]}`. A list, slice or mask gives a library."""
        chosen = edits.find(key, self._clips.names)
        if isinstance(chosen, list):
            return self._of(edits.take(self._clips, self._rows, chosen))
        first, end = self._rows[chosen : chosen + 2]
        return {name: values[first:end] for name, values in self._clips.fields.items()}

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, name: object) -> bool:
        return name in self._clips.names

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={list(values.shape[1:])}" for name, values in self._clips.fields.items())
        return f"MotionLibrary({len(self)} clips, {self.fps:g} fps, {fields})"

    @property
    def fps(self) -> float:
        """Frames per second, the same for all clips."""
        return self._clips.fps

    @property
    def device(self) -> torch.device:
        """The device of the fields."""
        return self._device

    @property
    def names(self) -> list[str]:
        """Each clip's name."""
        return list(self._clips.names)

    @property
    def lengths(self) -> Tensor:
        """Each clip's number of frames: int64 `[clips]`."""
        return self._last + 1

    @property
    def durations(self) -> Tensor:
        """The seconds from each clip's first frame to its last: `[clips]`."""
        return (self._last.to(wide_dtype(self._device)) / self.fps).float()

    @property
    def fields(self) -> Mapping[str, Tensor]:
        """`{field: [all frames, ...]}`, with the clips end to end. A sampler's `global_frame` indexes it."""
        return MappingProxyType(self._clips.fields)

    @property
    def quaternions(self) -> dict[str, str]:
        """The order of each quaternion field."""
        return {name: kind for name, kind in self._clips.kinds.items() if kind in ORDERS}

    @property
    def rotation_vectors(self) -> tuple[str, ...]:
        """The fields that hold axis-angle vectors."""
        return tuple(name for name, kind in self._clips.kinds.items() if kind == ROTATION_VECTORS)

    @property
    def angles(self) -> tuple[str, ...]:
        """The fields that hold radians which wrap around."""
        return tuple(name for name, kind in self._clips.kinds.items() if kind == ANGLES)

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each field that is not plain.

        That is "wxyz", "xyzw", "quaternions" (of unknown order), "rotation vectors", "angles", "qpos" or
        "markers".
        """
        return {name: kind for name, kind in self._clips.kinds.items() if kind in KINDS}

    @property
    def up(self) -> str:
        """The vertical axis: `"x"`, `"y"` or `"z"`."""
        return self._clips.up

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Data that applies to all clips: text as strings or lists of them, and numbers as CPU tensors."""
        return MappingProxyType(self._clips.metadata)

    @property
    def clip_metadata(self) -> list[dict[str, Any]]:
        """For each clip, the metadata that differs between clips, such as `betas` or `gender`."""
        return [dict(entry) for entry in self._clips.clip_metadata]

    def frames(
        self,
        clip: TensorLike,
        frame: TensorLike,
        fields: str | Iterable[str] | None = None,
        *,
        loop: bool = False,
    ) -> dict[str, Tensor]:
        """Read stored frames, as `{field: [..., *shape of one frame]}`.

        In a loop, negative frames wrap round, and a clip of one frame stands still. World positions are
        fields such as `root_pos`, `base_pos_w`, `trans`, `body_pos_w`, `global_translation` and `markers`,
        the root's part of a qpos or of `local_pos`, and other points that travel as far as the root. The
        travel is the root's, or else that of the first body or joint that is not fixed. Looping raises if
        only a field of unknown meaning travels, or if `resample` has cut a closed cycle short.

        Args:
            clip: `[...]`, indices of clips.
            frame: integers that broadcast with `clip`. Without `loop` they are clamped to their clip.
            fields: the names to read; by default all.
            loop: repeat a clip every T - 1 frames, with world positions moved on by its horizontal travel.

        >>> MotionLibrary([{"x": [0.0, 1.0, 4.0]}], fps=10).frames(0, [1, 2, 3], loop=True)
        {'x': tensor([1., 0., 1.])}
        """
        return self._read(fields, clip, arguments.as_indices("frame", frame, self._first), None, loop)

    def at(
        self,
        clip: TensorLike,
        seconds: TensorLike,
        fields: str | Iterable[str] | None = None,
        *,
        loop: bool = False,
    ) -> dict[str, Tensor]:
        """Read the clips at any time, as `{field: [..., *shape of one frame]}`.

        Floats are interpolated linearly, and rotations along the shorter arc. Integers and bools take the
        nearest frame.

        Args:
            seconds: times from each clip's start, which broadcast with `clip`.
            clip, fields, loop: as in `frames`.

        >>> MotionLibrary([{"x": [0.0, 1.0, 4.0]}], fps=10).at(0, [0.05, 0.15])
        {'x': tensor([0.5000, 2.5000])}
        """
        position = arguments.placed(arguments.as_seconds(seconds, self._fps), seconds, self._first)
        return self._read(fields, clip, position, self._fps, loop)

    def map(
        self,
        function: Callable[[dict[str, Tensor]], Mapping[str, TensorLike]],
        *,
        names: Sequence[str] | None = None,
        quaternions: Mapping[str, str] | None = None,
        rotation_vectors: Iterable[str] = (),
        angles: Iterable[str] = (),
        plain: Iterable[str] = (),
    ) -> Self:
        """A new library, made by calling `function` on a copy of each clip, `{field: [T, ...]}`.

        The function may add, drop or shorten fields. The other arguments are the constructor's; by default
        the clips keep their names, and the fields that remain their kinds. Names and parents of joints or
        bodies are dropped if their number changes.
        """
        names = self.names if names is None else arguments.check_names(names, len(self))
        clips = edits.mapped(self._clips, self, function, quaternions, rotation_vectors, angles, plain)
        return self._of(replace(clips, names=names))

    def select(self, *, joints: Iterable[str] | None = None, bodies: Iterable[str] | None = None) -> Self:
        """A new library with these joints and bodies, by name and in this order, in fields and metadata.

        A qpos keeps its root. `parents` is dropped if a joint's parent is left out.

        A field's name, such as `joint_vel` or `body_pos_w`, says which axis it has. Otherwise the size of its
        second axis does.

        >>> library = MotionLibrary([{"dof": [[1, 2, 3]]}], fps=1, metadata={"joint_names": ["a", "b", "c"]})
        >>> library.select(joints=["c", "a"]).fields["dof"]
        tensor([[3, 1]])
        """
        return self._of(axes.select(self._clips, {"joints": joints, "bodies": bodies}))

    def with_up(self, up: str) -> Self:
        """A new library whose world is turned about x, so that `up`, `"y"` or `"z"`, is its vertical axis.

        Positions, velocities and orientations in the world turn, and so does the root of a skeleton or a
        qpos. It raises for a vector or rotation whose frame it cannot tell, and for SMPL's `trans`.

        The world's fields are those that `frames` lists, those whose names end in `_w` or come from a known
        format, and the velocities that `with_velocities` found of them. List any other in `plain`.

        >>> MotionLibrary([{"root_pos": [[1, 2, 3]]}], fps=1, up="y").with_up("z").fields["root_pos"]
        tensor([[ 1, -3,  2]])
        """
        return self._of(world.with_up(self._clips, check_choice("up", up, AXES)))

    def with_velocities(self, fields: Mapping[str, str]) -> Self:
        """A new library that also has velocities, per second. `fields` is `{new field: source field}`.

        They are central differences, one-sided at a clip's ends, and 0 for a clip of one frame. Rotations
        give angular velocities, in the frame that they map into.

        Angles take the shorter arc, and markers are NaN next to a gap. A qpos is an error: split it with
        `map`. A field that already has a new name is replaced.

        >>> library = MotionLibrary([{"x": [0.0, 1.0, 4.0]}, {"x": [7.0, 9.0]}], fps=10)
        >>> library.with_velocities({"v": "x"}).fields["v"]
        tensor([10., 20., 30., 20., 20.])
        """
        return self._of(edits.with_velocities(self._clips, self._first, self._last, fields))

    def with_bodies(self) -> Self:
        """A new library that also has body poses, from the skeleton of a BVH or poselib file.

        It adds the fields `body_pos_w [T, B, 3]` and `body_quat_w [T, B, 4]` (wxyz), and the metadata
        `body_names`.

        Each clip has its own `offsets`, but the root is placed at `root_pos`. A BVH's end site i lies at
        `end_offsets[i]` in the frame of the joint `end_parents[i]`.
        """
        return self._of(edits.with_bodies(self._clips))

    def resample(self, fps: float) -> Self:
        """A new library at another frame rate. Each clip keeps its start, and never gets longer in time."""
        fps = check_float("fps", fps, positive=True)
        return self._of(resample(self._clips, [self.fps] * len(self), fps))

    def to(self, device: torch.device | str) -> Self:
        """The same clips on `device`. This library stays where it is."""
        device = torch.device(device)
        fields = {name: values.to(device) for name, values in self._clips.fields.items()}
        return self._of(replace(self._clips, fields=fields))

    def _part(self, fields: str | Iterable[str]) -> tuple[list[str], list[Tensor], tuple[int, ...]]:
        """Some fields' names, values and codes of kinds."""
        stored = self._clips.fields
        names = [*dict.fromkeys(arguments.field_names("fields", fields, stored))]
        return names, [stored[name] for name in names], codes_of(names, self._clips.kinds)

    def _read(
        self,
        fields: str | Iterable[str] | None,
        clip: TensorLike,
        position: Tensor,
        fps: Tensor | None,
        loop: bool,
    ) -> dict[str, Tensor]:
        clips = arguments.as_indices("clip", clip, self._first, len(self._clips.lengths))
        if clips.shape != position.shape:
            clips, position = arguments.broadcast(clips, position, "frame" if fps is None else "seconds")
        plan = NO_LOOP if loop is False or not check_bool("loop", loop) else self._loop
        if plan.refusal:
            raise ValueError(f"these clips cannot loop: {plan.refusal}")
        names, values, kinds = self._whole if fields is None else self._part(fields)
        if fps is not None:
            check_blendable(names, self._clips.kinds)
        job = LookupJob(
            clip=clips,
            position=position,
            fps=fps,
            first=self._first,
            last=self._last,
            fields=values,
            kinds=kinds,
            points=tuple(plan.points.get(name, 0) for name in names) if plan.points else (0,) * len(names),
            loop=bool(loop),
            root=plan.root,
            column=plan.column,
            up=AXES.index(self._clips.up),
        )
        results = dict(zip(names, lookup_op(job), strict=True))
        for name, shifts in plan.shifts.items():
            if name in results:
                clips = clips.clamp(0, len(self) - 1)
                cycles = cycles_passed(
                    position if fps is None else position.to(fps.dtype) * fps, self._last[clips]
                )
                moved = shifts[clips] * cycles.reshape((*clips.shape, *[1] * (shifts.ndim - 1)))
                results[name] = (results[name] + moved).to(results[name].dtype)
        return results
