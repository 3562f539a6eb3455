import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gpu_watch import watched
from tests.oracles.motion import Distribution
from trajops import MotionSampler, use_backend


def flags(count, share, device="cpu"):
    return (torch.rand(count) < share).to(device)


def places(sampler):
    return torch.stack([sampler.clip, sampler.frame, sampler.global_frame]).cpu()


def assert_same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    assert a.keys() == b.keys()
    for name in a:
        assert torch.equal(a[name], b[name]) if torch.is_tensor(a[name]) else a[name] == b[name], name


def follow_oracle(lengths, envs, steps, device="cpu", **options):
    sampler = MotionSampler(lengths, envs, refresh_every=3, device=device, **options)
    oracle = Distribution(lengths, **options)
    expected = oracle.probabilities()
    assert list(zip(sampler.bin_clip.tolist(), sampler.bin_start.tolist(), strict=True)) == oracle.bins
    for step in range(1, steps + 1):
        clip, frame, _ = places(sampler)
        failed, active = flags(envs, 0.2), flags(envs, 0.8) if step % 2 else None
        oracle.record(clip.tolist(), frame.tolist(), failed, active)
        moving = torch.ones(envs, dtype=torch.bool) if active is None else active
        at_end = frame == torch.tensor(lengths)[clip] - 1
        if active is None:
            ended, kept = sampler.step(failed), ~(failed | at_end)
        else:
            sampler.record(failed, active)
            ended, kept = sampler.advance(active), ~failed
            sampler.reset(failed)
        assert torch.equal(ended.cpu(), at_end & moving)
        new_clip, new_frame, global_frame = places(sampler)
        assert torch.equal(new_clip[kept], clip[kept])
        assert torch.equal(new_frame[kept], (frame + (moving & ~at_end))[kept])
        assert ((new_frame >= 0) & (new_frame < torch.tensor(lengths)[new_clip])).all()
        assert torch.equal(global_frame, torch.tensor([0, *lengths]).cumsum(0)[new_clip] + new_frame)
        expected = expected if step % 3 else oracle.probabilities()
        np.testing.assert_allclose(sampler.probabilities().cpu(), expected, rtol=1e-9, atol=1e-14)
    for name, counts in sampler.counts().items():
        np.testing.assert_allclose(counts.cpu(), getattr(oracle, name), rtol=1e-10)


@pytest.fixture
def small_tiles(every_backend, monkeypatch):
    if every_backend != "triton":
        yield
        return
    monkeypatch.setattr("trajops.motion.sampler.gpu.ENVS_PER_PROGRAM", 32)
    monkeypatch.setattr("trajops.motion.sampler.gpu.BLOCK", 4)
    with watched():
        yield


@pytest.mark.parametrize(
    "options",
    [
        {"half_life": 2.5},
        {"half_life": 0.04, "kernel_size": 3, "uniform_ratio": 0},
        {"half_life": math.inf, "kernel_size": 99, "kernel_decay": 0.5, "clip_weights": [0, 2, 0.1, 0, 3]},
        {"max_ratio": 1.3},
        {"max_ratio": 1.02, "uniform_ratio": 0, "kernel_size": 2, "clip_weights": [0, 2, 0.1, 0, 3]},
        {"max_ratio": 1, "min_remaining": 5},
    ],
)
def test_follows_the_oracle(device, small_tiles, options):
    follow_oracle([7, 1, 40, 12, 23], 37, 6, device, bin_frames=4, **options)


@pytest.mark.slow
@pytest.mark.contract
@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    envs=st.integers(1, 70),
    bin_frames=st.integers(1, 12),
    kernel_size=st.integers(1, 11),
    half_life=st.sampled_from([0.01, 0.3, 7]),
)
def test_any_layout_follows_the_oracle(backend, lengths, envs, bin_frames, kernel_size, half_life):
    follow_oracle(lengths, envs, 6, bin_frames=bin_frames, kernel_size=kernel_size, half_life=half_life)


