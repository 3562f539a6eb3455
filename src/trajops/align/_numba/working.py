"""A group's sizes, and the working memory that follows from them."""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.loops import ceil_div, fill_vectors
from trajops._runtime.cpu.span import Span, reinterpret
from trajops._runtime.cpu.target import VECTOR_BYTES
from trajops.align._numba import layout
from trajops.align._numba.cells import TERMS_PER_ROW, state_size
from trajops.align._numba.job import GRADIENT, VALUE
from trajops.align._numba.layout import Geometry, Memory, Shape


class Places(NamedTuple):
    """Where the parts of `Memory` begin, and the sizes of those that repeat, in floats."""

    y: int
    gradients: int
    states: int
    mantissas: int
    exponents: int
    workspaces: int
    checkpoints: int
    workspace_size: int
    checkpoint_size: int
    costs_size: int


@inline
def strips_of(all_rows: int, depth: int, most_rows: int, in_panels: bool) -> tuple[int, int]:
    """The number of strips, and a level's rows. These are evened out, unless a panel needs whole vectors."""
    strips = ceil_div(all_rows, depth * most_rows)
    return strips, min(all_rows, most_rows) if in_panels else ceil_div(all_rows, depth * strips)


@inline
def shape_of(geometry: Geometry, lanes: int, want: int, members: int, all_rows: int, columns: int) -> Shape:
    depth, most_rows, tile_passes, in_panels, keep = geometry
    strips, rows = strips_of(all_rows, depth, most_rows, in_panels)
    block = max(layout.ROW_BLOCK, in_panels * lanes)
    stored_rows = ceil_div(rows, block) * block
    passes = (columns >> 1) + depth
    return Shape(
        members=members,
        pairs=lanes // depth,
        depth=depth,
        strips=strips,
        rows=rows,
        stored_rows=stored_rows,
        # Odd numbers of vectors spread over the cache's sets, and a spare one lets copies overshoot.
        column_size=(stored_rows + 1) * lanes,
        odd_at=((ceil_div(passes + depth - 1, depth) + 1) | 1) * lanes,
        passes=passes,
        tile_passes=tile_passes,
        window=ceil_div(tile_passes + depth - 1, depth) * lanes,
        in_panels=in_panels,
        keeps_terms=keep and not in_panels and want != VALUE,
        keeps_costs=keep and in_panels,
    )


@inline
def panel_size(shape: Shape, channels: int, lanes: int) -> int:
    return ceil_div(channels, lanes) * lanes * shape.stored_rows


@inline
def front_size(shape: Shape, lanes: int) -> int:
    """A workspace begins with a vector of columns, for costs or weights. A tile's terms follow."""
    return max(lanes, 4) * shape.column_size


@inline
def places_of(shape: Shape, lanes: int, channels: int, want: int, workers: int) -> Places:
    backward, per_float64 = want != VALUE, 8 * lanes // VECTOR_BYTES
    if shape.in_panels:
        y = gradients = states = shape.strips * lanes * panel_size(shape, channels, lanes)
    else:
        y = shape.strips * shape.stored_rows * channels * lanes
        gradients = y + 2 * shape.odd_at * channels
        states = gradients * (1 + (want == GRADIENT))
    costs_size = shape.in_panels * 2 * shape.tile_passes * shape.column_size
    terms_size = backward * shape.tile_passes * shape.rows * TERMS_PER_ROW * lanes
    border_size = backward * (state_size(shape.rows, lanes) + 2 * shape.window * (1 + per_float64))
    checkpoint_size = terms_size if shape.keeps_terms else border_size + shape.keeps_costs * costs_size
    workspace_size = front_size(shape, lanes) + terms_size + costs_size

    mantissas = states + shape.strips * state_size(shape.rows, lanes)
    exponents = mantissas + 2 * shape.odd_at
    workspaces = exponents + 2 * shape.odd_at * per_float64
    checkpoints = workspaces + workers * workspace_size
    return Places(
        y=y,
        gradients=gradients,
        states=states,
        mantissas=mantissas,
        exponents=exponents,
        workspaces=workspaces,
        checkpoints=checkpoints,
        workspace_size=workspace_size,
        checkpoint_size=checkpoint_size,
        costs_size=costs_size,
    )


@inline
def bytes_of(places: Places, lanes: int, tiles: int) -> int:
    return (places.checkpoints + tiles * places.checkpoint_size) // lanes * VECTOR_BYTES


@inline
def memory_in(floats: Span, places: Places) -> Memory:
    """Divide `floats` into a group's memory, and clear its gradients."""
    fill_vectors(floats + places.gradients, places.states - places.gradients, 0.0)
    return Memory(
        x=floats,
        y=floats + places.y,
        x_gradient=floats + places.gradients,
        y_gradient=floats + places.gradients + places.y,
        states=floats + places.states,
        edge_mantissas=floats + places.mantissas,
        edge_exponents=reinterpret(floats + places.exponents, np.float64),
        checkpoints=floats + places.checkpoints,
        checkpoint_size=places.checkpoint_size,
        workspaces=floats + places.workspaces,
        workspace_size=places.workspace_size,
        costs_size=places.costs_size,
    )
