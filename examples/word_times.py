"""When each word is spoken, from the cross-attention of Whisper. It needs `pip install transformers`.

    espeak-ng -w speech.wav "The quick brown fox jumps over the lazy dog."
    python examples/word_times.py speech.wav [--model openai/whisper-tiny]

The file is 16-bit mono, in English, and at most 30 seconds long.
"""

import argparse
import wave

import numpy as np
import torch
from torch.nn.functional import interpolate, pad

import trajops

RATE, FRAME_SECONDS, PROMPT_TOKENS = 16_000, 0.02, 4


def token_starts(attention, width=7):
    """Each token's first second, from the alignment heads' attention [heads, tokens, frames]."""
    scaled = (attention - attention.mean(1, keepdim=True)) / attention.std(1, correction=0, keepdim=True)
    smooth = pad(scaled, (width // 2, width // 2), mode="reflect").unfold(2, width, 1).median(3).values
    (path,) = trajops.dtw_path_from_cost(-smooth.mean(0)[None])
    firsts = torch.searchsorted(path[:, 0].contiguous(), torch.arange(attention.shape[1]))
    return path[firsts, 1] * FRAME_SECONDS


def read(path):
    with wave.open(path) as file:
        channels, width, rate, count, *_ = file.getparams()
        if channels != 1 or width != 2 or count > 30 * rate:
            raise SystemExit(f"{path} must be 16-bit mono, and at most 30 seconds long")
        samples = torch.tensor(np.frombuffer(file.readframes(count), "<i2") / 32768)
    return interpolate(samples[None, None], scale_factor=RATE / rate, mode="linear").flatten().numpy()


@torch.no_grad()
def word_times(path, name="openai/whisper-tiny"):
    """For each word: its text, its first second, and that by transformers' own DTW."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    inputs = processor(read(path), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    said = model.generate(**inputs, language="en", return_token_timestamps=True, return_dict_in_generate=True)
    tokens = said["sequences"][:, :-1]
    layers = model(inputs.input_features, decoder_input_ids=tokens, output_attentions=True).cross_attentions
    attention = torch.stack(
        [layers[layer][0, head] for layer, head in model.generation_config.alignment_heads]
    )
    starts = token_starts(
        attention[:, PROMPT_TOKENS:, : inputs.attention_mask.sum() // 2], model.config.median_filter_width
    )
    words, theirs = [], said["token_timestamps"][0, PROMPT_TOKENS:-1]
    for token, start, their_start in zip(
        tokens[0, PROMPT_TOKENS:], starts.tolist(), theirs.tolist(), strict=True
    ):
        text = processor.decode(token)
        if text.startswith(" ") or not words:
            words.append([text.strip(), start, their_start])
        else:
            words[-1][0] += text
    return words


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("speech")
    parser.add_argument("--model", default="openai/whisper-tiny")
    arguments = parser.parse_args()
    print("trajops  transformers")
    for word, start, their_start in word_times(arguments.speech, arguments.model):
        print(f"{start:7.2f}  {their_start:12.2f}  {word}")
