"""`relative_poses` and `with_velocities` on one thread. `bench_motion` prints this table."""

import numpy as np
import torch
from torch.nn.functional import normalize

from benchmarks.harness import duration, print_table, race
from benchmarks.headline import bytes_of, headline
from trajops import MotionLibrary, relative_poses
from trajops._runtime.threads import one_thread

FPS = 50


def half_heading(q):
    w, x, y, z = q.unbind(-1)
    return torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)) / 2


def with_quaternions(pos, quat, origin_pos, origin_quat):
    """As trainers write it: a heading quaternion, then a general rotation and product."""
    half = half_heading(origin_quat)[:, None, None]
    zero = torch.zeros_like(half)
    pw, px, py, pz = half.cos(), zero, zero, -half.sin()
    axis, offset = torch.stack([px, py, pz], -1), pos - origin_pos[:, None, None]
    twice = 2 * torch.linalg.cross(axis, offset)
    qw, qx, qy, qz = quat.unbind(-1)
    product = (
        pw * qw - px * qx - py * qy - pz * qz,
        pw * qx + px * qw + py * qz - pz * qy,
        pw * qy - px * qz + py * qw + pz * qx,
        pw * qz + px * qy - py * qx + pz * qw,
    )
    return offset + pw[..., None] * twice + torch.linalg.cross(axis, twice), torch.stack(product, -1)


def with_matrices(pos, quat, origin_pos, origin_quat):
    """The same as two batched matrix products, which is the fastest that we found in plain torch."""
    half = half_heading(origin_quat)
    c, s, zero = (2 * half).cos(), (2 * half).sin(), torch.zeros_like(half)
    turn = torch.stack([c, -s, zero, s, c, zero, zero, zero, zero + 1], -1).view(-1, 3, 3)
    c, s = half.cos(), half.sin()
    rows = [c, zero, zero, -s, zero, c, -s, zero, zero, s, c, zero, s, zero, zero, c]
    moved = torch.baddbmm(-origin_pos[:, None] @ turn, pos.flatten(1, 2), turn)
    return moved.view_as(pos), (quat.flatten(1, 2) @ torch.stack(rows, -1).view(-1, 4, 4)).view_as(quat)


def pose_rows():
    pos, quat = torch.randn(4096, 5, 30, 3), normalize(torch.randn(4096, 5, 30, 4), dim=-1)
    upright = normalize(
        torch.randn(4096, 4).sign() * torch.tensor([1, 0.1, 0.1, 0])
        + torch.randn(4096, 4) * torch.tensor([0, 0, 0, 2])
    )
    given, copies = (pos, quat, torch.randn(4096, 3), upright), (pos.clone(), quat.clone())
    calls = {
        "quaternion ops in torch": lambda: with_quaternions(*given),
        "matrix products in torch": lambda: with_matrices(*given),
        "trajops": lambda: relative_poses(*given, order="wxyz"),
        "copy": lambda: (copies[0].copy_(pos), copies[1].copy_(quat)),
    }
    peers = list(calls)[:2]
    for peer in peers:
        torch.testing.assert_close(calls["trajops"](), calls[peer](), atol=1e-5, rtol=0)
    times = race(calls)
    fastest = min(times[peer] for peer in peers)
    headline("relative poses", "plain torch", fastest, times["trajops"], moved=2 * bytes_of(pos, quat))
    for peer in peers:
        yield (
            "`relative_poses`, 4,096 x 5 x 30",
            peer,
            *(duration(times[x]) for x in (peer, "trajops", "copy")),
            f"{times[peer] / times['trajops']:.1f} x",
        )


def with_scipy(clip, sources):
    from scipy.spatial.transform import Rotation

    velocities = {}
    for name, source in sources.items():
        values = clip[source]
        if "quat" not in source:
            velocities[name] = np.gradient(values, 1 / FPS, axis=0)
            continue
        turns, frames = Rotation.from_quat(values, scalar_first=True), np.arange(len(values))
        before, after = np.maximum(frames - 1, 0), np.minimum(frames + 1, len(values) - 1)
        rate = (FPS / (after - before)).reshape(-1, *[1] * (values.ndim - 1))
        velocities[name] = ((turns[after] * turns[before].inv()).as_rotvec() * rate).astype(values.dtype)
    return velocities


def velocity_row(label, bodies):
    def make_clip(frames):
        turning = torch.randn(*bodies, 4) + 0.05 * torch.randn(frames, *bodies, 4).cumsum(0)
        fields = torch.randn(frames, 29), torch.randn(frames, *bodies, 3), normalize(turning, dim=-1)
        return dict(zip(sources.values(), (values.numpy() for values in fields), strict=True))

    sources = {"joint_vel": "joint_pos", "lin_vel": "pos", "ang_vel": "quat_wxyz"}
    clips = [make_clip(frames) for frames in torch.randint(50, 250, (1000,)).tolist()]
    library = MotionLibrary(clips, fps=FPS)
    copies = {name: values.clone() for name, values in library.fields.items()}
    calls = {
        "peer": lambda: [with_scipy(clip, sources) for clip in clips],
        "trajops": lambda: library.with_velocities(sources),
        "copy": lambda: [copies[name].copy_(values) for name, values in library.fields.items()],
    }
    for found, expected in zip(calls["trajops"](), calls["peer"](), strict=True):
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1e-4)
    times = race(calls)
    moved = 2 * bytes_of(*copies.values())
    gain = headline(f"velocities, {label}", "NumPy and SciPy", times["peer"], times["trajops"], moved=moved)
    return f"`with_velocities`, 1,000 clips, {label}", "NumPy and SciPy", *map(duration, times.values()), gain


@one_thread()
def print_kinematics_table():
    rows = [*pose_rows(), velocity_row("root only", ()), velocity_row("30 bodies", (30,))]
    print_table("Kinematics, on one thread", ["work", "peer", "its time", "trajops", "a copy", "gain"], rows)


if __name__ == "__main__":
    print_kinematics_table()
