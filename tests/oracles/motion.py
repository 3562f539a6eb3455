"""The sampler's distribution, and the library's interpolation and kinematics, as plain loops over SciPy."""

import math

import numpy as np
from scipy.spatial.transform import Rotation, Slerp


class Distribution:
    def __init__(
        self, lengths, *, bin_frames=50, uniform_ratio=0.1, half_life=1000, kernel_size=1, kernel_decay=0.8,
        clip_weights=None, min_remaining=0, max_ratio=math.inf,
    ):  # fmt: skip
        self.bins = [(clip, start) for clip, n in enumerate(lengths) for start in range(0, n, bin_frames)]
        self.index = {bin_: i for i, bin_ in enumerate(self.bins)}
        starts = [max(n - min_remaining, 1) for n in lengths]
        shares = clip_weights or starts
        self.base = [
            shares[clip] / sum(shares) * len(range(starts[clip])[start : start + bin_frames]) / starts[clip]
            for clip, start in self.bins
        ]
        self.exposure, self.failures = np.zeros(len(self.bins)), np.zeros(len(self.bins))
        self.bin_frames, self.uniform_ratio, self.half_life = bin_frames, uniform_ratio, half_life
        self.max_ratio = max_ratio
        self.kernel = [kernel_decay**i for i in range(kernel_size)]

    def record(self, clips, frames, failed, active=None):
        self.exposure *= 0.5 ** (1 / self.half_life)
        self.failures *= 0.5 ** (1 / self.half_life)
        for env, (clip, frame) in enumerate(zip(clips, frames, strict=True)):
            if active is None or active[env]:
                i = self.index[clip, frame - frame % self.bin_frames]
                self.exposure[i] += 1
                self.failures[i] += bool(failed[env])

    def probabilities(self):
        if not self.failures.any():
            return np.array(self.base)
        overall = self.failures.sum() / self.exposure.sum()
        rates = (self.failures + overall) / (self.exposure + 1)
        masses = []
        for i, (clip, _) in enumerate(self.bins):
            ahead = [
                j for j in range(i, min(i + len(self.kernel), len(self.bins))) if self.bins[j][0] == clip
            ]
            score = sum(self.kernel[j - i] * rates[j] for j in ahead) / sum(self.kernel[: len(ahead)])
            masses.append(self.base[i] * score)
        base = np.array(self.base)
        chances = self.uniform_ratio * base + (1 - self.uniform_ratio) * np.array(masses) / sum(masses)
        if self.max_ratio == math.inf:
            return chances
        low, high = 1, 1e30  # Bisect for the factor at which the capped chances sum to 1.
        for _ in range(200):
            middle = math.sqrt(low * high)
            enough = np.minimum(middle * chances, self.max_ratio * base).sum() >= 1
            low, high = (low, middle) if enough else (middle, high)
        return np.minimum(high * chances, self.max_ratio * base)


def slerp(a, b, t):
    if a @ b < 0:
        b = -b
    angle = 2 * math.atan2(np.linalg.norm(a - b), np.linalg.norm(a + b))
    if angle < 1e-12:
        return a
    return (math.sin((1 - t) * angle) * a + math.sin(t * angle) * b) / math.sin(angle)


def value_at(track, fps, seconds, *, quaternions=False):
    """One clip's field, `[T, ...]`, at a time."""
    position = min(max(seconds * fps, 0), len(track) - 1)
    lower = math.floor(position)
    a, b, t = track[lower], track[min(lower + 1, len(track) - 1)], position - lower
    if track.dtype.kind != "f":
        return a if t < 0.5 else b
    a, b = a.astype(np.float64), b.astype(np.float64)
    if not quaternions:
        return (1 - t) * a + t * b
    pairs = zip(a.reshape(-1, 4), b.reshape(-1, 4), strict=True)
    return np.array([slerp(p, q, t) for p, q in pairs]).reshape(a.shape)


def rotations_of(values, kind):
    """SciPy's rotations, flat, from quaternions of the order `kind`, or from rotation vectors."""
    values = np.array(values, dtype=np.float64)
    if kind == "rotation vectors":
        return Rotation.from_rotvec(values.reshape(-1, 3))
    return Rotation.from_quat(values.reshape(-1, 4), scalar_first=kind == "wxyz")


def between_rotation_vectors(a, b, t):
    pairs = zip(a.reshape(-1, 3), b.reshape(-1, 3), strict=True)
    return np.array([Slerp([0, 1], Rotation.from_rotvec(pair))(t).as_rotvec() for pair in pairs]).reshape(
        a.shape
    )


def velocities(track, fps, kind=None):
    """Of one clip's field, `[T, ...]`."""
    track, rows = np.array(track, dtype=np.float64), []
    for frame in range(len(track)):
        before, after = max(frame - 1, 0), min(frame + 1, len(track) - 1)
        a, b = track[before], track[after]
        if kind is None:
            step = b - a
        elif kind == "angles":
            step = np.angle(np.exp(1j * (b - a)))
        else:
            turn = rotations_of(b, kind) * rotations_of(a, kind).inv()
            step = turn.as_rotvec().reshape(*a.shape[:-1], -1)
        rows.append(step * fps / (after - before) if after > before else np.zeros_like(step))
    return np.array(rows)


def looped(track, frame, travel=0):
    """One clip's field at any whole frame."""
    periods, frame = divmod(frame, len(track) - 1) if len(track) > 1 else (0, 0)
    return track[frame] + periods * travel


def relative_poses(pos, quat, origin_pos, origin_quat, *, order, heading_only=True, up="z"):
    """For the poses `[n, 3]` and `[n, 4]` of one origin."""
    origin = rotations_of(origin_quat, order)[0]
    if heading_only:
        axis, forward = np.eye(3)["xyz".index(up)], origin.apply([1, 0, 0])
        origin = Rotation.from_rotvec(axis * math.atan2(np.cross([1, 0, 0], forward) @ axis, forward[0]))
    turned = (origin.inv() * rotations_of(quat, order)).as_quat(scalar_first=order == "wxyz")
    return origin.inv().apply(np.array(pos, dtype=np.float64) - np.array(origin_pos)), turned
