"""Frame stacks for Gymnasium's vector environments, in all three autoreset modes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from trajops import FrameStack
from trajops._runtime.checks import as_tensor, check_int, describe
from trajops._runtime.memory import as_array
from trajops._runtime.optional import require
from trajops._runtime.values import as_flags

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium", __name__)

__all__ = ["FrameStackObservation"]


class FrameStackObservation(gym.vector.VectorWrapper, gym.utils.RecordConstructorArgs):
    """Gives a vector environment what `gymnasium.wrappers.FrameStackObservation` around each member would.

    In same-step mode, `info["final_obs"]` holds stacks too. Observations may be arrays or tensors.

    With autoreset disabled, `reset(options={"reset_mask": mask})` starts only those rows' stacks again.

    Args:
        env: a vector environment that observes arrays, or dicts and tuples of them.
        stack_size: the frames in a stack, on a new axis after that of the environments.
        padding_type: what comes before an episode's first frame: that frame (`"reset"`), zeros (`"zero"`), or
            a given observation.
    """

    def __init__(self, env: gym.vector.VectorEnv, stack_size: int, *, padding_type: Any = "reset") -> None:
        gym.utils.RecordConstructorArgs.__init__(self, stack_size=stack_size, padding_type=padding_type)
        gym.vector.VectorWrapper.__init__(self, env)
        self.stack_size = check_int("stack_size", stack_size, minimum=1)
        self._space = env.single_observation_space
        self._form = _form_of(self._space)
        self._stacks = [FrameStack(self.stack_size) for _ in _leaves(self._form, self._space)]
        self._padding = _padding_for(self._space, padding_type)
        self._mode = _mode_of(env)
        self._age = np.zeros(env.num_envs, np.int64)  # Steps since each episode began, if they are padded.
        self._ended = np.zeros(env.num_envs, bool)
        self.single_observation_space = gym.vector.utils.batch_space(self._space, self.stack_size)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = None if options is None else options.get("reset_mask")  # Before `reset`, which pops it.
        observations, info = self.env.reset(seed=seed, options=options)
        starts = np.ones(self.num_envs, bool) if mask is None else _as_mask(mask)
        self._ended &= ~starts
        return self._nested(self._restart(_leaves(self._form, observations), starts)), info

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        frames, ended = _leaves(self._form, observations), _as_mask(terminated | truncated)
        if self._mode == gym.vector.AutoresetMode.SAME_STEP and ended.any():
            if "final_obs" in info:
                info = info | {"final_obs": self._final_stacks(frames, info["final_obs"], ended)}
            else:
                self._push(frames)
            stacks = self._restart(frames, ended)
        else:
            stacks = self._push(frames)
        if self._mode == gym.vector.AutoresetMode.NEXT_STEP:
            self._ended = ended
        return self._nested(stacks), rewards, terminated, truncated, info

    def _push(self, frames: list[Any]) -> list[Any]:
        if self._padding is not None:
            self._age = np.where(self._ended, 0, self._age + 1)
        stacks = [
            stack.push(_as_frames(frame), self._ended)
            for stack, frame in zip(self._stacks, frames, strict=True)
        ]
        return self._finished(stacks, frames)

    def _restart(self, frames: list[Any], starts: np.ndarray) -> list[Any]:
        self._age[starts] = 0
        stacks = [
            stack.restart(_as_frames(frame), starts)
            for stack, frame in zip(self._stacks, frames, strict=True)
        ]
        return self._finished(stacks, frames)

    def _final_stacks(self, frames: list[Any], finals: Any, ended: np.ndarray) -> np.ndarray:
        """Push the step's frames, using each finished episode's final frame in the rows that have reset."""
        frames = [frame.clone() if isinstance(frame, Tensor) else frame.copy() for frame in frames]
        rows = ended.nonzero()[0]
        for row in rows:
            for frame, final in zip(frames, _leaves(self._form, finals[row]), strict=True):
                frame[row] = (
                    as_tensor("final_obs", final, frame.device) if isinstance(frame, Tensor) else final
                )
        stacks = [stack[rows] for stack in self._push(frames)]
        stacked = np.full(self.num_envs, None)
        for place, row in enumerate(rows):
            stacked[row] = self._nested([stack[place] for stack in stacks])
        return stacked

    def _finished(self, stacks: list[Tensor], frames: list[Any]) -> list[Any]:
        """The stacks with their padding, and as arrays where the frames were."""
        results = [
            s if isinstance(frame, Tensor) else s.numpy() for s, frame in zip(stacks, frames, strict=True)
        ]
        if self._padding is not None:
            padded = np.nonzero(np.arange(1, self.stack_size) + self._age[:, None] < self.stack_size)
            for stack, padding in zip(results, self._padding, strict=True):
                stack[padded] = stack.new_tensor(padding) if isinstance(stack, Tensor) else padding
        return results

    def _nested(self, leaves: list[Any]) -> Any:
        return _nest(self._form, iter(leaves))


def _mode_of(env: gym.vector.VectorEnv) -> gym.vector.AutoresetMode:
    """Before Gymnasium 1.4, all vector environments of one class share `metadata`, and the newest sets it."""
    mode = env.metadata.get("autoreset_mode")
    if mode == env.unwrapped.metadata.get("autoreset_mode"):  # Else a wrapper states a mode of its own.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    if mode is None:
        raise ValueError(
            f"env must state how it resets, got {env} with no metadata['autoreset_mode']: set that to a "
            "gymnasium.vector.AutoresetMode"
        )
    return gym.vector.AutoresetMode(mode)


def _as_frames(frames: Any) -> Tensor:
    return as_tensor("observation", frames, share=True)  # The stack makes its own copy.


def _as_mask(flags: Any) -> np.ndarray:
    return flags != 0 if isinstance(flags, np.ndarray) else as_array(as_flags("flags", flags)).copy()


def _padding_for(space: gym.Space, padding_type: Any) -> list[Any] | None:
    if not isinstance(padding_type, str):
        if padding_type in space:
            return _leaves(_form_of(space), padding_type)
    elif padding_type == "zero":
        return _leaves(_form_of(space), gym.wrappers.utils.create_zero_array(space))
    elif padding_type == "reset":
        return None
    raise ValueError(
        f"padding_type must be 'reset', 'zero' or an observation in {space}, got {describe(padding_type)}"
    )


def _form_of(space: gym.Space) -> Any:
    """The space as plain dicts and tuples, with None for each array. These are far quicker to walk."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _form_of(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(map(_form_of, space))
    if space.shape is None:
        raise TypeError(f"env must observe arrays, or dicts and tuples of them, got the space {space}")
    return None


def _leaves(form: Any, value: Any) -> list[Any]:
    """The arrays in an observation, or in a batch of them."""
    if form is None:
        return [value]
    parts = form.items() if isinstance(form, dict) else enumerate(form)
    return [leaf for key, part in parts for leaf in _leaves(part, value[key])]


def _nest(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if isinstance(form, dict):
        return {key: _nest(part, leaves) for key, part in form.items()}
    return tuple(_nest(part, leaves) for part in form)
