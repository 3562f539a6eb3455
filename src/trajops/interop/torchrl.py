"""A faster `CatFrames` for TorchRL, and `Episodes` from a TensorDict."""

from typing import Any

import torch
from torch import Tensor

from trajops import Episodes, FrameStack, stack_frames
from trajops._runtime.checks import describe
from trajops._runtime.optional import require
from trajops._runtime.values import as_flags

_Original: Any = require("torchrl.envs", "torchrl", __name__).CatFrames

__all__ = ["CatFrames", "episodes_of"]


def episodes_of(tensordict: Any, done_key: Any = "done") -> Episodes:
    """The boundaries of a rollout, in the layout of its batch.

    Time is the axis named `"time"`, or else the last. An episode ends at `("next", done_key)`. Where there is
    an `"is_init"`, it also ends before each step flagged there, and step 0's flag gives `first`.
    `terminated` comes from the key of that name beside `done_key`, or else from `"truncated"`.
    """
    *group, _ = path = ("next", *((done_key,) if isinstance(done_key, str) else done_key))
    dones, time_dim = _flags(tensordict, path), _time_dim(tensordict)
    terminated = first = None
    if tensordict.get((*group, "terminated"), None) is not None:
        terminated = dones & _flags(tensordict, (*group, "terminated"))
    elif tensordict.get((*group, "truncated"), None) is not None:
        terminated = dones & ~_flags(tensordict, (*group, "truncated"))
    if "is_init" in tensordict:
        marked = Episodes.from_starts(_flags(tensordict, "is_init"), time_dim=time_dim)
        dones, first = dones | marked.dones, marked.first
    return Episodes.from_dones(dones, time_dim=time_dim, first=first, terminated=terminated)


class CatFrames(_Original):
    """TorchRL's `CatFrames`, with its arguments and checkpoints, in an environment or a replay buffer.

    Unlike the original, it stacks channels-last images under `"next"`, continues a nested key's own stack
    there, and refuses a `padding_value` that the frames cannot hold. With `future` or `mask_key`, TorchRL's
    own code runs.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # For each key: its stack, and the batch's shape. TorchRL's own buffers are stale until written.
        self._stacks: dict[Any, tuple[FrameStack, torch.Size]] = {}

    def _call(self, next_tensordict: Any, _reset: Tensor | None = None) -> Any:
        if self.future or self.mask_key is not None:
            return super()._call(next_tensordict, _reset)  # TorchRL raises: these work offline only.
        for in_key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            frames = next_tensordict.get(in_key)
            if in_key not in self._stacks:
                self._resume(in_key, frames, next_tensordict.ndim if _reset is None else _reset.ndim)
            elif _reset is not None and _reset.numel() > self._stacks[in_key][1].numel():
                # A reset of everything has a flag for each environment, and a later one for each agent.
                self._write_buffer(in_key)
                self._resume(in_key, frames, _reset.ndim)
            stack, batch = self._stacks[in_key]
            rows = _as_rows(frames, batch)
            stacks = stack.push(rows) if _reset is None else stack.restart(rows, _row_flags(_reset, batch))
            next_tensordict.set(out_key, _from_rows(stacks, batch))
        return next_tensordict

    def _resume(self, key: Any, frames: Tensor, batch_axes: int) -> None:
        buffer = getattr(self, _buffer_name(key))
        if torch.nn.parameter.is_lazy(buffer):
            buffer = self._make_missing_buffer(frames, _buffer_name(key))
        stack, batch = FrameStack(self.N, **self._stacking()), frames.shape[:batch_axes]
        for frame in _as_rows(buffer, batch).chunk(self.N, self.dim):
            stack.push(frame)
        self._stacks[key] = stack, batch

    def _write_buffer(self, key: Any) -> None:
        stack, batch = self._stacks[key]
        setattr(self, _buffer_name(key), _from_rows(stack.peek(), batch))

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for key in self._stacks:
            self._write_buffer(key)
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._stacks.clear()

    def _stacking(self) -> dict[str, Any]:
        return {"dim": self.dim, "padding": self.padding, "value": self.padding_value}

    def unfolding(self, tensordict: Any) -> Any:
        if self.future or self.mask_key is not None or not tensordict.ndim:
            return super().unfolding(tensordict)
        dones = _flags(tensordict, ("next", self.done_key))
        episodes = Episodes.from_dones(dones, time_dim=_time_dim(tensordict))
        paths = [(key,) if isinstance(key, str) else key for key in self.in_keys]
        stacks = {
            path: stack_frames(tensordict.get(path), episodes, self.N, **self._stacking()) for path in paths
        }
        for path, out_key in zip(paths, self.out_keys, strict=True):
            if path[0] == "next" and path[1:] in stacks:
                self._continue_from(stacks[path[1:]], stacks[path], episodes)
            tensordict.set(out_key, stacks[path])
        return tensordict

    def _continue_from(self, before: Tensor, after: Tensor, episodes: Episodes) -> None:
        """Copy each episode's first frame into its early `after` stacks, as no next frame holds it."""
        position, size = episodes.position.flatten().to(after.device), after.shape[self.dim] // self.N
        before, after = _as_rows(before, episodes.shape), _as_rows(after, episodes.shape)
        for steps in range(self.N - 1):
            early, kept = (position == steps).nonzero()[:, 0], (self.N - 1 - steps) * size
            source = before.narrow(self.dim, size, kept).index_select(0, early)
            after.narrow(self.dim, 0, kept).index_copy_(0, early, source)


def _buffer_name(key: Any) -> str:
    return f"_cat_buffers_{key}"


def _as_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor if len(batch) == 1 else tensor.reshape(batch.numel(), *tensor.shape[len(batch) :])


def _from_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor if len(batch) == 1 else tensor.view(*batch, *tensor.shape[1:])


def _row_flags(flags: Tensor, batch: torch.Size) -> Tensor:
    """A flag for each row, from flags for the batch's first axes."""
    if flags.ndim < len(batch):
        flags = flags[(..., *[None] * (len(batch) - flags.ndim))].expand(batch)
    return flags.reshape(-1)


def _time_dim(tensordict: Any) -> int:
    return tensordict.names.index("time") if "time" in tensordict.names else -1


def _flags(tensordict: Any, key: Any) -> Tensor:
    flags = tensordict.get(key, None)
    if flags is None or flags.numel() != tensordict.batch_size.numel():
        raise ValueError(
            f"tensordict[{key!r}] must hold one flag a step, shape {[*tensordict.shape, 1]}, "
            f"got {describe(flags)}"
        )
    return as_flags(f"tensordict[{key!r}]", flags.reshape(tensordict.shape))
