import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

pytest.importorskip("mujoco")
pytest.importorskip("matplotlib")
import mujoco
from matplotlib.figure import Figure
from PIL import Image

from trajops import MotionSampler

sys.path.append(str(Path(__file__).parents[2] / "examples"))  # As running the script does.

import track_biped
from biped import film, g1, generated, networks, ppo, robot, rollouts, task, trials
from biped.reference import Reference


def standing(frames=6):
    """The rows of a G1 csv, wxyz."""
    rows = np.zeros((frames, 36))
    rows[:, 2], rows[:, 3] = 0.793, 1
    return rows


def write(file, rows):
    np.savetxt(file, rows, delimiter=",")
    return str(file)


def changed(columns, value):
    rows = standing()
    rows[:, columns] = value
    return rows


@pytest.fixture(scope="module")
def cycles():
    return Reference(generated.library(), loop=True)


def test_the_model_has_the_g1s_legs_and_masses(data):
    real = mujoco.MjModel.from_xml_path(str(data / "robots" / "g1.xml"))
    upright = mujoco.MjData(real)
    mujoco.mj_kinematics(real, upright)
    assert robot.MODEL.body_mass.sum() == pytest.approx(real.body_mass.sum(), abs=0.01)
    for side in "left", "right":
        links = [real.body(f"{side}_{name}_link") for name in ("hip_pitch", "knee", "ankle_pitch")]
        parts = [robot.MODEL.body(f"{side}_{name}") for name in ("thigh", "shin", "foot")]
        for link, part in zip(links, parts, strict=True):
            real_joint, joint = real.joint(link.jntadr[0]), robot.MODEL.joint(part.jntadr[0])
            assert part.subtreemass == pytest.approx(link.subtreemass, abs=1e-3)
            assert joint.range == pytest.approx(real_joint.range, abs=1e-3)
            torques = robot.MODEL.actuator_forcerange[joint.id - 3]
            assert torques == pytest.approx(real.jnt_actfrcrange[real_joint.id])
            assert real_joint.qposadr[0] - 7 == g1.LEGS[joint.id - 3]
        hip, knee, ankle = (upright.xpos[link.id, ::2] for link in links)
        assert -parts[1].pos[2] == pytest.approx(math.dist(hip, knee), abs=1e-3)
        assert -parts[2].pos[2] == pytest.approx(math.dist(knee, ankle), abs=1e-3)
        assert upright.qpos[2] - hip[1] == pytest.approx(g1.HIP_DROP, abs=1e-3)


def test_the_legs_are_where_mujoco_has_them():
    pose, state = torch.randn(9), mujoco.MjData(robot.MODEL)
    state.qpos = pose
    mujoco.mj_kinematics(robot.MODEL, state)
    expected = [
        [state.body(f"{side}_{part}").xpos[::2] for part in ("shin", "foot")] for side in ("left", "right")
    ]
    np.testing.assert_allclose(pose[:2] + robot.legs(pose)[:, :2], expected, atol=1e-5)


def test_nothing_holds_the_robot_up():
    state = torch.zeros(1, 18)
    state[0, 1] = 5
    state = robot.simulate(state, torch.zeros(1, 6))
    assert state[0, 10].item() == pytest.approx(-9.81 / robot.FPS, rel=1e-4)
    assert sorted(robot.MODEL.actuator_trnid[:, 0]) == list(range(3, 9))


def test_each_kind_of_fall_counts():
    goal = torch.zeros(5, 18)
    goal[:, 1] = torch.tensor([0.69, 0.69, 0.69, 0.69, 0.38])  # The last knee is 4 cm from the floor.
    state = goal.clone()
    state[1, 1], state[2, 2], state[3, 2] = 0.48, 0.71, -0.71
    assert task.has_fallen(state, goal).tolist() == [False, True, True, True, True]


@pytest.mark.slow
def test_the_motors_alone_fall_in_every_generated_clip(cycles):
    for trial in trials.play(networks.Actor(), cycles, seed=0):
        assert trial.share_without_fall() == 0
        assert not trial.fallen[:, :3].any()
        assert len(trial.goal) > 5 * robot.FPS


def test_generated_clips_loop_without_a_jump_and_only_the_hop_leaves_the_floor(cycles):
    poses = cycles.states(torch.arange(3)[:, None], torch.arange(151))[..., :9]
    for clip in cycles.library:
        torch.testing.assert_close(clip["angles"][0], clip["angles"][-1], atol=1e-4, rtol=0)
    assert poses[..., :2].diff(dim=1).abs().max() < 0.07
    assert poses[:, -1, 0].sub(poses[:, 0, 0]).tolist() == pytest.approx([3.5, 0, 0], abs=1e-4)
    assert robot.clearance(poses).amin(1).tolist() == pytest.approx([0, 0, 0], abs=1e-4)
    assert (robot.clearance(poses).amax(1) > 0.01).tolist() == [False, False, True]


