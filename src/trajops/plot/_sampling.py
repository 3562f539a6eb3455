"""The picture of where a motion sampler starts its environments."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trajops._runtime.checks import describe
from trajops._runtime.memory import as_array
from trajops.motion import MotionSampler
from trajops.plot._axes import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STEPS, _MOST_NAMES, _LONGEST_NAME = 4000, 40, 24


def sampling_distribution(
    sampler: MotionSampler, names: Sequence[str] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw how likely each frame is to start an episode, relative to uniform sampling, along the clips.

    Args:
        sampler: its distribution is drawn as of its last refresh, and without `start_ratio`.
        names: one for each clip, such as `library.names`. Those of very narrow clips are left out.
        ax: where to draw; by default, a new figure.

    >>> from trajops import MotionSampler
    >>> ax = sampling_distribution(MotionSampler([200, 90], num_envs=8), names=["walk", "hop"])
    """
    if not isinstance(sampler, MotionSampler):
        raise TypeError(f"sampler must be a MotionSampler, got {describe(sampler)}")
    lengths = as_array(sampler.clip_lengths)
    if names is not None and (isinstance(names, str) or len(names) != len(lengths)):
        raise ValueError(f"names must be {len(lengths)} strings, one a clip, got {describe(names)}")
    starts, total = lengths.cumsum() - lengths, lengths.sum()
    edges = np.append(starts[as_array(sampler.bin_clip)] + as_array(sampler.bin_start), total)
    heights = as_array(sampler.probabilities()) / np.diff(edges) * total
    # Bins far narrower than a pixel are drawn as their highest, so that no peak vanishes.
    kept = np.arange(0, len(heights), -(-len(heights) // _MOST_STEPS))

    ax = axes_or_new(ax)
    ax.stairs(np.maximum.reduceat(heights, kept), np.append(edges[kept], total), fill=True, linewidth=0.5)
    ax.axhline(1, color="0.2", linestyle="--", linewidth=0.8)
    if len(lengths) <= 5 * _MOST_NAMES:
        ax.vlines(starts[1:], 0, 1, transform=ax.get_xaxis_transform(), color="0.6", linewidth=0.6)
    ax.set(xlim=(0, total), ylim=(0, None), ylabel="chance of a start (1 = uniform)")
    if names is None:
        ax.set_xlabel("frame, with the clips end to end")
        return ax
    ticks: list[float] = []
    labels = []
    for middle, name in zip(starts + lengths / 2, map(str, names), strict=True):
        if not ticks or middle - ticks[-1] >= total / _MOST_NAMES:
            ticks.append(middle)
            name = name.encode(errors="backslashreplace").decode()  # A file's name need not be valid text.
            labels.append(name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}")
    ax.set_xticks(
        ticks, labels, rotation=45, ha="right", rotation_mode="anchor", parse_math=False, usetex=False
    )
    return ax
