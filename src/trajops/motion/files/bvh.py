"""One clip from a BVH file: a tree of joints, then a row of their channels for each frame."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from trajops.motion.files.source import Budget, Request, Source
from trajops.motion.files.table import NUMBER, parse_cells, read_lines
from trajops.motion.meaning import narrowed, rate_of_period, up_of_skeleton

_DEEPEST = 1000
_PROBED_FRAMES = 33
_WORD = re.compile(r"[{}]|[^\s{}]+")
_TIMING = re.compile(r"(?i)^\s*(frames|frame\s+time)\s*:")
_CHANNEL = re.compile(r"[xyz](position|rotation)")


@dataclass
class _Joint:
    name: str
    parent: int
    offset: list[float]
    # Each channel's axis and column, in the file's order.
    positions: list[tuple[int, int]] = field(default_factory=list)
    rotations: list[tuple[int, int]] = field(default_factory=list)
    end_sites: list[list[float]] = field(default_factory=list)  # Their offsets.


class _Words:
    """The words above the frames, and the number of the line that the last one came from."""

    def __init__(self, file: Path, lines: list[tuple[int, str]]) -> None:
        self._file, self.lines, self._left = file, iter(lines), list[str]()
        self._number = 1

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self._file}, line {self._number}: {problem}")

    def take(self, wanted: str, pattern: str | re.Pattern[str] | None = None) -> str:
        """The next word in lower case, which must fit `pattern`; by default, be `wanted` itself."""
        word = self.peek()
        if not (re.fullmatch(pattern, word) if pattern else word == wanted.lower()):
            found = repr(self._left[-1][:40]) if word else "the end of the file"
            raise self.error(f"expected {wanted}, got {found}")
        self._left.pop()
        return word

    def peek(self) -> str:
        while not self._left:
            if (line := next(self.lines, None)) is None:
                return ""
            self._number, text = line
            self._left = _WORD.findall(_TIMING.sub(r"\1: ", text) if ":" in text else text)[::-1]
        return self._left[-1].lower()

    def number(self) -> float:
        value = float(self.take("a number", NUMBER).replace(",", "."))
        if not abs(value) < 1e38:
            raise self.error(f"{value} must be a finite float32")
        return value

    def name(self) -> str:
        """The rest of the line up to a brace, since a name may have spaces in it."""
        words = []
        while self._left and self._left[-1] != "{":
            words.append(self._left.pop())
        return " ".join(words)


def read(file: Path, request: Request) -> list[Source]:
    lines = read_lines(file, request.allowance)
    words = _Words(file, [(n, line) for n, line in lines if line and not line.isspace()])
    joints, width = _read_joints(words)
    frames, fps = _read_timing(words)
    rows = list(words.lines)
    if len(rows) - frames not in (0, 1):  # Some exporters count the intervals.
        place = f"{file}, line {rows[min(frames, len(rows) - 1)][0]}" if rows else file
        raise ValueError(f"{place}: it has {len(rows):,} rows of frames, but says Frames: {frames}")
    values = _read_rows(file, rows, width)

    placed = joints if any(joint.positions for joint in joints[1:]) else joints[:1]
    Budget(file, request.allowance, file.stat().st_size).reach(
        4 * len(rows) * (4 * len(joints) + 3 * len(placed))
    )
    with np.errstate(over="ignore", invalid="ignore"):  # What does not fit is reported with its line.
        positions = _positions(placed, values)
        arrays = {"root_pos": positions[:, 0].copy(), "local_quat_wxyz": _quaternions(joints, values)}
        up = request.up or _up_axis(joints, positions, arrays["local_quat_wxyz"])
    arrays |= {"local_pos": positions} if len(placed) > 1 else {}
    fields = {name: torch.from_numpy(array) for name, array in arrays.items() if name not in request.skip}
    ends = [(index, offset) for index, joint in enumerate(joints) for offset in joint.end_sites]
    skeleton = {
        "joint_names": [joint.name for joint in joints],
        "parents": torch.tensor([joint.parent for joint in joints], device="cpu"),
        "offsets": torch.tensor([joint.offset for joint in joints], dtype=torch.float32, device="cpu"),
        "end_parents": torch.tensor([i for i, _ in ends], dtype=torch.int64, device="cpu"),
        "end_offsets": torch.tensor([x for _, x in ends], dtype=torch.float32, device="cpu").view(-1, 3),
    }
    metadata = {name: value for name, value in skeleton.items() if name not in request.skip}
    stated, numbers = None if "fps" in request.skip else fps, [number for number, _ in rows]
    return [Source(str(file), fields, [len(rows)], stated, metadata, up=up, lines=numbers)]


def _read_joints(words: _Words) -> tuple[list[_Joint], int]:
    """The joints, and the number of their channels."""
    words.take("HIERARCHY")
    joints, above, width = list[_Joint](), list[int](), 0
    while above or not joints:
        word = words.take("JOINT, End Site or }", r"joint|end|\}") if joints else words.take("ROOT")
        if word == "}":
            above.pop()
            continue
        name = words.name()
        words.take("{")
        words.take("OFFSET")
        joint = _Joint(name, above[-1] if above else -1, [words.number() for _ in range(3)])
        if word == "end":
            words.take("}")
            joints[above[-1]].end_sites.append(joint.offset)
            continue
        if len(above) == _DEEPEST:
            raise words.error(f"the joints are nested more than {_DEEPEST} deep")
        for channel in _channels(words):
            channels = joint.positions if channel.endswith("position") else joint.rotations
            channels.append(("xyz".index(channel[0]), width))
            width += 1
        if len(dict(joint.positions)) < len(joint.positions):
            raise words.error(f"the joint {name!r} has a position channel twice")
        above.append(len(joints))
        joints.append(joint)
    return joints, width


def _channels(words: _Words) -> Iterator[str]:
    if words.peek() == "channels":
        words.take("CHANNELS")
        for _ in range(int(words.take("0 to 6 channels", "[0-6]"))):
            yield words.take("a channel such as Xposition or Zrotation", _CHANNEL)


def _read_timing(words: _Words) -> tuple[int, float]:
    if words.peek() == "root":
        raise words.error("it has a second ROOT, and a clip has one skeleton")
    words.take("MOTION")
    words.take("Frames:")
    if not (frames := int(words.take("the number of frames", "[0-9]{1,18}"))):
        raise words.error("the clip has no frames")
    words.take("Frame")
    words.take("Time:")
    seconds = words.number()
    if not (seconds > 0 and 1 / seconds < math.inf):
        raise words.error(f"the frame time must be positive, got {seconds}")
    if rest := words.name():
        raise words.error(f"expected the end of the line, got {rest[:40]!r}")
    return frames, rate_of_period(seconds)


def _read_rows(file: Path, rows: list[tuple[int, str]], width: int) -> np.ndarray:
    try:
        values = np.loadtxt([line for _, line in rows], comments=None, ndmin=2)
        if values.shape == (len(rows), width):
            return values
    except ValueError:
        pass  # The slower way reads decimal commas, and finds the place of a fault.
    body = [line.split() for _, line in rows]
    for (number, _), cells in zip(rows, body, strict=True):
        if len(cells) != width:
            raise ValueError(f"{file}, line {number}: the row has {len(cells)} values, for {width} channels")
    return parse_cells(file, [number for number, _ in rows], body, margin=0)


def _positions(joints: list[_Joint], values: np.ndarray) -> np.ndarray:
    positions = np.tile(np.array([joint.offset for joint in joints]), (len(values), 1, 1))
    for index, joint in enumerate(joints):
        for axis, column in joint.positions:
            positions[:, index, axis] = values[:, column]
    return narrowed(positions)


def _up_axis(joints: list[_Joint], positions: np.ndarray, quaternions: np.ndarray) -> str:
    """From the skeleton's poses in a few frames. `positions` are those of the root, or of all joints."""
    frames = np.linspace(0, len(positions) - 1, min(len(positions), _PROBED_FRAMES)).astype(int)
    w, x, y, z = quaternions[frames].T
    rows = (y * y + z * z, w * z - x * y, -w * y - x * z, -w * z - x * y, x * x + z * z, w * x - y * z)
    turns = np.eye(3) - 2 * np.stack([*rows, w * y - x * z, -w * x - y * z, x * x + y * y], -1).reshape(
        *w.shape, 3, 3
    )
    points = [np.zeros((len(frames), 3))]
    for index, joint in enumerate(joints[1:], 1):
        offset = positions[frames, index] if positions.shape[1] > 1 else np.array(joint.offset)
        points.append(points[joint.parent] + (turns[joint.parent] @ offset[..., None])[..., 0])
        turns[index] = turns[joint.parent] @ turns[index]
    # A root that stays where it is only marks the origin.
    is_fixed = len(points) > 2 and (positions[:, 0] == positions[0, 0]).all()
    return up_of_skeleton(np.stack(points[int(is_fixed) :], 1))


def _quaternions(joints: list[_Joint], values: np.ndarray) -> np.ndarray:
    """Intrinsic rotations: each channel's turn multiplies on the right. Joints of one order go together."""
    groups = defaultdict(list)
    for index, joint in enumerate(joints):
        groups[tuple(axis for axis, _ in joint.rotations)].append(index)
    half_angles = (values * (math.pi / 360)).T.astype(np.float32, order="C")
    result = np.empty((len(joints), 4, len(values)), np.float32)
    for axes, members in groups.items():
        q: list[np.ndarray | float] = [1.0, 0.0, 0.0, 0.0]
        for step, axis in enumerate(axes):
            half = half_angles[[joints[index].rotations[step][1] for index in members]]
            cos, sin = np.cos(half), np.sin(half)
            a, b, c = (1 + (axis + shift) % 3 for shift in range(3))
            q[0], q[a] = q[0] * cos - q[a] * sin, q[a] * cos + q[0] * sin
            q[b], q[c] = q[b] * cos + q[c] * sin, q[c] * cos - q[b] * sin
        for index, component in enumerate(q):
            result[members, index] = component
    return np.ascontiguousarray(result.transpose(2, 0, 1))
