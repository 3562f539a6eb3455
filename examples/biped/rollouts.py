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
        self.memory, self.episodes = torch.zeros(sampler.num_envs, MEMORY), None
        self.stats, self.finished = EpisodeStats(), []  # The return and length of each finished episode.

    def step(self, noise):
        reference, sampler = self.reference, self.sampler
        seen = task.observe(reference, self.state, sampler.clip, sampler.frame)
        now = Episodes.from_starts(self.starts[None], time_dim=0)
        (mean,), self.memory = self.actor(seen[None], now, self.memory)
        action = mean + noise * torch.randn_like(mean)
        state, reward, fell = task.step(reference, self.state, sampler.clip, sampler.frame, action)

        # Not `sampler.step`, which would reset before we could note the frame that this step reached.
        sampler.record(fell)
        sampler.advance()
        reached = state.clone(), sampler.clip.clone(), sampler.frame.clone()
        clip_ended = sampler.frame == reference.last_frame[sampler.clip]
        done = fell | clip_ended
        sampler.reset(done)

        state[done] = task.start(reference, sampler.clip[done], sampler.frame[done])
        self.state, self.starts = state, done
        return seen, mean, action, reward, fell, clip_ended, *reached

    @torch.no_grad()
    def window(self, steps, noise):
        """The actor's memory before the window, its episodes, and the `[T, B, ...]` tensors for PPO."""
        memory = self.memory
        columns = zip(*(self.step(noise) for _ in range(steps)), strict=True)
        seen, means, actions, rewards, falls, clip_ends, *reached = map(torch.stack, columns)
        self.episodes = Episodes.from_gymnasium(
            terminated=falls, truncated=clip_ends, time_dim=0, autoreset="same_step", previous=self.episodes
        )
        totals, lengths, _ = self.stats.update(rewards, self.episodes)
        self.finished += zip(totals.tolist(), lengths.tolist(), strict=True)

        next_seen = task.observe(self.reference, *(x.flatten(0, 1) for x in reached))
        next_values = self.critic(next_seen).view_as(rewards)
        advantages, returns = gae(
            (1 - GAMMA) * rewards,  # So that values lie from 0 to 1.
            self.critic(seen),
            self.episodes,
            last_value=next_values[-1],
            final_values=next_values,
            gamma=GAMMA,
            lam=LAMBDA,
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return memory, self.episodes, seen, means, actions, advantages, returns
