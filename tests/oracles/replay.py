"""A replay ring as a list of every step ever added, and a dict of priorities."""


class Replay:
    def __init__(self, capacity, num_envs, *, length=1, history=0, cross_episodes=True, alpha=0.0):
        self.capacity, self.num_envs, self.length, self.history = capacity, num_envs, length, history
        self.cross_episodes, self.alpha = cross_episodes, alpha
        self.dones, self.priorities, self.largest = [], {}, 1.0

    def slices(self):
        """Each valid slice, as its first step and its environment."""
        lost = len(self.dones) - self.capacity
        return [
            (step, env)
            for step in range(lost + self.history if lost > 0 else 0, len(self.dones) - self.length + 1)
            for env in range(self.num_envs)
            if self.cross_episodes or not any(row[env] for row in self.dones[step : step + self.length - 1])
        ]

    def add(self, dones):
        self.dones.append(dones)
        self.priorities = {key: self.priorities.get(key, self.largest) for key in self.slices()}

    def update(self, keys, priorities):
        for key, priority in sorted(zip(keys, priorities, strict=True)):
            if key in self.priorities:
                self.priorities[key], self.largest = priority, max(self.largest, priority)

    def chances(self):
        total = sum(priority**self.alpha for priority in self.priorities.values())
        return {key: priority**self.alpha / total for key, priority in self.priorities.items()}
