"""Saved states, copies, bad input, and the sampler beside torch's other machinery."""

import copy
import io
import math
import pickle

import pytest
import torch

from tests.motion.test_sampler import assert_same_state, flags, places
from trajops import MotionSampler


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("how", ["state", "deepcopy", "pickle"])
def test_a_copy_continues_bit_for_bit(backend, how):
    options = {"bin_frames": 4, "half_life": 3, "refresh_every": 4}
    sampler = MotionSampler([30, 11], 50, seed=-3, **options)
    for _ in range(6):
        sampler.step(flags(50, 0.2))
    if how == "state":
        twin = MotionSampler([30, 11], 50, seed=8, **options)
        live = twin.frame
        twin.load_state_dict(saved_and_loaded(sampler.state_dict()))
        assert twin.frame is live
    else:
        twin = copy.deepcopy(sampler) if how == "deepcopy" else pickle.loads(pickle.dumps(sampler))
    for _ in range(9):
        failed = flags(50, 0.2)
        assert torch.equal(twin.step(failed), sampler.step(failed))
        assert torch.equal(places(twin), places(sampler))
    assert_same_state(twin, sampler)


@pytest.mark.parametrize(("saved", "own"), [([0, 1], None), ([0, 1], [1, 0]), (None, [1, 0])])
def test_a_states_weights_replace_the_samplers(saved, own):
    old = MotionSampler([5, 5], 50, clip_weights=[1, 1], refresh_every=1)
    old.step(torch.ones(50))
    old.clip_weights = saved
    new = MotionSampler([5, 5], 50, clip_weights=own, refresh_every=1)
    new.load_state_dict(saved_and_loaded(old.state_dict()))
    for sampler in old, new:
        sampler.step(torch.ones(50))
    assert_same_state(new, old)
    assert bool(new.clip.all()) == (saved is not None)


def test_a_state_loads_with_another_number_of_environments():
    old = MotionSampler([5, 5], 50, uniform_ratio=0, refresh_every=1)
    for _ in range(20):
        old.step(old.clip == 1)
    new = MotionSampler([5, 5], 400, uniform_ratio=0)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new.probabilities(), old.probabilities())
    torch.testing.assert_close(new.counts(), old.counts(), rtol=0, atol=0)
    assert new.clip.float().mean() > 0.95
    assert len(new.frame.unique()) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (MotionSampler([6, 5], 4).state_dict(), "clip_lengths"),
        (MotionSampler([5, 6], 4, bin_frames=2).state_dict(), "bin_frames"),
        ({"draws": torch.zeros(5, dtype=torch.int64)}, "draws"),
        ({"clip_weights": torch.ones(3)}, "clip_weights"),
        ({"version": 3}, "newer"),
        ({"frame": torch.full((4,), 6)}, "frame must be from 0"),
        ({"counts": torch.zeros(2, 2, dtype=torch.float64)}, "counts"),
        ({"cumulative": torch.full((3,), math.nan, dtype=torch.float64)}, "cumulative"),
        ({"weight": 0.0}, "weight"),
    ],
)
def test_a_wrong_state_is_refused_whole(change, message):
    sampler = MotionSampler([5, 6], 4)
    before = copy.deepcopy(sampler)
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(MotionSampler([5, 6], 4, seed=1).state_dict() | change)
    assert_same_state(sampler, before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.step([True]), r"failed must have shape \[8\], got .* \[1\]"),
        (lambda s: s.step(torch.zeros(8, 2)), "failed"),
        (lambda s: s.step(None), "failed"),
        (lambda s: s.record(torch.ones(8), torch.ones(7)), "active"),
        (lambda s: s.eval().record([1]), "failed"),
        (lambda s: s.advance(True), "active"),
        (lambda s: s.reset(torch.ones(8, dtype=torch.uint8)), "bool mask or int64 ids"),
        (lambda s: s.reset(torch.ones(8, dtype=torch.int32)), "bool mask or int64 ids"),
        (lambda s: s.reset([True]), "shape"),
        (lambda s: s.reset([0, 8]), "from 0 to 7, got 8"),
        (lambda s: s.reset([-1]), "got -1"),
        (lambda s: s.reset(generator=3), "generator"),
        (lambda s: s.place([0, 1], 2, 0), "clip must be from 0 to 1, got 2"),
        (lambda s: s.place([0, 1], [1, 0], 5), "frame must be from 0 to 4 in clip 0, got 5"),
        (lambda s: s.place([0, 1], [0], 0), "each of the 2 envs"),
        (lambda s: s.place([3, 3], 0, [0, 1]), "3 more than once"),
        (lambda s: s.place([0], 0, 1.5), "frame must hold integers"),
    ],
)
def test_bad_calls_change_nothing(call, message):
    sampler = MotionSampler([5, 9], 8)
    before = copy.deepcopy(sampler)
    with pytest.raises((ValueError, TypeError), match=message):
        call(sampler)
    assert_same_state(sampler, before)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "clip_lengths": [[], [3, 0], [2.5, 1], [[3, 3]], 5, [2**62, 2**62], [2**52, 1]],
        "num_envs": [0, 2.0],
        "max_ratio": [0.5, math.nan, "2"],
        "bin_frames": [0],
        "uniform_ratio": [-0.1, 1.1, math.nan],
        "start_ratio": [2],
        "half_life": [0, math.nan],
        "kernel_size": [0],
        "kernel_decay": [-1, 2],
        "clip_weights": [[1], [0, 0], [1, -1], [1, math.inf], "ab"],
        "refresh_every": [0],
        "seed": [0.5],
    }.items(),
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=f"{name}|bins"):
            MotionSampler(**{"clip_lengths": [3, 3], "num_envs": 2, name: value})


