"""The manual's recipe for the `Trainer`, beside the same batches padded."""

import os

import pytest
from torch.nn.utils.rnn import pad_sequence

from tests.test_docs import TRAINERS, run_page
from tests_interop.two_ranks import on_two_ranks


def pad(sequences):
    labels = pad_sequence(sequences, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def packed_padded_and_resumed(folder):
    os.chdir(folder)
    page = run_page(TRAINERS)
    resumed = page["train"](page["collate"], "out/checkpoint-7")
    return page["losses"], page["train"](pad), resumed, len(page["make_loader"](pad))


def check(packed, padded, resumed, steps):
    assert len(packed) == 2 * steps
    assert packed == pytest.approx(padded, rel=1e-5)
    assert packed == pytest.approx(resumed, rel=1e-5)


def test_one_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(*packed_padded_and_resumed(tmp_path))


def test_two_ranks(tmp_path):
    for result in on_two_ranks(packed_padded_and_resumed, tmp_path):
        check(*result)
