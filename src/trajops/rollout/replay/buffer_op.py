"""The ops of `ReplayBuffer`: their jobs and portable bodies. `op.py` describes the tree that they draw from.

Each step has one byte of marks. An episode's steps end in one of these ways:

    terminated      ... TERMINATED | DONE               same-step mode, or a restart follows
                    ... TERMINATED, EXTRA | DONE        next-step mode
    time limit      ... TRUNCATED | DONE                its last observation is among the `finals`
                    ... TRUNCATED, EXTRA | DONE         next-step mode
    cut             ... EXTRA | DONE                    the last stored step only lends its observation

A transition from step t takes k steps: n, or fewer at the end of its episode.

    reward = sum(gamma ** i * rewards[t + i] for i < k)      discount = gamma ** k, or 0 if terminated
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trajops._runtime.ops import define_op
from trajops._runtime.rows import take_rows
from trajops.episodes.flags import ENDS_AT_EXTRA_STEP
from trajops.episodes.layout import over_features, selected
from trajops.rollout.replay.op import RingLayout, admit, draw

START, DONE, EXTRA, TERMINATED, TRUNCATED = 1, 2, 4, 8, 16


class BufferRing(NamedTuple):
    tree: Tensor
    marks: Tensor  # Uint8 [capacity, num_envs]. An unwritten slot is DONE, so that the first step is a START.
    rewards: Tensor  # Float32 [capacity, num_envs]


class StoreJob(NamedTuple):
    ring: BufferRing
    columns: list[Tensor]  # [capacity, num_envs, ...]
    values: list[Tensor]  # The rewards, then each column's: [T, num_envs, ...], or one step without its T.
    terminated: Tensor
    truncated: Tensor
    has_final: Tensor | None  # The time limits whose last observation is stored.
    layout: tuple[int, ...]
    added: int
    next_step: bool
    slices: bool  # If so, an entry may begin at an extra step.


class DrawJob(NamedTuple):
    ring: BufferRing
    uniforms: Tensor
    columns: list[Tensor]  # The parts of the observation, then the fields.
    finals: list[Tensor]  # For each part of the observation: `[rows, ...]`, in the order of `final_places`.
    final_places: Tensor  # Rising, as far as they count.
    final_count: int
    layout: tuple[int, ...]
    added: int
    n_step: int
    length: int  # 0 draws transitions, without the axis of a slice.
    beta: float
    gamma: float


class Drawn(NamedTuple):
    """The op's first results. Then come each part's stacks, each part's next stacks, and the fields."""

    places: Tensor
    weights: Tensor
    reward: Tensor
    discount: Tensor
    steps: Tensor
    marks: Tensor  # [length + 1, count]: of a slice's steps, and of the step after.


