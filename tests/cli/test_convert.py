import pickle
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mujoco")
import mujoco

from tests.interop.test_mujoco import ARM
from trajops import MotionLibrary
from trajops.cli import main

CSV = "--source-fps", "30", "--quat-order", "wxyz"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("arm.xml").write_text(ARM.format(root="<freejoint/>", elbow=""))
    time = np.arange(31) / 30
    rows = np.stack(np.broadcast_arrays(2 * time, 0, 1, 1, 0, 0, 0, 0, 3 * time), 1)
    np.savetxt("reach.csv", rows, delimiter=",")


def convert(*arguments):
    return main(["convert", "--model", "arm.xml", "--out", "out", *map(str, arguments)])


def write_pickle(*names):
    clip = {"fps": 50, "root_pos": np.zeros((3, 3)), "root_rot_xyzw": np.eye(4)[1:], "dof": np.zeros((3, 2))}
    Path("many.pkl").write_bytes(pickle.dumps(dict.fromkeys(names, clip)))


def test_it_writes_the_tracking_format(capsys):
    assert convert("reach.csv", *CSV) == 0
    assert "1 clip at 50 fps to out: 2 joints, and 3 bodies without the world" in capsys.readouterr().out
    with np.load("out/reach.npz") as clip:
        assert clip["fps"].tolist() == [50]
        assert (clip["joint_names"].tolist(), clip["body_pos_w"].dtype) == (["shoulder", "elbow"], np.float32)
        np.testing.assert_allclose(clip["body_pos_w"][25], [[1, 0, 1], [1, 0, 2], [1.5, 0, 2]], atol=1e-6)
        np.testing.assert_allclose(clip["joint_vel"], [[0, 3]] * 51, atol=1e-4)
        np.testing.assert_allclose(clip["body_lin_vel_w"], [[[2, 0, 0]] * 3] * 51, atol=1e-4)
        np.testing.assert_allclose(clip["body_ang_vel_w"][:, 1:], [[[0, 0, 0], [0, 0, 3]]] * 51, atol=1e-4)


def test_the_order_of_joints_and_bodies():
    assert (
        convert("reach.csv", *CSV, "--joints", "elbow,shoulder", "--bodies", "lower,base", "--with-world")
        == 0
    )
    library = MotionLibrary.load("out")
    assert library.metadata == {
        "joint_names": ["elbow", "shoulder"],
        "body_names": ["world", "lower", "base"],
    }
    last = {name: values[-1].tolist() for name, values in library[0].items()}
    assert (last["joint_pos"], last["body_quat_w"][0]) == ([3, 0], [1, 0, 0, 0])
    assert last["body_pos_w"] == [[0, 0, 0], [2.5, 0, 2], [2, 0, 1]]


def test_a_header_that_names_the_models_joints_gives_their_order():
    Path("named.csv").write_text("x,y,z,qw,qx,qy,qz,Elbow_joint (rad),shoulder\n0,0,1,1,0,0,0,0.5,0.25\n")
    Path("numbered.csv").write_text("x,y,z,qw,qx,qy,qz,j1,j0\n0,0,1,1,0,0,0,0.5,0.25\n")
    assert convert("named.csv", *CSV) == convert("numbered.csv", *CSV, "--fps", "50.0") == 0
    assert MotionLibrary.load("out").fields["joint_pos"].tolist() == [[0.25, 0.5], [0.5, 0.25]]


def test_a_qpos_whose_quaternion_flips_its_sign():
    np.savez("flip.npz", fps=25, qpos=[[0.0, 0, 1, sign, 0, 0, 0, 0, 0] for sign in (1, -1)])
    assert convert("flip.npz") == 0
    assert MotionLibrary.load("out").fields["body_quat_w"][:, 0, 0].abs().tolist() == [1, 1, 1]


def test_a_clips_name_is_no_path():
    write_pickle("../up", "/root", "a\\b:c", ".hidden", "歩く")
    assert convert("many.pkl") == 0
    assert MotionLibrary.load("out").names == ["_._up", "_hidden", "_root", "a_b_c", "歩く"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reach.csv"], "pass --source-fps"),
        (["reach.csv", *CSV, "--model", "none.xml"], "none.xml: no such file"),
        (["reach.csv", *CSV, "--model", "broken.xml"], "broken.xml: "),
        (
            ["reach.csv", *CSV, "--bodies", "hand"],
            "--bodies has 'hand', but the model's are base, upper, lower",
        ),
        (["reach.csv", *CSV, "--out", "reach.csv"], "reach.csv"),
        (["many.pkl", "--skip", "x" * 300], "two clips would both be written to"),
        (["many.pkl", "--skip", "a/B"], "too long for a file"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(capsys, arguments, message):
    Path("broken.xml").write_text("<mujoco><worldbody>")
    write_pickle("a_b", "a/B", "x" * 300)
    assert convert(*arguments) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n"), Path("out").exists()) == ("", 1, False)
    assert message in printed.err


@pytest.mark.parametrize("clips", ["out", "out/reach.npz", "o*/*.npz"])
def test_it_does_not_overwrite_what_it_read(capsys, clips):
    Path("out").mkdir()
    np.savez("out/reach.npz", fps=30, qpos=np.loadtxt("reach.csv", delimiter=","))
    before = Path("out/reach.npz").read_bytes()
    assert convert(clips) == 1
    assert "is among CLIPS" in capsys.readouterr().err
    assert Path("out/reach.npz").read_bytes() == before
    assert convert("reach.csv", *CSV) == 0


def test_the_g1s_velocities_are_mujocos(data):
    """MuJoCo finds the bodies' velocities from the joints', by its Jacobians."""
    assert convert(data / "motion/g1", *CSV, "--model", data / "robots/g1.xml", "--fps", 960) == 0
    model = mujoco.MjModel.from_xml_path(str(data / "robots/g1.xml"))
    state, found = mujoco.MjData(model), np.empty(6)
    for clip in MotionLibrary.load("out"):
        qpos = np.hstack([clip["body_pos_w"][:, 0], clip["body_quat_w"][:, 0], clip["joint_pos"]]).astype(
            float
        )
        for frame in range(16, len(qpos) - 1, 320):  # Each lies midway between two of the file's.
            state.qpos = qpos[frame]
            mujoco.mj_differentiatePos(model, state.qvel, 2 / 960, qpos[frame - 1], qpos[frame + 1])
            mujoco.mj_forward(model, state)
            np.testing.assert_allclose(clip["joint_vel"][frame], state.qvel[6:], atol=1e-4)
            np.testing.assert_allclose(clip["body_pos_w"][frame], state.xpos[1:], atol=1e-6)
            for body in range(30):
                mujoco.mj_objectVelocity(model, state, mujoco.mjtObj.mjOBJ_XBODY, body + 1, found, 0)
                ours = np.hstack([clip[f"body_{kind}_vel_w"][frame, body] for kind in ("ang", "lin")])
                np.testing.assert_allclose(ours, found, atol=1e-2)
