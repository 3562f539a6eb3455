"""A ring as a list of every step ever added, a buffer as lists of whole episodes, and their priorities."""

from dataclasses import dataclass, field


class Priorities:
    """Of the entries that `entries` lists, each as its first step and its environment."""

    def __init__(self, alpha):
        self.alpha, self.priorities = alpha, {}

    def admit(self):
        entries = self.entries()
        largest = max((self.priorities[key] for key in entries if key in self.priorities), default=1.0)
        self.priorities = {key: self.priorities.get(key, largest) for key in entries}

    def update(self, keys, priorities):
        for key, priority in sorted(zip(keys, map(abs, priorities), strict=True)):
            if key in self.priorities:
                self.priorities[key] = max(priority, 1e-12)

    def chances(self):
        total = sum(priority**self.alpha for priority in self.priorities.values())
        return {key: priority**self.alpha / total for key, priority in self.priorities.items()}


class Replay(Priorities):
    def __init__(self, capacity, num_envs, *, length=1, history=0, cross_episodes=True, alpha=0.0):
        super().__init__(alpha)
        self.capacity, self.num_envs, self.length, self.history = capacity, num_envs, length, history
        self.cross_episodes, self.dones = cross_episodes, []

    def entries(self):
        lost = len(self.dones) - self.capacity
        return [
            (step, env)
            for step in range(lost + self.history if lost > 0 else 0, len(self.dones) - self.length + 1)
            for env in range(self.num_envs)
            if self.cross_episodes or not any(row[env] for row in self.dones[step : step + self.length - 1])
        ]

    def add(self, dones):
        self.dones.append(dones)
        self.admit()


@dataclass
class Episode:
    """Observation t, then reward t, leads to observation t + 1. A reward without that waits, or is lost."""

    begin: int
    seen: list = field(default_factory=list)
    rewards: list = field(default_factory=list)
    stored: int = 0  # The steps that it takes up in the buffer.
    terminated: bool = False
    awaits_last_observation: bool = False
    is_over: bool = False

    def real_steps(self):
        return len(self.rewards) if self.terminated else len(self.seen) - 1

    def stack(self, t, frames):
        return [self.seen[max(t - back, 0)] for back in reversed(range(frames))]


class Buffer(Priorities):
    def __init__(
        self, capacity, num_envs, *, autoreset, frames=1, n_step=1, gamma=0.99, length=None, alpha=0.0
    ):
        super().__init__(alpha)
        self.capacity, self.autoreset, self.frames = capacity, autoreset, frames
        self.n_step, self.gamma, self.length = n_step, gamma, length
        self.episodes, self.added = [[] for _ in range(num_envs)], 0

    def add(self, obs, reward, terminated, truncated, final_obs):
        for env, episodes in enumerate(self.episodes):
            if not episodes or episodes[-1].is_over:
                episodes.append(Episode(self.added))
            episode = episodes[-1]
            episode.seen.append(obs[env])
            episode.stored += 1
            if episode.awaits_last_observation:
                episode.is_over = True
                continue
            episode.rewards.append(reward[env])
            episode.terminated = terminated[env]
            if (terminated[env] or truncated[env]) and self.autoreset == "next_step":
                episode.awaits_last_observation = True
            elif terminated[env] or truncated[env]:
                episode.is_over = True
                episode.seen += [] if final_obs[env] is None else [final_obs[env]]
        self.added += 1
        self.admit()

    def restart(self, envs):
        for env in envs:
            for episode in self.episodes[env][-1:]:
                episode.is_over = True

    def locate(self, step, env):
        episode = next(episode for episode in reversed(self.episodes[env]) if episode.begin <= step)
        return episode, step - episode.begin

    def is_real(self, step, env):
        episode, t = self.locate(step, env)
        return t < episode.real_steps()

    def entries(self):
        lost = self.added - self.capacity
        return [
            (step, env)
            for step in range(
                lost + self.frames - 1 if lost > 0 else 0, self.added - (self.length or self.n_step)
            )
            for env in range(len(self.episodes))
            if self.length or self.is_real(step, env)
        ]

    def transition(self, step, env):
        """`next_obs` is None where it means nothing."""
        episode, t = self.locate(step, env)
        end = max(min(t + self.n_step, episode.real_steps()), t)
        goes_on = t < end and not (episode.terminated and end == episode.real_steps())
        return {
            "obs": episode.stack(t, self.frames),
            "next_obs": episode.stack(end, self.frames) if goes_on else None,
            "reward": sum(self.gamma**k * reward for k, reward in enumerate(episode.rewards[t:end])),
            "discount": self.gamma ** (end - t) if goes_on else 0,
            "steps": max(end - t, 1),
            "starts": t == 0,
            "dones": episode.is_over and t == episode.stored - 1,
            "terminated": episode.terminated and t == episode.real_steps() - 1,
            "valid": t < end,
        }
