import pytest
import torch

pytest.importorskip("matplotlib")
from matplotlib.figure import Figure

from trajops import plot


def test_weights_and_path_share_their_axes():
    weights = torch.rand(3, 5, requires_grad=True)
    ax = plot.alignment(weights, Figure().subplots(), path=[[0, 0], [1, 3], [2, 4]])
    assert ax.images[0].get_array().tolist() == weights.tolist()
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [3, 1], [4, 2]]


def test_a_batch_is_refused():
    with pytest.raises(ValueError, match=r"soft_alignment\(x, y\)\[0\].*\[2, 3, 5\]"):
        plot.alignment(torch.rand(2, 3, 5))
