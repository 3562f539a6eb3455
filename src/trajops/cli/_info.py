"""`trajops info`: what `MotionLibrary.load` finds in files."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from textwrap import shorten
from typing import Any

from torch import Tensor

from trajops import MotionLibrary
from trajops._runtime.terminal import printable
from trajops.cli._options import USER_ERRORS, add_reading, fail, load


def add(commands: Any) -> None:
    summary = "print the clips, rate and fields that motion files hold"
    parser = commands.add_parser("info", help=summary, description=summary)
    parser.add_argument("clips", nargs="+", metavar="CLIPS", help="files, folders or globs")
    add_reading(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    try:
        library = load(options)
    except USER_ERRORS as error:
        return fail(error)
    print(*_lines(library), sep="\n")
    return 0


def _lines(library: MotionLibrary) -> Iterator[str]:
    lengths, seconds = library.lengths.tolist(), library.durations.tolist()
    yield (
        f"{len(library):,} clip{'s' * (len(library) > 1)} at {library.fps:g} fps: "
        f"{sum(lengths):,} frames, {sum(seconds):,.2f} s, {library.up} up"
    )
    clips = zip(library.names, map(str, lengths), (f"{each:.2f}" for each in seconds), strict=True)
    yield from _table(("clip", "frames", "seconds"), clips)
    kinds = {
        name: "quaternions of unknown order" if x == "quaternions" else x for name, x in library.kinds.items()
    }
    kinds |= {name: f"quaternions, {order}" for name, order in library.quaternions.items()}
    fields = (
        (
            name,
            str(list(values.shape[1:])),
            str(values.dtype).removeprefix("torch."),
            kinds.get(name, "plain"),
        )
        for name, values in library.fields.items()
    )
    yield from _table(("field", "a frame", "dtype", "kind"), fields)
    metadata = {name: _short(value) for name, value in library.metadata.items()}
    metadata |= {name: "differs between clips" for entry in library.clip_metadata for name in entry}
    if metadata:
        yield from _table(("metadata", "value"), metadata.items())


def _short(value: Any) -> str:
    if isinstance(value, list) and len(value) > 3:
        return f"{len(value)} names: {value[0]}, {value[1]}, ..., {value[-1]}"
    if isinstance(value, Tensor):
        return str(value.tolist() if value.numel() <= 3 else f"numbers {list(value.shape)}")
    return shorten(repr(value), 80)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
