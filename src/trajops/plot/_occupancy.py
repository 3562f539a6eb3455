"""The picture of how full a running batch was."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.memory import as_array
from trajops.plot._axes import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def occupancy(history: TensorLike, names: Sequence[str] | None = None, ax: "Axes | None" = None) -> "Axes":
    """Draw the share of each budget in use, step by step, with its mean in the legend.

    Args:
        history: `[steps]` or `[steps, R]` shares, such as a list of `scheduler.occupancy`.
        names: one for each resource.
        ax: where to draw; by default, a new figure.

    >>> ax = occupancy([[0.9, 0.5], [1.0, 0.7]], names=["atoms", "edges"])
    """
    shares = _as_table(history)
    resources = shares.shape[1]
    if names is None:
        names = [f"budget {resource}" for resource in range(resources)]
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != resources:
        raise ValueError(f"names must have one name for each of {resources} resources, got {describe(names)}")
    ax = axes_or_new(ax)
    for name, column in zip(names, as_array(shares).T, strict=True):
        ax.plot(column, linewidth=1, label=f"{name} (mean {column.mean():.1%})")
    # Given outright, as matplotlib would hide a label that starts with "_"; and "$" stays a dollar.
    lines = [line for line in ax.get_lines() if not str(line.get_label()).startswith("_child")]
    legend = ax.legend(lines, [str(line.get_label()) for line in lines], loc="lower left")
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    ax.set(xlabel="step", ylabel="share of budget in use", ylim=(0, 1.02))
    ax.locator_params(axis="x", integer=True)
    return ax


def _as_table(history: TensorLike) -> torch.Tensor:
    if isinstance(history, list | tuple) and history:
        rows = [as_tensor("history", row) for row in history]
        if any(row.shape != rows[0].shape for row in rows):
            raise ValueError("history must have as many shares at every step, got rows of several shapes")
        history = torch.stack(rows)
    shares = as_tensor("history", history)
    if shares.ndim not in (1, 2) or not shares.numel():
        raise ValueError(f"history must be [steps] or [steps, R], and not empty, got {describe(shares)}")
    return shares.cpu().double().reshape(len(shares), -1)
