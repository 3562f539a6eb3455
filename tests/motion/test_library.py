import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.oracles.motion import value_at
from trajops import MotionLibrary

LENGTHS, FPS = [9, 1, 4, 2], 30


def make_clips(dtype=torch.float32, bodies=5):
    def rotations(length):
        # Each body turns at its own pace, from not at all to at random, and signs flip at will.
        pace = torch.tensor([0, 1e-4, 1e-2, 0.3, 50])[torch.arange(bodies) % 5, None]
        path = torch.randn(bodies, 4) + (torch.randn(length, bodies, 4) * pace).cumsum(0)
        return (normalize(path.double(), dim=-1) * torch.randn(length, bodies, 1).sign()).to(dtype)

    return [
        {
            "pos": torch.randn(length, 7, 3).to(dtype),
            "phase": torch.randn(length).to(dtype),
            "rot_xyzw": rotations(length),
            "contact": torch.rand(length, 2) < 0.5,
        }
        for length in LENGTHS
    ]


@pytest.fixture
def library():
    return MotionLibrary(make_clips(), fps=FPS)


def test_describes_its_clips(library):
    assert (len(library), library.fps, library.lengths.tolist()) == (4, 30, LENGTHS)
    assert library.names == ["clip_0", "clip_1", "clip_2", "clip_3"]
    assert library.durations.tolist() == pytest.approx([8 / 30, 0, 3 / 30, 1 / 30])
    assert library.quaternions == {"rot_xyzw": "xyzw"}
    assert library.fields["pos"].shape == (16, 7, 3)


def test_a_window_of_frames_stays_in_its_clip():
    clips = make_clips()
    window = torch.tensor([-(2**63), -1, 0, 1, 3, 8, 9, 2**63 - 1])
    result = MotionLibrary(clips, fps=FPS).frames(torch.arange(4)[:, None], window)
    for index, clip in enumerate(clips):
        for name, values in clip.items():
            assert torch.equal(result[name][index], values[window.clamp(0, len(values) - 1)])


@pytest.mark.contract
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("bodies", [1, 4, 21])
def test_at_follows_the_oracle(backend, dtype, tolerance, bodies):
    clips = make_clips(dtype, bodies)
    clip, seconds = torch.randint(4, (30, 1)), torch.rand(30, 10, dtype=torch.float64) * 0.35 - 0.03
    for name, result in MotionLibrary(clips, fps=FPS).at(clip, seconds).items():
        expected = [
            [value_at(clips[c][name].numpy(), FPS, s, quaternions=name == "rot_xyzw") for s in row]
            for c, row in zip(clip[:, 0].tolist(), seconds.tolist(), strict=True)
        ]
        assert result.dtype == clips[0][name].dtype
        np.testing.assert_allclose(result.double(), np.array(expected, float), rtol=0, atol=tolerance)


def test_threads_change_nothing(library, threads):
    clip, seconds = torch.randint(4, (3000,)), torch.rand(3000) * 0.3
    threads(1)
    expected = library.at(clip, seconds)
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: library.at(clip, seconds), range(8)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_compute_in_float32(backend, dtype):
    clips = make_clips(dtype)
    wide = [{"rot_xyzw": clip["rot_xyzw"].float()} for clip in clips]
    result = MotionLibrary(clips, fps=FPS).at(0, [0.01, 0.11])["rot_xyzw"]
    torch.testing.assert_close(result, MotionLibrary(wide, fps=FPS).at(0, [0.01, 0.11])["rot_xyzw"].to(dtype))


def test_a_sign_flip_is_no_rotation(backend):
    q = normalize(torch.randn(4), dim=0)
    between = MotionLibrary([{"q": torch.stack([q, -q])}], fps=1, quaternions={"q": "wxyz"}).at(
        0, [0.25, 0.5]
    )
    torch.testing.assert_close(between["q"], q.expand(2, 4))


def test_a_stored_length_does_not_bend_the_arc(backend):
    ends = torch.eye(4)[:2] * torch.tensor([[0.99], [1.01]])
    middle = MotionLibrary([{"rot_wxyz": ends}], fps=1).at(0, 0.5)["rot_wxyz"]
    torch.testing.assert_close(middle, torch.tensor([0.5, 0.5, 0, 0]).sqrt())


