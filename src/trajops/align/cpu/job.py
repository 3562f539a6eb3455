"""A job's options in the form that every CPU kernel takes: its costs, results, lengths and band."""

import numpy as np
from torch import Tensor

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.loops import ceil_div
from trajops._runtime.cpu.vector import Vector, fma
from trajops._runtime.memory import as_array

SQEUCLIDEAN, EUCLIDEAN, MANHATTAN, GIVEN = range(4)
COST_CODES = {"sqeuclidean": SQEUCLIDEAN, "euclidean": EUCLIDEAN, "manhattan": MANHATTAN, "given": GIVEN}
VALUE, GRADIENT, ALIGNMENT, WEIGHTS, PATH = range(5)
MODE_CODES = {"value": VALUE, "gradient": GRADIENT, "alignment": ALIGNMENT, "weights": WEIGHTS, "path": PATH}


def lengths_array(lengths: Tensor | None, batch: int, padded: int) -> np.ndarray:
    return np.full(batch, padded) if lengths is None else as_array(lengths).copy()


@inline
def add_difference(total: Vector, difference: Vector, cost: int) -> Vector:
    """One channel's part of a cost, or of its square for `EUCLIDEAN`."""
    return total + abs(difference) if cost == MANHATTAN else fma(difference, difference, total)


@inline
def band_of_row(row: int, rows: int, columns: int, band: int) -> tuple[int, int]:
    """The first and the last column that the band keeps."""
    shorter, longer = min(rows, columns), max(rows, columns)
    if band >= longer or shorter == 1:
        return 0, columns - 1
    if rows == columns:  # With no division.
        return max(row - band, 0), min(row + band, columns - 1)
    reach, centre = max(band * (shorter - 1), (longer - 1) // 2), row * (columns - 1)
    return max(ceil_div(centre - reach, rows - 1), 0), min((centre + reach) // (rows - 1), columns - 1)
