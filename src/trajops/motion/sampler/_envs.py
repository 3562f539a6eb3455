"""Places environments, chosen by a mask or by ids. Values are checked on the CPU only."""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.checks import TensorLike, as_integers, describe
from trajops._runtime.values import checked_indices, mask_of, spread
from trajops.motion.sampler import _tables as t
from trajops.motion.sampler._tables import Tables


class Placement(NamedTuple):
    tables: Tables
    envs: Tensor  # From `check_envs`.
    clip: Tensor  # int64: one number, one for each chosen environment, or [envs] beside a mask
    frame: Tensor  # Likewise.


def as_numbers(name: str, value: TensorLike, device: torch.device) -> Tensor:
    """`as_integers`, but one number is made on the device, as a CUDA graph cannot capture a host copy."""
    if isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63:
        return torch.full((), value, device=device)
    return as_integers(name, value, device)


def place(job: Placement) -> None:
    """The body of `MotionSampler.place`. It changes nothing until every check has passed."""
    tables, envs, count = job.tables, job.envs, len(job.tables.draws)
    mask = mask_of(envs, count)
    if envs.is_cpu and envs.dtype != torch.bool and int(mask.sum()) < len(envs):
        raise ValueError(
            f"envs must differ from each other, got {int(envs.bincount().argmax())} more than once"
        )
    clips, wanted = (
        torch.where(mask, _for_every_env(name, values, envs, count), 0)
        for name, values in (("clip", job.clip), ("frame", job.frame))
    )
    clips = checked_indices("clip", clips, 0, len(tables.clips) - 1)
    last = tables.clips[clips, t.LENGTH] - 1
    frames = wanted.clamp(min=0).minimum(last)
    if envs.is_cpu and not torch.equal(frames, wanted):
        env = (frames != wanted).nonzero()[0, 0]
        raise ValueError(
            f"frame must be from 0 to {int(last[env])} in clip {int(clips[env])}, got {int(wanted[env])}"
        )
    global_frames = tables.clips[clips, t.FIRST_FRAME] + frames
    for live, new in (tables.clip, clips), (tables.frame, frames), (tables.global_frame, global_frames):
        live.copy_(torch.where(mask, new, live))


def _for_every_env(name: str, values: Tensor, envs: Tensor, count: int) -> Tensor:
    if values.ndim == 0 or (envs.dtype == torch.bool and values.shape == (count,)):
        return values
    ids = envs.nonzero()[:, 0] if envs.dtype == torch.bool else envs
    if values.shape != ids.shape:
        raise ValueError(
            f"{name} must be one number, or one for each of the {len(ids)} envs, got {describe(values)}"
        )
    return spread(ids, values, count)
