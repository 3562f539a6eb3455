"""Small kernels that exercise the CPU runtime."""

from typing import NamedTuple

import numpy as np

from trajops._runtime.cpu import powers
from trajops._runtime.cpu import span as memory
from trajops._runtime.cpu import vector as v
from trajops._runtime.cpu.jit import kernel, routine
from trajops._runtime.cpu.launch import spans
from trajops._runtime.cpu.parallel import parallel_for, parallel_stages
from trajops._runtime.cpu.span import lanes_of, load, span, store
from trajops._runtime.cpu.target import flush_denormals, restore_denormals


@kernel
def arithmetic(a, b, out):
    x, y, z = span(a), span(b), span(out)
    n = a.size
    for i in range(0, n, lanes_of(x)):
        p, q = load(x, i), load(y, i)
        total = p
        total += 2 * q - 1
        store(z, i, total)
        store(z + n, i, v.fma(p, q, 0.5) / -q)
        store(z + 2 * n, i, v.select((p < q) & ~(p >= 0) | (p != p), v.sqrt(abs(q)), 7))
        store(z + 3 * n, i, v.maximum(0, p))
        store(z + 4 * n, i, v.minimum(p, q))


@kernel
def powers_of_two(a, out):
    x, z = span(a), span(out)
    for i in range(0, a.size, lanes_of(x)):
        t = load(x, i)
        part = powers.fraction(t)
        power = powers.scale2(powers.exp2_fraction(part), t - part)
        store(z, i, power)
        store(z + a.size, i, powers.exponent_of(power))
        store(z + 2 * a.size, i, powers.mantissa_of(power))


@kernel
def scale_down(a, steps, out):
    x = span(a)
    for i in range(0, a.size, lanes_of(x)):
        larger = powers.nearest_whole(load(span(steps), i)) * powers.exponent_unit(x)
        store(span(out), i, powers.rescaled(load(x, i), v.full_like(larger, 0), larger))


@kernel
def copy_and_sum(a, out):
    x, z = span(a), span(out)
    total = memory.splat(x, 0)
    for i in range(0, a.size, lanes_of(x)):
        part = memory.load_first(x, i, a.size - i)
        memory.store_first(z, i, part, a.size - i)
        total += part
    sums = np.empty(lanes_of(x), a.dtype)
    store(span(sums), 0, total)
    return sums.sum(), v.any_lane(total < 0)


@kernel
def move(a, indices, out):
    x = span(a)
    for i in range(0, indices.size, lanes_of(x)):
        at = memory.load_beside(span(indices), i, x)
        memory.scatter(span(out), at + 1, at >= 0, memory.gather(x, at, at >= 0))


@kernel
def halve_flushed(a):
    mode = flush_denormals()
    a[0] *= np.float32(0.5)
    restore_denormals(mode)
    a[1] *= np.float32(0.5)


@routine
def _visit(index, worker, visits, workers, failing):
    if index == failing:
        raise ValueError("failing")
    for _ in range(2000):
        visits[index] = np.sqrt(visits[index] * visits[index])
    visits[index] += 1
    workers[index] = worker


@kernel
def visit(threads, visits, workers, failing):
    parallel_for(threads, _visit, visits.size, (span(visits), span(workers), failing))


@routine
def _add_up_last_stage(index, worker, width, cells):
    stage = index // width
    for i in range(width):
        cells[index + width] += cells[stage * width + i] / width
    cells[index + width] += 1


@kernel
def count_stages(threads, cells):
    """Each row becomes 1 more than the mean of the row before."""
    stages, width = cells.shape
    parallel_stages(threads, _add_up_last_stage, stages - 1, width, (width, span(cells)))


class Fields(NamedTuple):
    array: np.ndarray


@kernel
def second_element(fields):
    return spans(fields).array[1]
