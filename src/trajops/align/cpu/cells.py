"""The recurrence, for one pass: two columns of a strip's rows, in every lane at once.

Soft-DTW is computed without logarithms. With K = exp(-cost / gamma),

    Z[i, j] = K[i, j] * (Z[i-1, j-1] + Z[i-1, j] + Z[i, j-1]),   value = -gamma * ln Z[n-1, m-1].

Z would underflow at once, so it is a pair (mantissa, exponent), both floats. The three terms' fractions of
their sum are the chances that a path came that way, and the backward sweep only multiplies by them.

A float32 exponent is exact up to 2**24. So the edge between strips holds float64 exponents, and a pass
works relative to an offset: the largest exponent that enters it. Hard DTW keeps minus the best
path's cost in place of each Z, always in float64 and with no offset, so that equal sums stay equal.

A strip's *state* is the column left of the pass: a Z for the row above the strip and for each of its rows,
then their largest exponent, then their offset.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.powers import (
    exp2_fraction,
    exponent_of,
    exponent_unit,
    fraction,
    mantissa_of,
    nearest_whole,
    rescaled,
)
from trajops._runtime.cpu.span import (
    Span,
    itemsize_of,
    lanes_of,
    load,
    load_beside,
    reinterpret,
    splat,
    store,
)
from trajops._runtime.cpu.vector import Vector, convert_like, fma, maximum, select

Scaled: TypeAlias = tuple[Vector, Vector]  # mantissa * 2**(exponent / exponent_unit)
Terms: TypeAlias = tuple[Vector, Vector, Vector]  # diagonal, up, left, on one scale

TERMS_PER_ROW = 6
SMALLEST_GAMMA = 1e-200  # Below it, costs over gamma would pass for forbidden even in float64.
SAFE_FLOAT32_COST = 1e18  # As a multiple of gamma. No path of such costs comes near `forbidden_exponent`.


class Border(NamedTuple):
    """What enters a tile or a pass: the state from the left, and the edge from above."""

    state: Span
    mantissas: Span
    exponents: Span
    odd_at: int  # The distance in the edge from an even column to the odd one after it.


@inline
def forbidden_exponent(like: Span) -> float:
    """Stands for Z = 0. It is finite, even summed down a strip, as -inf less -inf would be NaN."""
    return -(2.0**116) if itemsize_of(like) == 4 else -(2.0**1000)


@inline
def negligible_adjoint(like: Span) -> float:
    """A probability that is dropped, far below rounding. What only such adjoints reach is skipped."""
    return 2.0**-40 if itemsize_of(like) == 4 else 2.0**-80


@inline
def state_size(rows: int, lanes: int) -> int:
    return (2 * rows + 5) * lanes


@inline
def offsets_of(state: Span, rows: int) -> Span:
    return reinterpret(state + (2 * rows + 3) * lanes_of(state), np.float64)


@inline
def hard_sums_of(state: Span, row: int) -> Span:
    """The float64 that hard DTW keeps in the place of a Z. Row 0 is the one above the strip."""
    return reinterpret(state + 2 * row * lanes_of(state), np.float64)


@inline
def normalised(mantissa: Vector, exponent: Vector) -> Scaled:
    """Bring a mantissa back into range. Once a pass is enough, as each cell multiplies it by 4.3 at most."""
    return mantissa_of(mantissa), fma(exponent_of(mantissa), exponent_unit(exponent), exponent)


@inline
def soft_cell(diagonal: Scaled, up: Scaled, left: Scaled, log_k: Vector) -> tuple[Scaled, Terms]:
    exponent = maximum(maximum(diagonal[1], left[1]), up[1])
    from_diagonal = rescaled(diagonal[0], diagonal[1], exponent)
    from_up = rescaled(up[0], up[1], exponent)
    from_left = rescaled(left[0], left[1], exponent)
    mantissa = (from_diagonal + from_left + from_up) * exp2_fraction(fraction(log_k))
    z = mantissa, fma(nearest_whole(log_k), exponent_unit(log_k), exponent)
    return z, (from_diagonal, from_up, from_left)


@inline
def _hard_cell(diagonal: Vector, up: Vector, left: Vector, cost: Vector) -> Vector:
    best = maximum(maximum(diagonal, left), up)
    return best - convert_like(best, cost)


@inline
def _record(terms: Span, row: int, even: Terms, odd: Terms) -> None:
    lanes = lanes_of(terms)
    terms += row * TERMS_PER_ROW * lanes
    store(terms, 0, even[0])
    store(terms, lanes, even[1])
    store(terms, 2 * lanes, even[2])
    store(terms, 3 * lanes, odd[0])
    store(terms, 4 * lanes, odd[1])
    store(terms, 5 * lanes, odd[2])


@inline
def soft_pass(
    border: Border, rows: int, costs: tuple[Span, Span], scale: float, terms: Span, record: bool
) -> None:
    """Move the state two columns right, and the edge to the strip's last row.

    `costs` are the two columns', and `scale` turns them into log2 K. With `record`, fill in `terms`.
    """
    state, mantissas, exponents, odd_at = border
    lanes, floor, offsets = lanes_of(state), forbidden_exponent(state), offsets_of(state, rows)
    even_top, odd_top = load_beside(exponents, 0, state), load_beside(exponents, odd_at, state)
    old_offset = load_beside(offsets, 0, state)
    left_peak = old_offset + convert_like(offsets, load(state, (2 * rows + 2) * lanes))
    offset = maximum(maximum(even_top, odd_top), maximum(left_peak, floor))
    shift = convert_like(state, old_offset - offset)

    even = normalised(load(mantissas, 0), maximum(convert_like(state, even_top - offset), floor))
    odd = normalised(load(mantissas, odd_at), maximum(convert_like(state, odd_top - offset), floor))
    diagonal = normalised(load(state, 0), load(state, lanes) + shift)
    store(state, 0, odd[0])
    store(state, lanes, odd[1])
    peak, lowest = odd[1], floor / exponent_unit(state)
    for row in range(rows):
        at = 2 * row * lanes
        left = normalised(load(state, at + 2 * lanes), load(state, at + 3 * lanes) + shift)
        even_up = even
        even, even_terms = soft_cell(
            diagonal, even_up, left, maximum(load(costs[0], row * lanes) * scale, lowest)
        )
        odd, odd_terms = soft_cell(even_up, odd, even, maximum(load(costs[1], row * lanes) * scale, lowest))
        store(state, at + 2 * lanes, odd[0])
        store(state, at + 3 * lanes, odd[1])
        peak = maximum(peak, odd[1])
        diagonal = left
        if record:
            _record(terms, row, even_terms, odd_terms)

    store(state, (2 * rows + 2) * lanes, peak)
    store(offsets, 0, offset)
    store(mantissas, 0, even[0])
    store(mantissas, odd_at, odd[0])
    store(exponents, 0, convert_like(exponents, even[1]) + offset)
    store(exponents, odd_at, convert_like(exponents, odd[1]) + offset)


@inline
def hard_pass(border: Border, rows: int, costs: tuple[Span, Span]) -> None:
    """`soft_pass` at gamma 0, for the value alone."""
    state, _, edge, odd_at = border
    lanes = lanes_of(state)
    even, odd = load_beside(edge, 0, state), load_beside(edge, odd_at, state)
    diagonal = load_beside(hard_sums_of(state, 0), 0, state)
    store(hard_sums_of(state, 0), 0, odd)
    for row in range(rows):
        sums = hard_sums_of(state, row + 1)
        left = load_beside(sums, 0, state)
        even_up = even
        even = _hard_cell(diagonal, even_up, left, load(costs[0], row * lanes))
        odd = _hard_cell(even_up, odd, even, load(costs[1], row * lanes))
        store(sums, 0, odd)
        diagonal = left
    store(edge, 0, even)
    store(edge, odd_at, odd)


@inline
def _flushed(adjoint: Vector, negligible: float) -> Vector:
    return select(adjoint > negligible, adjoint, 0.0)


@inline
def _load_terms(cell: Span) -> tuple[Terms, Vector]:
    terms = load(cell, 0), load(cell, lanes_of(cell)), load(cell, 2 * lanes_of(cell))
    return terms, 1.0 / (terms[0] + terms[2] + terms[1])


@inline
def backward_pass(
    adjoints: Span, rows: int, edge: Span, odd_at: int, terms: Span, weights: tuple[Span, Span]
) -> None:
    """A pass, backward: move `adjoints` two columns left, and those in `edge` to the row above the strip.

    `adjoints` has a vector for each Z of a state. `weights` gets each cell's probability.
    """
    lanes, negligible = lanes_of(adjoints), negligible_adjoint(adjoints)
    into_even, into_odd = load(edge, 0), load(edge, odd_at)
    into_diagonal = splat(adjoints, 0.0)
    for row in range(rows - 1, -1, -1):
        cell = terms + row * TERMS_PER_ROW * lanes
        even_terms, even_inverse = _load_terms(cell)
        odd_terms, odd_inverse = _load_terms(cell + 3 * lanes)
        odd = into_odd + load(adjoints, (row + 1) * lanes)
        # Divide the adjoint, not the terms: total * (1 / total) rounds down but never up,
        # and as a factor at every cell it would drain a long path.
        odd_unit = odd * odd_inverse
        even = fma(odd_unit, odd_terms[2], into_even)
        even_unit = even * even_inverse
        store(weights[0], row * lanes, even)
        store(weights[1], row * lanes, odd)
        store(adjoints, (row + 1) * lanes, _flushed(fma(even_unit, even_terms[2], into_diagonal), negligible))
        into_diagonal = even_unit * even_terms[0]
        into_even = fma(even_unit, even_terms[1], odd_unit * odd_terms[0])
        into_odd = odd_unit * odd_terms[1]
    store(edge, 0, _flushed(into_even, negligible))
    store(edge, odd_at, _flushed(into_odd + load(adjoints, 0), negligible))
    store(adjoints, 0, _flushed(into_diagonal, negligible))
