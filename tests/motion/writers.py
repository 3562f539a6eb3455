"""Small clips of each format, written by the tools that write the real ones."""

import io
import pickle
from collections import OrderedDict
from functools import partial

import joblib
import numpy as np
import torch
from scipy.spatial.transform import Rotation


def quaternions(*shape):
    values = np.random.default_rng(shape).normal(size=(*shape, 4))
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def written(write, content):
    stream = io.BytesIO()
    write(content, stream)
    return stream.getvalue()


# Each takes the content and a stream.
PICKLERS = {
    **{f"pickle{protocol}.pkl": partial(pickle.dump, protocol=protocol) for protocol in (2, 3, 4, 5)},
    **{f"joblib{protocol}.pkl": partial(joblib.dump, protocol=protocol) for protocol in (2, 5)},
    **{
        f"{way}.pkl": partial(joblib.dump, compress=(way, 3)) for way in ("zlib", "gzip", "bz2", "xz", "lzma")
    },
    "numpy.npy": lambda content, stream: np.save(stream, content),
    "torch.pt": torch.save,
    "torch4.motion": partial(torch.save, pickle_protocol=4),
    "old_torch.pt": partial(torch.save, _use_new_zipfile_serialization=False),
}


def gmr(frames=5, **changes):
    random = np.random.default_rng(frames)
    return {
        "fps": 30,
        "root_pos": random.normal(size=(frames, 3)),
        "root_rot": quaternions(frames).astype(np.float32),
        "dof_pos": torch.from_numpy(random.normal(size=(frames, 2))),
        "local_body_pos": None,
        "link_body_list": ["pelvis", "knee"],
    } | changes


def mimickit(frames=4):
    return {"loop_mode": 1, "fps": 30, "frames": np.random.default_rng(0).normal(size=(frames, 8)).tolist()}


def poselib(rotation=None, parents=(-1, 0, 1, 0), **changes):
    def entry(array):
        return {"arr": array, "context": {"dtype": array.dtype.name}}

    rotation = quaternions(3, 4) if rotation is None else rotation
    tree = OrderedDict(
        node_names=["hip", "knee", "foot", "head"],
        parent_indices=entry(np.array(parents)),
        local_translation=entry(np.arange(12, dtype=np.float32).reshape(4, 3)),
    )
    return OrderedDict(
        rotation=entry(rotation),
        root_translation=entry(np.arange(9.0).reshape(3, 3)),
        global_velocity=entry(np.zeros((3, 4, 3))),
        skeleton_tree=tree,
        **{"is_local": True, "fps": 30.0, "__name__": "SkeletonMotion"} | changes,
    )


def channels(rotations, positions=""):
    return [f"{axis}position" for axis in positions] + [f"{axis}rotation" for axis in rotations]


def bvh(joints, rows, frame_time="0.0333333"):
    """`joints` are (name, parent, offset, channels), each parent followed by its descendants."""

    def block(index):
        name, parent, offset, names = joints[index]
        children = [line for child, joint in enumerate(joints) if joint[1] == index for line in block(child)]
        inside = [
            f"OFFSET {' '.join(map(str, offset))}",
            f"CHANNELS {len(names)} {' '.join(names)}",
            *(children or ["End Site", "{", "\tOFFSET 0.0 9.0 0.0", "}"]),
        ]
        return [f"{'ROOT' if parent < 0 else 'JOINT'} {name}", "{", *(f"\t{line}" for line in inside), "}"]

    lines = ["HIERARCHY", *block(0), "MOTION", f"Frames: {len(rows)}", f"Frame Time: {frame_time}"]
    return "\n".join([*lines, *(" ".join(map(str, row)) for row in rows)]) + "\n"


def assert_same_rotations(found, expected, order, atol=1e-6):
    """`found` is quaternions in `order`, and `expected` SciPy's rotations."""
    found = np.asarray(found, float).reshape(-1, 4)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    rotations = Rotation.from_quat(found if order == "xyzw" else np.roll(found, -1, 1))
    np.testing.assert_allclose((rotations * expected.inv()).magnitude(), 0, atol=atol)
