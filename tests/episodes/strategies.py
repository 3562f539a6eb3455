"""Random rollouts for property tests."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from trajops import Episodes


class Boundaries(NamedTuple):
    """T + 1 flags a row: whether an episode ends before each step, and after the last."""

    cuts: torch.Tensor
    time_dim: int
    as_dones: bool

    @property
    def steps(self):
        return self.cuts.shape[self.time_dim] - 1

    @property
    def starts(self):
        return self.cuts.narrow(self.time_dim, 0, self.steps)

    @property
    def dones(self):
        return self.cuts.narrow(self.time_dim, 1, self.steps)

    @property
    def episodes(self):
        axis = self.time_dim
        if self.as_dones:
            return Episodes.from_dones(self.dones, time_dim=axis, first=self.cuts.select(axis, 0))
        return Episodes.from_starts(self.starts, time_dim=axis, last=self.cuts.select(axis, -1))

    def window(self, begin, end):
        return self._replace(cuts=self.cuts.narrow(self.time_dim, begin, end - begin + 1))


@st.composite
def boundaries(draw, min_steps=1, max_steps=9, max_rows=4):
    """Any layout with up to two batch axes, from no dones to all dones. Also seeds torch."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = draw(st.lists(st.integers(1, max_rows), max_size=2))
    time_dim = draw(st.integers(0, len(shape)))
    shape.insert(time_dim, draw(st.integers(min_steps, max_steps)) + 1)
    chance = draw(st.sampled_from([0.3, 0.1, 0.0, 1.0]))
    return Boundaries(torch.rand(shape) < chance, time_dim, draw(st.booleans()))


class NextStep(NamedTuple):
    """Flags as Gymnasium's next-step autoreset gives them, and the extra steps that follow from them."""

    terminated: torch.Tensor
    truncated: torch.Tensor
    extra: torch.Tensor
    time_dim: int

    @property
    def episodes(self):
        return Episodes.from_gymnasium(
            *self[:2], time_dim=self.time_dim, autoreset="next_step", previous=None
        )


@st.composite
def next_step_rollouts(draw, **sizes):
    truth = draw(boundaries(**sizes))
    ends = truth.dones.movedim(truth.time_dim, 0).clone()
    extra = torch.zeros_like(ends)
    for t in range(1, len(ends)):
        extra[t] = ends[t - 1]
        ends[t] &= ~extra[t]
    kinds = torch.randint(3, ends.shape)  # Terminated, truncated, or both.
    flags = ends & (kinds != 1), ends & (kinds != 0), extra
    return NextStep(*(each.movedim(0, truth.time_dim) for each in flags), truth.time_dim)
