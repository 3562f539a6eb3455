"""The sampler's state, and the jobs that change it. It is tensors only, so a captured step needs no host.

Counts decay without being touched. Each recorded step adds a `weight` that grows by `2 ** (1 / half_life)`,
and a count's present value is its entry over that weight.

Random numbers are SplitMix64 (Steele, Lea and Flood 2014) of a key, the environment and its number of
draws so far. They are the same on every backend, and no environment's draws depend on another's.

A bin's probability over its base is r = u + (1 - u) score / mean score, where u is `uniform_ratio`. With
`max_ratio` R it becomes min(R, c r), for the c >= 1 at which the probabilities sum to 1. Draws still take the
share u from the base, so the adaptive distribution holds base x (min(R, c r) - u).
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajops._runtime.memory import as_array

# The stages of an update, which may be combined.
RECORD, ADVANCE, RESET = 1, 2, 4

# The columns of `clips`.
LENGTH, FIRST_BIN, FIRST_FRAME = range(3)
# The rows of `counts`.
EXPOSURE, FAILURES = range(2)
# The rows of `cumulative`.
BASE, ADAPTIVE = range(2)
# The entries of `integers` and of `reals`.
INTEGERS, REALS = 7, 6
STEPS, KEY, BIN_FRAMES, KERNEL_SIZE, REFRESH_EVERY, MIN_REMAINING, SAMPLES = range(INTEGERS)
WEIGHT, GROWTH, UNIFORM_RATIO, START_RATIO, KERNEL_DECAY, MAX_RATIO = range(REALS)

# A weight past this is divided by it, with all counts. A power of two, so nothing is rounded.
LARGEST_WEIGHT = 2.0**100
# An adaptive distribution with less mass than this is nearly denormal, and counts as empty.
SMALLEST_MASS = 1e-280

# A draw takes four numbers, which choose the distribution, the bin, the frame, and whether to start at 0.
NUMBERS_PER_DRAW = 4
# SplitMix64's constants, as int64.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MIXER = 0x94D049BB133111EB - 2**64


class Tables(NamedTuple):
    clip: Tensor  # int64 [envs]
    frame: Tensor  # int64 [envs]
    global_frame: Tensor  # int64 [envs]
    draws: Tensor  # int64 [envs]: how many draws each has made
    clips: Tensor  # int64 [clips, 3]
    bin_clip: Tensor  # int64 [bins]
    counts: Tensor  # float64 [2, bins + 1]; the last column holds the totals
    cumulative: Tensor  # float64 [2, bins + 1]: running sums of the bins' masses from 0, not normalised
    integers: Tensor  # int64 [INTEGERS]
    reals: Tensor  # float64 [REALS]

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays, since multiprocessing would share a tensor's memory with the other process.
        return _restore, (self.clip.device, *(as_array(tensor) for tensor in self))


def _restore(device: torch.device, *arrays: np.ndarray) -> Tables:
    with torch.inference_mode(False):
        return Tables._make(torch.tensor(array, device=device) for array in arrays)


class Update(NamedTuple):
    """Its result is bool `[envs]`, which environments ended. It is empty unless the update advances."""

    tables: Tables
    stages: int
    flags: Tensor | None  # bool [envs]: the failed environments, or those to reset
    active: Tensor | None = None  # bool [envs]: those that take part, if not all
    key: Tensor | None = None  # int64 []: takes the place of the sampler's key and its counts of draws


class Rekey(NamedTuple):
    tables: Tables
    seed: str  # In digits, as it may not fit an int64.
    rank: int


class Refresh(NamedTuple):
    tables: Tables
    kernel_size: int
    capped: bool  # Whether `reals[MAX_RATIO]` applies.
    only_if_due: bool  # By the count of steps on the device.
