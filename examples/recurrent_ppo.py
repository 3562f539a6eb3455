"""Recurrent PPO on CartPole with the velocities hidden, so that the policy needs a memory.

    pip install gymnasium
    python examples/recurrent_ppo.py --memory gru    # or mingru, attention, loop

Gymnasium's vector environments reset one step late: the step after a done holds the old episode's last
observation, ignores its action and earns nothing. This file calls it the *extra* step.
"""

import argparse
import statistics
import time
from collections import deque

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
    start, extra = torch.tensor([[[True]], [[False]]]).expand(2, 1, envs.num_envs)
    while True:
        first_state, records = state, []
        for _ in range(steps):
            policy, value, state = agent(seen, Episodes.from_starts(start, time_dim=0), state)
            action = policy.sample()
            following, reward, terminated, truncated = (
                torch.tensor(x)[None] for x in envs.step(action[0].numpy())[:4]
            )
            done = terminated | truncated
            records.append(
                (seen, start, extra, action, policy.log_prob(action), value, reward, terminated, done)
            )
            # The extra step still belongs to the old episode, so the memory resets after it.
            seen, start, extra = following, extra, done

        observations, starts, extras, actions, log_probs, values, rewards, terminals, dones = map(
            torch.cat, zip(*records, strict=True)
        )
        last_value = agent(seen, Episodes.from_starts(start, time_dim=0), state)[1]
        # Returns follow the real dones. The extra step's value is that of the episode's last observation.
        ends = Episodes.from_dones(dones, time_dim=0)
        scores.extend(stats.update(rewards, ends)[0].tolist())
        limits = {"terminated": terminals, "final_values": torch.cat([values[1:], last_value])}
        advantages, returns = gae(0.01 * rewards.float(), values, ends, last_value=last_value[0], **limits)
        episodes = Episodes.from_starts(starts, time_dim=0)
        yield episodes, first_state, observations, ~extras, actions, log_probs, advantages, returns


def update(agent, optimizer, episodes, state, *tensors, epochs=8, minibatches=2, clip=0.2):
    for _ in range(epochs):
        for rows in torch.randperm(episodes.shape[1]).chunk(minibatches):
            observations, real, actions, log_probs, advantages, returns = (t[:, rows] for t in tensors)
            policy, values, _ = agent(observations, episodes[:, rows], None if state is None else state[rows])
            advantages = (advantages - advantages[real].mean()) / (advantages[real].std() + 1e-8)
            ratio = (policy.log_prob(actions) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
            loss = 5 * (values - returns).square() - gain - 0.003 * policy.entropy()
            optimizer.zero_grad()
            loss[real].mean().backward()  # The extra steps teach nothing.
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
