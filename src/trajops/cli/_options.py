"""What the subcommands share: their ways of failing, and the options that say how to read clips."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from trajops import MotionLibrary

# What a user's files, options or missing packages raise.
USER_ERRORS = ModuleNotFoundError, OSError, ValueError, TypeError
# What `add_reading` adds.
_READING = (
    "source_fps",
    "quat_order",
    "skip",
    "degrees",
    "header",
    "up",
    "angles",
    "rotation_vectors",
    "plain",
)


def fail(error: object) -> int:
    """Print one line, with flags in place of the library's arguments."""
    message = re.sub(r"\b(skip|angles|plain)=\[(.*?)\](?=$|,| or )", r"--\1 \2", str(error))
    message = re.sub(r"\brotation_vectors=\[(.*?)\]", r"--rotation-vectors \1", message)
    message = re.sub(r"pass up$", "pass --up", message)
    message = re.sub(
        r"\b(source_fps|quat_order)\b(?![\w./])", lambda x: "--" + x[0].replace("_", "-"), message
    )
    message = re.sub(r"""\bheader=["']ignore["']""", "--header ignore", message)
    message = message.replace("degrees=True", "--degrees").replace("degrees=False", "--no-degrees")
    print("trajops:", *message.splitlines(), file=sys.stderr)
    return 1


def positive(text: str) -> int:
    whole = text.removesuffix(".0")
    if not whole.isdecimal() or int(whole) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(whole)


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("how to read the clips")
    group.add_argument(
        "--source-fps", type=float, metavar="FPS", help="the rate of files that state none, such as csv"
    )
    group.add_argument(
        "--quat-order", choices=["wxyz", "xyzw"], help="for files that do not state it, such as csv"
    )
    group.add_argument("--skip", action="append", default=[], metavar="NAME", help="an array to leave unread")
    group.add_argument(
        "--degrees", action=argparse.BooleanOptionalAction, help="whether a csv's joints are in degrees"
    )
    group.add_argument(
        "--header", choices=["check", "ignore"], default="check", help="what to do with a csv's header"
    )
    group.add_argument("--up", choices=["x", "y", "z"], help="the files' vertical axis")
    add = partial(group.add_argument, action="append", metavar="NAME")
    add("--angles", default=[], help="a field of radians that wrap")
    add("--rotation-vectors", help="a field of axis-angle vectors (default: SMPL's)")
    add("--plain", default=[], help="a field of plain numbers, whatever it looks like")


def reading(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _READING}


@contextmanager
def printing_warnings() -> Iterator[None]:
    """A plain line for each thing that was left out."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print("trajops:", warning.message, file=sys.stderr)


def load(options: argparse.Namespace, fps: int | None = None) -> MotionLibrary:
    with printing_warnings():
        return MotionLibrary.load(options.clips, fps=fps, **reading(options))
