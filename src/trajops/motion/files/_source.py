"""What a reader is asked for, and what it makes of a file."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from trajops.motion._clips import locate
from trajops.motion.files._limits import Allowance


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
