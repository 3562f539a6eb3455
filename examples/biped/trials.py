"""Tries a policy on whole clips, and scores it."""

from typing import NamedTuple

import torch

from trajops import Episodes, dtw

from . import task

TRIES = 8


class Trial(NamedTuple):
    """One clip's tries. A robot that falls stays as it fell."""

    goal: torch.Tensor  # [frames, 9]: the reference's poses.
    poses: torch.Tensor  # [tries, frames, 9]
    fallen: torch.Tensor  # [tries, frames]

    def share_without_fall(self):
        return (~self.fallen[:, -1]).float().mean().item()

    def dtw_per_frame(self):
        return dtw(self.poses, self.goal.expand_as(self.poses)).mean().item() / len(self.goal)


@torch.no_grad()
def play(actor, reference, seed):
    """A trial of each clip, from its first frame to its last. The starts have noise, and the actions none."""
    clip = torch.arange(len(reference.names)).repeat_interleave(TRIES)
    frame, fallen, memory = torch.zeros_like(clip), torch.zeros_like(clip, dtype=torch.bool), None
    state = task.start(reference, clip, frame, torch.Generator().manual_seed(seed))
    history = [(state[:, :9], fallen)]
    for _ in range(reference.last_frame.max()):
        playing = ~fallen & (frame < reference.last_frame[clip])
        if playing.any():
            seen = task.observe(reference, state, clip, frame)
            (action,), memory = actor(seen[None], Episodes.from_starts(frame[None] == 0, time_dim=0), memory)
            following, _, fell = task.step(reference, state, clip, frame, action)
            state, fallen = following.where(playing[:, None], state), fallen | (playing & fell)
        frame += 1
        history.append((state[:, :9], fallen))

    poses, falls = (torch.stack(x, 1).split(TRIES) for x in zip(*history, strict=True))
    return [
        Trial(reference.states(i, torch.arange(frames))[:, :9], poses[i][:, :frames], falls[i][:, :frames])
        for i, frames in enumerate((reference.last_frame + 1).tolist())
    ]


def compare(names, before, after):
    """The report's row for each clip."""
    return [
        {
            "name": name,
            "before": untrained.share_without_fall(),
            "after": trained.share_without_fall(),
            "dtw_before": untrained.dtw_per_frame(),
            "dtw_after": trained.dtw_per_frame(),
        }
        for name, untrained, trained in zip(names, before, after, strict=True)
    ]
