import collections
import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.oracles.replay import Replay
from trajops import FrameStack, ReplaySampler, stack_frames


def filled(steps, capacity, num_envs, chance=0.2, **options):
    """A sampler, and a ring that holds each step's number."""
    sampler, numbers = ReplaySampler(capacity, num_envs, **options), torch.zeros(capacity, num_envs).long()
    for step in range(steps):
        numbers[sampler.add(torch.rand(num_envs) < chance)] = step
    return sampler, numbers


def keys_of(batch, numbers):
    return list(zip(numbers[batch.at][0].tolist(), batch.at[1][0].tolist(), strict=True))


def parts_of(batch):
    return *batch.at, batch.weights, batch.episodes.dones, batch.episodes.first


@pytest.mark.contract
@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(0, 4), st.sampled_from([1, 3, 40])),
    cross_episodes=st.booleans(),
    alpha=st.sampled_from([0, 0.6, 2]),
    seed=st.integers(0, 99),
)
def test_against_the_oracle(every_backend, device, sizes, cross_episodes, alpha, seed):
    torch.manual_seed(seed)
    length, history, spare, num_envs = sizes
    capacity = length + history + spare
    options = {"length": length, "history": history, "cross_episodes": cross_episodes, "alpha": alpha}
    sampler, model = (
        ReplaySampler(capacity, num_envs, device=device, **options),
        Replay(capacity, num_envs, **options),
    )
    numbers, pending = torch.zeros(capacity, num_envs, dtype=torch.int64, device=device), []
    for step in range(3 * capacity + 2):
        dones = torch.rand(num_envs) < 0.3
        numbers[sampler.add(dones)] = step
        model.add(dones.tolist())
        assert len(sampler) == min(step + 1, capacity)
        if torch.rand(()) < 0.2:
            reset = torch.rand(num_envs) < 0.5
            sampler.restart(reset if step % 2 else reset.nonzero()[:, 0])
            model.dones[-1] = (dones | reset).tolist()
        if pending and torch.rand(()) < 0.5:  # Often late, so that some of its slices are gone.
            batch, keys = pending.pop(0)
            priorities = 4 * torch.rand(len(keys), dtype=torch.float64) + 0.1
            sampler.update(batch, priorities)
            model.update(keys, priorities.tolist())
        chances = model.chances()
        leaves = sampler.state_dict()["leaves"].cpu()
        assert leaves.count_nonzero() == len(chances)
        if not chances:
            if device.type == "cpu":
                with pytest.raises(ValueError, match="no slice"):
                    sampler.sample(1)
            continue
        assert [float(leaves[s % capacity, env] / leaves.sum()) for s, env in chances] == pytest.approx(
            [*chances.values()]
        )

        batch = sampler.sample(6, beta=0.7)
        keys, flags = keys_of(batch, numbers), [[True] * num_envs, *model.dones]
        pending.append((batch, keys))
        assert (numbers[batch.at].diff(dim=0) == 1).all()
        assert (batch.at[1] == batch.at[1][0]).all()
        weights = torch.tensor([chances[key] ** -0.7 for key in keys])
        assert_close(batch.weights.cpu(), weights / weights.max())
        found = torch.cat([batch.episodes.first[None], batch.episodes.dones]).T.tolist()
        assert found == [[row[env] for row in flags[s : s + length + 1]] for s, env in keys]


def test_a_slice_never_passes_the_write_position(backend):
    sampler, numbers = filled(6, 4, 1, length=3)
    assert {tuple(steps) for steps in numbers[sampler.sample(100).at].T.tolist()} == {(2, 3, 4), (3, 4, 5)}


def test_draws_follow_the_priorities(backend):
    sampler, numbers = filled(130, 100, 3, alpha=0.5)
    batch = sampler.sample(5000)
    sampler.update(batch, (1.0 + numbers[batch.at][0] % 7 + batch.at[1][0]) ** 2)
    counts = collections.Counter(key for _ in range(300) for key in keys_of(sampler.sample(500), numbers))
    shares = {(step, env): 1 + step % 7 + env for step in range(30, 130) for env in range(3)}
    expected = {key: 150_000 * share / sum(shares.values()) for key, share in shares.items()}
    assert counts.keys() == expected.keys()
    assert 200 < sum((counts[key] - mean) ** 2 / mean for key, mean in expected.items()) < 400  # Chi-square.


