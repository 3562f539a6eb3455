"""The sigmoid and tanh of vectors, to a few units in the last place. Both keep a NaN."""

import math

import numpy as np

from trajops._runtime.cpu.jit import inline
from trajops._runtime.cpu.powers import exp2_fraction, fraction, nearest_whole, scale2
from trajops._runtime.cpu.span import Span, itemsize_of
from trajops._runtime.cpu.vector import Vector, fma, full_like, maximum, minimum

_LOG2_E = math.log2(math.e)
_SATURATED = 120  # 2**120 fits every float type, and swamps the 1 that it is added to.
_TAYLOR = np.array([math.log(2) ** k / math.factorial(k) for k in range(14)])  # Of 2**x.


@inline
def _split(power: Vector) -> tuple[Vector, Vector]:
    power = maximum(-_SATURATED, minimum(_SATURATED, power))
    return nearest_whole(power), fraction(power)


@inline
def sigmoid(x: Vector) -> Vector:
    whole, part = _split(x * -_LOG2_E)
    return 1 / (1 + scale2(exp2_fraction(part), whole))


@inline
def tanh(x: Vector, like: Span) -> Vector:
    """m / (m + 2) with m = exp(2x) - 1, summed without its 1 so that a small x keeps its digits."""
    whole, part = _split(x * (2 * _LOG2_E))
    degree = 7 if itemsize_of(like) == 4 else 13
    series = full_like(x, _TAYLOR[degree])
    for k in range(degree - 1, 0, -1):
        series = fma(series, part, _TAYLOR[k])
    scale = scale2(full_like(x, 1), whole)
    m = fma(scale, series * part, scale - 1)
    return m / (m + 2)
