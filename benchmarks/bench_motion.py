"""The sampler against UniLab's, `at` and the kinematics against plain code, and the time to load clips.

Give `sampler`, `at`, `kinematics` or `load` as arguments to run only those. UniLab is optional, and
installs with `pip install --no-deps`.
"""

import itertools
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import bytes_of, headline
from benchmarks.motion_files import print_bvh_table
from benchmarks.motion_kinematics import print_kinematics_table
from trajops import MotionLibrary, MotionSampler, use_backend

ENVS, BIN_FRAMES, CLIP_FRAMES, REFRESH_EVERY = 4096, 50, 1000, 24


def clip_lengths(bins):
    return torch.full((bins * BIN_FRAMES // CLIP_FRAMES,), CLIP_FRAMES)


def unilab_trainer(sampler_class, bins):
    """A sampler with UniLab's interface, and the calls that its trainer makes in one step."""
    ends = clip_lengths(bins).cumsum(0)
    frames = torch.zeros(ENVS, dtype=torch.int32)
    sampler = sampler_class(
        mode="adaptive", num_envs=ENVS, num_frames=int(ends[-1]), clip_offsets=ends - CLIP_FRAMES,
        clip_end_frames=ends - 1, bin_count=bins, adaptive_lambda=0.8, adaptive_kernel_size=1,
        adaptive_uniform_ratio=0.1, adaptive_alpha=0.001, start_ratio=0.0, initial_frames=frames,
        initial_clip_end_frames=frames + CLIP_FRAMES - 1, device=torch.device("cpu"),
    )  # fmt: skip
    generator = torch.Generator().manual_seed(0)
    sampler.sample_frames(torch.ones(ENVS, dtype=torch.bool), generator)

    def step(failed):
        sampler.update_failure_stats(failed)
        ended = sampler.step_full(~failed, sampler.current_frames)
        sampler.sample_frames(failed | ended, generator)

    return sampler, step


def check_step(step, frames):
    """The failed restart, and all others but those at a clip's end move on one frame."""
    failed, before = torch.rand(ENVS) < 0.1, frames.clone()
    step(failed)
    inside = ~failed & (before % CLIP_FRAMES < CLIP_FRAMES - 1)
    assert torch.equal(frames[inside], before[inside] + 1)
    assert ((frames - before)[failed].abs() > 1).float().mean() > 0.95


def race_steps(steps):
    """Each one's mean over as many steps as lie between two refreshes, with 1% failing in each."""
    masks = itertools.cycle((torch.rand(10 * REFRESH_EVERY + 1, ENVS) < 0.01).unbind())
    calls = {name: lambda step=step: step(next(masks)) for name, step in steps.items()}
    return race(calls, calls=REFRESH_EVERY)


def portable(function):
    def run(*args):
        with use_backend("torch"):
            return function(*args)

    return run


def sampler_rows():
    for bins in 100, 10**4, 10**6:
        fast, plain = (MotionSampler(clip_lengths(bins), ENVS) for _ in range(2))
        steps = {
            "trajops": (fast.step, fast.global_frame),
            "portable": (portable(plain.step), plain.global_frame),
        }
        if find_spec("unilab"):
            from unilab.tasks.motion_tracking.common.tensor_sampler import MotionSampler as Peer

            peer, peer_step = unilab_trainer(Peer, bins)
            steps["UniLab"] = peer_step, peer.current_frames
        for step, frames in steps.values():
            check_step(step, frames)
        times = race_steps({name: step for name, (step, _) in steps.items()})
        shown, gain = {name: duration(each) for name, each in times.items()}, ""
        if "UniLab" in times:
            # Each step reads and writes 32 bytes an environment, and each refresh 40 a bin.
            work, moved = f"sampler step, {bins:,} bins", 2 * (32 * ENVS + 40 * bins // REFRESH_EVERY)
            peer = f"UniLab, which refreshes {REFRESH_EVERY} times as often"
            gain = headline(work, peer, times["UniLab"], times["trajops"], moved=moved)
        yield f"{bins:,}", shown.get("UniLab", "not installed"), shown["trajops"], shown["portable"], gain


def refresh_rows():
    """Rates of failure that spread over orders of magnitude, so that a low cap takes many rounds to find."""
    state = MotionSampler(clip_lengths(10**6), 1).state_dict()
    counts = state["counts"]
    counts[0], counts[1] = 1000, 1000 * (1.5 * torch.randn(10**6 + 1) - 6).exp().clamp(max=1)
    counts[:, -1] = counts[:, :-1].sum(1)
    samplers = {
        most: MotionSampler(clip_lengths(10**6), 1, max_ratio=most) for most in (None, 200, 50, 5, 1.5)
    }
    for most, sampler in samplers.items():
        sampler.load_state_dict(state)
        sampler.refresh()
        assert most is None or sampler.probabilities().max() * 10**6 < most * 1.0001
    times = race({most: sampler.refresh for most, sampler in samplers.items()})
    for most, each in times.items():
        yield most or "none", duration(each), f"{each / times[None]:.1f}"


def editing_rows():
    joints, bodies = ([f"{part}{index}" for index in range(count)] for part, count in (("j", 29), ("b", 30)))
    clips = [make_clip(500, 30) for _ in range(100)]
    library = MotionLibrary(clips, fps=50, metadata={"joint_names": joints, "body_names": bodies})
    halves = library[:50], library[50:]
    calls = {
        "a copy": lambda: {name: values.clone() for name, values in library.fields.items()},
        "`cat`": lambda: dict(MotionLibrary.cat(halves).fields),
        "`select`, all in reverse": lambda: library.select(joints=joints[::-1], bodies=bodies[::-1]).fields,
    }
    copied, joined, selected = (call() for call in calls.values())
    assert all(
        torch.equal(x, joined[name]) and torch.equal(x.flip(1), selected[name]) for name, x in copied.items()
    )
    times = race(calls)
    for name, each in times.items():
        yield name, duration(each), f"{each / times['a copy']:.1f}"


def make_clip(frames, bodies):
    """The tracking format of a humanoid with 29 joints."""
    clip = {name: torch.randn(frames, 29) for name in ("joint_pos", "joint_vel")}
    clip |= {f"body_{name}_w": torch.randn(frames, bodies, 3) for name in ("pos", "lin_vel", "ang_vel")}
    turning = torch.randn(bodies, 4) + 0.05 * torch.randn(frames, bodies, 4).cumsum(0)
    return clip | {"body_quat_w": normalize(turning, dim=-1)}


def plain_torch_at(fields, first, last, position):
    position = position.clamp(min=0).minimum(last)
    whole = position.long()
    lower, upper = (first + whole).flatten(), (first + (whole + 1).minimum(last)).flatten()
    results = {}
    for name, values in fields.items():
        a, b = values.index_select(0, lower), values.index_select(0, upper)
        t = (position - whole).float().reshape(-1, *[1] * (values.ndim - 1))
        if "quat" in name:
            dot = (a * b).sum(-1, keepdim=True)
            angle = dot.abs().clamp(max=1 - 1e-7).acos()
            sine = angle.sin()
            blend = ((1 - t) * angle).sin() / sine * a + (t * angle).sin() / sine * dot.sign() * b
        else:
            blend = torch.lerp(a, b, t)
        results[name] = blend.unflatten(0, position.shape)
    return results


def at_row(library, window):
    clip = torch.randint(len(library), (ENVS, 1))
    seconds = torch.rand(ENVS, 1) * 10 + torch.arange(window) / 30
    lengths, frame = library.lengths, (seconds * library.fps).long()
    first = lengths.cumsum(0) - lengths
    later = seconds + 500 * torch.rand(ENVS, 1)  # Up to 50 periods on, so that loops wrap.
    later_frame = (later * library.fps).long()
    calls = {
        "torch": lambda: plain_torch_at(
            library.fields, first[clip], lengths[clip] - 1, seconds.double() * library.fps
        ),
        "at": lambda: library.at(clip, seconds),
        "frames": lambda: library.frames(clip, frame),
        "at, loop": lambda: library.at(clip, later, loop=True),
        "frames, loop": lambda: library.frames(clip, later_frame, loop=True),
    }
    torch.testing.assert_close(calls["at"](), calls["torch"]())
    times = race(calls, seconds=0.6)
    work, moved = f"clip interpolation, window of {window}", 3 * bytes_of(*calls["at"]().values())
    gain = headline(work, "plain torch", times["torch"], times["at"], moved=moved)
    return window, *map(duration, times.values()), gain


def at_rows():
    library = MotionLibrary([make_clip(500, 30) for _ in range(100)], fps=50)
    return (at_row(library, window) for window in (1, 5))


def load_rows():
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.npz") for index in range(10_000)]
        np.savez(files[0], fps=50, **make_clip(30, 14))
        for file in files[1:]:
            file.hardlink_to(files[0])

        def with_numpy(files):
            clips = [dict(np.load(file)) for file in files]
            return {
                name: np.concatenate([clip[name] for clip in clips]) for name in clips[0] if name != "fps"
            }

        for count in 1_000, 10_000:
            start = time.perf_counter()
            expected = with_numpy(files[:count])
            middle = time.perf_counter()
            library = MotionLibrary.load(files[:count], progress=False)
            end = time.perf_counter()
            assert all(np.array_equal(library.fields[name], values) for name, values in expected.items())
            yield f"{count:,}", duration(middle - start), duration(end - middle)


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = sys.argv[1:] or ["sampler", "at", "kinematics", "load"]
    print_machine("unilab", "scipy", "pybvh")
    if "sampler" in chosen:
        header = ["bins", "UniLab", "`step`", "`step`, portable", "gain"]
        print_table("One sampler step: 4,096 environments, 1% failing", header, sampler_rows())
        print_table("A refresh of 1,000,000 bins", ["`max_ratio`", "time", "over none"], refresh_rows())
    if "at" in chosen:
        header = [
            "window",
            "torch lerp and slerp",
            "`at`",
            "`frames`",
            "`at`, loop",
            "`frames`, loop",
            "gain of `at`",
        ]
        print_table("Reading 4,096 environments' frames of 448 floats", header, at_rows())
        print_table("Editing 50,000 frames", ["work", "time", "over a copy"], editing_rows())
    if "kinematics" in chosen:
        print_kinematics_table()
    if "load" in chosen:
        print_table("Loading clips of 30 frames", ["clips", "`np.load`, unchecked", "`load`"], load_rows())
        print_bvh_table()
