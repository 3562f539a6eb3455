"""Runs inside UniLab's own `MotionCommand`, with its loader and generator. The simulator is a stand-in."""

import inspect
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest
import torch
from unilab.envs.manager_based_rl_env import ManagerRng
from unilab.tasks.motion_tracking.common import manager_terms, tensor_sampler
from unilab.tasks.motion_tracking.common.motion_loader import MotionLoader

from tests.conftest import data as data
from trajops.cli import main
from trajops.interop.unilab import MotionSampler

ENVS, LENGTHS, HARD_FRAME = 256, [130, 45, 225], 100
FIRSTS, LASTS = torch.tensor([0, 130, 175]), torch.tensor([129, 174, 399])


class Robot:
    """Its one joint holds the frame that it was last put at."""

    joint_names, motion_body_ids, reset_state_tensor_active = ("joint",), np.arange(1), True
    data = SimpleNamespace(soft_joint_pos_limits=lambda device: torch.tensor([[-1e9, 1e9]]))

    def __init__(self):
        self.joint = torch.full((ENVS,), -1.0)

    def find_bodies(self, names, preserve_order):
        return [0], names

    def write_motion_state_tensor_to_sim(self, root_state, position, velocity, reset_mask):
        self.joint[reset_mask] = position[reset_mask, 0]


class Scene(dict):
    def env_origins(self, device):
        return torch.zeros(ENVS, 3)


@pytest.fixture
def make_command(tmp_path, monkeypatch):
    files = [str(tmp_path / f"{clip}.npz") for clip in range(3)]
    for file, first, length in zip(files, FIRSTS.tolist(), LENGTHS, strict=True):
        frames = first + np.arange(length, dtype=np.float32)[:, None]
        still = {f"body_{name}_w": np.zeros((length, 1, 3)) for name in ("pos", "lin_vel", "ang_vel")}
        upright = np.tile([1.0, 0, 0, 0], (length, 1, 1))
        np.savez(file, fps=[20], joint_pos=frames, joint_vel=0 * frames, body_quat_w=upright, **still)

    def make(sampler_class=MotionSampler, seed=0, **options):
        monkeypatch.setattr(manager_terms, "MotionSampler", sampler_class)
        params = manager_terms.MotionCommandParamsCfg(
            files, "base", ["base"], joint_position_range=(0, 0), **options
        )
        config = manager_terms.MotionCommandCfg(
            entity_name="robot", params=params, resampling_time_range=(1e9, 1e9)
        )
        env = SimpleNamespace(
            num_envs=ENVS,
            device=torch.device("cpu"),
            rng=ManagerRng(device="cpu").manual_seed(seed),
            scene=Scene(robot=Robot()),
            termination_manager=SimpleNamespace(),
        )
        command = manager_terms.MotionCommand(config, env)
        command._resample_command(torch.ones(ENVS, dtype=torch.bool))
        return command

    with torch.compiler.set_stance("force_eager"):
        yield make


def step(command, failed):
    command._env.termination_manager.terminated = command._env.reset_buf = failed
    command._update_command()
    command._resample_command(failed)


def test_the_interface_is_unilabs():
    for name in "__init__", "sample_frames", "update_failure_stats", "step_full":
        ours, theirs = (
            inspect.signature(getattr(c, name)) for c in (MotionSampler, tensor_sampler.MotionSampler)
        )
        assert list(ours.parameters) == list(theirs.parameters)


def test_playback_restarts_at_the_end_of_every_clip_and_learns_the_hard_one(make_command):
    command = make_command(adaptive_kernel_size=2)
    for _ in range(100):
        before = command.time_steps.clone()
        failed, ended = before == HARD_FRAME, torch.isin(before, LASTS)
        step(command, failed)
        now, restarted = command.time_steps, failed | ended
        assert torch.equal(now[~restarted], before[~restarted] + 1)
        assert torch.equal(command.robot.joint[restarted], now[restarted].float())
        assert torch.equal(command.joint_pos[~failed, 0], now[~failed].float())
        assert torch.equal(command.current_clip_end_frames, LASTS[torch.searchsorted(LASTS, now)].int())
    command._resample_command(torch.ones(ENVS, dtype=torch.bool))
    assert ((command.time_steps >= 80) & (command.time_steps < 120)).float().mean() > 0.8
    command._update_torch_sampling_metrics()
    assert command.metrics["sampling_entropy"][0] < 0.5
    assert command.metrics["sampling_top1_bin"][0] == 5 / command.tensor_sampler.bin_count
    diagnostics = command.sampler_reset_diagnostics()
    assert diagnostics["reset_done_sampler_dispatch_count"] > 100
    assert diagnostics["reset_done_sampler_host_transfer_count"] == 0


