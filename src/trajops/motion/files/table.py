"""Reads a table of numbers as people and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import numpy as np

from trajops.motion.files.source import Allowance

# Only titles and names go beyond ASCII, so one code page that takes any byte serves for all the others.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "latin-1"]
DELIMITERS = (",", ";", "\t", "|", " ")
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
# What a spreadsheet writes for an error, in any language, or for a column too narrow: #N/A, #NV, #####.
_ERROR_VALUE = re.compile(r"#[^\s\d,;|.+\-a-z][^\s,;|a-z]*")
# A code fence or a remark, but not a row that begins with an error value.
_COMMENT = re.compile(rf"\s*(```|(?!{_ERROR_VALUE.pattern}[\s,;|\"]+[-+.#\d])#(?![A-Z/0]+[!?]|N/A))")
_DECIMAL = re.compile(r"\W*\d+[.,]\d")
_CELL_BYTES, _LINE_BYTES = 160, 400
_MISSING = ("NA", "N/A", "NULL", "NONE")
_STAND_INS = {
    "\N{MINUS SIGN}": "-",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    "\ufeff": "",
}


@dataclass
class Table:
    values: np.ndarray  # float64 [rows, columns]
    lines: list[int]  # each row's line in the file, from 1
    headers: list[list[str]]  # the rows above them that have a cell for most columns
    remarks: list[str]  # the titles and comments above them


def read_table(file: Path, allowance: Allowance, check_header: bool) -> Table:
    filled = [(number, line) for number, line in read_lines(file, allowance) if line.strip(' \t,;|"')]
    lines = [(number, line) for number, line in filled if not _COMMENT.match(line)]
    if not lines:
        raise ValueError(f"{file}: it holds no rows")
    delimiter = _choose_delimiter([line for _, line in lines])
    rows = [(number, split(line, delimiter)) for number, line in lines]
    titles = next((index for index, (_, cells) in enumerate(rows) if is_data(cells)), None)
    if titles is None:
        raise ValueError(f"{file}: it holds no rows of numbers; line {lines[-1][0]} is {lines[-1][1][:60]!r}")
    numbers, body = [number for number, _ in rows[titles:]], [cells for _, cells in rows[titles:]]

    # Columns that are empty throughout, at either side, are a spreadsheet's margin.
    margin = min(next((i for i, cell in enumerate(cells) if cell.strip()), 0) for cells in body)
    widths = [_width(cells) for cells in body]
    counts = Counter(widths)
    width = max(counts, key=lambda width: (counts[width], width))
    headers = {number: cells for number, cells in rows[:titles] if _width(cells) > (margin + width) / 2}
    if delimiter == " ":  # A title's words would pass for names.
        headers = {number: cells for number, cells in headers.items() if len(cells) == width}
    named = next(map(_width, headers.values()), width)
    if check_header and named != width and len(counts) == 1:
        raise ValueError(
            f"{file}, line {numbers[0]}: the rows have {width - margin} values, "
            f"but the header names {named - margin} columns"
        )
    for number, found in zip(numbers, widths, strict=True):
        if found != width:
            raise ValueError(
                f"{file}, line {number}: the row has {found - margin} values, "
                f"and the others have {width - margin}"
            )
    return Table(
        parse_cells(file, numbers, [cells[margin:width] for cells in body], margin),
        numbers,
        [
            [normalize("NFKC", cell).strip() for cell in cells[margin:width]]
            for cells in headers.values()
            if cells[margin:]
        ],
        [normalize("NFKC", line) for number, line in filled if number < numbers[0] and number not in headers],
    )


def is_table(file: Path) -> bool:
    """Whether a row near its start has as many numbers as a clip's must, and little else."""
    with file.open("rb") as stream:
        lines = stream.read(1 << 20).replace(b"\0", b"").decode("latin-1").splitlines()
    rows = (re.findall(r'[^\s,;|"]+', line) for line in lines)
    return any(len(cells) >= 7 and is_data(cells) for cells in rows)


def read_lines(file: Path, allowance: Allowance) -> Iterable[tuple[int, str]]:
    """Each line with its number, from 1."""
    allowance.spend(file.stat().st_size, file)
    content = file.read_bytes()
    # Python's strings take far more memory than the text of short cells and lines does.
    sample = content[len(content) // 2 :][: 1 << 16]
    cells, lines = (max(sample.count(x.encode()) for x in marks) for marks in (DELIMITERS, "\n\r"))
    growth = 4 + (_CELL_BYTES * cells + _LINE_BYTES * lines) / max(len(sample), 1)
    allowance.check(int(growth * len(content)), file, "parsing it")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(_decode(file, content), final=True)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file}, line {line}: it is not text, or is cut short")
    for character, plain in _STAND_INS.items():
        text = text.replace(character, plain)
    return enumerate(text.rstrip("\x1a").split("\n"), 1)


def _decode(file: Path, content: bytes) -> str:
    import chardet

    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, no_match_encoding="latin-1"
    )
    encoding = found["encoding"] or "latin-1"  # chardet names none if there are control characters.
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file}: it is cut short or damaged at byte {error.start} ({error.reason})"
        ) from None


def split(line: str, delimiter: str) -> list[str]:
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    try:
        line = line.strip() if delimiter == " " else line
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def _choose_delimiter(lines: list[str]) -> str:
    """The one that leaves the fewest cells that are not numbers, and then the most that are."""
    probe = max(lines[len(lines) // 2], lines[-1], key=lambda line: sum(map(line.count, "0123456789")))

    def fitness(delimiter: str) -> tuple[float, int]:
        cells = [cell for cell in split(probe, delimiter) if cell.strip()]
        numbers = sum(bool(NUMBER.fullmatch(cell.strip())) for cell in cells)
        return numbers / max(len(cells), 1), numbers

    return max((delimiter for delimiter in DELIMITERS if delimiter in probe), key=fitness, default=",")


def is_data(cells: list[str]) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    if len(filled) > 2 and filled == [str(index) for index in range(len(filled))]:
        return False  # The header that pandas writes for unnamed columns.
    # A row of misspelled numbers is an error to report, not a title to pass over.
    numbers = sum(bool(NUMBER.fullmatch(cell) or _DECIMAL.match(cell)) for cell in filled)
    missing = sum(cell.upper() in _MISSING or bool(_ERROR_VALUE.fullmatch(cell)) for cell in filled)
    return numbers + missing > len(filled) / 2


def _width(cells: list[str]) -> int:
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def parse_cells(file: Path, numbers: list[int], body: list[list[str]], margin: int) -> np.ndarray:
    text = "\n".join(cell for cells in body for cell in cells)
    mixes_marks = "," in text and "." in text
    # Python's float also takes underscores and the digits of other scripts.
    if not mixes_marks and "_" not in text and text.isascii():
        try:
            return np.array(list(map(float, text.replace(",", ".").split("\n")))).reshape(len(body), -1)
        except ValueError:
            pass
    rarer_mark = min(",.", key=text.count) if mixes_marks else None
    for number, cells in zip(numbers, body, strict=True):
        for column, cell in enumerate(cells, margin + 1):
            place = f"{file}, line {number}, column {column}"
            if not cell.strip():
                raise ValueError(f"{place}: the cell is empty")
            if not NUMBER.fullmatch(cell.strip(" \t")):
                raise ValueError(f"{place}: {cell[:40]!r} is not a number")
            if rarer_mark is not None and rarer_mark in cell:
                raise ValueError(
                    f"{place}: {cell!r} is ambiguous, as the file has both commas and points in its numbers; "
                    "save it with one decimal mark and no thousands separators"
                )
    raise AssertionError("every cell is a number")
