"""A step of DQN and a classification, whole, beside the tools that a user would otherwise run."""

import copy
import warnings
from functools import partial

import gymnasium as gym
import numba
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.bench_mining import normal, walks, wildboar
from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from trajops import FrameStack, ReplayBuffer
from trajops.interop.sklearn import KNeighborsClassifier

ENVS, FRAMES, N, GAMMA, STEPS = 16, 4, 3, 0.99, 512


def cartpole(shape, dtype):
    """CartPole, whose frames begin with the bytes of its state, so that no two are equal."""

    def draw(state):
        frame = np.zeros(shape, dtype)
        frame.reshape(-1).view(np.uint8)[:16] = state.view(np.uint8)
        return frame

    env = gym.make("CartPole-v1", max_episode_steps=30)
    return gym.wrappers.TransformObservation(env, draw, gym.spaces.Box(0, 255, shape, dtype))


class Ours:
    def __init__(self, make):
        self.envs = gym.vector.SyncVectorEnv([make] * ENVS, autoreset_mode="SameStep")
        self.buffer = ReplayBuffer(STEPS, ENVS, autoreset="same_step", frames=FRAMES, n_step=N, gamma=GAMMA)
        self.online, self.frame = FrameStack(FRAMES), self.envs.reset(seed=0)[0]
        self.stack = self.online.push(self.frame)

    def act(self, action):
        frame, reward, terminated, truncated, info = self.envs.step(action)
        final = info.get("final_obs")
        self.buffer.add(self.frame, reward, terminated, truncated, final_obs=final, action=action)
        self.frame, self.stack = frame, self.online.push(frame, terminated | truncated)

    def sample(self, count):
        batch = self.buffer.sample(count)
        return batch.obs, batch.fields["action"], batch.reward, batch.discount, batch.next_obs


class Theirs:
    """As in CleanRL: Gymnasium's wrapper stacks the frames, and Stable-Baselines3 stores the stacks."""

    def __init__(self, make):
        makers = [lambda: gym.wrappers.FrameStackObservation(make(), FRAMES)] * ENVS
        self.envs = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
        spaces = self.envs.single_observation_space, self.envs.single_action_space
        self.buffer = NStepReplayBuffer(STEPS * ENVS, *spaces, "cpu", ENVS, n_steps=N, gamma=GAMMA)
        self.stack = torch.from_numpy(self.envs.reset(seed=0)[0])

    def act(self, action):
        stack, reward, terminated, truncated, info = self.envs.step(action)
        cut = truncated & ~terminated
        reached = stack.copy() if cut.any() else stack
        for env in np.flatnonzero(cut):
            reached[env] = info["final_obs"][env]
        infos = [{"TimeLimit.truncated": flag} for flag in cut]
        self.buffer.add(self.stack.numpy(), reached, action, reward, terminated | truncated, infos)
        self.stack = torch.from_numpy(stack)

    def sample(self, count):
        batch = self.buffer.sample(count)
        discount = batch.discounts * (1 - batch.dones)
        return (
            batch.observations,
            batch.actions[:, 0],
            batch.rewards[:, 0],
            discount[:, 0],
            batch.next_observations,
        )


def check_transitions(*sides):
    """After the same actions, a transition that both sides draw is the same."""
    for action in np.random.default_rng(0).integers(2, size=(64, ENVS)):
        for side in sides:
            side.act(action)
        assert torch.equal(*(side.stack for side in sides))
    ours, theirs = (
        {row[0].numpy().tobytes(): row for row in zip(*s.sample(1000), strict=True)} for s in sides
    )
    shared = ours.keys() & theirs.keys()
    assert len(shared) > 200
    for key in shared:
        goes_on = bool(ours[key][3])  # Or the next observation means nothing.
        torch.testing.assert_close(ours[key][: 4 + goes_on], theirs[key][: 4 + goes_on])


def learner(side, network, count, scale):
    """One step of all environments, and one of the optimizer."""
    network, target = copy.deepcopy(network), copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, fused=True)

    def step():
        with torch.no_grad():
            greedy = network(side.stack / scale).argmax(1)
        side.act(torch.randint(2, (ENVS,)).where(torch.rand(ENVS) < 0.9, greedy).numpy())
        obs, action, reward, discount, next_obs = side.sample(count)
        with torch.no_grad():
            targets = reward + discount * target(next_obs / scale).amax(1)
        optimizer.zero_grad()
        nn.functional.huber_loss(network(obs / scale).gather(1, action[:, None])[:, 0], targets).backward()
        optimizer.step()

    return step


def dqn(work, make, layers, count, scale):
    sides = {"trajops": Ours(make), "Gymnasium and Stable-Baselines3": Theirs(make)}
    check_transitions(*sides.values())
    for action in np.random.default_rng(1).integers(2, size=(STEPS, ENVS)):  # Full buffers, as in a long run.
        for side in sides.values():
            side.act(action)
    network = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1]
    steps = {name: learner(side, network, count, scale) for name, side in sides.items()}
    return row(work, race(steps, seconds=3, rounds=9))


def dqn_rows():
    convolutions = nn.Conv2d(FRAMES, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    layers = *convolutions, nn.Sequential(nn.Flatten(), nn.Linear(3136, 512)), nn.Linear(512, 2)
    yield dqn("DQN, pixels", partial(cartpole, (84, 84), np.uint8), layers, 32, 255)
    layers = nn.Sequential(nn.Flatten(), nn.Linear(FRAMES * 48, 256)), nn.Linear(256, 256), nn.Linear(256, 2)
    yield dqn("DQN, vectors", partial(cartpole, (48,), np.float32), layers, 256, 1)


def classification(count=500, frames=256, band=25):
    """Noisy copies of ten shapes, each on its own clock. All sides fit and predict on float64."""
    from aeon.classification.distance_based import KNeighborsTimeSeriesClassifier as Aeon
    from tslearn.neighbors import KNeighborsTimeSeriesClassifier as Tslearn

    random, labels = np.random.default_rng(0), np.arange(2 * count) % 10
    clocks, shapes = random.gamma(1, size=(2 * count, frames)).cumsum(1), normal(walks(10, 30))[labels]
    x = np.stack([np.interp(t, np.linspace(t[0], t[-1], 30), s) for t, s in zip(clocks, shapes, strict=True)])
    train, test = np.split(x + 0.3 * random.standard_normal(x.shape), 2)
    models = {
        "trajops": KNeighborsClassifier(1, band=band),
        "aeon": Aeon("dtw", distance_params={"window": band / frames}),
        "tslearn": Tslearn(1, metric="dtw", metric_params={"sakoe_chiba_radius": band}),
        "wildboar": wildboar().KNeighborsClassifier(
            1, metric="dtw", metric_params={"r": (band + 1) / frames}
        ),
    }
    calls = {name: lambda m=m: m.fit(train, labels[:count]).predict(test) for name, m in models.items()}
    assert len({tuple(call()) for call in calls.values()}) == 1
    return row("classification", race(calls, rounds=2))


def row(work, times):
    ours, peer = times.pop("trajops"), min(times, key=times.get)
    others = "; ".join(f"{name}: {duration(time)}" for name, time in times.items())
    return work, duration(ours), others, headline(work, peer, times[peer], ours)


def rows():
    yield from dqn_rows()
    numba.set_num_threads(1)  # First, as starting Numba's pool resets the count of torch's.
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield classification()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="tslearn|numba|sklearn|aeon")
    torch.manual_seed(0)
    print_machine("gymnasium", "stable-baselines3", "aeon", "tslearn", "wildboar")
    print_table("Whole jobs", ["job", "trajops", "peers", "over the fastest"], rows())
