"""Stacks on a GPU, in one launch that moves words of up to 8 bytes.

A program fills one tile of the result, `[steps, words of a stack]`, and reads only inputs.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trajops._runtime.gpu.jit import kernel, launch
from trajops.rollout.stack import op
from trajops.rollout.stack.op import StackJob

TILE_WORDS = 1024
_AXES = 3  # Layouts with fewer leading axes get more, of size 1.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def stack(job: StackJob) -> Tensor:
    return op.run_kernel(_run, job)


def stack_into(job: StackJob) -> None:
    op.run_kernel_into(_run, job)


def _run(job: StackJob, out: Tensor) -> None:
    if out.numel() == 0:
        return
    axes, count = job.flags.ndim, math.prod(job.steps_shape())
    if axes > _AXES or out.nbytes // count >= 2**31:  # Places within a stack are 32-bit.
        op.copy_into(out, op.stack(job))
        return
    chunks, elements = job.chunks()
    history = None if job.history is None else job.history.contiguous()
    constant = None if job.fill is None else out.new_full((elements,), job.fill)
    word = _widest_word(elements, axes, [job.x, job.next_frames], [history, out])
    chunk = elements * out.itemsize // word
    words = chunks * job.n * chunk
    tile_words = min(max(triton.next_power_of_2(words), 16), TILE_WORDS)
    tile_steps = TILE_WORDS // tile_words

    def strides(tensor: Tensor | None, unit: int) -> list[int]:
        given = [] if tensor is None else [s * tensor.itemsize // unit for s in tensor.stride()[:axes]]
        return given + [0] * (_AXES - len(given))

    size0, size1, size2 = *job.flags.shape, *(1,) * (_AXES - axes)
    x0, x1, x2 = strides(job.x, word)
    next0, next1, next2 = strides(job.next_frames, word)
    flags0, flags1, flags2 = strides(job.flags, 1)
    launch(
        _stack,
        triton.cdiv(count, tile_steps) * triton.cdiv(words, tile_words),
        out=_as_words(out, word),
        x=_as_words(job.x, word),
        next_frames=_as_words(job.next_frames, word),
        history=_as_words(history, word),
        constant=_as_words(constant, word),
        flags=job.flags,
        edge=None if job.edge is None else job.edge.contiguous(),
        at=None if job.at is None else job.at.contiguous(),
        count=count,
        size0=size0, size1=size1, size2=size2,
        x0=x0, x1=x1, x2=x2,
        next0=next0, next1=next1, next2=next2,
        flags0=flags0, flags1=flags1, flags2=flags2,
        n=job.n,
        chunk=chunk,
        words=words,
        AXES=axes,
        TIME=job.time_dim,
        DONES=job.are_dones,
        CIRCULAR=job.circular,
        STEPS=tile_steps,
        WORDS=tile_words,
    )  # fmt: skip


def _widest_word(elements: int, axes: int, strided: list[Tensor | None], dense: list[Tensor | None]) -> int:
    """The largest word, in bytes, that divides the size and the address of every chunk of every tensor."""
    tensors = [tensor for tensor in (*strided, *dense) if tensor is not None]
    strides = [stride for tensor in strided if tensor is not None for stride in tensor.stride()[:axes]]
    # `view` needs whole words before a tensor in its storage. One from DLPack may itself start anywhere.
    offsets = [int(tensor.storage_offset()) for tensor in tensors]
    addresses = [tensor.data_ptr() for tensor in tensors]
    return math.gcd(8, math.gcd(elements, *strides, *offsets) * tensors[0].itemsize, *addresses)


def _as_words(tensor: Tensor | None, word: int) -> Tensor | None:
    """The tensor's first word, which is all that a launch needs of it."""
    return (
        None
        if tensor is None
        else tensor.as_strided((max(word // tensor.itemsize, 1),), (1,)).view(_WORDS[word])
    )


@kernel
def _stack(
    out: tl.tensor,
    x: tl.tensor,
    next_frames: tl.tensor,
    history: tl.tensor,
    constant: tl.tensor,
    flags: tl.tensor,
    edge: tl.tensor,
    at: tl.tensor,
    count: tl.int64,
    size0: tl.int64,
    size1: tl.int64,
    size2: tl.int64,
    x0: tl.int64,
    x1: tl.int64,
    x2: tl.int64,
    next0: tl.int64,
    next1: tl.int64,
    next2: tl.int64,
    flags0: tl.int64,
    flags1: tl.int64,
    flags2: tl.int64,
    n: tl.int32,
    chunk: tl.int32,
    words: tl.int32,
    AXES: tl.constexpr,
    TIME: tl.constexpr,
    DONES: tl.constexpr,
    CIRCULAR: tl.constexpr,
    STEPS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(words, WORDS)
    index = ((tl.program_id(0) // tiles).to(tl.int64) * STEPS + tl.arange(0, STEPS))[:, None]
    word = (tl.program_id(0) % tiles * WORDS + tl.arange(0, WORDS))[None, :]
    used = (index < count) & (word < words)
    step = tl.minimum(index, count - 1)

    # The step's coordinates, split into its time and its row.
    if at is None:
        i0, i1, i2 = step // (size1 * size2), step // size2 % size1, step % size2
    else:
        i0, i1, i2 = _wrap(tl.load(at + step), size0), 0, 0
        if AXES > 1:
            i1 = _wrap(tl.load(at + count + step), size1)
        if AXES > 2:
            i2 = _wrap(tl.load(at + 2 * count + step), size2)
    if TIME == 0:
        t, steps, x_stride, flag_stride, row = i0, size0, x0, flags0, i1 * size2 + i2
    elif TIME == 1:
        t, steps, x_stride, flag_stride, row = i1, size1, x1, flags1, i0 * size2 + i2
    else:
        t, steps, x_stride, flag_stride, row = i2, size2, x2, flags2, i0 * size1 + i1
    row += tl.zeros_like(t)
    x += i0 * x0 + i1 * x1 + i2 * x2 - t * x_stride
    flags += i0 * flags0 + i1 * flags1 + i2 * flags2 - t * flag_stride

    # How many steps back the episode goes: the nearest start wins.
    reach = tl.zeros_like(t) + (n - 1)
    distance = tl.full((), n - 2, tl.int32)
    while distance >= 0:
        u = t - distance
        starts = tl.load(flags + _stored(u - DONES, steps, CIRCULAR) * flag_stride) != 0
        if CIRCULAR:
            if edge is not None:
                starts |= (_wrap(u, steps) == 0) & (tl.load(edge + row) != 0)
        elif history is None:
            starts |= u <= 0
        else:
            if DONES:
                starts = tl.where(u == 0, tl.load(edge + row) != 0, starts)
            starts &= u >= 0
        reach = tl.where(starts, distance, reach)
        distance -= 1

    # A stack is [chunks, n, chunk].
    slot, in_chunk = word // chunk % n, word % chunk
    in_frame = word // (chunk * n) * chunk + in_chunk
    back = n - 1 - slot - (next_frames is not None)
    source_t = t - tl.minimum(tl.maximum(back, 0), reach)
    # Each word is loaded from one source. Selecting among pointers does not compile for AMD.
    value, wanted = tl.zeros((STEPS, WORDS), out.dtype.element_ty), used
    if next_frames is not None:
        source = next_frames + i0 * next0 + i1 * next1 + i2 * next2 + in_frame
        value, wanted = _take(value, wanted, back < 0, source)
    if constant is not None:
        value, wanted = _take(value, wanted, back > reach, constant + in_chunk + tl.zeros_like(t))
    if history is not None:
        source = history + row * words + word + (n + source_t - slot) * chunk
        value, wanted = _take(value, wanted, source_t < 0, source)
    value |= tl.load(x + _stored(source_t, steps, CIRCULAR) * x_stride + in_frame, wanted, 0)
    tl.store(out + index * words + word, value, used)


@triton.jit
def _take(value: tl.tensor, wanted: tl.tensor, applies: tl.tensor, source: tl.tensor) -> Any:
    return value | tl.load(source, wanted & applies, 0), wanted & ~applies


@triton.jit
def _wrap(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Python's `%`. It also keeps a bad index of `at` in bounds, as raising an error would need a sync."""
    rest = index % size
    return tl.where(rest < 0, rest + size, rest)


@triton.jit
def _stored(t: tl.tensor, steps: tl.tensor, CIRCULAR: tl.constexpr) -> tl.tensor:
    return _wrap(t, steps) if CIRCULAR else tl.maximum(t, 0)
