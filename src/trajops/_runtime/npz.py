"""Writes an npz archive so that an interruption leaves the old file."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def write_npz(file: Path, arrays: Mapping[str, Any]) -> None:
    file = file.resolve()  # A link stays a link.
    if file.exists() and not file.is_file():
        raise ValueError(f"file must be a regular file or a new one, got {file}")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"{file.parent}: no such folder")
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            np.savez(stream, **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
