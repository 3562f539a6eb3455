"""Recurrent PPO on CartPole with the velocities hidden, so that the policy needs a memory.

pip install gymnasium
python examples/recurrent_ppo.py --memory gru    # or mingru, attention, loop
"""

import argparse
import statistics
import time
from collections import deque
from functools import partial

import gymnasium
import torch
from torch import nn
from torch.distributions import Categorical

from trajops import Episodes, EpisodeStats, gae, linear_scan, unroll, unroll_cell

VISIBLE, SCALE = [0, 2], torch.tensor([1.0, 10.0])  # The cart's position and the pole's angle.
HIDDEN = 64


# A memory maps `[T, B, 2]`, its episodes and a state `[B, ...]` or None to `[T, B, HIDDEN]` and a state.
class GRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(len(VISIBLE), HIDDEN)

    def forward(self, x, episodes, state):
        return unroll(self.cell, x, episodes, state)


class Loop(GRU):
    """The same GRU, called step by step as a cell of your own would be."""

    def forward(self, x, episodes, state):
        return unroll_cell(
            lambda x, h: (self.cell(x, h),) * 2, x, episodes, state, initial=torch.zeros(1, HIDDEN)
        )


class MinGRU(nn.Module):
    """Feng et al. 2024: the gates depend on the input alone, so the recurrence is linear."""

    def __init__(self):
        super().__init__()
        self.inputs, self.mix = nn.Linear(len(VISIBLE), 2 * HIDDEN), nn.Linear(2 * HIDDEN, HIDDEN)

    def forward(self, x, episodes, state):
        gates, candidates = self.inputs(x).chunk(2, -1)
        h, state = linear_scan((-gates).sigmoid(), gates.sigmoid() * candidates, episodes, state)
        return self.mix(torch.cat([h, candidates], -1)).tanh(), state


class Attention(nn.Module):
    """Each step attends to the last few of its episode. The state is those steps, with their start flags."""

    def __init__(self, window=4, heads=4):
        super().__init__()
        self.window, self.heads = window, heads
        self.inputs, self.mix = nn.Linear(len(VISIBLE), 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.by_distance = nn.Parameter(4 * torch.eye(heads, window))

    def forward(self, x, episodes, state):
        steps = torch.cat([x, episodes.starts[..., None]], -1).transpose(0, 1)
        past = steps.new_zeros(len(steps), self.window - 1, steps.shape[-1]) if state is None else state
        steps = torch.cat([past, steps], 1)
        mask = Episodes.from_starts(steps[..., -1], time_dim=1).attention_mask(self.window)[:, None]
        distance = (torch.arange(steps.shape[1])[:, None] - torch.arange(steps.shape[1])) % self.window
        q, k, v = self.inputs(steps[..., :-1]).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        bias = self.by_distance[:, distance].where(mask, -torch.inf)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, bias).permute(2, 0, 1, 3).flatten(2)
        return self.mix(attended[self.window - 1 :]).tanh(), steps[:, 1 - self.window :]


MEMORIES = {"gru": GRU, "mingru": MinGRU, "attention": Attention, "loop": Loop}


class Agent(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = MEMORIES[memory]()
        self.actor = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 2))
        self.critic = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))

    def forward(self, observations, episodes, state):
        """The policy, the values and the next state, for `[T, B]` steps."""
        memory, state = self.memory(observations[..., VISIBLE] * SCALE, episodes, state)
        return Categorical(logits=self.actor(memory), validate_args=False), self.critic(memory)[..., 0], state


@torch.no_grad()
def rollouts(agent, envs, steps, seed, scores):
    """Yields each window's episodes, first state and `[T, B]` tensors. Adds finished returns to `scores`."""
    seen, state, stats = torch.tensor(envs.reset(seed=seed)[0])[None], None, EpisodeStats()
    from_gymnasium = partial(Episodes.from_gymnasium, time_dim=0, autoreset="next_step")
    now, step, episodes = Episodes.from_starts(torch.ones(1, envs.num_envs), time_dim=0), None, None
    while True:
        first_state, records = state, []
        for _ in range(steps):
            policy, value, state = agent(seen, now, state)
            action = policy.sample()
            following, reward, *flags = (torch.tensor(x)[None] for x in envs.step(action[0].numpy())[:4])
            records.append((seen, action, policy.log_prob(action), value, reward, *flags))
            step = from_gymnasium(*flags, previous=step)
            seen, now = following, Episodes.from_starts(step.last[None], time_dim=0)

        observations, actions, log_probs, values, rewards, *flags = map(torch.cat, zip(*records, strict=True))
        episodes = from_gymnasium(*flags, previous=episodes)
        scores.extend(stats.update(rewards, episodes)[0].tolist())
        last_value = agent(seen, now, state)[1][0]
        advantages, returns = gae(0.01 * rewards.float(), values, episodes, last_value=last_value)
        yield episodes, first_state, observations, actions, log_probs, advantages, returns


def update(agent, optimizer, episodes, state, *tensors, epochs=8, minibatches=2, clip=0.2):
    for _ in range(epochs):
        for rows in torch.randperm(episodes.shape[1]).chunk(minibatches):
            observations, actions, log_probs, advantages, returns = (t[:, rows] for t in tensors)
            valid = episodes.valid[:, rows]
            policy, values, _ = agent(observations, episodes[:, rows], None if state is None else state[rows])
            advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)
            ratio = (policy.log_prob(actions) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
            loss = 5 * (values - returns).square() - gain - 0.003 * policy.entropy()
            optimizer.zero_grad()
            loss[valid].mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def train(memory="gru", *, num_envs=16, steps=128, max_updates=500, target=450, seed=0):
    """Trains until the last 100 episodes have a mean return of `target`. Returns the agent and that mean."""
    torch.manual_seed(seed)
    agent, scores, began = Agent(memory), deque(maxlen=100), time.perf_counter()
    optimizer = torch.optim.Adam(agent.parameters(), lr=2e-3, eps=1e-5)
    windows = rollouts(agent, gymnasium.make_vec("CartPole-v1", num_envs), steps, seed, scores)
    for count, window in enumerate(windows, 1):
        update(agent, optimizer, *window)
        mean = statistics.fmean(scores or [0])
        finished = mean >= target or count == max_updates
        if finished or count % 10 == 0:
            seconds = time.perf_counter() - began
            print(f"{count * steps * num_envs:>9,} steps   mean return {mean:5.1f}   {seconds:5.1f} s")
        if finished:
            return agent, mean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", choices=MEMORIES, default="gru")
    parser.add_argument("--loop", dest="memory", action="store_const", const="loop", help="--memory loop")
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
