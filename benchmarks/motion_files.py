"""Loading a BVH file, against pybvh. `bench_motion` prints this table."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import duration, print_table, race
from benchmarks.headline import bytes_of, headline
from trajops import MotionLibrary
from trajops._runtime.threads import one_thread

FRAMES, JOINTS, LIMBS = 2780, 31, 5


def bvh_text():
    """A root with five limbs, at 120 fps and to four decimals, as the CMU captures are written."""
    rotations, length = "Zrotation Yrotation Xrotation", (JOINTS - 1) // LIMBS
    lines = [
        "HIERARCHY",
        "ROOT Hips",
        "{",
        "OFFSET 0 0 0",
        f"CHANNELS 6 Xposition Yposition Zposition {rotations}",
    ]
    for limb in range(LIMBS):
        for link in range(length):
            lines += [f"JOINT limb{limb}_{link}", "{", f"OFFSET {limb - 2} 3.5 0", f"CHANNELS 3 {rotations}"]
        lines += ["End Site", "{", "OFFSET 0 1 0", *["}"] * (length + 1)]
    lines += ["}", "MOTION", f"Frames: {FRAMES}", "Frame Time: .0083333"]
    rows = np.random.default_rng(0).normal(0, 0.5, (FRAMES, 3 + 3 * JOINTS)).cumsum(0)
    return "\n".join([*lines, *(" ".join(f"{value:.4f}" for value in row) for row in rows)]) + "\n"


@one_thread()
def print_bvh_table():
    import pybvh

    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "clip.bvh")).write_text(bvh_text())
        calls = {
            "angles": lambda: pybvh.read_bvh_file(file, world_up="+y"),
            "pybvh": lambda: pybvh.read_bvh_file(file, world_up="+y").to_quat(),
            "trajops": lambda: MotionLibrary.load(file, device="cpu"),
        }
        (root, quaternions), fields = calls["pybvh"](), calls["trajops"]().fields
        np.testing.assert_allclose(fields["root_pos"], root, rtol=1e-6)
        found = fields["local_quat_wxyz"].numpy()
        signs = np.sign((found * quaternions).sum(-1, keepdims=True))
        np.testing.assert_allclose(found * signs, quaternions, atol=1e-6)
        times = race(calls, seconds=1.5)
        work, moved = f"loading a BVH, {FRAMES:,} frames", file.stat().st_size + bytes_of(*fields.values())
        gain = headline(work, "pybvh", times["pybvh"], times["trajops"], moved=moved)
    print_table(
        f"Loading a BVH of {JOINTS} joints as quaternions, on one thread",
        ["frames", "pybvh, Euler angles only", "pybvh", "`load`", "gain"],
        [(f"{FRAMES:,}", *map(duration, times.values()), gain)],
    )


if __name__ == "__main__":
    print_bvh_table()