def result_kinds(job: DrawJob) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the dtype of each result."""
    count, parts = job.uniforms.shape[0], len(job.finals)
    lead = (job.length, count) if job.length else (count,)
    stacks = [((*lead, job.layout[2] + 1, *part.shape[2:]), part.dtype) for part in job.columns[:parts]]
    return [
        ((count,), torch.int64),
        ((count,), torch.float32),
        (lead, torch.float32),
        (lead, torch.float32),
        (lead, torch.int64),
        ((job.length + 1, count), torch.uint8),
        *stacks,
        *stacks,
        *[((*lead, *field.shape[2:]), field.dtype) for field in job.columns[parts:]],
    ]


def ends_at_extra_step(job: StoreJob, place: int) -> ValueError:
    step, env = divmod(place, job.layout[1])
    return ValueError(ENDS_AT_EXTRA_STEP.format(at=[step, env] if job.terminated.ndim == 2 else [env]))


def _store(job: StoreJob) -> None:
    ring, added, layout = job.ring, job.added, RingLayout(*job.layout)
    capacity, num_envs, _, wait = layout
    terminated, truncated = job.terminated.reshape(-1, num_envs), job.truncated.reshape(-1, num_envs)
    count, ends = len(terminated), terminated | truncated
    previous = ring.marks[(added - 1) % capacity][None]
    if job.next_step:
        pending = (previous & (TERMINATED | TRUNCATED) != 0) & (previous & DONE == 0)
        extra = torch.cat([pending, ends[:-1]])
        if extra.is_cpu and (extra & ends).any():
            raise ends_at_extra_step(job, int((extra & ends).flatten().nonzero()[0]))
        done = extra
    else:
        extra, done = truncated & ~terminated, ends
        extra = extra if job.has_final is None else extra & ~job.has_final.view_as(extra)
    ending = torch.where(terminated, TERMINATED, truncated * TRUNCATED)
    starts = torch.cat([previous & DONE != 0, done[:-1]])
    marks = (starts * START + done * DONE + torch.where(extra, EXTRA, ending)).to(torch.uint8)

    waiting = torch.arange(added - wait, added - wait + min(wait, count), device=marks.device) % capacity
    entries = torch.cat([ring.marks[waiting], marks])[:count]
    admit(ring.tree, layout, added, entries & (0 if job.slices else EXTRA) == 0)
    for column, values in zip((ring.marks, ring.rewards, *job.columns), (marks, *job.values), strict=True):
        kept = values.reshape(count, *column.shape[1:])[-capacity:]
        slot = (added + count - len(kept)) % capacity
        column[slot : slot + len(kept)] = kept[: capacity - slot]
        column[: max(slot + len(kept) - capacity, 0)] = kept[capacity - slot :]


def _draw(job: DrawJob) -> list[Tensor]:
    ring, layout, n = job.ring, RingLayout(*job.layout), job.n_step
    capacity, num_envs, history, _ = layout
    places, weights = draw(ring.tree, layout, job.added, job.uniforms, job.beta)

    def steps_on(places: Tensor, begin: int, end: int) -> Tensor:
        return places[..., None] + num_envs * torch.arange(begin, end, device=places.device)

    def read(column: Tensor, places: Tensor) -> Tensor:
        rows = take_rows(column.flatten(0, 1), places.flatten() % (capacity * num_envs))
        return rows.view(*places.shape, *column.shape[2:])

    def stack_at(places: Tensor) -> Tensor:
        """The place of each frame."""
        slots = torch.arange(history + 1, device=places.device)
        begin = ((read(ring.marks, steps_on(places, -history, 1)) & START != 0) * slots).amax(
            -1, keepdim=True
        )
        return places[..., None] + num_envs * (slots.maximum(begin) - history)

    own = steps_on(places, 0, job.length).T if job.length else places
    marks = read(ring.marks, steps_on(own, 0, n + 1))
    is_real = marks[..., 0] & EXTRA == 0
    stops = (marks[..., :-1] & (DONE | TERMINATED) != 0) | (marks[..., 1:] & EXTRA != 0)
    steps = (stops.cumsum(-1) == 0).sum(-1).clamp(max=n - 1) + 1
    last = marks.gather(-1, steps[..., None] - 1)[..., 0]
    goes_on = is_real & (last & TERMINATED == 0)
    is_final = goes_on & (last & DONE != 0)

    taken = torch.arange(n + 1, device=places.device)
    powers = job.gamma ** taken.to(ring.tree.dtype)
    terms = read(ring.rewards, steps_on(own, 0, n)) * powers[:-1]
    reward = terms.where(taken[:-1] < (steps * is_real)[..., None], 0).sum(-1).float()
    discount = (powers[steps] * goes_on).float()

    reached = own + num_envs * (steps * goes_on - is_final.long())
    frames, next_frames = stack_at(own), stack_at(reached)
    next_frames = torch.where(is_final[..., None], next_frames.roll(-1, -1), next_frames)
    parts = job.columns[: len(job.finals)]
    stacks, next_stacks = [read(part, frames) for part in parts], [read(part, next_frames) for part in parts]
    if count := job.final_count:
        rows = torch.searchsorted(job.final_places[:count], reached.contiguous()).clamp(max=count - 1)
        for stack, finals in zip(next_stacks, job.finals, strict=True):
            newest = stack.select(own.ndim, -1)
            final = take_rows(finals, rows.flatten()).view_as(newest)
            newest.copy_(selected(over_features(is_final, final), final, newest))
    drawn = Drawn(
        places, weights, reward, discount, steps, read(ring.marks, steps_on(places, 0, job.length + 1).T)
    )
    fields = [read(field, own) for field in job.columns[len(parts) :]]
    return [result.contiguous() for result in (*drawn, *stacks, *next_stacks, *fields)]


store_op = define_op(
    "replay_store",
    StoreJob,
    results=None,
    bodies={"torch": _store, "numba": "trajops.rollout.replay.buffer_cpu:store"},
    fake=lambda job: None,
    mutates=["ring", "columns"],
)
draw_op = define_op(
    "replay_draw",
    DrawJob,
    results=list[Tensor],
    bodies={"torch": _draw, "numba": "trajops.rollout.replay.buffer_cpu:gather"},
    fake=lambda job: [job.uniforms.new_empty(shape, dtype=dtype) for shape, dtype in result_kinds(job)],
)
