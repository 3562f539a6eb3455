"""Clips laid end to end, read at frames or at times."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, as_tensor, check_choice, check_float, describe
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.indices import checked_indices
from trajops.motion._clips import Clips
from trajops.motion.files._paths import PathLike
from trajops.motion.library._arguments import join_clips
from trajops.motion.library._lookup import Places, at_frames, between_frames, resample


class MotionLibrary:
    """Motion clips of unequal length at one frame rate, on one device.

    Args:
        clips: a list of `{field: [T, ...]}`, all with the same fields. They are copied.
        fps: their frames a second.
        names: one for each clip.
        quaternions: `{field: "wxyz" or "xyzw"}`. By default, the fields whose names state an order.
        metadata: text or arrays that hold for all clips, such as `joint_names`.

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
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._adopt(join_clips(clips, fps, names, quaternions, metadata))

    def _adopt(self, clips: Clips) -> Self:
        with torch.inference_mode(False):
            fields = {name: x.clone() if x.is_inference() else x for name, x in clips.fields.items()}
            self._clips = replace(clips, fields=fields)
            self._device = next(iter(fields.values())).device
            lengths = torch.tensor(clips.lengths, device=self._device)
            self._first, self._last = lengths.cumsum(0) - lengths, lengths - 1
        return self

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
    ) -> Self:
        """Read npz and csv clips, or a saved library. Nothing is unpickled, and clips' floats become float32.

        Args:
            paths: a file, a folder, a glob, or a list of them.
            fps: the library's rate; by default the highest among the files.
            source_fps: the rate of files that state none.
            quat_order: `"wxyz"` or `"xyzw"`, for quaternion fields whose name states none.
            device: where the fields go.
            skip: the names of arrays to leave unread.
            max_bytes: the most that the files may unpack to, together.
            progress: whether to show a bar; by default, on a terminal for 100 files or more.
        """
        from trajops.motion.files._load import load_clips  # The readers would double the time to import.

        library = cls._of(load_clips(paths, fps, source_fps, quat_order, skip, max_bytes, progress))
        if device is not None:
            return library.to(device)
        default = torch.get_default_device()
        return library if default.type == "meta" else library.to(default)  # "meta" would lose the values.

    def save(self, file: PathLike) -> None:
        """Write one pickle-free file that `load` restores whole. An interruption leaves the old file."""
        from trajops.motion.files._saved import save_clips

        save_clips(self._clips, file)

    def __len__(self) -> int:
        return len(self._clips.lengths)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={list(values.shape[1:])}" for name, values in self._clips.fields.items())
        return f"MotionLibrary({len(self)} clips, {self.fps:g} fps, {fields})"

    @property
    def fps(self) -> float:
        return self._clips.fps

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def names(self) -> list[str]:
        return list(self._clips.names)

    @property
    def lengths(self) -> Tensor:
        """Each clip's frames: int64 `[clips]`."""
        return self._last + 1

    @property
    def durations(self) -> Tensor:
        """The seconds from each clip's first frame to its last: `[clips]`."""
        return (self._last.to(wide_dtype(self._device)) / self.fps).float()

    @property
    def fields(self) -> Mapping[str, Tensor]:
        """`{field: [all frames, ...]}`, which a sampler's `global_frame` indexes."""
        return MappingProxyType(self._clips.fields)

    @property
    def quaternions(self) -> dict[str, str]:
        """The order of each quaternion field."""
        return dict(self._clips.kinds)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What is not per frame: text as strings and lists of them, numbers as CPU tensors."""
        return MappingProxyType(self._clips.metadata)

    def frames(
        self, clip: TensorLike, frame: TensorLike, fields: str | Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """`{field: [..., *shape]}`. `clip` and `frame` broadcast, and `frame` is clamped to its clip."""
        frame = as_integers("frame", frame, self._device)
        return at_frames(self._select(fields), self._locate(clip, "frame", frame))

    def at(
        self, clip: TensorLike, seconds: TensorLike, fields: str | Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """`frames` at any time: linear, quaternions along the shortest arc, non-floats by nearest frame."""
        places = self._locate(clip, "seconds", self._as_seconds(seconds) * self.fps)
        return between_frames(self._select(fields), self._clips.kinds, places)

    def resample(self, fps: float) -> Self:
        """The clips at another rate. Each keeps its start, and ends at the last new frame that it covers."""
        fps, clips = check_float("fps", fps, positive=True), self._clips
        lengths = torch.tensor(clips.lengths, device="cpu")
        rates = torch.full_like(lengths, self.fps, dtype=torch.float64)
        fields, lengths = resample(clips.fields, clips.kinds, lengths, rates, fps)
        return self._of(replace(clips, fields=fields, lengths=lengths.tolist(), fps=fps))

    def to(self, device: torch.device | str) -> Self:
        """The same clips on `device`. This library stays where it is."""
        device = torch.device(device)
        fields = {name: values.to(device) for name, values in self._clips.fields.items()}
        return self._of(replace(self._clips, fields=fields))

    def _select(self, fields: str | Iterable[str] | None) -> dict[str, Tensor]:
        stored = self._clips.fields
        if fields is None:
            return stored
        names = fields if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
        return {name: stored[check_choice("fields", name, stored)] for name in names}

    def _as_seconds(self, seconds: TensorLike) -> Tensor:
        dtype = wide_dtype(self._device)
        if isinstance(seconds, float):  # torch.compile keeps a float symbolic only in a product.
            return torch.ones((), dtype=dtype, device=self._device) * seconds
        given = as_tensor("seconds", seconds, self._device)
        if given.is_complex() or given.dtype == torch.bool:
            raise TypeError(f"seconds must be real numbers, got {describe(given)}")
        if isinstance(seconds, list | tuple):  # Read again, as `given` has rounded them to float32.
            return torch.tensor(seconds, dtype=dtype, device=self._device)
        return given.to(dtype)

    def _locate(self, clip: TensorLike, name: str, position: Tensor) -> Places:
        clip = checked_indices("clip", as_integers("clip", clip), 0, len(self) - 1)
        if any(
            a != b and a != 1 and b != 1 for a, b in zip(clip.shape[::-1], position.shape[::-1], strict=False)
        ):
            raise ValueError(
                f"clip and {name} must broadcast, got shapes {list(clip.shape)} and {list(position.shape)}; "
                "for a window of frames, pass clip[:, None]"
            )
        flat = clip.to(self._device).reshape(-1)
        first, last = (table.index_select(0, flat).reshape(clip.shape) for table in (self._first, self._last))
        return Places(*torch.broadcast_tensors(first, last, position))
