"""The picture of one pair's alignment."""

from typing import TYPE_CHECKING

from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.memory import as_array
from trajops.plot._axes import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def alignment(weights: TensorLike, ax: "Axes | None" = None, *, path: TensorLike = None) -> "Axes":
    """Draw one pair's alignment, with x's frames upwards and y's to the right.

    Args:
        weights: `[N, M]`, such as `soft_alignment(x, y)[0]`.
        ax: where to draw; by default, a new figure.
        path: `[K, 2]` from `dtw_path`, drawn as a line on top.

    >>> ax = alignment(torch.eye(3), path=[[0, 0], [1, 1], [2, 2]])
    """
    weights = as_tensor("weights", weights)
    if weights.ndim != 2 or not weights.is_floating_point() or not weights.numel():
        raise ValueError(
            f"weights must be one pair's floats [N, M], such as soft_alignment(x, y)[0], "
            f"got {describe(weights)}"
        )
    if path is not None:
        path = as_tensor("path", path)
        if path.ndim != 2 or path.shape[1] != 2:
            raise ValueError(f"path must be [K, 2], such as dtw_path(x, y)[0], got {describe(path)}")
    ax = axes_or_new(ax)
    image = ax.imshow(as_array(weights.float()), origin="lower", aspect="auto", cmap="Blues", vmin=0)
    ax.figure.colorbar(image, ax=ax, label="share of paths")
    if path is not None:
        rows, columns = as_array(path).T
        ax.plot(columns, rows, color="tab:red", linewidth=1)
    ax.set(xlabel="frame of y", ylabel="frame of x")
    ax.locator_params(integer=True)
    return ax
