import numpy as np
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from examples.word_times import FRAME_SECONDS, token_starts


def test_token_times_are_those_of_transformers():
    torch.manual_seed(0)
    centres = torch.rand(20).cumsum(0)[:, None] * 15
    attention = (torch.randn(6, 20, 200) - (torch.arange(200) - centres).abs() / 4).softmax(2)
    scaled = (attention - attention.mean(1, keepdim=True)) / attention.std(1, correction=0, keepdim=True)
    tokens, frames = _dynamic_time_warping(-_median_filter(scaled, 7).mean(0).double().numpy())
    np.testing.assert_allclose(
        token_starts(attention), frames[np.diff(tokens, prepend=-1) > 0] * FRAME_SECONDS, 1e-6
    )
