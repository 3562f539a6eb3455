"""How much memory the files of one load may take."""

from pathlib import Path

import torch

from trajops._runtime.memory import check_fits

# A file may expand to _FREE_BYTES, plus _GROWTH times its own size.
_FREE_BYTES, _GROWTH = 1 << 24, 100


class LimitError(ValueError):
    """A refusal for size, which a reader must not take for damage."""


class Allowance:
    """The bytes that the files of one load may still unpack to."""

    def __init__(self, limit: int) -> None:
        self._limit, self._spent = limit, 0

    def spend(self, size: int, file: Path) -> None:
        self._spent += size
        if self._spent > self._limit:
            raise LimitError(
                f"{file}: with it the clips unpack to {self._spent:,} bytes, past max_bytes = {self._limit:,}"
            )
        try:
            check_fits(f"{file}: unpacking the clips", self._spent, torch.device("cpu"))
        except ValueError as error:
            raise LimitError(str(error)) from None


class Budget:
    """The bytes built from one file. Its own `size` is already spent, so the allowance pays the excess."""

    def __init__(self, file: Path, allowance: Allowance, size: int) -> None:
        self.file, self._allowance, self._size = file, allowance, size
        self._built, self._spent = 0, size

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