@pytest.mark.contract
@pytest.mark.parametrize("max_ratio", [math.inf, 1.01])
def test_many_bins_on_several_threads_follow_the_oracle(backend, threads, max_ratio):
    threads(2)
    follow_oracle([8191, 5000, 3, 4001], 200, 3, bin_frames=1, kernel_size=4, max_ratio=max_ratio)


def test_every_backend_draws_the_same_frames(device):
    def run(device):
        torch.manual_seed(1)
        options = {"bin_frames": 3, "start_ratio": 0.2, "uniform_ratio": 0.3, "refresh_every": 2}
        sampler = MotionSampler([100, 7, 2000], 150, device=device, **options)
        for _ in range(4):
            sampler.step(flags(150, 0.3))
        return torch.cat([places(sampler), torch.stack(sampler.sample(150)).cpu()])

    with use_backend("torch"):
        expected = run("cpu")
    assert torch.equal(run(device), expected)


def test_step_is_record_advance_and_reset(backend):
    fused, apart = (MotionSampler([9, 30], 64, bin_frames=4, refresh_every=2) for _ in range(2))
    for _ in range(7):
        failed = flags(64, 0.2)
        apart.record(failed)
        ended = apart.advance()
        apart.reset((failed | ended).nonzero()[:, 0])
        assert torch.equal(fused.step(failed), ended)
    assert_same_state(fused, apart)


