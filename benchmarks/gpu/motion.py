"""The cases of the sampler, the library and `relative_poses`."""

import itertools
from functools import partial

import torch
from torch.nn.functional import normalize

import trajops
from benchmarks.bench_motion import BIN_FRAMES, CLIP_FRAMES, clip_lengths, make_clip, plain_torch_at
from benchmarks.gpu.work import Case, Work, size
from benchmarks.motion_kinematics import with_quaternions

FPS = 50


def sampler(bins, device, _, **options):
    envs, bins, period = size(device, (4096, bins, 24), (8, 20, 2))
    ours = trajops.MotionSampler(clip_lengths(bins), envs, refresh_every=period, device=device, **options)

    def plain(compile):
        frame, counts = ours.global_frame.clone(), torch.zeros(2, bins, dtype=torch.float64, device=device)
        cumulative, calls = torch.empty_like(counts[0]), itertools.count()

        @compile
        def refresh():
            rates = (counts[1] + 1e-3) / (counts[0] + 1)
            cumulative.copy_((0.1 / bins + 0.9 * rates / rates.sum()).cumsum(0))
            counts.mul_(0.98)

        @compile
        def advance(failed):
            seen = torch.stack([torch.ones_like(failed), failed]).double()
            counts.index_add_(1, frame // BIN_FRAMES, seen)
            drawn = torch.searchsorted(cumulative, torch.rand_like(seen[0])).clamp(max=bins - 1)
            restart = drawn * BIN_FRAMES + torch.randint_like(frame, BIN_FRAMES)
            ended = frame % CLIP_FRAMES == CLIP_FRAMES - 1
            frame.copy_(torch.where(failed | ended, restart, frame + 1))
            return ended

        def step(failed):
            if next(calls) % period == 0:
                refresh()
            return [advance(failed), frame]

        return step

    return Work(
        lambda: [torch.rand(envs, device=device) < size(device, 0.01, 0.3)],
        lambda failed: [ours.step(failed), ours.global_frame],
        plain,
        steps=period,
        # The plain one has random numbers of its own.
        comparable=lambda results, failed: [results[0], results[1].masked_fill(results[0] | failed, 0)],
    )


def library_of(device, dtype):
    clips, frames, bodies = size(device, (200, 1000, 30), (2, 9, 2))
    with device:
        made = [make_clip(frames, bodies) for _ in range(clips)]
    made = [{name: x.to(dtype) for name, x in clip.items()} for clip in made]
    return trajops.MotionLibrary(made, fps=FPS), clips, frames


def at(envs, window, device, dtype):
    (library, clips, frames), envs = library_of(device, dtype), size(device, envs, 2)
    stored, last = dict(library.fields), torch.tensor(frames - 1, device=device)

    def draw():
        begins = torch.rand(envs, 1, device=device) * frames / FPS
        return [
            torch.randint(clips, (envs, 1), device=device),
            begins + torch.arange(window, device=device) / 30,
        ]

    def plain(clip, seconds):
        return list(plain_torch_at(stored, clip * frames, last, seconds.double() * FPS).values())

    def moved(clip, seconds):
        lower = (seconds.double() * FPS).long()
        rows = clip * frames + torch.stack([lower, lower + 1]).clamp(max=frames - 1)
        return (len(rows.unique()) + seconds.numel()) * sum(values[0].nbytes for values in stored.values())

    return Work(
        draw,
        lambda clip, seconds: list(library.at(clip, seconds).values()),
        lambda compile: compile(plain),
        moved=moved,
    )


def looped_frames(device, dtype):
    (library, clips, frames), envs = library_of(device, dtype), size(device, 4096, 2)
    return Work(
        lambda: [torch.randint(end, (envs,), device=device) for end in (clips, 5 * frames)],
        lambda clip, frame: list(library.frames(clip, frame, loop=True).values()),
    )


def relative_poses(device, _):
    shape = size(device, (4096, 5, 30), (2, 1, 2))
    origins = shape[0]

    def draw():
        # No origin's x axis is near the vertical or points back, where rounding would choose the result.
        turn = torch.rand(origins, 4, device=device) * 2 - 1
        upright = normalize(torch.cat([turn[:, :1].abs() + 0.5, 0.1 * turn[:, 1:3], turn[:, 3:]], 1))
        pos, quat = (torch.randn(*shape, width, device=device) for width in (3, 4))
        return [pos, normalize(quat, dim=-1), torch.randn(origins, 3, device=device), upright]

    return Work(
        draw,
        lambda *given: list(trajops.relative_poses(*given, order="wxyz")),
        lambda compile: compile(with_quaternions),
        moved=lambda pos, quat, *_: 2 * (pos.nbytes + quat.nbytes),
    )


CASES = [
    Case("MotionSampler.bins1e4", "a step of 4,096, 10,000 bins", partial(sampler, 10**4), {"graph": 20e-6}),
    Case("MotionSampler.bins1e6", "a step of 4,096, 1,000,000 bins", partial(sampler, 10**6)),
    Case(
        "MotionSampler.max_ratio",
        "a step of 4,096, 10,000 bins",
        partial(sampler, 10**4, max_ratio=2),
        compiled=False,
    ),
    Case("MotionLibrary.at.b32768", "32,768 frames of 448 floats", partial(at, 32768, 1), {"rate": 0.7}),
    Case("MotionLibrary.at.b4096", "4,096 windows of 5 frames", partial(at, 4096, 5)),
    Case("MotionLibrary.frames", "4,096 frames, looped", looped_frames, compiled=False),
    Case("relative_poses", "4,096 x 5 x 30", relative_poses),
]
