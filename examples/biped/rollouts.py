"""Collects experience. Every episode starts in the reference's state, at a frame that the sampler draws."""

import torch

from trajops import Episodes, EpisodeStats, gae

from . import task
from .networks import MEMORY

GAMMA, LAMBDA = 0.97, 0.9


class Rollouts:
    """Environments that play on from one window to the next."""

    def __init__(self, actor, critic, reference, sampler):
        self.actor, self.critic, self.reference, self.sampler = actor, critic, reference, sampler
        self.state = task.start(reference, sampler.clip, sampler.frame)
        self.starts = torch.ones(sampler.num_envs, dtype=torch.bool)
        self.memory = torch.zeros(sampler.num_envs, MEMORY)
        self.stats, self.finished = EpisodeStats(), []  # The return and length of each finished episode.

    def step(self, noise):
        reference, sampler, starts = self.reference, self.sampler, self.starts
        seen = task.observe(reference, self.state, sampler.clip, sampler.frame)
        (mean,), self.memory = self.actor(seen[None], starts[None], self.memory)
        action = mean + noise * torch.randn_like(mean)
        state, reward, fell = task.step(reference, self.state, sampler.clip, sampler.frame, action)

        # Not `sampler.step`, which would reset before we could note the frame that this step reached.
        sampler.record(fell)
        sampler.advance()
        reached = state.clone(), sampler.clip.clone(), sampler.frame.clone()
        done = fell | (sampler.frame == reference.last_frame[sampler.clip])
        sampler.reset(done)

        state[done] = task.start(reference, sampler.clip[done], sampler.frame[done])
        self.state, self.starts = state, done
        return seen, starts, mean, action, reward, fell, done, *reached

    @torch.no_grad()
    def window(self, steps, noise):
        """The actor's memory before the window, then the `[T, B, ...]` tensors that PPO learns from."""
        memory = self.memory
        columns = zip(*(self.step(noise) for _ in range(steps)), strict=True)
        seen, starts, means, actions, rewards, falls, dones, *reached = map(torch.stack, columns)
        episodes = Episodes.from_dones(dones, time_dim=0, first=starts[0])
        totals, lengths, _ = self.stats.update(rewards, episodes)
        self.finished += zip(totals.tolist(), lengths.tolist(), strict=True)

        # Only a fall is terminal. The end of a clip is a time limit, and so is the end of the window.
        cut, next_values = dones & ~falls, torch.zeros_like(rewards)
        cut[-1] = True
        next_values[cut] = self.critic(task.observe(self.reference, *(x[cut] for x in reached)))
        advantages, returns = gae(
            (1 - GAMMA) * rewards,  # So that values lie from 0 to 1.
            self.critic(seen),
            episodes,
            last_value=next_values[-1],
            terminated=falls,
            final_values=next_values,
            gamma=GAMMA,
            lam=LAMBDA,
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return memory, seen, starts, means, actions, advantages, returns
