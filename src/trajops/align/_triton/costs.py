"""A tile's costs from direct differences, which do not cancel far from the origin, and their gradients.

Both work on blocks [terms of a sum, results of a lane, lanes], so that no sum crosses lanes, and load the
next block before they use this one. A *side* is a pointer to its first frame, and the number of its frames.
"""

import triton
import triton.language as tl

from trajops.align._triton.sweeps import INF

TERMS = tl.constexpr(4)


@triton.jit
def fill_costs(
    costs: tl.tensor,
    x_side: tl.tuple,
    y_side: tl.tuple,
    channels: tl.tensor,
    COST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write `costs` [TILE, TILE]."""
    ROWS: tl.constexpr = min(TILE, 16)
    x, rows = x_side
    y, columns = y_side
    column, term = _indices(TILE)[None, :], _indices(TERMS)[:, None, None]
    y_block, y_exists = (column * channels)[None] + term, (column < columns)[None]
    done = 0
    while done < rows:
        row = done + _indices(ROWS)[:, None]
        x_block, x_exists = (row * channels)[None] + term, (row < rows)[None]
        next_a = _load(x, x_block, x_exists & (term < channels))
        next_b = _load(y, y_block, y_exists & (term < channels))
        total, start = tl.full((ROWS, TILE), 0, next_a.dtype), 0
        while start < channels:
            # An infinite frame costs inf, even against another one. Only a NaN gives NaN.
            difference = tl.where(next_a == -INF, INF, next_a) - tl.where(next_b == INF, -INF, next_b)
            start += TERMS
            more = term < channels - start
            next_a = _load(x + start, x_block, x_exists & more)
            next_b = _load(y + start, y_block, y_exists & more)
            total += tl.sum(tl.abs(difference) if COST == "manhattan" else difference * difference, 0)
        if COST == "euclidean":
            total = tl.sqrt(total)
        tl.store(costs + _flat(row * TILE + column), _flat(total))
        done += ROWS


@triton.jit
def add_gradient(
    gradient: tl.tensor,
    own_side: tl.tuple,
    other_side: tl.tuple,
    channels: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    OWN_STRIDE: tl.constexpr,
    COST: tl.constexpr,
    SKIPS: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Add the gradient of the weighted costs in one side's frames, which lie `OWN_STRIDE` apart in a tile."""
    OTHER_STRIDE: tl.constexpr = TILE // OWN_STRIDE
    own, own_count = own_side
    other, other_count = other_side
    frame, term = _indices(TILE)[None, :], _indices(TERMS)[:, None, None]
    cells, own_exists = frame[None] * OWN_STRIDE + term * OTHER_STRIDE, (frame < own_count)[None]
    done = 0
    while done < channels:
        channel = done + _indices(CHANNELS)[:, None]
        at, exists = frame * channels + channel, (frame < own_count) & (channel < channels)
        block, block_exists = term * channels + channel[None], (channel < channels)[None]
        a, more = _load(own, at, exists)[None], term < other_count
        next_b = _load(other, block, block_exists & more)
        next_weight = _load(weights, cells, own_exists & more)
        total, start = tl.full((CHANNELS, TILE), 0, a.dtype), 0
        while start < other_count:
            weight, slope = next_weight, a - next_b
            if COST == "euclidean":
                distance = _load(costs + start * OTHER_STRIDE, cells, own_exists & more)
                weight /= tl.where(distance > 0, distance, INF)
            elif COST == "manhattan":
                slope = tl.where(slope > 0, 1.0, tl.where(slope < 0, -1.0, 0.0))
            if SKIPS:  # A frame that no path meets may be infinite.
                slope = tl.where(weight == 0, 0, slope)
            start += TERMS
            more = term < other_count - start
            next_b = _load(other + start * channels, block, block_exists & more)
            next_weight = _load(weights + start * OTHER_STRIDE, cells, own_exists & more)
            total += tl.sum(weight * slope, 0)
        total *= 2 if COST == "sqeuclidean" else 1
        targets, wanted = gradient + _flat(at), _flat(exists)
        tl.store(targets, tl.load(targets, wanted) + _flat(total), wanted)
        done += CHANNELS


@triton.jit
def _indices(COUNT: tl.constexpr) -> tl.tensor:
    """A range that the compiler takes as scattered. It would lay the lanes along any axis that is not."""
    return tl.max_contiguous(tl.arange(0, COUNT), 1)


@triton.jit
def _flat(block: tl.tensor) -> tl.tensor:
    """A flat access has its lanes along the block's last axis. Otherwise, Triton's versions disagree."""
    return tl.reshape(block, (block.numel,))


@triton.jit
def _load(origin: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    FLAT: tl.constexpr = (offsets.numel,)
    return tl.reshape(tl.load(origin + tl.reshape(offsets, FLAT), tl.reshape(mask, FLAT), 0), offsets.shape)