def test_stacks_from_the_ring_are_those_that_the_policy_saw(backend):
    sampler, online = ReplaySampler(7, 3, length=2, history=3), FrameStack(4)
    frames, seen, starts = torch.zeros(7, 3, 2), torch.zeros(7, 3, 4, 2), torch.ones(3)
    for step in range(40):
        frame, dones = torch.randn(3, 2), torch.rand(3) < 0.15
        slot = sampler.add(dones)
        frames[slot], seen[slot], starts = frame, online.push(frame, starts), dones
        assert sampler.episodes.starts[0 if step < 7 else (step + 1) % 7].all()
        if step:
            at = sampler.sample(50).at
            assert torch.equal(stack_frames(frames, sampler.episodes, 4, at=at), seen[at])
    with pytest.raises(ValueError, match="history=4, got one with history=3"):
        stack_frames(frames, sampler.episodes, 5, at=at, circular=True)


def test_frames_after_a_restart_begin_a_new_stack(backend):
    sampler, frames = ReplaySampler(9, 1, history=2), torch.zeros(9, 1)
    for frame in 1, 2, 3:
        frames[sampler.add([False])] = frame
    resumed = ReplaySampler(9, 1, history=2)
    resumed.load_state_dict(sampler.state_dict())
    resumed.restart()
    frames[slot := resumed.add([False])] = 101
    assert stack_frames(frames, resumed.episodes, 3, at=(slot, 0)).tolist() == [101, 101, 101]


@pytest.mark.parametrize("outlier", [False, True])
def test_a_new_step_gets_the_largest_priority_that_is_still_there(backend, outlier):
    sampler, numbers = filled(1000, 1000, 1, alpha=0.6)
    batch = sampler.sample(30_000)
    sampler.update(batch, torch.where((numbers[batch.at].T == 0) & outlier, 10.0, 0.001))
    sampler.add([False])
    leaves = sampler.state_dict()["leaves"]
    assert float(leaves[0] / leaves.sum()) == pytest.approx(0.001)


def test_a_priority_of_0_is_a_tiny_one(backend):
    sampler, numbers = filled(4, 4, 1, alpha=1)
    sampler.update(sampler.sample(200), torch.zeros(200, 1))
    batch = sampler.sample(200)
    assert (numbers[batch.at].unique().tolist(), batch.weights.unique().tolist()) == ([0, 1, 2, 3], [1])
    sampler.update(batch, numbers[batch.at][0] == 2)
    assert numbers[sampler.sample(200).at].unique().tolist() == [2]


def test_an_add_before_the_backward_pass_changes_no_gradient(backend):
    sampler, rnn, x = (
        filled(8, 6, 1, chance=0)[0],
        torch.nn.GRU(2, 3),
        torch.randn(6, 1, 2, requires_grad=True),
    )
    early, late = (trajops.unroll(rnn, x, sampler.episodes)[0].sum() for _ in range(2))
    expected = torch.autograd.grad(early, x)
    sampler.add([0])
    assert_close(torch.autograd.grad(late, x), expected)


def test_sums_stay_exact_through_priorities_of_any_size(backend):
    sampler, _ = filled(40, 40, 30, alpha=2)
    for _ in range(50):
        sampler.update(sampler.sample(200), 10 ** (400 * torch.rand(200, dtype=torch.float64) - 200))
    resummed = ReplaySampler(40, 30, alpha=2)
    resummed.load_state_dict(sampler.state_dict())
    assert torch.equal(sampler._ring.tree, resummed._ring.tree)
    assert sampler.state_dict()["leaves"].all()
    assert sampler.sample(10).weights.isfinite().all()


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_the_extreme_draws_are_valid(backend, monkeypatch, uniform):
    sampler, numbers = filled(70, 50, 7, length=3, history=2, cross_episodes=False, alpha=1)
    sampler.update(sampler.sample(300), torch.rand(300) + 1e-3)
    monkeypatch.setattr(torch, "rand", lambda count, **_: torch.full((count,), uniform, dtype=torch.float64))
    batch = sampler.sample(1)
    assert 22 <= numbers[batch.at][0] <= 67
    assert not batch.episodes.dones[:-1].any()


