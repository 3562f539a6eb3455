import io

import pytest
import torch

pytest.importorskip("matplotlib")
from matplotlib.figure import Figure

from trajops import MotionSampler, plot


def test_heights_are_chances_per_frame_over_uniform():
    sampler = MotionSampler([30, 70], 1, clip_weights=[3, 2])
    heights, edges, _ = plot.sampling_distribution(sampler, ax=Figure().subplots()).patches[0].get_data()
    assert edges.tolist() == [0, 30, 80, 100]
    assert heights.tolist() == pytest.approx([2, 4 / 7, 4 / 7])


def test_names_stay_text():
    names = [r"$\nonsense{$", "a_b^c"]
    ax = plot.sampling_distribution(MotionSampler([30, 70], 1), names, Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_xticklabels()] == names


def test_one_hard_clip_among_many_stays_visible():
    weights = torch.ones(20_000)
    weights[12_345] = 20_000 - 1
    sampler = MotionSampler([10] * 20_000, 1, clip_weights=weights)
    ax = plot.sampling_distribution(sampler, list(map(str, range(20_000))), Figure().subplots())
    assert ax.patches[0].get_data().values.max() == pytest.approx(10_000)
    assert len(ax.get_xticks()) <= 41


def test_names_must_match_the_clips():
    with pytest.raises(ValueError, match="names must be 2"):
        plot.sampling_distribution(MotionSampler([30, 70], 1), ["walk"])
