"""What the sampler, the library and `relative_poses` are asked."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import trajops
from trajops.check._inputs import Case, Inputs


def _motion_sampler(given: Inputs) -> list[Tensor]:
    envs, lengths = given.size(130, 1000, 70_001), 1 + given.integers(300, given.size(2, 50, 500))
    sampler = trajops.MotionSampler(
        lengths, envs, bin_frames=20, start_ratio=0.1, kernel_size=3, refresh_every=2, device=given.device
    )
    results = []
    for _ in range(5):
        results += [sampler.step(given.flags(4, envs)), sampler.global_frame.clone()]
    active = given.flags(2, envs)
    sampler.record(given.flags(4, envs), active)
    sampler.reset(sampler.advance(active))
    capped = trajops.MotionSampler(lengths, envs, bin_frames=20, max_ratio=1.5, device=given.device)
    capped.load_state_dict(sampler.state_dict())
    results += [capped.probabilities(), *capped.sample(envs)]
    return [*results, sampler.clip, sampler.frame, sampler.probabilities()]


def _motion_library(given: Inputs) -> list[Tensor]:
    def clip_of(frames: int) -> dict[str, Tensor]:
        # Neighbouring frames lie well under half a turn apart, where rounding would choose the arc.
        quat = nn.functional.normalize(given.floats(5, 4).sign() + 0.2 * given.floats(frames, 5, 4), dim=-1)
        return {
            "body_pos_w": given.floats(frames, 5, 3),
            "quat": quat,
            "poses": 0.3 * given.floats(frames, 15),
            "angles": 0.3 * given.floats(frames, 5) + 6 * given.integers(2, frames, 5),
            "qpos": torch.cat([given.floats(frames, 3), quat[:, 0], given.floats(frames, 29)], 1),
            "markers": given.floats(frames, 7, 3).masked_fill(given.flags(5, frames, 7, 1), math.nan),
            "contact": given.flags(2, frames, 2),
        }

    clips = [clip_of(frames) for frames in (1, 40, 7)]
    library = trajops.MotionLibrary(
        clips, fps=32, quaternions={"quat": "wxyz"}, rotation_vectors=["poses"], angles=["angles"]
    )
    places = given.size(3, 3000, 50_001)
    clip, ticks = given.integers(3, places), given.integers(400, places)
    moving = library.with_velocities({name: name for name in ("body_pos_w", "quat", "poses", "angles")})
    results = [*moving.fields.values()]
    bodies = [{"body_pos_w": clip["body_pos_w"], "body_seen": clip["body_pos_w"] > 0} for clip in clips]
    named = trajops.MotionLibrary(bodies, fps=32, metadata={"body_names": [*"abcde"]})
    results += named.select(bodies=[*"dab"]).fields.values()
    results += trajops.MotionLibrary.cat([named[:1], named[1:]]).with_up("y").fields.values()
    for loop in False, True:
        results += library.frames(clip, ticks // 8, loop=loop).values()
        results += library.at(clip, ticks / 256, loop=loop).values()
    return results


def _relative_poses(given: Inputs) -> list[Tensor]:
    origins, results = given.size(13, 700, 5000), list[Any]()
    pos, quat = given.floats(origins, 21, 3), given.floats(origins, 21, 4)
    # No origin's x axis is near the vertical, where its heading would be at the mercy of rounding.
    level = torch.tensor([1.0, 0.05, 0.05, 1.0]).to(quat)
    origin = (
        given.floats(origins, 3),
        level * (given.floats(origins, 4).tanh() + given.floats(origins, 4).sign() * 2),
    )
    results += trajops.relative_poses(pos, quat, *origin, order="wxyz")
    results += trajops.relative_poses(pos, quat, *origin, order="xyzw", heading_only=False)
    return results


CASES: dict[str, Case] = {
    "MotionSampler": _motion_sampler,
    "MotionLibrary": _motion_library,
    "relative_poses": _relative_poses,
}
