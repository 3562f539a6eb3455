"""`Episodes.from_gymnasium`, against real vector environments and Gymnasium's own wrappers."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from trajops import Episodes, EpisodeStats, FrameStack, ReplayBuffer, stack_frames, unroll

gym = pytest.importorskip("gymnasium")
ENVS, FRAMES, LIMIT = 4, 3, 14


def play(mode, steps, frames=None):
    """Each step as a dict. Some environments are reset by hand before every 25th."""
    wrappers = [gym.wrappers.RecordEpisodeStatistics]
    wrappers += [lambda env: gym.wrappers.FrameStackObservation(env, frames)] if frames else []
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": LIMIT, "wrappers": wrappers}
    envs, random = gym.make_vec("CartPole-v1", ENVS, "sync", **options), np.random.default_rng(0)
    obs, played = envs.reset(seed=0)[0], []
    for t in range(steps):
        restarted = (random.random(ENVS) < 0.5) & (t % 25 == 0 and t > 0)
        if restarted.any():
            obs = envs.reset(options={"reset_mask": restarted.copy()})[0]
        following, reward, terminated, truncated, info = envs.step(random.integers(2, size=ENVS))
        record = info.get("final_info", info).get("episode")
        rows = (terminated | truncated).nonzero()[0].tolist()
        ended = [(float(record["r"][row]), int(record["l"][row]), row) for row in rows]
        final_obs = following if mode == "Disabled" else info.get("final_obs")
        played.append(
            {"obs": obs, "reward": reward, "terminated": terminated, "truncated": truncated}
            | {"final_obs": final_obs, "restarted": restarted, "ended": ended, "following": following}
        )
        obs = (
            envs.reset(options={"reset_mask": terminated | truncated})[0]
            if mode == "Disabled" and rows
            else following
        )
    return played


def column(steps, name):
    return torch.tensor(np.array([step[name] for step in steps]))


modes = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


@modes
@pytest.mark.parametrize("length", [1, 5, 25])
def test_statistics_stacks_and_memories_from_window_to_window(mode, length):
    played, stacked = play(mode, 150), play(mode, 150, FRAMES)
    assert all(column(played, name).any() for name in ("terminated", "truncated"))
    stats, online, episodes, history, state = EpisodeStats(), FrameStack(FRAMES), None, None, None
    counter = torch.nn.RNNCell(1, 1, nonlinearity="relu", bias=False).requires_grad_(False)
    counter.weight_ih[:], counter.weight_hh[:] = 1, 1
    for begin in range(0, 150, length):
        steps = played[begin : begin + length]
        episodes = Episodes.from_gymnasium(
            column(steps, "terminated").numpy(),
            column(steps, "truncated").numpy(),
            time_dim=0,
            autoreset=gym.vector.AutoresetMode(mode),
            previous=episodes,
            restarted=steps[0]["restarted"],
        )
        assert torch.equal(episodes.terminated, column(steps, "terminated"))
        assert torch.equal(episodes.valid, column(steps, "reward") == 1)  # Only an extra step earns nothing.
        found = stats.update(column(steps, "reward").where(episodes.valid, torch.nan), episodes)
        ended = sorted(
            (episode for step in steps for episode in step["ended"]), key=lambda episode: episode[2]
        )
        assert list(zip(*(part.tolist() for part in found), strict=True)) == ended

        expected = column(stacked[begin : begin + length], "obs")
        stacks = stack_frames(column(steps, "obs"), episodes, FRAMES, history=history)
        assert torch.equal(stacks, expected)
        for obs, starts, stack in zip(column(steps, "obs"), episodes.starts, expected, strict=True):
            assert torch.equal(online.push(obs, starts), stack)
        history = stacks[-1]

        counts, state = unroll(counter, torch.ones(length, ENVS, 1), episodes, state)
        for t, step in enumerate(steps):
            assert [counts[t, row] for _, _, row in step["ended"]] == [size for _, size, _ in step["ended"]]


@modes
def test_a_buffer_replays_the_steps_that_the_environments_took(backend, mode):
    played, stacked = play(mode, 120), play(mode, 120, FRAMES)
    buffer = ReplayBuffer(70, ENVS, autoreset=gym.vector.AutoresetMode(mode), frames=FRAMES, gamma=0.5)
    for t, step in enumerate(played):
        buffer.restart(step["restarted"])
        given = {name: step[name] for name in ("obs", "reward", "terminated", "truncated", "final_obs")}
        buffer.add(**given, t=np.full(ENVS, t), env=np.arange(ENVS))
    batch = buffer.sample(6000)
    at = batch.fields["t"], batch.fields["env"]
    for step in stacked:
        for env in itertools.compress(range(ENVS), step["terminated"] | step["truncated"]):
            step["following"] = step["following"].copy()
            step["following"][env] = step["following" if step["final_obs"] is None else "final_obs"][env]
    goes_on = ~column(played, "terminated")[at]
    assert (batch.reward == 1).all()
    assert (goes_on & column(played, "truncated")[at]).any()
    assert_close(batch.discount, 0.5 * goes_on)
    assert torch.equal(batch.obs, column(stacked, "obs")[at])
    assert torch.equal(batch.next_obs[goes_on], column(stacked, "following")[at][goes_on])
