import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from trajops.cli import main

pytest.importorskip("matplotlib")


@pytest.fixture(autouse=True)
def _one_thread(threads):
    threads(1)


def demo(folder, *arguments):
    assert main(["demo", *map(str, arguments), "--out", str(folder / "out")]) == 0
    assert (folder / "out/demo.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((folder / "out/report.json").read_text())["clips"]


@pytest.mark.slow
def test_training_halves_the_divergence_of_built_in_clips(tmp_path, capsys):
    clips = demo(tmp_path, "--updates", 60)
    assert [clip["name"] for clip in clips] == ["sway", "walk", "run", "leap"]
    assert all(0 <= clip["after"] <= clip["before"] / 2 for clip in clips)
    printed = capsys.readouterr()
    assert "built-in generated clips" in printed.out
    assert f"{clips[0]['before']:.2f}" in printed.out
    assert "60/60" in printed.err


@pytest.mark.slow
def test_training_halves_the_divergence_of_captured_clips(tmp_path, data):
    clips = demo(tmp_path, data / "motion/cmu", "--updates", 60)
    assert len(clips) == 6
    assert all(0 <= clip["after"] <= clip["before"] / 2 for clip in clips)


def write_csv(file, frames):
    angles = np.sin(np.arange(frames)[:, None] / 5 + np.arange(2))
    np.savetxt(file, np.hstack([np.tile([0, 0, 1, 1, 0, 0, 0], (frames, 1)), angles]), delimiter=";")


@pytest.mark.slow
def test_csv_clips_with_odd_names_and_lengths_give_one_result_a_seed(tmp_path):
    write_csv(tmp_path / "$\\歩く{$.csv", 30)
    write_csv(tmp_path / "still.csv", 1)
    arguments = tmp_path, "--source-fps", 25, "--quat-order", "wxyz", "--updates", 2
    clips = demo(tmp_path, *arguments)
    assert [clip["name"] for clip in clips] == ["$\\歩く{$", "still"]
    assert torch.tensor([[clip["before"], clip["after"]] for clip in clips]).isfinite().all()
    assert demo(tmp_path, *arguments) == clips


@pytest.mark.slow
@pytest.mark.linux  # Other systems refuse such names.
def test_a_name_that_is_not_valid_text_is_shown_escaped(tmp_path, capsys):
    name = "caf\udce9\nnoir"
    write_csv(tmp_path / f"{name}.csv", 30)
    clips = demo(tmp_path, tmp_path, "--source-fps", 30, "--quat-order", "wxyz", "--updates", 1)
    assert [clip["name"] for clip in clips] == [name]
    assert "caf\\udce9\\nnoir" in capsys.readouterr().out


def test_what_is_left_out_gets_a_plain_line(tmp_path, capsys):
    np.savez(tmp_path / "a", fps=30, poses=np.zeros((2, 6)), trans=np.zeros((2, 3)), labels=np.array([None]))
    assert main(["demo", str(tmp_path)]) == 1
    assert capsys.readouterr().err.splitlines() == [
        f"trajops: {tmp_path / 'a.npz'}: left out 'labels', which holds pickled Python objects",
        "trajops: nothing moves in these clips, so there is nothing to track",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing: no such file or folder"),
        (["broken.npz"], "broken.npz: the archive is cut short"),
        (["source_fps.csv"], "source_fps.csv: it states no frame rate; pass --source-fps"),
        (["source_fps.csv", "--source-fps", "30"], "pass --quat-order"),
        (["source_fps.csv", "--source-fps", "0"], "--source-fps must be positive"),
        (["pickled.npz"], "--skip 'extra'"),
        (["pickled.npz", "--skip", "extra"], "nothing moves"),
        (["--out", "broken.npz/out"], "cannot write a report there"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.npz").write_bytes(b"PK\x03\x04")
    np.savez("pickled.npz", x=np.ones((9, 2)), fps=30, extra=np.array([None]))
    write_csv("source_fps.csv", 5)
    assert main(["demo", *arguments]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_without_matplotlib_it_says_at_once_what_to_install(tmp_path):
    script = (
        "import runpy, sys; sys.modules['matplotlib'] = None; runpy.run_module('trajops', {}, '__main__')"
    )
    command = [sys.executable, "-c", script, "demo", "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith("pip install matplotlib\n")
    assert done.stderr.count("\n") == 1
