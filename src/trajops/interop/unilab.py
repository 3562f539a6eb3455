"""A drop-in replacement for the `MotionSampler` of UniLab 1.5's `tensor_sampler` module.

It has UniLab's interface, and the behaviour of `trajops.MotionSampler`. It does not import UniLab.

What differs:

- At a clip's end, `step_full` reports the end, and the environment stays there.
- Bins never span two clips, so `bin_count` and the length of `bin_failed_count` may differ from the number
  given. The last frame can be drawn.
- `adaptive_uniform_ratio` is the share of uniform draws, whatever the number of environments, and is capped
  at 1. `adaptive_lambda` and `adaptive_alpha` are at most 1.
- Counts decay on every step, not only on those with a failure. The distribution and the metrics are updated
  every 24 steps.
- In mixed mode, a start at the beginning is at frame 0 of the drawn clip, not of the first. The metrics
  ignore `start_ratio`.
- `sample_frames` takes one number from the generator, so a seed gives other frames. Rows outside the mask
  return their present frame.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import trajops
from trajops._runtime.checks import as_integers, check_choice, check_float, check_int, describe

__all__ = ["MotionSampler", "MotionSamplerDiagnostics"]

_REFRESH_EVERY = 24


@dataclass
class MotionSamplerDiagnostics:
    """The calls of `sample_frames`, and the copies to the host, of which this sampler makes none."""

    reset_dispatches: int = 0
    reset_host_row_transfers: int = 0
    step_host_mirror_transfers: int = 0

    def record_reset_dispatch(self) -> None:
        self.reset_dispatches += 1

    @property
    def total(self) -> int:
        return self.reset_host_row_transfers + self.step_host_mirror_transfers


class MotionSampler:
    """Frames count through the clips laid end to end, as in UniLab.

    A bin is `num_frames / bin_count` frames wide, rounded up, and ends with its clip. Counts shrink by
    `adaptive_alpha` each step. `sampler` is the `trajops.MotionSampler` inside, for `sync` and for plots.
    """

    def __init__(
        self,
        *,
        mode: str,
        num_envs: int,
        num_frames: int,
        clip_offsets: Tensor,
        clip_end_frames: Tensor,
        bin_count: int,
        adaptive_lambda: float,
        adaptive_kernel_size: int,
        adaptive_uniform_ratio: float,
        adaptive_alpha: float,
        start_ratio: float,
        initial_frames: Tensor,
        initial_clip_end_frames: Tensor,
        device: torch.device | str,
    ) -> None:
        self.mode = check_choice("mode", mode, ("adaptive", "mixed"))
        self.num_frames = check_int("num_frames", num_frames, minimum=1, maximum=2**31 - 1)
        self.adaptive_alpha = check_float("adaptive_alpha", adaptive_alpha, minimum=0, maximum=1)
        self.start_ratio = check_float("start_ratio", start_ratio, minimum=0, maximum=1)
        offsets, ends = _check_clips(clip_offsets, clip_end_frames, self.num_frames)
        self._adapts = mode == "adaptive" and adaptive_alpha > 0
        kept = max(1 - self.adaptive_alpha, 1e-20)
        self.sampler = trajops.MotionSampler(
            ends + 1 - offsets,
            num_envs,
            bin_frames=-(-self.num_frames // check_int("bin_count", bin_count, minimum=1)),
            uniform_ratio=min(1, check_float("adaptive_uniform_ratio", adaptive_uniform_ratio, minimum=0)),
            start_ratio=start_ratio if mode == "mixed" else 0,
            half_life=-1 / math.log2(kept) if kept < 1 else math.inf,
            kernel_size=adaptive_kernel_size,
            kernel_decay=adaptive_lambda,
            refresh_every=_REFRESH_EVERY,
            device=device,
        )
        self.num_envs, self.device = self.sampler.num_envs, self.sampler.device
        self.bin_count = len(self.sampler.bin_clip)
        self.diagnostics = MotionSamplerDiagnostics()

        frames = as_integers("initial_frames", initial_frames).cpu()
        if frames.shape != (num_envs,) or frames.min() < 0 or frames.max() >= num_frames:
            raise ValueError(
                f"initial_frames must be {num_envs} frames below {num_frames}, got {describe(frames)}"
            )
        clip = torch.searchsorted(ends, frames.contiguous())
        if not torch.equal(as_integers("initial_clip_end_frames", initial_clip_end_frames).cpu(), ends[clip]):
            raise ValueError("initial_clip_end_frames must be the last frames of the clips of initial_frames")
        self.sampler.place(None, clip, frames - offsets[clip])
        with torch.inference_mode(False):
            self._ends = ends.to(self.device, torch.int32)
            self.current_frames = self.sampler.global_frame.int()
            self.current_clip_end_frames = self._ends[self.sampler.clip]
            self.sampling_entropy, self.sampling_top1_prob, self.sampling_top1_bin = (
                torch.zeros((), device=self.device) for _ in range(3)
            )
        self._recorded, self._metrics_are_stale = 0, True

    @property
    def bin_failed_count(self) -> Tensor:
        """Each bin's failures a step, as a moving average."""
        return (self.sampler.counts()["failures"] * self.adaptive_alpha).float()

    def update_failure_stats(self, terminated: Tensor) -> None:
        if self._adapts:
            self.sampler.record(terminated)
            self._recorded += 1
            self._metrics_are_stale |= self._recorded % _REFRESH_EVERY == 0

    def step_full(self, active: Tensor, time_steps: Tensor) -> Tensor:
        """Advance the active environments, copy all frames to `time_steps`, and return which ended a clip."""
        if not isinstance(time_steps, Tensor) or (time_steps.shape, time_steps.dtype) != (
            (self.num_envs,),
            torch.int32,
        ):
            raise ValueError(f"time_steps must be int32 [{self.num_envs}], got {describe(time_steps)}")
        ended = self.sampler.advance(active)
        self.current_frames.copy_(self.sampler.global_frame)
        if time_steps is not self.current_frames:
            time_steps.copy_(self.current_frames)
        return ended

    def sample_frames(self, reset_mask: Tensor, torch_rng: torch.Generator) -> Tensor:
        """Draw new frames where `reset_mask` is set, and return the frames of all environments."""
        if not isinstance(reset_mask, Tensor) or reset_mask.dtype != torch.bool:
            raise ValueError(f"reset_mask must be a bool tensor, got {describe(reset_mask)}")
        if torch_rng is None:
            raise TypeError("torch_rng must be a torch.Generator, got None")
        self.sampler.reset(reset_mask, generator=torch_rng)
        self.diagnostics.record_reset_dispatch()
        self.current_frames.copy_(self.sampler.global_frame)
        torch.index_select(self._ends, 0, self.sampler.clip, out=self.current_clip_end_frames)
        if self._metrics_are_stale:
            metrics, self._metrics_are_stale = self.sampler.metrics(), False
            self.sampling_entropy.copy_(metrics["entropy"])
            self.sampling_top1_prob.copy_(metrics["top1_prob"])
            self.sampling_top1_bin.copy_(metrics["top1_bin"])
        return self.current_frames.clone()


def _check_clips(clip_offsets: Tensor, clip_end_frames: Tensor, num_frames: int) -> tuple[Tensor, Tensor]:
    offsets = as_integers("clip_offsets", clip_offsets).cpu()
    ends = as_integers("clip_end_frames", clip_end_frames).cpu().contiguous()
    if offsets.ndim != 1 or ends.ndim != 1 or [*offsets.tolist(), num_frames] != [0, *(ends + 1).tolist()]:
        raise ValueError(
            f"clip_offsets and clip_end_frames must be the first and last frames of clips that fill "
            f"num_frames = {num_frames} end to end, got {describe(offsets)} and {describe(ends)} that do not"
        )
    return offsets, ends
