"""Finds the budget that memory allows."""

import gc
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from trajops._runtime.checks import check_float, check_int, describe
from trajops._runtime.memory import is_out_of_memory

MemoryTest = Callable[[Exception], bool]

_PRECISION = 1.05
_SMALLEST_SHARE = 2**-20  # Of `start`, for budgets that are floats.


def memory_test(own: MemoryTest | None) -> MemoryTest:
    """Our test for a failed allocation, and beside it the user's."""
    if own is not None and not callable(own):
        raise TypeError(f"is_out_of_memory must be a function of an error, got {describe(own)}")
    return is_out_of_memory if own is None else lambda error: is_out_of_memory(error) or own(error)


def free_memory() -> None:
    """Call it after the `except` block: until then the traceback holds the failed call's tensors."""
    gc.collect()
    torch.cuda.empty_cache()


def find_budget(
    run: Callable[[Any], object],
    *,
    start: float,
    maximum: float,
    margin: float = 0.9,
    is_out_of_memory: MemoryTest | None = None,
) -> Any:
    """The largest budget at which `run(budget)` fits in memory, to within 5%, times `margin`.

    It knows the errors of torch's allocators, of Warp and of AOTInductor.

    Args:
        run: does the job's heaviest work at that budget, such as a forward and a backward pass. Include
            the optimizer's step, if it keeps a state.
        start: the first budget to try. It doubles or halves from there.
        maximum: the largest to try. If it and `start` are integers, so are all budgets.
        margin: leaves room for fragmentation, and for batches of other shapes.
        is_out_of_memory: a test of your own for an error, beside ours. Any other error is raised.

    >>> def run(budget):
    ...     if budget > 1000:
    ...         raise torch.OutOfMemoryError
    >>> find_budget(run, start=100, maximum=10_000)
    893
    """
    if not callable(run):
        raise TypeError(f"run must be a function of the budget, got {describe(run)}")
    ran_out = memory_test(is_out_of_memory)
    whole = isinstance(start, numbers.Integral) and isinstance(maximum, numbers.Integral)
    start = check_int("start", start, minimum=1) if whole else check_float("start", start, positive=True)
    maximum = check_int("maximum", maximum) if whole else check_float("maximum", maximum)
    if maximum < start:
        raise ValueError(f"maximum must be at least start = {start}, got {maximum}")
    margin = check_float("margin", margin, positive=True, maximum=1)
    rounded: Callable[[float], float] = int if whole else float

    fits, fails, budget = 0.0, math.inf, start
    while True:
        try:
            run(budget)
            fits = budget
        except Exception as error:
            if not ran_out(error):
                raise
            if not fits and budget <= (1 if whole else start * _SMALLEST_SHARE):
                error.add_note(f"find_budget: run is out of memory even at a budget of {budget}")
                raise
            fails = budget
        free_memory()
        if fits == maximum or (fits and fails <= max(fits * _PRECISION, fits + whole)):
            return max(rounded(fits * margin), rounded(whole))
        if fails == math.inf:
            budget = min(2 * budget, maximum)
        else:
            budget = max(rounded(math.sqrt(fits * fails) if fits else fails / 2), rounded(fits + whole))
