"""An array that is appended to in constant time an element."""

import numpy as np


class Growing:
    def __init__(self, values: np.ndarray) -> None:
        self._buffer, self._count = values, len(values)

    @property
    def values(self) -> np.ndarray:
        """A view, valid until the next `extend`."""
        return self._buffer[: self._count]

    def __len__(self) -> int:
        return self._count

    def extend(self, more: np.ndarray) -> None:
        count = self._count + len(more)
        if count > len(self._buffer):
            buffer = np.empty((2 * count, *self._buffer.shape[1:]), self._buffer.dtype)
            buffer[: self._count] = self.values
            self._buffer = buffer
        self._buffer[self._count : count] = more
        self._count = count