def test_slerp_equals_scipy_on_captured_clips(backend, data):
    transform = pytest.importorskip("scipy.spatial.transform")
    for file in sorted((data / "motion/cmu").glob("*.npz")):
        library, stored = MotionLibrary.load(file), np.load(file)["local_rot_xyzw"]
        times = np.arange(len(stored)) / library.fps
        seconds = times[:-1] + np.random.default_rng(0).random(len(stored) - 1) / library.fps
        result = library.at(0, seconds)["local_rot_xyzw"].numpy()
        for joint in range(15):
            expected = transform.Slerp(times, transform.Rotation.from_quat(stored[:, joint]))(seconds)
            assert (expected.inv() * transform.Rotation.from_quat(result[:, joint])).magnitude().max() < 1e-6


def test_a_nan_time_stays_in_its_own_row(backend, library):
    result = library.at(0, [math.nan, math.inf, -math.inf])
    for name in "pos", "rot_xyzw":
        assert result[name][0].isnan().all()
        assert torch.equal(result[name][1:], library.frames(0, [8, 0])[name])


def test_shapes(backend, library):
    assert library.at(0, 0.1, "phase")["phase"].shape == ()
    assert library.at([], [])["pos"].shape == (0, 7, 3)
    assert list(library.frames(np.int32(2), [[0], [1]], ["contact", "pos"])) == ["contact", "pos"]
    assert MotionLibrary([{"none": torch.zeros(3, 0)}], fps=1).at(0, [0.5])["none"].shape == (1, 0)


def test_results_and_inputs_share_no_memory_with_the_library():
    values = torch.zeros(3)
    library = MotionLibrary([{"x": values}], fps=1)
    for tensor in values, library.frames(0, 1)["x"], library.at(0, 1)["x"], library.lengths:
        tensor += 1
    assert library.fields["x"].tolist() == [0, 0, 0]
    assert library.lengths.tolist() == [3]