@pytest.mark.parametrize("start_ratio", [0, 0.3])
def test_draws_follow_the_probabilities(backend, start_ratio):
    stats = pytest.importorskip("scipy.stats")
    lengths, envs = torch.tensor([13, 1, 30, 9]), 50_000
    options = {"bin_frames": 5, "kernel_size": 2, "clip_weights": [1, 1, 3, 0], "uniform_ratio": 0.3}
    sampler = MotionSampler(lengths, envs, start_ratio=start_ratio, **options)
    sampler.record(torch.rand(envs) < sampler.frame / 40)
    sampler.refresh()
    widths = (lengths[sampler.bin_clip] - sampler.bin_start).clamp(max=5)
    expected = (sampler.probabilities() / widths).repeat_interleave(widths) * (1 - start_ratio)
    expected.index_add_(
        0, (lengths.cumsum(0) - lengths)[sampler.bin_clip], start_ratio * sampler.probabilities()
    )
    sampler.reset()
    first = sampler.global_frame.clone()
    seen = first.bincount(minlength=53)
    assert not seen[44:].any()
    assert stats.chisquare(seen[:44], expected[:44] * envs).pvalue > 1e-3
    sampler.reset()
    for other in sampler.global_frame, first.roll(1):
        pairs = (first // 11 * 4 + other // 11).bincount().reshape(4, 4)
        assert stats.chi2_contingency(pairs).pvalue > 1e-3


def test_an_environment_ends_in_its_own_clip(device):
    sampler = MotionSampler([3, 3], 1, device=device)
    sampler.place(0, 0, 0)
    seen = [(bool(sampler.advance()), int(sampler.clip), int(sampler.frame)) for _ in range(4)]
    assert seen == [(False, 0, 1), (False, 0, 2), (True, 0, 2), (True, 0, 2)]


def test_every_frame_is_drawn(device):
    assert MotionSampler([4], 100, device=device).frame.unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("frames", [2**25 + 1, 2**31 + 5, 2**45 + 3])
def test_frames_are_exact_in_huge_libraries(device, frames):
    sampler = MotionSampler([frames, frames], 256, bin_frames=frames // 7, uniform_ratio=0, device=device)
    assert sampler.frame.min() >= 0
    assert frames / 2 < sampler.frame.max() < frames
    assert len((sampler.frame[sampler.frame > frames / 2] % 8).unique()) == 8
    sampler.place(None, 1, frames - 2)
    assert not sampler.advance().any()
    assert (sampler.global_frame == 2 * frames - 1).all()
    sampler.record(torch.ones(256))
    assert sampler.counts()["failures"][-1].item() == pytest.approx(256)
    assert sampler.advance().all()


def test_the_last_frame_of_a_huge_library_is_drawn(backend):
    sampler = MotionSampler([2**40, 3], 100, bin_frames=2**30, clip_weights=[1, 1])
    assert sampler.global_frame.max() == 2**40 + 2


def test_a_start_is_that_of_the_drawn_clip(device):
    assert MotionSampler([3, 3, 3], 100, start_ratio=1, device=device).global_frame.unique().tolist() == [
        0,
        3,
        6,
    ]


def test_failures_do_not_leak_into_the_next_clip(backend):
    sampler = MotionSampler([30, 70], 4096, uniform_ratio=0, kernel_size=3)
    for _ in range(5):
        sampler.reset()
        sampler.record(sampler.global_frame == 29)
    sampler.refresh()
    sampler.reset()
    assert sampler.clip.sum() <= 4


def test_the_base_serves_while_nothing_has_failed(device):
    sampler = MotionSampler(
        [30, 70], 64, bin_frames=10, uniform_ratio=0, kernel_size=3, refresh_every=1, device=device
    )
    sampler.step(torch.zeros(64))
    np.testing.assert_allclose(sampler.probabilities().cpu(), 0.1)
    sampler.reset()
    assert len((sampler.global_frame // 10).unique()) > 7


def test_rates_count_not_failures(backend):
    sampler = MotionSampler([100], 910, uniform_ratio=0)
    env = torch.arange(910)
    sampler.place(None, 0, torch.where(env < 900, 0, 50))
    sampler.record((env < 9) | (env >= 905))
    sampler.refresh()
    assert sampler.probabilities()[1] > 0.97


@pytest.mark.parametrize("envs", [64, 4096])
def test_the_uniform_share_is_the_same_for_any_number_of_environments(backend, envs):
    sampler = MotionSampler([100], envs, uniform_ratio=0.1)
    sampler.place(None, 0, torch.arange(envs) % 2 * 50)
    for _ in range(48):
        sampler.record(sampler.frame == 0)
    assert sampler.probabilities()[1] == pytest.approx(0.05, abs=5e-4)


def test_failures_are_forgotten_without_a_glitch(backend):
    sampler = MotionSampler(
        [10, 10], 64, half_life=0.1, uniform_ratio=0, clip_weights=[1, 0], refresh_every=1
    )
    sampler.step(torch.ones(64))
    for _ in range(130):
        sampler.step(torch.zeros(64))
        assert sampler.probabilities().tolist() == [1, 0]
        assert not sampler.clip.any()


@pytest.mark.parametrize("envs", [torch.arange(8), np.arange(8), list(range(8)), [True] * 8, None])
def test_reset_reaches_every_environment(backend, envs):
    sampler = MotionSampler([5, 5], 8, clip_weights=[0, 1])
    sampler.place(None, 0, 0)
    sampler.reset([])
    assert not sampler.clip.any()
    sampler.reset(envs)
    assert sampler.clip.all()


def test_a_generator_alone_decides_its_draws(device):
    a, b = (MotionSampler([1000], 40, seed=seed, device=device) for seed in (1, 2))
    assert not torch.equal(a.frame, b.frame)
    b.reset()
    generators = [torch.Generator(device).manual_seed(5) for _ in range(2)]
    a.reset(generator=generators[0])
    b.reset(generator=generators[1])
    assert torch.equal(a.frame, b.frame)
    b.reset(generator=generators[1])
    assert not torch.equal(a.frame, b.frame)


def test_the_global_generator_is_left_alone(backend):
    before = torch.get_rng_state()
    MotionSampler([50], 8).step([1] * 8)
    assert torch.equal(torch.get_rng_state(), before)


def test_place_takes_ids_and_masks():
    sampler = MotionSampler([5, 9], 3)
    sampler.place([2, 0, 1], [1, 0, 1], [8, 4, 0])
    assert sampler.global_frame.tolist() == [4, 5, 13]
    sampler.place([True, False, True], 1, [2, 3])
    assert sampler.global_frame.tolist() == [7, 5, 8]
    sampler.place([False, True, False], [99, 0, 99], [99, 1, -1])
    assert sampler.global_frame.tolist() == [7, 1, 8]
    sampler.place([1, 2, 0], 1, sampler.frame)
    assert sampler.frame.tolist() == [3, 2, 1]


def test_flags_of_any_kind_mean_not_zero(device):
    strided = torch.tensor([0, 1, 1, 1, 0, 1], dtype=torch.bool, device=device)[::2]
    for failed in [0, 2, 0], np.array([0, -3.0, 0]), torch.tensor([0, 255, 0], dtype=torch.uint8), strided:
        sampler = MotionSampler([3], 3, bin_frames=1, device=device)
        sampler.place(None, 0, [0, 1, 2])
        sampler.record(failed)
        assert sampler.counts()["failures"].tolist() == [0, 1, 0]


def test_eval_records_nothing_but_still_restarts(backend):
    sampler = MotionSampler([500], 32, refresh_every=1).eval()
    before = sampler.frame.clone()
    sampler.record(torch.ones(32))
    sampler.step(torch.ones(32))
    assert not sampler.counts()["exposure"].any()
    assert (sampler.frame != before + 1).sum() > 28
    sampler.train().step(torch.ones(32))
    assert sampler.counts()["failures"].sum().item() == pytest.approx(32)


def test_metrics():
    assert {k: float(v) for k, v in MotionSampler([7], 1).metrics().items()} == {
        "entropy": 1, "top1_prob": 1, "top1_bin": 0,
    }  # fmt: skip
    metrics = MotionSampler([5] * 4, 1, clip_weights=[1, 0, 2, 1]).metrics()
    assert {k: float(v) for k, v in metrics.items()} == {"entropy": 0.75, "top1_prob": 0.5, "top1_bin": 0.5}


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 0.5, 3.0]])
def test_starts_leave_min_remaining_frames(every_backend, device, weights):
    lengths, options = [12, 3, 5, 9], {"bin_frames": 3, "min_remaining": 4, "clip_weights": weights}
    follow_oracle(lengths, 40, 6, device, kernel_size=2, **options)
    sampler = MotionSampler(lengths, 1000, refresh_every=1, device=device, **options)
    expected = {(clip, frame) for clip, starts in enumerate([8, 1, 1, 5]) for frame in range(starts)}
    assert set(zip(sampler.clip.tolist(), sampler.frame.tolist(), strict=True)) == expected
    sampler.place(None, 0, 11)  # Failures where no start may be drawn.
    sampler.step(torch.ones(1000, dtype=torch.bool))
    assert set(zip(sampler.clip.tolist(), sampler.frame.tolist(), strict=True)) == expected


def test_a_state_from_another_min_remaining_is_scored_again():
    saved, sampler = (
        MotionSampler([20], 8, bin_frames=5),
        MotionSampler([20], 8, bin_frames=5, min_remaining=10),
    )
    saved.record(torch.ones(8, dtype=torch.bool))
    saved.refresh()
    sampler.load_state_dict(saved.state_dict())
    assert sampler.probabilities()[2:].tolist() == [0, 0]


def test_an_impossible_clip_gets_no_more_than_max_ratio_times_its_share(backend):
    free, capped = (MotionSampler([100] * 1000, 2048, max_ratio=most) for most in (None, 50))
    for sampler in free, capped:
        for _ in range(48):
            sampler.place(None, torch.randint(1000, (2048,)), torch.randint(100, (2048,)))
            sampler.record(sampler.clip == 7)
    assert free.probabilities()[14:16].sum() > 0.25
    assert capped.probabilities()[14:16].sum().item() == pytest.approx(0.05)
    assert (capped.sample(100_000)[0] == 7).float().mean().item() == pytest.approx(0.05, abs=0.003)


def test_max_ratio_leaves_the_base_while_nothing_has_failed(device):
    sampler = MotionSampler([30, 70], 4, bin_frames=10, uniform_ratio=0, max_ratio=2, device=device)
    sampler.record(torch.zeros(4))
    sampler.refresh()
    np.testing.assert_allclose(sampler.probabilities().cpu(), 0.1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda sampler: (sampler.step(torch.ones(60)), places(sampler))[1],
        lambda sampler: sampler.sample(60)[0],
        lambda sampler: sampler.probabilities(),
        lambda sampler: sampler.state_dict()["clip_weights"],
    ],
)
def test_weights_edited_in_place_act_as_assigned_ones(use, mode, device):
    edited, assigned = (MotionSampler([9, 5, 7], 60, clip_weights=[1, 1, 1], device=device) for _ in "ab")
    with mode():
        held = edited.clip_weights
        for clip, weights in enumerate(([0, 1, 1], [0, 0, 1])):
            held[clip], assigned.clip_weights = 0, weights
            assert torch.equal(use(edited), use(assigned))
        edited.clip_weights[2] = -1
        with pytest.raises(ValueError, match="clip_weights"):
            use(edited)
        edited.clip_weights = assigned.clip_weights = [1, 0, 0]
        held.fill_(1)
        assert torch.equal(use(edited), use(assigned))


