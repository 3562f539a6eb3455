import pickle
import re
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
        "trajops_source": str(Path("reach.csv").resolve()),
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
    assert convert(clips) == convert(clips, "--force") == 1
    assert "is among CLIPS" in capsys.readouterr().err
    assert Path("out/reach.npz").read_bytes() == before


def files_here():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def test_it_replaces_only_what_it_made_from_the_same_file(capsys):
    for folder in "a", "b", "own":
        Path(folder).mkdir()
        Path(folder, "take.csv").write_bytes(Path("reach.csv").read_bytes())
    np.savez("own/take.npz", mine=[1])
    Path("link").symlink_to("a")
    assert convert("a", *CSV) == convert("link/take.csv", *CSV) == 0
    before = files_here()
    assert convert("b", *CSV) == convert("reach.csv", "own/take.csv", *CSV, "--out", "own") == 1
    assert (capsys.readouterr().err.count("pass --force"), files_here()) == (2, before)
    assert convert("b", *CSV, "--force") == 0
    Path("out/take.npz").chmod(0o444)
    assert convert("reach.csv", "b", *CSV, "--force") == 1
    assert "read-only" in capsys.readouterr().err
    assert not Path("out/reach.npz").exists()


@pytest.mark.parametrize(
    ("clips", "out"),
    [("subset", "data"), ("data/*.npz", "data/new/.."), ("data", "subset"), ("data", "data/x/..")],
)
def test_no_link_or_detour_leads_onto_an_input(clips, out):
    for folder in "data", "subset":
        Path(folder).mkdir()
    np.savez("data/reach.npz", fps=30, qpos=np.loadtxt("reach.csv", delimiter=","))
    Path("subset/reach.npz").symlink_to("../data/reach.npz")
    before = sorted(Path().rglob("*")), files_here()
    assert convert(clips, "--out", out, "--force") == 1
    assert (sorted(Path().rglob("*")), files_here()) == before


@pytest.mark.parametrize("trainer", ["mjlab", "unilab", "beyondmimic", "isaaclab3"])
def test_each_trainer_gets_its_order_its_velocities_and_its_bodies(trainer):
    Path("arm.xml").write_text(ARM.format(root="<freejoint/>", elbow='/><geom size="0.1" pos="2 0 0"'))
    assert convert("reach.csv", *CSV, "--for", trainer, "--fps", 300) == 0
    with np.load("out/reach.npz") as clip:
        order, speed = str(clip["quat_order"]), clip["body_lin_vel_w"][150, -1]
        assert len(clip["body_names"]) == clip["body_pos_w"].shape[1] == 3 + (trainer == "unilab")
        assert order == ("xyzw" if trainer == "isaaclab3" else "wxyz")
        assert clip["body_quat_w"][0, 0].tolist() == [axis == "w" for axis in order]
    # The last body's centre of mass lies 1 m out, and has turned 1.5 rad at 3 rad/s.
    swing = 3 * np.array([-np.sin(1.5), np.cos(1.5), 0]) * (trainer in ("beyondmimic", "isaaclab3"))
    np.testing.assert_allclose(speed, swing + np.array([2, 0, 0]), atol=1e-3)
    assert MotionLibrary.load("out").quaternions == {"body_quat_w": order}


@pytest.mark.parametrize("trainer", ["beyondmimic", "isaaclab3"])
def test_isaac_labs_order_must_be_given_for_a_robot_that_branches(capsys, trainer):
    limbs = "".join(f'<body name="{n}"><joint name="{n}"/><geom size="1"/></body>' for n in "ab")
    base = f'<body name="base"><freejoint/><geom size="1"/>{limbs}</body>'
    Path("arm.xml").write_text(f"<mujoco><worldbody>{base}</worldbody></mujoco>")
    for partial in (), ("--joints", "b,a"), ("--bodies", "base,b,a"):
        assert convert("reach.csv", *CSV, "--for", trainer, *partial) == 1
        assert "needs --joints and --bodies" in capsys.readouterr().err
    assert not Path("out").exists()
    assert convert("reach.csv", *CSV, "--for", trainer, "--joints", "b,a", "--bodies", "base,b,a") == 0
    with np.load("out/reach.npz") as clip:
        assert clip["joint_pos"][-1].tolist() == [3, 0]


def test_an_order_that_turns_the_robot_over_is_refused(capsys):
    assert convert("reach.csv", "--source-fps", 30, "--quat-order", "xyzw") == 1
    assert "upside down" in capsys.readouterr().err
    Path("meant.csv").write_text("# quaternion (xyzw)\n" + Path("reach.csv").read_text())
    assert convert("meant.csv", "--source-fps", 30) == 0
    Path("arm.xml").write_text(Path("arm.xml").read_text().replace("<body ", '<body quat="0 1 0 0" ', 1))
    assert convert("reach.csv", "--source-fps", 30, "--quat-order", "xyzw") == 0