def test_derivatives_are_right(backend):
    def read(rotations, seconds):
        clips = [{"rot_wxyz": normalize(rotations, dim=-1), "x": rotations}]
        return tuple(MotionLibrary(clips, fps=2).at(0, seconds).values())

    rotations = torch.randn(3, 4, dtype=torch.float64)
    rotations[2] = 1e-3 - rotations[1]
    inputs = rotations.requires_grad_(), torch.tensor([0.2, 0.8, 7], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(read, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(read, inputs)


def test_works_under_transforms(backend, library):
    clip, seconds = torch.tensor([0, 2, 3]), torch.tensor([0.11, 0.05, 0.01])
    expected = library.at(clip, seconds)
    torch.testing.assert_close(torch.vmap(library.at)(clip, seconds), expected)
    torch.testing.assert_close(torch.vmap(library.frames)(clip, clip), library.frames(clip, clip))
    with torch.autocast("cpu"):
        torch.testing.assert_close(library.at(clip, seconds), expected)
    slope = torch.func.grad(lambda s: library.at(0, s)["phase"])(seconds[0])
    torch.testing.assert_close(slope, library.fields["phase"].diff()[3] * FPS)


@pytest.mark.slow
def test_compiles_whole(library):
    def read(clip, seconds):
        return library.at(clip, seconds), library.frames(clip, clip)

    inputs = torch.tensor([0, 2, 3]), torch.tensor([0.11, 0.05, 0.01])
    torch.testing.assert_close(
        torch.compile(read, fullgraph=True, backend="aot_eager")(*inputs), read(*inputs)
    )


def test_reads_no_value_off_the_cpu(library, bodies_on_meta):
    moved, clip = library.to("meta"), torch.empty(5, 1, dtype=torch.int64, device="meta")
    assert moved.at(clip, torch.empty(3, device="meta"))["rot_xyzw"].shape == (5, 3, 5, 4)
    assert moved.frames(clip, clip)["pos"].is_meta
    assert library.device.type == "cpu"


def test_copies_and_inference_mode():
    with torch.inference_mode():
        library = MotionLibrary(make_clips(), fps=FPS).resample(50)
    for each in library, copy.deepcopy(library), pickle.loads(pickle.dumps(library)):
        torch.testing.assert_close(each.at(0, 0.1), library.at(0, 0.1))
        scale = torch.ones((), requires_grad=True)
        (each.fields["phase"] * scale).sum().backward()
        torch.testing.assert_close(scale.grad, library.fields["phase"].sum())


@pytest.mark.parametrize(
    ("fps", "lengths"), [(30, LENGTHS), (50, [14, 1, 6, 2]), (10, [3, 1, 2, 1]), (90, [25, 1, 10, 4])]
)
def test_resampling_reads_each_clip_at_the_new_times(backend, library, fps, lengths):
    resampled = library.resample(fps)
    assert (resampled.fps, resampled.lengths.tolist(), resampled.names) == (fps, lengths, library.names)
    for clip, length in enumerate(lengths):
        result, expected = resampled.frames(clip, range(length)), library.at(clip, np.arange(length) / fps)
        torch.testing.assert_close(result["pos"], expected["pos"])
        alignment = (result["rot_xyzw"] * expected["rot_xyzw"]).sum(-1).abs()
        torch.testing.assert_close(alignment, torch.ones_like(alignment))


def test_resampling_keeps_the_frames_that_both_rates_share(backend, library):
    torch.testing.assert_close(
        dict(library.resample(210).resample(30).fields), dict(library.fields), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda library: library.frames(4, 0), "clip must be from 0 to 3, got 4"),
        (lambda library: library.at([0, -1], 0), "clip must be from 0 to 3, got -1"),
        (lambda library: torch.vmap(library.at)(torch.tensor([9]), torch.zeros(1)), "got 9"),
        (lambda library: library.frames(0, 0.5), "frame must hold integers"),
        (lambda library: library.at(0.0, 0.5), "clip must hold integers"),
        (lambda library: library.at(0, "now"), "seconds"),
        (lambda library: library.at([0, 1], torch.zeros(2, 3)), r"broadcast.*clip\[:, None\]"),
        (lambda library: library.at(0, 0, ["vel"]), "fields must be one of 'pos'.*got 'vel'"),
        (lambda library: library.resample(0), "fps"),
        (lambda library: library.resample(1e18), "GB"),
    ],
)
def test_bad_calls_are_named(library, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(library)


@pytest.mark.parametrize(
    ("clips", "options", "message"),
    [
        ([], {}, "clips must be a list"),
        ({"x": [1.0]}, {}, "clips must be a list"),
        ([torch.zeros(3)], {}, r"clips\[0\] must be a dict"),
        ([{"x": []}], {}, "T > 0"),
        ([{"x": [1, 2], "y": [1]}], {}, "'y'. has 1 frames, but 'x' has 2"),
        ([{"x": [1]}, {"y": [1]}], {}, r"clips\[1\] has the fields \['y'\]"),
        ([{"x": [[1]]}, {"x": [[1, 2]]}], {}, r"shape \[2\], but in clips\[0\] it has \[1\]"),
        ([{"x": [1.0]}, {"x": [1, math.nan]}], {}, r"clips\[1\], frame 1: x is nan"),
        ([{"root_quat": torch.eye(4)}], {}, "unknown order"),
        ([{"rot_xyzw": torch.eye(4) * 2}], {}, "frame 0: the quaternion rot_xyzw has length 2"),
        ([{"x": torch.eye(3)}], {"quaternions": {"x": "wxyz"}}, r"\[T, ..., 4\]"),
        ([{"x": torch.eye(4)}], {"quaternions": {"y": "wxyz"}}, "got 'y'"),
        ([{"x": torch.eye(4)}], {"quaternions": {"x": "zyxw"}}, "got 'zyxw'"),
        ([{"x": [1]}], {"names": ["a", "b"]}, "names must be 1"),
        ([{"x": [1]}], {"metadata": {"a": object()}}, "metadata"),
        ([{"x": [1]}], {"fps": -1}, "fps"),
    ],
)
def test_bad_clips_are_named(clips, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MotionLibrary(clips, **{"fps": 30} | options)