def test_a_copy_follows_edits_of_its_own_weights(device):
    sampler = MotionSampler([9, 5, 7], 60, clip_weights=[1, 1, 1], device=device)
    sampler.clip_weights[0] = 0
    twin = copy.deepcopy(sampler)
    twin.clip_weights.numpy()[1] = 0
    assert set(sampler.sample(200)[0].tolist()) == {1, 2}
    assert set(twin.sample(200)[0].tolist()) == {2}


def test_new_weights_take_effect_at_once(device):
    changed, built = (
        MotionSampler([9, 5, 7], 60, bin_frames=4, clip_weights=weights, device=device)
        for weights in (None, [0, 3, 1])
    )
    for sampler in changed, built:
        sampler.place(None, 1, torch.arange(60) % 5)
        sampler.record(sampler.frame == 4)
    built.refresh()
    assert changed.clip_weights is None
    changed.clip_weights = [0, 3, 1]
    assert (changed.clip_weights.tolist(), changed.clip.tolist()) == ([0, 3, 1], [1] * 60)
    assert torch.equal(changed.probabilities(), built.probabilities())
    with pytest.raises(ValueError, match="clip_weights"):
        changed.clip_weights = [0, 0, 0]
    assert_same_state(changed, built)
    with pytest.raises(AttributeError, match="uniform_ratio"):
        changed.uniform_ratio = 1


def test_sample_follows_the_distribution_and_disturbs_nothing(backend):
    stats = pytest.importorskip("scipy.stats")
    sampler, twin = (MotionSampler([13, 30], 64, bin_frames=5, min_remaining=3) for _ in range(2))
    for each in sampler, twin:
        each.record(each.frame > 20)
        each.refresh()
    (clip, frame), (_, later) = sampler.sample(50_000), sampler.sample(50_000)
    seen, chances = (3 * clip + frame // 5).bincount(minlength=9), sampler.probabilities()
    assert stats.chisquare(seen[chances > 0], chances[chances > 0] * 50_000).pvalue > 1e-3
    assert (frame != later).float().mean() > 0.7
    assert sampler.sample(0)[0].shape == (0,)
    for each in sampler, twin:
        each.reset()
    assert torch.equal(places(sampler), places(twin))
    twin.load_state_dict(sampler.state_dict())
    assert torch.equal(twin.sample(99)[1], sampler.sample(99)[1])