def test_a_skeleton_is_sent_to_retargeting(capsys):
    root = "ROOT Hips { OFFSET 0 0 0 CHANNELS 1 Xrotation End Site { OFFSET 0 9 0 } }"
    Path("nod.bvh").write_text(f"HIERARCHY\n{root}\nMOTION\nFrames: 2\nFrame Time: 0.1\n0\n5\n")
    assert convert("nod.bvh") == 1
    assert "Retarget it" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["{}_pos", "g1/{}", "q.{} (rad)", "{}_dof", "q[{}]", "/states/{}/position"])
def test_a_header_may_dress_the_joints_names_but_not_misspell_one(capsys, form):
    Path("arm.xml").write_text(
        ARM.format(root="<freejoint/>", elbow='/><joint name="wrist_joint" axis="1 0 0"')
    )
    for name, last in ("good", "shoulder"), ("bad", "sholder"):
        header = ",".join(map(form.format, ("wrist", "elbow", last)))
        Path(f"{name}.csv").write_text(f"x,y,z,qw,qx,qy,qz,{header}\n0,0,1,1,0,0,0,0.75,0.5,0.25\n")
    assert (convert("good.csv", *CSV), convert("bad.csv", *CSV)) == (0, 1)
    assert MotionLibrary.load("out").fields["joint_pos"].tolist() == [[0.25, 0.5, 0.75]]
    assert "sholder" in capsys.readouterr().err
    Path("bare.csv").write_text("0,0,1,1,0,0,0,0.25,0.5,0.75\n")
    assert convert("good.csv", "bare.csv", *CSV) == 1
    assert "'bare' has no header" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_an_unlimited_hinge_that_wraps_keeps_its_speed(suffix):
    rows = np.loadtxt("reach.csv", delimiter=",")
    rows[:, 8] = np.angle(np.exp(4j * np.arange(31) / 30))
    np.savetxt("spin.csv", rows, delimiter=",", header="fps: 30")
    np.savez("spin.npz", fps=30, qpos=rows)
    assert convert(f"spin.{suffix}", "--quat-order", "wxyz") == 0
    clip = MotionLibrary.load("out")[0]
    np.testing.assert_allclose(clip["joint_vel"][:, 1], 4, atol=1e-3)
    np.testing.assert_allclose(clip["body_ang_vel_w"][:, 2, 2], 4, atol=1e-3)


def test_files_of_several_rates_are_each_resampled_once():
    rows = np.loadtxt("reach.csv", delimiter=",")
    rows[:, 8] = np.arange(31) % 2 * 0.3
    for name, fps in ("a", 25), ("b", 30), ("c", 25):
        np.savez(f"{name}.npz", fps=fps, qpos=rows)
    assert convert("a.npz", "b.npz", "c.npz") == 0
    library = MotionLibrary.load("out")
    assert library.lengths.tolist() == [61, 51, 61]
    assert library["c"]["joint_pos"][:3, 1].tolist() == pytest.approx([0, 0.15, 0.3])


@pytest.mark.parametrize(
    ("remark", "row", "message"),
    [
        ("", "0,0,1,1,0,0,0,0,80", "'elbow' is 80, and its range is -1.57 to 1.57.*--degrees"),
        ("", "0,0,764,1,0,0,0,0,0", "never comes below 764 m"),
        ("# y-up", "0,1,0,1,0,0,0,0,0", "it is y-up"),
    ],
)
def test_a_clip_that_the_model_cannot_play_is_refused(capsys, remark, row, message):
    Path("arm.xml").write_text(ARM.format(root="<freejoint/>", elbow='range="-90 90"'))
    Path("odd.csv").write_text(f"{remark}\n{row}\n")
    assert convert("odd.csv", *CSV) == 1
    assert re.search(rf"odd\.csv.*{message}", capsys.readouterr().err)
    Path("odd.csv").write_text("x (mm),y (mm),z (mm),qw,qx,qy,qz,a (deg),b (deg)\n0,0,764,1,0,0,0,0,120\n")
    assert convert("odd.csv", *CSV) == 0
    assert MotionLibrary.load("out").fields["body_pos_w"][0, 0, 2].item() == pytest.approx(0.764)


def test_mimickits_exponential_maps_are_refused(capsys):
    hinges = '/><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"'
    Path("ball.xml").write_text(ARM.format(root="<freejoint/>", elbow=hinges))
    for name, joints in ("two", 2), ("four", 4):
        Path(f"{name}.pkl").write_bytes(
            pickle.dumps({"loop_mode": 0, "fps": 50, "frames": np.zeros((3, 6 + joints))})
        )
    assert (convert("two.pkl"), convert("four.pkl", "--model", "ball.xml")) == (0, 1)
    assert "exponential map" in capsys.readouterr().err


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
