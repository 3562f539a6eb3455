"""Starts environments where the policy fails."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from trajops._runtime.checks import (
    TensorLike,
    as_integers,
    check_bool,
    check_float,
    check_int,
    describe,
    seed_or_initial,
)
from trajops._runtime.distributed import digest_of, key_for, present_rank, process_group_place
from trajops._runtime.dtypes import wide_dtype
from trajops._runtime.memory import check_fits
from trajops._runtime.modes import check_not_replayed, in_fake_mode, in_onnx_export, is_recorded
from trajops._runtime.state import fingerprint, seal_state
from trajops._runtime.values import as_flags, check_envs, mask_of, refuse
from trajops.motion.sampler import op as t
from trajops.motion.sampler.op import (
    PlaceJob,
    RefreshJob,
    RekeyJob,
    UpdateJob,
    as_numbers,
    place_op,
    refresh_op,
    rekey_op,
    update_op,
)
from trajops.motion.sampler.state import (
    MOST_FRAMES,
    VERSION,
    Counts,
    base_sums,
    bin_starts,
    build_tables,
    check_lengths,
    check_weights,
    pool,
    read_state,
)


class MotionSampler:
    """Plays clips in many environments, and restarts them most often where they fail most often.

    Clips are cut into bins, and no bin spans two clips. A draw comes from
    `uniform_ratio * base + (1 - uniform_ratio) * normalise(base * score)`, or from the base while nothing
    has failed. A bin's rate is its failures over its exposure, with a prior of one step at the overall rate.

    With `min_remaining`, a failure in a bin after the last start counts only if `kernel_size` reaches it from
    an earlier bin. A step that a CUDA graph replays still refreshes the distribution on time.

    Args:
        clip_lengths: `[clips]`, in frames.
        num_envs: how many environments play at once.
        bin_frames: a bin's width. A clip's last bin may be shorter.
        uniform_ratio: the share of draws from the base, whatever fails.
        start_ratio: the chance that a draw moves to frame 0 of its clip.
        min_remaining: starts are drawn up to frame T - 1 - `min_remaining`, or at 0 in a shorter clip.
        half_life: the recorded steps in which failures and exposure halve. `math.inf` forgets nothing.
        kernel_size: a bin's score is the mean rate of this many bins of its clip, from itself on.
        kernel_decay: the weight of each of those bins beside the one before it.
        clip_weights: `[clips]`, each clip's share of the base. By default every frame has the same.
        max_ratio: at least 1. No bin is drawn more than this many times as often as under the base. What it
            loses goes to the other bins, in proportion to their probabilities.
        refresh_every: the recorded steps between updates of the distribution.
        seed: by default `torch.initial_seed()`. It is mixed with the rank that the process has when it draws.
        device: that of its tensors, by default that of `clip_lengths`. MPS has no float64, so there the
            sampler works on the CPU, and its float64 results and its saved state lie there.

    >>> sampler = MotionSampler([3, 3], num_envs=2)
    >>> sampler.place([0, 1], clip=0, frame=[1, 2])
    >>> sampler.advance(), sampler.frame
    (tensor([False,  True]), tensor([2, 2]))
    """

    # No other attribute can be set, so assigning to an option that is fixed raises.
    __slots__ = (
        "__weakref__", "_bin_frames", "_capped", "_device", "_half_life", "_home", "_is_unused",
        "_kernel_size", "_layout", "_lent", "_live", "_loaded", "_min_remaining", "_num_envs", "_rank",
        "_refresh_every", "_scoring", "_seed", "_steps", "_synced", "_tables", "_training", "_weights",
    )  # fmt: skip

    def __init__(
        self,
        clip_lengths: TensorLike,
        num_envs: int,
        *,
        bin_frames: int = 50,
        uniform_ratio: float = 0.1,
        start_ratio: float = 0.0,
        min_remaining: int = 0,
        half_life: float = 1000,
        kernel_size: int = 1,
        kernel_decay: float = 0.8,
        clip_weights: TensorLike | None = None,
        max_ratio: float | None = None,
        refresh_every: int = 24,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if device is None:
            device = as_integers("clip_lengths", clip_lengths).device
        device = torch.device(device)
        home = device if wide_dtype(device) == torch.float64 else torch.device("cpu")
        lengths = check_lengths(clip_lengths)
        self._weights = check_weights(clip_weights, len(lengths))
        self._lent: Tensor | None = None  # The copy of the weights that the user may edit.
        self._num_envs = check_int("num_envs", num_envs, minimum=1)
        self._bin_frames = check_int("bin_frames", bin_frames, minimum=1, maximum=MOST_FRAMES)
        self._half_life = check_float("half_life", half_life, minimum=0.01, finite=False)
        most_bins = (int(lengths.max()) - 1) // self._bin_frames + 1
        self._kernel_size = min(check_int("kernel_size", kernel_size, minimum=1), most_bins)
        self._refresh_every = check_int("refresh_every", refresh_every, minimum=1, maximum=2**63 - 1)
        self._min_remaining = check_int("min_remaining", min_remaining, minimum=0, maximum=2**63 - 1)
        most = math.inf if max_ratio is None else check_float("max_ratio", max_ratio, minimum=1, finite=False)
        self._seed, self._rank = seed_or_initial(seed), present_rank()
        integers = {
            t.STEPS: 0,
            t.KEY: key_for(self._seed, self._rank),
            t.BIN_FRAMES: self._bin_frames,
            t.KERNEL_SIZE: self._kernel_size,
            t.REFRESH_EVERY: self._refresh_every,
            t.MIN_REMAINING: self._min_remaining,
            t.SAMPLES: 0,
        }
        reals = {
            t.WEIGHT: 1.0,
            t.GROWTH: 2 ** (1 / self._half_life),
            t.UNIFORM_RATIO: check_float("uniform_ratio", uniform_ratio, minimum=0, maximum=1),
            t.START_RATIO: check_float("start_ratio", start_ratio, minimum=0, maximum=1),
            t.KERNEL_DECAY: check_float("kernel_decay", kernel_decay, minimum=0, maximum=1),
            t.MAX_RATIO: most,
        }
        self._capped = most < math.inf and reals[t.UNIFORM_RATIO] < 1
        self._layout = {"clip_lengths": fingerprint(lengths), "bin_frames": self._bin_frames}
        cap = [most, reals[t.UNIFORM_RATIO]] if self._capped else None
        self._scoring = self._kernel_size, reals[t.KERNEL_DECAY], self._min_remaining, cap
        self._training = True
        # The device counts recorded steps. This copy spares the launches of a refresh that is not due,
        # and is None once a compiled or captured step may have run without Python.
        self._steps: int | None = 0
        self._synced: Counts | None = None
        self._loaded: Counts | None = None
        with torch.inference_mode(False):
            self._tables = build_tables(lengths, self._weights, self._num_envs, integers, reals, home)
            # If the tables lie on another device: the user's copies of `clip`, `frame` and `global_frame`.
            self._live = [] if home == device else [live.to(device) for live in self._tables[:3]]
        self._home = self._tables.clip.device
        self._device = self._live[0].device if self._live else self._home
        self._is_unused = False
        self.reset()
        self._is_unused = True  # Nothing has read or moved these first frames, so another rank draws its own.

    @property
    def num_envs(self) -> int:
        """How many environments play at once."""
        return self._num_envs

    @property
    def device(self) -> torch.device:
        """Where its tensors lie."""
        return self._device

    @property
    def clip(self) -> Tensor:
        """Each environment's clip: int64 `[num_envs]`, updated in place."""
        return self._shown()[0]

    @property
    def frame(self) -> Tensor:
        """Each environment's frame in its clip: int64 `[num_envs]`, updated in place."""
        return self._shown()[1]

    @property
    def global_frame(self) -> Tensor:
        """Each environment's frame in the clips laid end to end: int64 `[num_envs]`, updated in place."""
        return self._shown()[2]

    @property
    def clip_lengths(self) -> Tensor:
        """Each clip's frames: int64 `[clips]`."""
        return self._tables.clips[:, t.LENGTH].to(self._device, copy=True)

    @property
    def clip_weights(self) -> Tensor | None:
        """Each clip's share of the base: float64 `[clips]` on the CPU, or None.

        Assign to it, or edit it in place. New weights apply from the next draw on, and move no environment.
        A compiled step needs `refresh()` after an edit in place, and on the CPU raises an error without it.
        A captured or exported one keeps the old weights until then.
        """
        if self._lent is None and self._weights is not None:
            with torch.inference_mode(False):
                self._lent = self._weights.clone()
        return self._lent

    @clip_weights.setter
    def clip_weights(self, clip_weights: TensorLike | None) -> None:
        _check_not_replayed()
        weights = check_weights(clip_weights, len(self._tables.clips))
        self._lent = None
        self._in_use()
        self._set_weights(weights)
        self.refresh()

    @property
    def bin_clip(self) -> Tensor:
        """Each bin's clip, `[bins]`."""
        return self._tables.bin_clip.to(self._device, copy=True)

    @property
    def bin_start(self) -> Tensor:
        """Each bin's first frame in its clip, `[bins]`."""
        return bin_starts(self._tables.clips, self._tables.bin_clip, self._bin_frames).to(self._device)

    @property
    def training(self) -> bool:
        """Whether `record` and `step` count exposure and failures."""
        return self._training

    def train(self, mode: bool = True) -> Self:
        """Record again after `eval`, or with `mode` false, stop."""
        self._training = check_bool("mode", mode)
        return self

    def eval(self) -> Self:
        """Record nothing until `train` is called."""
        return self.train(False)

    def record(self, failed: TensorLike, active: TensorLike | None = None) -> None:
        """Count one step at each environment's present frame, and a failure where `failed` says so.

        Args:
            failed: `[num_envs]`, true where the environment failed in this step.
            active: `[num_envs]`, true for the environments that count. By default all do.
        """
        flags = self._flags("failed", failed)
        mask = None if active is None else self._flags("active", active)
        if self._training:
            self._update(UpdateJob(self._tables, t.RECORD, flags, mask))

    def advance(self, active: TensorLike | None = None) -> Tensor:
        """Move each environment on one frame, or only those that `active`, `[num_envs]`, flags.

        Returns:
            Bool `[num_envs]`: which of them were already on their clip's last frame. They stay there.
        """
        mask = None if active is None else self._flags("active", active)
        return self._update(UpdateJob(self._tables, t.ADVANCE, None, mask))

    def reset(self, envs: TensorLike | None = None, *, generator: torch.Generator | None = None) -> None:
        """Draw new frames for `envs`: a bool mask, int64 ids, or None for all.

        With a `generator`, on the sampler's device, the draws depend on it and not on `seed`.
        """
        mask = mask_of(check_envs(envs, self._num_envs, self._home), self._num_envs)
        key = None
        if generator is not None:
            if not isinstance(generator, torch.Generator) or generator.device.type != self._device.type:
                raise TypeError(
                    f"generator must be a torch.Generator on {self._device}, got {describe(generator)}"
                )
            key = torch.randint(2**63 - 1, (), generator=generator, device=self._device).to(self._home)
        self._update(UpdateJob(self._tables, t.RESET, mask, key=key))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw `count` starts as `reset` would, and move no environment, nor change its later draws.

        Returns:
            `clip` and `frame`, each int64 `[count]`.

        >>> clip, frame = MotionSampler([3, 1], num_envs=1, clip_weights=[0, 1]).sample(2)
        >>> clip, frame
        (tensor([1, 1]), tensor([0, 0]))
        """
        count = check_int("count", count, minimum=0)
        worker = None if torch.compiler.is_compiling() else get_worker_info()
        check_fits(f"a sample of {count:,} starts", 48 * count, self._home)
        _check_not_replayed()
        self._follow_rank()
        self._follow_weights()
        integers = self._tables.integers
        key = integers[t.KEY] + integers[t.SAMPLES].add_(1) * t.FIRST_MIXER
        if worker is not None:  # Its seed differs from its siblings', and from epoch to epoch.
            key = key ^ key_for(worker.seed, "worker")
        # Environments of their own, which are reset once.
        clip, frame, global_frame, draws = (integers.new_zeros(count) for _ in range(4))
        tables = self._tables._replace(clip=clip, frame=frame, global_frame=global_frame, draws=draws)
        update_op(UpdateJob(tables, t.RESET, torch.ones_like(draws, dtype=torch.bool), key=key & (2**63 - 1)))
        return clip.to(self._device), frame.to(self._device)

    def step(self, failed: TensorLike) -> Tensor:
        """`record`, `advance`, and then `reset` of the environments that failed or reached their clip's end.

        Args:
            failed: `[num_envs]`, true where the environment failed in this step.

        Returns:
            Bool `[num_envs]`: which reached their clip's end.
        """
        stages = t.RECORD | t.ADVANCE | t.RESET if self._training else t.ADVANCE | t.RESET
        return self._update(UpdateJob(self._tables, stages, self._flags("failed", failed)))

    def place(self, envs: TensorLike | None, clip: TensorLike, frame: TensorLike) -> None:
        """Put `envs`, given as for `reset`, at a frame of a clip.

        `clip` and `frame` are each one number, or one for each chosen environment. With a mask they may
        also be `[num_envs]`, and then a GPU does not wait for the host.
        """
        _check_not_replayed()
        envs = check_envs(envs, self._num_envs, self._home)
        clip, frame = as_numbers("clip", clip, self._home), as_numbers("frame", frame, self._home)
        place_op(PlaceJob(self._in_use(), envs, clip, frame))
        self._show()

    def refresh(self) -> None:
        """Bring the distribution up to date now."""
        _check_not_replayed()
        self._follow_weights()
        refresh_op(RefreshJob(self._tables, self._kernel_size, self._capped, only_if_due=False))

    def probabilities(self) -> Tensor:
        """Each bin's chance as of the last refresh, before `start_ratio`: float64 `[bins]`."""
        self._follow_weights()
        cumulative, ratio = self._tables.cumulative, self._tables.reals[t.UNIFORM_RATIO]
        base_total, adaptive_total = cumulative[:, -1]
        ratio = torch.where(adaptive_total > t.SMALLEST_MASS, ratio, 1)
        base, adaptive = cumulative.diff().clamp_(min=0)
        return (base * (ratio / base_total)).addcmul_(
            adaptive, (1 - ratio) / adaptive_total.clamp(min=t.SMALLEST_MASS)
        )

    def counts(self) -> dict[str, Tensor]:
        """Each bin's present `exposure` and `failures`, in decayed steps: float64 `[bins]`."""
        exposure, failures = self._tables.counts[:, :-1] / self._tables.reals[t.WEIGHT]
        return {"exposure": exposure, "failures": failures}

    def metrics(self) -> dict[str, Tensor]:
        """0-d tensors from 0 to 1: the normalised `entropy`, `top1_prob`, and where `top1_bin` lies."""
        chances = self.probabilities()
        top, index = chances.max(0)
        entropy = (
            -chances.dot(chances.clamp(min=1e-300).log()) / math.log(len(chances))
            if len(chances) > 1
            else top
        )
        found = {"entropy": entropy.clamp(0, 1), "top1_prob": top, "top1_bin": index.float() / len(chances)}
        return {name: value.float().to(self._device) for name, value in found.items()}

    def sync(self, group: Any = None) -> None:
        """Pool what the ranks of `group` have recorded since the last sync, and refresh.

        All must call it, and the group's backend must support the sampler's device.
        """
        if process_group_place() is not None:
            present = self._present()
            pooled = pool(present, self._synced, self._loaded, self._half_life, str(self._layout), group)
            self._synced, self._loaded = Counts(pooled, present.steps), None
            self._tables.counts.copy_(pooled)
            self._tables.reals[t.WEIGHT] = 1
        self.refresh()

    def state_dict(self) -> dict[str, Any]:
        """The counts, the weights, the distribution, the environments' places and the random state."""
        tables, synced = self._in_use(), self._synced
        self._follow_weights()
        return seal_state(
            "MotionSampler",
            VERSION,
            self._layout | {"num_envs": self._num_envs},
            seed=self._seed,
            rank=present_rank(),
            steps=int(tables.integers[t.STEPS]),
            steps_at_sync=0 if synced is None else synced.steps,
            samples=int(tables.integers[t.SAMPLES]),
            weight=float(tables.reals[t.WEIGHT]),
            clip_weights=None if self._weights is None else self._weights.to(self._home, copy=True),
            scoring=self._scored_with(),
            clip=tables.clip.clone(),
            frame=tables.frame.clone(),
            draws=tables.draws.clone(),
            counts=tables.counts.clone(),
            cumulative=tables.cumulative[t.ADAPTIVE].clone(),
            pooled=None if synced is None else synced.values.clone(),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, with its `clip_weights`, and its seed mixed with this process's rank.

        It needs the same `clip_lengths` and `bin_frames`. The other settings stay, and if they are the same
        too, it continues bit for bit. With another `num_envs`, the environments start afresh.
        """
        tables = self._tables
        state = read_state(state, self._layout, tables, self._weights)
        same_envs = len(state["draws"]) == self._num_envs
        if same_envs:
            self.place(None, state["clip"], state["frame"])
        self._seed, self._steps = state["seed"], None if self._steps is None else state["steps"]
        self._lent = None
        self._set_weights(state["clip_weights"])
        tables.draws.copy_(state["draws"] if same_envs else state["draws"].max())  # No draw comes again.
        tables.counts.copy_(state["counts"])
        tables.cumulative[t.ADAPTIVE] = state["cumulative"]
        tables.reals[t.WEIGHT] = state["weight"]
        tables.integers[t.STEPS], tables.integers[t.SAMPLES] = state["steps"], state["samples"]
        tables.integers[t.KEY] = key_for(self._seed, self._rank)
        pooled = None if state["pooled"] is None else state["pooled"].to(self._home, copy=True)
        self._synced = None if pooled is None else Counts(pooled, state["steps_at_sync"])
        origin = f"{state['rank']} {fingerprint(state['counts'])} {fingerprint(state['frame'])}"
        self._loaded = self._present()._replace(origin=digest_of(origin, 7))
        if state["scoring"] != self._scored_with():
            self.refresh()
        if not same_envs:
            self._is_unused = False
            self.reset()

    def __repr__(self) -> str:
        clips, bins = len(self._tables.clips), len(self._tables.bin_clip)
        return (
            f"MotionSampler({clips} clips, {bins} bins, num_envs={self._num_envs}, device='{self._device}')"
        )

    def _present(self) -> Counts:
        tables = self._tables
        return Counts(tables.counts / tables.reals[t.WEIGHT], int(tables.integers[t.STEPS]))

    def _set_weights(self, weights: Tensor | None) -> None:
        tables, self._weights = self._tables, weights
        sums = base_sums(tables.clips, tables.bin_clip, weights, self._bin_frames, self._min_remaining)
        tables.cumulative[t.BASE, 1:] = sums

    def _follow_weights(self) -> None:
        """Take up an edit in place of `clip_weights`."""
        if self._lent is None or self._weights is None or is_recorded() or in_fake_mode():
            return
        if torch.compiler.is_compiling():
            # A graph cannot rebuild the base. Writing to a table orders the check before the draw.
            if (integers := self._tables.integers).is_cpu:
                message = "clip_weights was edited in place: call refresh() outside the compiled function"
                integers.copy_(refuse((self._lent != self._weights).any(), message, integers, 0))
        elif not torch.equal(self._lent, self._weights):
            self._set_weights(check_weights(self._lent, len(self._tables.clips)))
            self.refresh()

    def _scored_with(self) -> list[Any]:
        """All but the counts that the adaptive distribution depends on."""
        weights = self._weights
        return [None if weights is None else fingerprint(weights / weights.max()), *self._scoring]

    def _flags(self, name: str, value: TensorLike) -> Tensor:
        return as_flags(name, value, self._home, (self._num_envs,))

    def _in_use(self) -> t.Tables:
        if self._is_unused:
            self._follow_rank()
        return self._tables

    def _shown(self) -> Sequence[Tensor]:
        """It begins with the tensors that the user knows as `clip`, `frame` and `global_frame`."""
        tables = self._in_use()
        return self._live or tables

    def _show(self) -> None:
        for live, source in zip(self._live, self._tables, strict=False):
            live.copy_(source)

    def _follow_rank(self) -> None:
        """Key the draws for the present rank: a process group may have begun since the last."""
        if (rank := present_rank()) != self._rank:
            rekey_op(RekeyJob(self._tables, str(self._seed), rank))
            if self._is_unused:
                self._tables.draws.zero_()
                update_op(
                    UpdateJob(self._tables, t.RESET, torch.ones_like(self._tables.draws, dtype=torch.bool))
                )
                self._show()
        if not (is_recorded() or in_fake_mode()):  # Neither changes the real tables.
            self._rank, self._is_unused = rank, False

    def _update(self, job: UpdateJob) -> Tensor:
        ended = self._update_tables(job)
        if not self._live or job.stages == t.RECORD:
            return ended
        self._show()
        return ended.to(self._device)

    def _update_tables(self, job: UpdateJob) -> Tensor:
        """Run the job, with a refresh after its recording if one may be due."""
        _check_not_replayed()
        if self._is_unused or job.stages & t.RESET:
            self._follow_rank()
            self._follow_weights()
        if not job.stages & t.RECORD:
            return update_op(job)
        if torch.compiler.is_compiling() or (
            job.tables.clip.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            self._steps = None
        if self._steps is None or (self._steps + 1) % self._refresh_every == 0:
            ended = update_op(job._replace(stages=t.RECORD))
            refresh_op(RefreshJob(job.tables, self._kernel_size, self._capped, only_if_due=True))
            if job.stages != t.RECORD:
                ended = update_op(job._replace(stages=job.stages & ~t.RECORD))
        else:
            ended = update_op(job)
        if self._steps is not None and not in_fake_mode():  # A step on fake tensors changes nothing.
            self._steps += 1
        return ended


def _check_not_replayed() -> None:
    # torch.compile and torch.export keep the ops' writes to the tables. ONNX has no place for them.
    check_not_replayed("MotionSampler", traceable=torch.compiler.is_compiling() and not in_onnx_export())
