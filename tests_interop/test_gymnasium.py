import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from trajops.interop.gymnasium import FrameStackObservation

ENVS = 3


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=12)


def blackjack():
    """Tuples of integers, and episodes as short as one step."""
    return gym.make("Blackjack-v1")


def nested():
    env = cartpole()
    image = spaces.Box(1, 255, (5, 4, 1), np.uint8)  # Its "zero" is 1.
    space = spaces.Dict(state=env.observation_space, more=spaces.Tuple((image, spaces.Discrete(2, start=1))))

    def observe(state):
        pixels = np.resize(state.view(np.uint8), image.shape) | 1
        return {"more": (pixels, np.int64(1 + (state[0] > 0))), "state": state}

    return gym.wrappers.TransformObservation(env, observe, space)


def play(env, mode):
    """Everything that 60 steps show, with resets of some environments as the mode calls for."""
    random = np.random.default_rng(0)
    seen = [env.reset(seed=0)[0]]
    for step in range(60):
        observations, *outcome, info = env.step(random.integers(2, size=ENVS))
        seen.append((observations, *outcome, list(info.get("final_obs", []))))
        ended = outcome[1] | outcome[2]
        if mode == AutoresetMode.DISABLED and ended.any():
            seen.append(env.reset(options={"reset_mask": ended})[0])
        elif step % 17 == 16:
            seen.append(env.reset(options={"reset_mask": np.arange(ENVS) > 0})[0])
    env.close()
    return seen


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("make", [cartpole, blackjack, nested])
@pytest.mark.parametrize("padding", ["reset", "zero", "custom"])
@pytest.mark.parametrize("size", [1, 4])
def test_equals_gymnasiums_wrapper_around_each_environment(mode, make, padding, size):
    options = {"padding_type": make().reset(seed=5)[0] if padding == "custom" else padding}
    ours = FrameStackObservation(
        SyncVectorEnv([make] * ENVS, autoreset_mode=mode, copy=False), size, **options
    )
    theirs = SyncVectorEnv(
        [lambda: gym.wrappers.FrameStackObservation(make(), size, **options)] * ENVS, autoreset_mode=mode
    )
    assert ours.observation_space == theirs.observation_space
    assert ours.single_observation_space == theirs.single_observation_space
    assert data_equivalence(play(ours, mode), play(theirs, mode), exact=True)


def test_environments_in_other_processes():
    mode = AutoresetMode.SAME_STEP
    plays = [
        play(FrameStackObservation(kind([cartpole] * ENVS, autoreset_mode=mode), 3), mode)
        for kind in (SyncVectorEnv, AsyncVectorEnv)
    ]
    assert data_equivalence(*plays, exact=True)


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_a_natively_vectorised_environment_that_observes_tensors(padding):
    def make():
        return gym.make_vec("CartPole-v1", ENVS, "vector_entry_point", max_episode_steps=3)

    arrays = FrameStackObservation(make(), 2, padding_type=padding)
    tensors = FrameStackObservation(
        gym.wrappers.vector.TransformObservation(make(), torch.tensor), 2, padding_type=padding
    )
    actions = np.zeros(ENVS, np.int64)
    stacks, same = (
        [env.reset(seed=0)[0], *(env.step(actions)[0] for _ in range(4))] for env in (arrays, tensors)
    )
    assert torch.equal(torch.stack(same), torch.tensor(np.stack(stacks)))
    assert np.array_equal(stacks[3][:, 0], stacks[2][:, 1])  # The episode's last stack.
    assert np.array_equal(stacks[4][:, 0], stacks[4][:, 1] * (padding == "reset"))  # The next one's first.


def test_bad_input():
    env = SyncVectorEnv([cartpole])
    with pytest.raises(ValueError, match="stack_size must be at least 1"):
        FrameStackObservation(env, 0)
    for padding in ("same", np.zeros(3, np.float32)):
        with pytest.raises(ValueError, match="padding_type must be"):
            FrameStackObservation(env, 2, padding_type=padding)
    env.single_observation_space = spaces.Text(4)
    with pytest.raises(TypeError, match="must observe arrays"):
        FrameStackObservation(env, 2)


def test_an_environment_keeps_its_own_mode_if_its_metadata_is_shared():
    """Before Gymnasium 1.4, a second vector environment of the same class overwrites the first's."""
    envs = [SyncVectorEnv([cartpole] * ENVS, autoreset_mode=AutoresetMode.SAME_STEP) for _ in range(2)]
    envs[0].metadata["autoreset_mode"] = AutoresetMode.NEXT_STEP
    shared, alone = (FrameStackObservation(env, 3) for env in envs)
    assert np.array_equal(shared.reset(seed=0)[0], alone.reset(seed=0)[0])
    for actions in np.random.default_rng(0).integers(2, size=(30, ENVS)):
        assert np.array_equal(shared.step(actions)[0], alone.step(actions)[0])


def test_an_environment_that_states_no_mode_is_refused():
    env = gym.make_vec("CartPole-v1", ENVS)
    env.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        FrameStackObservation(env, 3)
