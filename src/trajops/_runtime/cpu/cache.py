"""Compiled kernels on disk.

Numba's own cache does not notice a change in another source file, ignores a folder that it cannot write to,
and can pair a signature with the wrong code when two processes compile at once.
"""

import hashlib
import inspect
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

_RUNTIME = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelFiles:
    """One file for each `key` of a kernel, written whole or not at all.

    They lie in `NUMBA_CACHE_DIR` if that is set, and else in `__pycache__`. What cannot be written there goes
    to the user's cache folder. Both are read.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        source = Path(inspect.getfile(function))
        self._name, self._sources = f"{source.stem}.{function.__name__}", _source_digest(_family_of(source))
        own = f"{source.parent.name}_{_digest(str(source.parent).encode())}"
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        first = Path(numba.config.CACHE_DIR, own) if numba.config.CACHE_DIR else source.parent / "__pycache__"
        self._folders = first, Path(home, "trajops", own)

    def load(self, key: Any) -> bytes | None:
        for folder in self._folders:
            with suppress(OSError):
                content = (folder / self._file_name(key)).read_bytes()
                checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == checksum:
                    return payload
        return None

    def save(self, key: Any, payload: bytes) -> None:
        for folder in self._folders:
            with suppress(OSError):  # A read-only folder or a full disk must not fail the call.
                folder.mkdir(parents=True, exist_ok=True)
                partial = folder / f"{uuid.uuid4().hex}.partial"
                try:
                    partial.write_bytes(hashlib.sha256(payload).digest() + payload)
                    partial.replace(folder / self._file_name(key))
                finally:
                    partial.unlink(missing_ok=True)
                for path in folder.glob(f"{self._name}-*.kernel"):
                    if f"-{self._sources}-" not in path.name:
                        path.unlink(missing_ok=True)
                return

    def _file_name(self, key: Any) -> str:
        target = repr((key, numba.__version__, numba.config.BOUNDSCHECK, numba.config.OPT))
        return f"{self._name}-{self._sources}-{_digest(target.encode())}.kernel"


def _family_of(source: Path) -> Path:
    """The folder whose files a kernel may depend on, beside the runtime: families share no other code."""
    return next((folder for folder in source.parents if folder.parent == _RUNTIME.parent), source.parent)


@cache
def _source_digest(family: Path) -> str:
    return _digest(
        b"".join(path.read_bytes() for path in sorted([*_RUNTIME.rglob("*.py"), *family.rglob("*.py")]))
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
