"""Writes an npz archive so that an interruption leaves the old file."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def writable(file: Path) -> Path:
    """Where a write to `file` would land, past any links. Raises if nothing may be written there."""
    file = Path(os.path.realpath(file))
    if os.path.lexists(file) and not file.is_file():
        raise ValueError(f"file must be a regular file or a new one, got {file}")
    # Renaming onto a file ignores its permissions, and so does `access` for the superuser.
    if file.exists() and not (file.stat().st_mode & 0o222 and os.access(file, os.W_OK)):
        raise PermissionError(f"{file}: it is read-only")
    return file


def write_npz(file: Path, arrays: Mapping[str, Any]) -> None:
    file = writable(file)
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