@pytest.mark.parametrize("order", ["wxyz", "xyzw"])
def test_a_g1_clip_is_seen_from_its_side_whichever_way_it_faces(tmp_path, order):
    rows, heading = standing(11), 2.0
    rows[:, :2] = np.linspace(0, 1, 11)[:, None] * [math.cos(heading), math.sin(heading)]
    rows[:, 3:7] = Rotation.from_euler("ZY", [heading, 0.2]).as_quat(scalar_first=order == "wxyz")
    rows[:, 7 + 3] = 0.5  # The left knee.
    clip = g1.load(write(tmp_path / "lean.csv", rows), 15, order)[0]
    assert len(clip["angles"]) == 21
    assert (clip["root_pos"][-1, 0] - clip["root_pos"][0, 0]).item() == pytest.approx(1, abs=1e-5)
    assert clip["angles"][7].tolist() == pytest.approx([0.2, 0, 0.5, 0, 0, 0, 0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("falls", [False, True])
def test_a_clips_end_is_a_time_limit_and_a_fall_is_not(tmp_path, monkeypatch, falls):
    rows = standing(2)
    rows[1, 7 + 3] = 0.1
    reference = Reference(g1.load(write(tmp_path / "a.csv", rows), 30, "wxyz"), loop=False)
    monkeypatch.setattr(
        task, "step", lambda _, state, *rest: (state, torch.zeros(4), torch.full((4,), falls))
    )
    monkeypatch.setattr(
        task, "observe", lambda _, state, clip, frame: frame[:, None] + torch.zeros(task.OBSERVATIONS)
    )
    sampler = MotionSampler([2], 4, min_remaining=1)
    # This critic's value is the frame: 1 at the clip's end, and 0 after the reset.
    collector = rollouts.Rollouts(networks.Actor(), lambda seen: seen[..., 0], reference, sampler)
    returns = collector.window(3, noise=0.1)[-1]
    torch.testing.assert_close(returns, torch.full((3, 4), 0 if falls else rollouts.GAMMA, dtype=torch.float))
    assert collector.finished == [(0, 1)] * 12


@pytest.mark.slow
def test_a_run_writes_its_report_and_gif_and_repeats_with_its_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(ppo, "ENVS", 8)
    names = ['$\\frac{$ <b>"é"', "plain"]
    files = [write(tmp_path / f"{name}.csv", changed(0, np.linspace(0, 0.1, 6))) for name in names]
    reports = []
    for out in tmp_path / "new" / "a", tmp_path / "b":
        track_biped.main(
            [*files, "--source-fps", "30", "--out", str(out), "--steps", "200", "--starts", "uniform"]
        )
        reports.append(json.loads((out / "track.json").read_text()))
    assert reports[0] == reports[1]
    assert [row["name"] for row in reports[0]["clips"]] == names
    for row in reports[0]["clips"]:
        assert list(row) == ["name", "before", "after", "dtw_before", "dtw_after"]
        assert row["before"] == row["after"] == 1  # Too short to fall in.
        assert 0 < row["dtw_after"] != row["dtw_before"] > 0
    with Image.open(out / "track.gif") as gif:
        assert gif.n_frames == 3


def test_a_name_is_drawn_as_text(cycles):
    goal = cycles.states(0, torch.arange(2))[:, :9]
    trial, axes = trials.Trial(goal, goal[None], torch.zeros(1, 2, dtype=torch.bool)), Figure().add_subplot()
    film.Panel(axes, "$x^2$\n\udcff", trial)
    assert axes.get_title() == "$x^2$??"
    assert not axes.title.get_parse_math()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (standing()[:, :30], [], "bad: a G1 clip has"),
        (standing(1), [], "bad: a clip needs at least 2 frames"),
        (changed(2, 79.3), [], "bad: the pelvis is at z = 79.3"),
        (changed(10, 45), [], "must be in radians"),
        (changed(10, math.nan), [], "bad.csv"),
        (standing(), ["--quat-order", "xyzw"], "bad: read as xyzw"),
        (standing(), ["missing.csv"], "missing.csv"),
        (standing(), ["--source-fps", "0"], "source_fps"),
        (standing(), ["--steps", "0"], "--steps must be"),
        (standing(), ["--seed", "-1"], "--seed must be"),
        (standing(), ["--out", "bad.csv"], "File exists"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, monkeypatch, capsys, rows, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trials, "play", lambda *_: pytest.fail("it began to play"))
    with pytest.raises(SystemExit, match="2"):
        track_biped.main([write("bad.csv", rows), "--source-fps", "30", *options])
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out").exists()


def test_a_csv_without_a_rate_is_not_played_at_a_guess(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        track_biped.main([write("clip.csv", standing())])
    assert "pass --source-fps, or SOURCE_FPS to make" in capsys.readouterr().err
