"""What the subcommands share: their ways of failing, and the options that say how to read clips."""

import argparse
import re
import sys
import warnings

from trajops import MotionLibrary

# What a user's files, options or missing packages raise.
USER_ERRORS = ModuleNotFoundError, OSError, ValueError, TypeError
_READING = "source_fps", "quat_order", "skip", "degrees", "header", "angles"  # What `add_reading` adds.


def fail(error: object) -> int:
    """Print one line, with flags in place of the library's arguments."""
    message = re.sub(r"skip=\[(.*)\]$", r"--skip \1", str(error))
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
    group.add_argument(
        "--angles", action="append", default=[], metavar="NAME", help="a field of radians that wrap"
    )


def load(options: argparse.Namespace, fps: int | None = None) -> MotionLibrary:
    """The clips, with a plain line for each thing that was left out."""
    reading = {name: getattr(options, name) for name in _READING}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        library = MotionLibrary.load(options.clips, fps=fps, **reading)
    for warning in caught:
        print("trajops:", warning.message, file=sys.stderr)
    return library