def test_overwritten_live_tensors_stay_in_bounds(device):
    sampler = MotionSampler([5, 9], 4, device=device)
    sampler.clip.copy_(torch.tensor([-7, 2**60, 0, 1]))
    sampler.frame.copy_(torch.tensor([2**62, -1, 1, 99]))
    sampler.record(torch.ones(4))
    assert sampler.advance().tolist() == [True, False, False, True]
    assert sampler.global_frame.tolist() == [4, 6, 2, 13]


def test_a_live_tensor_stays_live_in_shared_memory(backend):
    sampler = MotionSampler([5], 1)
    sampler.place(0, 0, 0)
    sampler.advance()
    sampler.frame.share_memory_()
    sampler.advance()
    assert sampler.frame == 2


def test_autograd_notices_that_a_live_index_has_moved(device):
    sampler = MotionSampler([5], 4, device=device)
    picked = torch.ones(5, requires_grad=True, device=device)[sampler.frame]
    sampler.advance()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        picked.sum().backward()


def test_made_or_copied_in_inference_mode_works_outside_it(backend):
    with torch.inference_mode():
        sampler = MotionSampler([50], 8, refresh_every=1)
        sampler.step(torch.ones(8))
        twin = copy.deepcopy(sampler)
    for each in sampler, twin:
        each.step(torch.ones(8))
        each.place(0, 0, 0)
    assert_same_state(sampler, twin)


@pytest.mark.slow
def test_compiles_whole_and_refreshes_on_time(backend):
    eager, compiled = (
        MotionSampler([30, 11], 50, bin_frames=4, refresh_every=3, max_ratio=1.3) for _ in range(2)
    )

    def act(sampler, failed):
        ended = sampler.step(failed)
        sampler.reset(sampler.frame == 3)
        return ended, sampler.global_frame * 2, sampler.sample(3)

    fast = torch.compile(act, fullgraph=True, backend="aot_eager")
    for step in range(8):
        failed = flags(50, 0.2)
        torch.testing.assert_close((fast if step < 4 else act)(compiled, failed), act(eager, failed))
        assert_same_state(compiled, eager)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_step_refuses_weights_that_it_has_not_taken_up(compiler):
    eager, compiled = (MotionSampler([30, 11], 50, clip_weights=[1, 1]) for _ in range(2))
    fast = torch.compile(lambda failed: compiled.step(failed), fullgraph=True, backend=compiler)
    failed = torch.ones(50, dtype=torch.bool)
    assert torch.equal(fast(failed), eager.step(failed))
    compiled.clip_weights[0], eager.clip_weights = 0, [0, 1]
    with pytest.raises(ValueError, match="call refresh"):
        fast(failed)
    compiled.refresh()
    assert torch.equal(fast(failed), eager.step(failed))
    assert compiled.clip.eq(1).all()
    assert_same_state(compiled, eager)