@pytest.mark.parametrize("num_envs", [1, 64])
def test_a_step_costs_at_most_16_bytes(num_envs):
    assert sum(tensor.nbytes for tensor in ReplaySampler(10_000, num_envs)._ring) <= 16 * 10_000 * num_envs


def test_a_saved_or_copied_sampler_continues_bit_for_bit(backend):
    options = {"length": 2, "history": 1, "cross_episodes": False, "alpha": 0.7}
    sampler, _ = filled(30, 20, 17, seed=5, **options)
    sampler.update(sampler.sample(100), torch.rand(100) + 0.5)
    file, loaded = io.BytesIO(), ReplaySampler(20, 17, **options)
    torch.save(sampler.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    samplers = sampler, loaded, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))
    for _ in range(25):
        dones, priorities, batches = torch.rand(17) < 0.2, torch.rand(9) + 0.5, []
        for each in samplers:
            each.add(dones)
            batches.append(each.sample(9))
            each.update(batches[-1], priorities)
        assert_close([*map(parts_of, batches)], [parts_of(batches[0])] * 4, rtol=0, atol=0)


def test_refused_calls_change_nothing(backend):
    sampler, _ = filled(9, 8, 2, alpha=1)
    batch, before = sampler.sample(3), sampler.state_dict()
    for call, message in [
        *(
            (lambda wrong=wrong: sampler.update(batch, [5, 5, wrong]), "finite and at least 0")
            for wrong in (-1, math.nan, math.inf)
        ),
        (lambda: sampler.update(batch, torch.ones(3, 2)), r"of shape \[3\]"),
        (lambda: sampler.update(filled(9, 8, 2, alpha=1)[0].sample(3), [1e6] * 3), "from this ReplaySampler"),
        (lambda: sampler.add([0, 0, 0]), r"dones must have shape \[2\]"),
        (lambda: sampler.load_state_dict(ReplaySampler(8, 2).state_dict()), "alpha"),
        (lambda: sampler.load_state_dict(before | {"added": 0, "runs": torch.ones(3)}), "runs"),
        (lambda: sampler.load_state_dict(before | {"leaves": -before["leaves"]}), "leaves"),
        (lambda: ReplaySampler(4, 1, length=3, history=2), r"length \+ history"),
        (lambda: ReplaySampler(10**9, 10**6), "GB"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    after = sampler.state_dict()
    assert all(torch.equal(v, before[k]) if torch.is_tensor(v) else v == before[k] for k, v in after.items())
    assert sampler.sample(0).at[0].shape == (1, 0)


def test_the_portable_path_reads_no_value_on_the_host(bodies_on_meta, monkeypatch):
    monkeypatch.setattr(torch, "Generator", lambda _, make=torch.Generator: make())
    with trajops.use_backend("torch"):
        sampler = ReplaySampler(4, 3, length=2, cross_episodes=False, alpha=1, device="meta")
        for _ in range(6):
            sampler.add(torch.empty(3, dtype=torch.bool, device="meta"))
        batch = sampler.sample(5)
        sampler.update(batch, batch.weights)
    assert all(part.is_meta for part in parts_of(batch))


@pytest.mark.parametrize("name", ["replay_sampler_v1.pt", "replay_sampler_v2.pt"])
def test_a_stored_state_continues(name):
    sampler = ReplaySampler(4, 2, length=2, history=1, cross_episodes=False, alpha=1.0)
    sampler.load_state_dict(torch.load(Path(__file__).parents[2] / "fixtures" / name))
    assert sampler.add([0, 0]) == 1
    batch = sampler.sample(200, beta=1)
    found = dict(
        zip(
            keys_of(batch, torch.tensor([[4, 4], [5, 5], [2, 2], [3, 3]])),
            batch.weights.tolist(),
            strict=True,
        )
    )
    assert found == pytest.approx({(3, 0): 1, (3, 1): 4 / 6, (4, 1): 4 / 6})
