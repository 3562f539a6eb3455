import io

import pytest
import torch

pytest.importorskip("matplotlib")
from matplotlib.figure import Figure

from trajops import plot


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_each_resource_gets_a_line_and_its_mean():
    ax = plot.occupancy([torch.tensor([1, 0.5]), torch.tensor([0.5, 0])], ax=Figure().subplots())
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1, 0.5], [0.5, 0]]
    assert legend(ax) == ["budget 0 (mean 75.0%)", "budget 1 (mean 25.0%)"]


def test_names_stay_text_and_runs_can_share_a_picture():
    ax = Figure().subplots()
    ax.axhline(1)
    for name in (r"$\nosuch$", "_atoms"):
        plot.occupancy([1.0], [name], ax)
    ax.figure.savefig(io.BytesIO())  # Mathtext would raise here.
    assert legend(ax) == [r"$\nosuch$ (mean 100.0%)", "_atoms (mean 100.0%)"]


@pytest.mark.parametrize(
    ("history", "names", "message"),
    [
        ([], None, "not empty"),
        ([[1], [1, 1]], None, "as many shares"),
        ([[1, 1]], "ab", "each of 2 resources"),
    ],
)
def test_bad_input_is_refused(history, names, message):
    with pytest.raises(ValueError, match=message):
        plot.occupancy(history, names)
