import numpy as np
import pytest

from trajops.cli import main


@pytest.mark.unix
def test_it_lists_clips_fields_and_metadata(tmp_path, capsys):
    for name, frames in ("walk\x1b[2J", 61), ("run", 16):
        fields = {"poses": np.zeros((frames, 6)), "root_quat_xyzw": np.tile([0, 0, 0, 1.0], (frames, 1))}
        np.savez(tmp_path / name, fps=30, joint_names=[*"abcd"], take=name, yaw=np.zeros(frames), **fields)
    assert main(["info", str(tmp_path), "--angles", "yaw"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "2 clips at 30 fps: 77 frames, 2.50 s, z up",
        "clip frames seconds",
        "run 16 0.50",
        "walk\\x1b[2J 61 2.00",
        "field a frame dtype kind",
        "yaw [] float32 angles",
        "poses [6] float32 rotation vectors",
        "root_quat_xyzw [4] float32 quaternions, xyzw",
        "metadata value",
        "joint_names 4 names: a, b, ..., d",
        "take differs between clips",
    ]


def test_errors_name_the_flags_that_help(tmp_path, capsys):
    (tmp_path / "clip.csv").write_text("x,y,z,qx,qy,qz,qw,knee (deg),hip\n0,0,1,0,0,0,1,90,0\n")
    command = ["info", str(tmp_path), "--source-fps", "30"]
    assert main(command) == main([*command, "--degrees", "--quat-order", "wxyz"]) == 1
    degrees, order = capsys.readouterr().err.splitlines()
    assert "--degrees" in degrees
    assert "--quat-order" in order
    assert "--header ignore" in order
    assert main([*command, "--degrees"]) == 0


def test_what_is_left_out_gets_a_plain_line(tmp_path, capsys):
    np.savez(tmp_path / "a", fps=30, poses=np.zeros((2, 6)), trans=np.zeros((2, 3)), labels=np.array([None]))
    assert main(["info", str(tmp_path)]) == 0
    expected = f"trajops: {tmp_path / 'a.npz'}: left out 'labels', which holds pickled Python objects\n"
    assert capsys.readouterr().err == expected
