"""What a reader is asked for, how much memory it may take, and what it makes of a file."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trajops._runtime.memory import check_fits
from trajops.motion.clips import locate

# A file may expand to _FREE_BYTES, plus _GROWTH times its own size.
_FREE_BYTES, _GROWTH = 1 << 24, 100


# A pickle may have _FREE_OPCODES, and _OPCODES for each byte on the disk. Each takes microseconds.
_FREE_OPCODES, _OPCODES = 1 << 18, 4
_UNCHECKED = 1 << 26


class LimitError(ValueError):
    """A refusal for size, which a reader must not take for damage."""


class Allowance:
    """The bytes that the files of one load may still take."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spent, self._fits = limit, 0, 0

    def spend(self, size: int, file: Path) -> None:
        self.check(size, file, "unpacking it")
        self._spent += size

    def check(self, size: int, file: Path, what: str) -> None:
        """Refuse `size` bytes on top of those spent."""
        total = self._spent + size
        if total > self._limit:
            raise LimitError(
                f"{file}: {what} takes the clips to {total:,} bytes, past max_bytes = {self._limit:,}"
            )
        if total < self._fits:
            return
        self._fits = total + _UNCHECKED  # Asking the system for its memory takes longer than reading a clip.
        try:
            check_fits(f"{file}: {what}, with the other clips,", total, torch.device("cpu"))
        except ValueError as error:
            raise LimitError(str(error)) from None


class Budget:
    """The bytes built from one file. Its own `size` is already spent, so the allowance pays the excess."""

    def __init__(self, file: Path, allowance: Allowance, size: int) -> None:
        self.file, self._allowance, self._size = file, allowance, size
        self._built, self._spent = 0, size
        self._opcodes_left = _FREE_OPCODES + _OPCODES * file.stat().st_size

    def parse(self, opcodes: int, size: int) -> None:
        """Count opcodes of a pickle, and the `size` of what they may have built."""
        self._opcodes_left -= opcodes
        if self._opcodes_left < 0:
            raise LimitError(
                f"{self.file}: it unpacks to far more Python objects than a clip of its size has; "
                "if it is one, save it with arrays in place of lists"
            )
        self.build(size)

    def build(self, size: int) -> None:
        self._built += size
        self.reach(self._built)

    def reach(self, total: int) -> None:
        if total <= self._spent:
            return
        if total > _FREE_BYTES + _GROWTH * self._size:
            raise LimitError(
                f"{self.file}: its {self._size:,} bytes stand for {total:,} or more, by repeating their "
                "content or by claiming more than they hold"
            )
        self._allowance.spend(total - self._spent, self.file)
        self._spent = total


class NoClipError(ValueError):
    """The file is sound, and is something that lies beside clips, such as a model. A folder leaves it out."""


@dataclass
class Request:
    quat_order: str | None
    skip: set[str]
    degrees: bool | None
    up: str | None
    check_header: bool
    allowance: Allowance
    # What was left out, and from which files. A load warns once of each.
    left_out: defaultdict[str, list[Path | str]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class Source:
    origin: str  # The file, and the clip's key if it has one.
    fields: dict[str, Tensor]
    lengths: list[int]
    fps: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    # What the file states beyond that.
    names: list[str] | None = None
    kinds: dict[str, str] = field(default_factory=dict)
    up: str = "z"
    quat_order: str | None = None
    # Only a saved library has these. None of its kinds is taken from a field's name.
    clip_metadata: list[dict[str, Any]] | None = None
    cycles: tuple[int, ...] = ()
    # Whether its format is known to hold quaternions a little off unit length.
    normalise: bool = False
    # A text file has each frame's line, and a table perhaps a header's names.
    lines: list[int] | None = None
    joint_columns: list[str] | None = None

    @property
    def is_library(self) -> bool:
        return self.clip_metadata is not None

    def place_of(self, row: int) -> str:
        if self.lines is not None:
            return f"{self.origin}, line {self.lines[row]}"
        clip, frame = locate(row, self.lengths)
        return f"{self.origin}, {f'clip {clip}, ' if self.is_library else ''}frame {frame}"