def test_the_original_plays_on_into_the_next_clip(make_command):
    """The difference that the manual lists."""
    command = make_command(tensor_sampler.MotionSampler)
    command.time_steps.fill_(LASTS[0])
    step(command, torch.zeros(ENVS, dtype=torch.bool))
    assert (command.time_steps == FIRSTS[1]).all()


def test_clip_ends_are_left_to_the_termination_term_on_request(make_command):
    command = make_command(truncate_on_clip_end=True)
    for _ in range(max(LENGTHS)):
        step(command, torch.zeros(ENVS, dtype=torch.bool))
    assert torch.equal(command.time_steps, command.tensor_current_clip_end_frames)


def test_failure_counts_are_unilabs_moving_average(make_command):
    ours, theirs = (
        make_command(c, adaptive_alpha=0.05).tensor_sampler
        for c in (MotionSampler, tensor_sampler.MotionSampler)
    )
    ours.sampler.place(None, 0, 0)
    theirs.current_frames.zero_()
    for failures in 3, 200, 17:
        for sampler in ours, theirs:
            sampler.update_failure_stats(torch.arange(ENVS) < failures)
        torch.testing.assert_close(ours.bin_failed_count[:3], theirs.bin_failed_count[:3])


def test_an_alpha_of_zero_learns_nothing(make_command):
    command = make_command(adaptive_alpha=0)
    for _ in range(30):
        step(command, command.time_steps < 20)
    assert command.tensor_sampler.sampling_entropy > 0.98


def test_mixed_mode_starts_at_the_first_frame_of_every_clip(make_command):
    frames = make_command(sampling_mode="mixed", sampling_start_ratio=0.5).time_steps
    assert 0.4 < torch.isin(frames, FIRSTS).float().mean() < 0.6
    assert torch.isin(FIRSTS, frames).all()


def test_the_managers_generator_decides_the_draws(make_command):
    first, again, other = (make_command(seed=seed).time_steps for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_bad_calls_are_refused(make_command):
    sampler, mask = make_command().tensor_sampler, torch.ones(ENVS, dtype=torch.bool)
    with pytest.raises(ValueError, match="reset_mask"):
        sampler.sample_frames(mask.long(), torch.Generator())
    with pytest.raises(TypeError, match="torch_rng"):
        sampler.sample_frames(mask, None)
    with pytest.raises(ValueError, match="time_steps"):
        sampler.step_full(mask, sampler.current_frames.long())


def test_its_loader_reads_what_convert_writes(data, tmp_path):
    robot, reading = str(data / "robots/g1.xml"), ["--source-fps", "30", "--quat-order", "wxyz"]
    command = ["convert", str(data / "motion/g1"), "--model", robot, "--out", str(tmp_path), "--with-world"]
    assert main([*command, *reading]) == 0
    model = mujoco.MjModel.from_xml_path(robot)
    bodies = [model.body(name).id for name in ("pelvis", "left_ankle_roll_link", "right_wrist_yaw_link")]
    loader = MotionLoader(sorted(map(str, tmp_path.glob("*.npz"))), bodies)  # UniLab picks by MuJoCo's ids.
    assert (loader.fps, loader.num_joints, loader.clip_lengths.tolist()) == (
        50,
        29,
        [249, 249, 199, 249, 249],
    )
    state = mujoco.MjData(model)
    state.qpos = np.loadtxt(data / "motion/g1/walk.csv", delimiter=",")[60]
    mujoco.mj_kinematics(model, state)
    frame = loader.clip_offsets[3] + 100
    np.testing.assert_allclose(loader.body_pos_w[frame], state.xpos[bodies], atol=1e-6)
    np.testing.assert_allclose(loader.body_quat_w[frame], state.xquat[bodies], atol=1e-6)
    np.testing.assert_allclose(loader.joint_pos[frame], state.qpos[7:], atol=1e-6)
