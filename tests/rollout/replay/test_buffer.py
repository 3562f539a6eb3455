import copy
import io
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.oracles.replay import Buffer
from trajops import FrameStack, ReplayBuffer, gae, n_step_returns

MODES = "next_step", "same_step"


class Environments:
    """Episodes end at random. An observation names its step and its environment; a final one is negative."""

    def __init__(self, count, autoreset, seed=0, chance=0.25):
        self.count, self.next_step, self.chance = count, autoreset == "next_step", chance
        self.random, self.t, self.is_extra = random.Random(seed), 0, [False] * count

    def step(self):
        roll, envs = self.random.random, range(self.count)
        terminated, truncated = (
            [not extra and roll() < self.chance / 2 for extra in self.is_extra] for _ in "ab"
        )
        step = {
            "obs": [[self.t, env] for env in envs],
            "reward": [math.nan if extra else self.random.randint(-8, 8) / 4 for extra in self.is_extra],
            "terminated": terminated,
            "truncated": truncated,
            "final_obs": [[-self.t - 1, env] if truncated[env] and roll() < 0.7 else None for env in envs],
        }
        self.is_extra = [self.next_step and (a or b) for a, b in zip(terminated, truncated, strict=True)]
        self.t += 1
        return step

    def for_buffer(self, step):
        return (
            step
            | {"action": [10 * t + env for t, env in step["obs"]]}
            | ({"final_obs": None} if self.next_step else {})
        )

    def fill(self, buffer, steps):
        for _ in range(steps):
            buffer.add(**self.for_buffer(self.step()))
        return buffer


def filled(steps, capacity=8, num_envs=2, autoreset="same_step", **options):
    return Environments(num_envs, autoreset).fill(
        ReplayBuffer(capacity, num_envs, autoreset=autoreset, **options), steps
    )


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(state, other):
    plain = [key for key, value in state.items() if isinstance(value, str | int | None) or key == "built_for"]
    assert [state[key] for key in plain] == [other[key] for key in plain]
    tensors = ({key: value for key, value in each.items() if key not in plain} for each in (state, other))
    assert_close(*tensors, rtol=0, atol=0, equal_nan=True)


def parts_of(batch):
    return batch.obs, batch.next_obs, batch.reward, batch.discount, batch.steps, batch.weights, batch.fields


def check_batch(buffer, model):
    """Compares the chances and one batch with the model's. Returns that batch, and its entries."""
    chances, leaves = model.chances(), buffer.state_dict()["leaves"].cpu()
    assert leaves.count_nonzero() == len(chances)
    if not chances:
        if buffer._device.type == "cpu":
            with pytest.raises(ValueError, match="add more first"):
                buffer.sample(1)
        return None
    found = [float(leaves[step % model.capacity, env] / leaves.sum()) for step, env in chances]
    assert found == pytest.approx([*chances.values()])

    batch, length = buffer.sample(7, beta=0.7), model.length or 1
    columns = {
        name: getattr(batch, name).view(length, 7).tolist() for name in ("reward", "discount", "steps")
    }
    columns |= {
        name: getattr(batch, name).view(length, 7, model.frames, 2).tolist() for name in ("obs", "next_obs")
    }
    for name in ("starts", "dones", "terminated", "valid") if model.length else ():
        columns[name] = getattr(batch.episodes, name).tolist()
    keys = [tuple(stack[-1]) for stack in columns["obs"][0]]
    for i, (step, env) in enumerate(keys):
        for t in range(length):
            assert batch.fields["action"].view(length, 7)[t, i] == 10 * (step + t) + env
            for name, expected in model.transition(step + t, env).items():
                if name in columns and expected is not None:
                    assert columns[name][t][i] == (
                        expected if "obs" in name else pytest.approx(expected, abs=1e-6)
                    ), name
    weights = torch.tensor([chances[key] ** -0.7 for key in keys])
    assert_close(batch.weights.cpu(), weights / weights.max())
    return batch, keys


@pytest.mark.contract
@pytest.mark.parametrize("autoreset", MODES)
@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 5), st.sampled_from([1, 2, 19])),
    slices=st.booleans(),
    alpha=st.sampled_from([0.6, 0, 2]),
    chance=st.sampled_from([0.3, 0.1, 1.6]),
    seed=st.integers(0, 999),
)
def test_against_whole_episodes(every_backend, device, autoreset, sizes, slices, alpha, chance, seed):
    if every_backend == "triton" and device.type == "cpu":
        pytest.skip("without a GPU, this is the portable path again")
    frames, wait, spare, num_envs = sizes
    capacity, choose = frames + wait + spare, random.Random(seed)
    options = {"autoreset": autoreset, "frames": frames, "gamma": 0.9, "alpha": alpha}
    options["length" if slices else "n_step"] = wait
    buffer, model = (
        ReplayBuffer(capacity, num_envs, device=device, **options),
        Buffer(capacity, num_envs, **options),
    )
    envs, pending = Environments(num_envs, autoreset, seed, chance), []
    for _ in range(25):
        steps = [envs.step() for _ in range(choose.choice([1, 1, 1, 2, 3, capacity, 2 * capacity + 1]))]
        for step in steps:
            model.add(**step)
        given = [envs.for_buffer(step) for step in steps]
        if len(given) == 1:
            buffer.add(**given[0])
        else:
            many = {name: [step[name] for step in given] for name in given[0]}
            buffer.extend(**many | ({"final_obs": None} if envs.next_step else {}))
        assert len(buffer) == min(model.added, capacity)
        if pending and choose.random() < 0.7:  # Often late, so that some of its entries are gone.
            batch, keys = pending.pop(0)
            errors = [choose.choice([-3, 0.01, 5]) * (0.1 + choose.random()) for _ in keys]
            buffer.update(batch, np.array(errors))
            model.update(keys, errors)
        if choose.random() < 0.15:
            state, buffer = (
                through_a_file(buffer.state_dict()),
                ReplayBuffer(capacity, num_envs, device=device, **options),
            )
            buffer.load_state_dict(state)
            pending.clear()
        if choose.random() < 0.25:
            ids = choose.sample(range(num_envs), choose.randint(0, num_envs))
            buffer.restart(choose.choice([ids, np.int32(ids), np.isin(range(num_envs), ids)]))
            model.restart(ids)
            envs.is_extra = [extra and env not in ids for env, extra in enumerate(envs.is_extra)]
        pending += filter(None, [check_batch(buffer, model)])


@pytest.mark.parametrize("autoreset", MODES)
@pytest.mark.parametrize(
    "options", [{"n_step": 1}, {"n_step": 4}, {"gamma": 0.5}, {"alpha": 1.5}, {"alpha": 0}], ids=str
)
def test_a_state_loads_with_other_options(backend, autoreset, options):
    before = {"autoreset": autoreset, "frames": 2, "n_step": 2, "alpha": 0.5}
    buffer, model, envs = ReplayBuffer(12, 3, **before), Buffer(12, 3, **before), Environments(3, autoreset)
    for _ in range(30):
        model.add(**(step := envs.step()))
        buffer.add(**envs.for_buffer(step))
        if drawn := check_batch(buffer, model):
            buffer.update(drawn[0], errors := torch.rand(7, dtype=torch.float64))
            model.update(drawn[1], errors.tolist())
    loaded = ReplayBuffer(12, 3, **before | options)
    loaded.load_state_dict(buffer.state_dict())
    vars(model).update(options)
    model.admit()
    for _ in range(10):
        check_batch(loaded, model)
        model.add(**(step := envs.step()))
        loaded.add(**envs.for_buffer(step))


def test_a_saved_or_copied_buffer_continues_bit_for_bit(backend):
    options = {"autoreset": "same_step", "frames": 3, "n_step": 2, "alpha": 0.7}
    envs = Environments(5, "same_step")
    buffer, loaded = envs.fill(ReplayBuffer(20, 5, seed=5, **options), 33), filled(50, 20, 5, **options)
    buffer.update(buffer.sample(50), torch.randn(50))
    loaded.load_state_dict(through_a_file(buffer.state_dict()))
    buffers = buffer, loaded, copy.deepcopy(buffer)
    for _ in range(25):
        step, errors, batches = envs.for_buffer(envs.step()), torch.randn(9, 1), []
        for each in buffers:
            each.add(**step)
            batches.append(each.sample(9))
            each.update(batches[-1], errors)
        assert_close([*map(parts_of, batches)], [parts_of(batches[0])] * 3, rtol=0, atol=0)
    loaded.load_state_dict(ReplayBuffer(20, 5, **options).state_dict())
    assert len(loaded) == 0
    assert Environments(5, "same_step").fill(loaded, 9).sample(99).fields["action"].max() < 70


def test_a_state_of_version_1_continues(backend):
    saved = torch.load(Path(__file__).parents[2] / "fixtures/replay_buffer_v1.pt", weights_only=True)
    buffer = ReplayBuffer(6, 2, autoreset="same_step", frames=2, n_step=2, alpha=0.5)
    buffer.load_state_dict(saved["state"])
    assert_close(parts_of(buffer.sample(16)), saved["batch"])


def test_frames_after_a_restart_begin_a_new_stack(backend):
    buffer = ReplayBuffer(10, 1, autoreset="next_step", frames=3)
    buffer.extend([[1], [2], [3]], *torch.zeros(3, 3, 1))
    resumed = ReplayBuffer(10, 1, autoreset="next_step", frames=3)
    resumed.load_state_dict(buffer.state_dict())
    resumed.restart()
    resumed.extend([[101], [102]], *torch.zeros(3, 2, 1))
    batch = resumed.sample(100)
    found = {tuple(pair) for pair in torch.cat([batch.obs, batch.next_obs], 1).tolist()}
    assert found == {(1, 1, 1, 1, 1, 2), (1, 1, 2, 1, 2, 3), (101, 101, 101, 101, 101, 102)}


@pytest.mark.contract
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bool, torch.uint16, torch.bfloat16, torch.float64], ids=str
)
@pytest.mark.parametrize(
    ("shape", "dim"), [((), None), ((0,), -1), ((5,), -1), ((1, 30, 31), -3), ((6, 7, 3), -1), ((2, 3), None)]
)
@pytest.mark.parametrize("length", [None, 2])
def test_stacks_are_those_that_the_policy_saw(backend, threads, dtype, shape, dim, length):
    threads(3)
    buffer, online = (
        ReplayBuffer(9, 3, autoreset="same_step", frames=4, dim=dim, length=length),
        FrameStack(4, dim=dim),
    )
    starts = None
    for _ in range(14):
        (frame, final), truncated = (
            torch.randint(2 if dtype == torch.bool else 99, (2, 3, *shape)).to(dtype),
            torch.rand(3) < 0.3,
        )
        seen = online.push(frame, starts)
        buffer.add(
            frame,
            torch.zeros(3),
            [False] * 3,
            truncated,
            final_obs=final,
            seen=seen,
            after=online.peek(final),
        )
        starts = truncated
    batch = buffer.sample(60)
    assert torch.equal(batch.obs, batch.fields["seen"])
    assert (batch.obs.dtype, batch.obs.is_contiguous()) == (dtype, True)
    if length:
        limits = batch.episodes.dones
        assert batch.next_obs.float()[limits].equal(batch.fields["after"].float()[limits])
        assert batch.next_obs.float()[0][~limits[0]].equal(batch.obs.float()[1][~limits[0]])
    assert buffer.sample(0).obs.shape == ((length, 0) if length else (0,)) + seen.shape[1:]


@pytest.mark.contract
def test_a_batch_larger_than_the_cache(backend):
    frames = torch.randint(256, (9, 2, 4099), dtype=torch.uint8)
    buffer = ReplayBuffer(9, 2, autoreset="next_step", frames=2)
    buffer.extend(frames, *torch.zeros(3, 9, 2), at=torch.arange(18).view(9, 2))
    batch, stacks = buffer.sample(600), torch.stack([frames[[0, *range(8)]], frames], 2).flatten(0, 1)
    assert torch.equal(batch.obs, stacks[batch.fields["at"]])
    assert torch.equal(batch.next_obs, stacks[batch.fields["at"] + 2])


def test_dicts_arrays_and_memory_maps(backend, tmp_path):
    np.save(tmp_path / "pixels.npy", np.arange(24, dtype=np.uint8).reshape(4, 1, 6))
    obs = {"pixels": np.load(tmp_path / "pixels.npy", mmap_mode="r"), "state": np.arange(4.0)[::-1, None]}
    finals = np.full((4, 1), None)
    finals[1, 0] = {"state": np.float32(-1), "pixels": np.full(6, 99)}
    buffer = ReplayBuffer(4, 1, autoreset="same_step")
    buffer.extend(obs, np.ones((4, 1), int), np.zeros((4, 1, 1)), np.eye(4)[1, :, None], final_obs=finals)
    batch = buffer.sample(50)
    assert (batch.obs["pixels"].dtype, batch.obs["state"].dtype, batch.fields) == (
        torch.uint8,
        torch.float64,
        {},
    )
    found = torch.stack([batch.obs["state"], batch.next_obs["state"], batch.next_obs["pixels"][:, 0]], 1)
    assert found.unique(dim=0).tolist() == [[1, 0, 18], [2, -1, 99], [3, 2, 6]]


def test_only_what_is_stored_must_fit_and_keys_are_plain(backend):
    buffer, key = ReplayBuffer(4, 2, autoreset="same_step"), np.str_("pixels")
    for _ in range(2):
        buffer.add(
            {key: np.uint8([1, 2])}, [0, 0], [0, 0], [1, 0], final_obs={key: [7, -1]}, q=torch.ones(2).half()
        )
    with pytest.raises(ValueError, match=r"q must fit the buffer's torch\.float16"):
        buffer.add({key: [1, 2]}, [0, 0], [0, 0], [0, 0], q=[1e6, 0])
    assert through_a_file(buffer.state_dict())["final_obs"]["pixels"].tolist() == [7, 7]


def test_it_keeps_no_graph_and_no_input(backend):
    buffer, obs = ReplayBuffer(4, 1, autoreset="next_step"), torch.ones(1, 2, requires_grad=True) * 1
    with torch.inference_mode():
        buffer.add(obs, obs[:, 0], [0], [0], state=obs)
    buffer.add(obs, obs[:, 0], [0], [0], state=obs)
    obs.detach().zero_()
    batch = buffer.sample(1)
    buffer.extend(torch.zeros(9, 1, 2), *torch.zeros(3, 9, 1), state=torch.zeros(9, 1, 2))
    for part in batch.obs, batch.next_obs, batch.reward, batch.fields["state"]:
        assert not part.requires_grad
        assert (part == 1).all()


def test_final_observations_are_dropped_with_their_steps(backend):
    buffer = ReplayBuffer(10, 4, autoreset="same_step")
    for t in range(300):
        buffer.add(
            torch.full((4,), t), torch.zeros(4), [False] * 4, [True] * 4, final_obs=torch.full((4,), -t)
        )
    batch = buffer.sample(99)
    assert torch.equal(batch.next_obs, -batch.obs)
    assert len(buffer._ring.finals.places) <= 1.3 * 40


@pytest.mark.parametrize("autoreset", MODES)
def test_slices_serve_the_returns(backend, autoreset):
    """Their n-step returns are those of a buffer of transitions, and GAE's one-step targets their own."""
    slices, single = (
        filled(60, 60, 3, autoreset, gamma=0.9, **options) for options in ({"length": 5}, {"n_step": 3})
    )
    batch, transitions = slices.sample(200), single.sample(5000)
    returns, discounts, steps = n_step_returns(batch.reward, batch.episodes, 3, gamma=0.9)
    order = {action: i for i, action in enumerate(transitions.fields["action"].tolist())}
    real = batch.episodes.valid[0]
    same = [order[action] for action in batch.fields["action"][0][real].tolist()]
    assert_close(
        [part[0][real] for part in (returns, discounts, steps)],
        [part[same] for part in parts_of(transitions)[2:5]],
    )

    values, next_values = batch.obs.sum(-1).float(), batch.next_obs.sum(-1).float()
    ends = {"last_value": next_values[-1], "final_values": None if autoreset == "next_step" else next_values}
    _, targets = gae(batch.reward, values, batch.episodes, gamma=0.9, lam=0, **ends)
    assert_close(targets, (batch.reward + batch.discount * next_values).where(batch.episodes.valid, values))


GOOD = {
    "obs": torch.ones(2, 2).byte(),
    "reward": [1, 2],
    "terminated": [0, 0],
    "truncated": [0, 1],
    "action": [3, 4],
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"obs": torch.ones(2, 3).byte()}, ValueError, r"obs must have shape \[(1, )?2, 2\]"),
        ({"obs": torch.ones(2, 2)}, TypeError, "obs must fit the buffer's torch.uint8"),
        ({"obs": torch.full((2, 2), 256)}, ValueError, "obs must fit the buffer's torch.uint8"),
        ({"obs": {"a": torch.ones(2, 2)}}, TypeError, "obs must be a tensor"),
        ({"obs": (np.ones(2, int), np.ones(2, int))}, TypeError, "name its parts in a dict"),
        ({"reward": [1.0]}, ValueError, "reward must"),
        ({"reward": [1j, 0]}, TypeError, "reward must fit"),
        ({"terminated": [0.99, 0]}, ValueError, "terminated must be true or false"),
        ({"truncated": [0, 0, 0]}, ValueError, "truncated must have shape"),
        ({"action": [0.5, 1]}, TypeError, "action must fit the buffer's torch.int64"),
        ({"logp": [0, 0]}, ValueError, r"fields must be those of the first add, \['action'\]"),
        ({"final_obs": torch.ones(2).byte()}, ValueError, "final_obs must have shape"),
        ({"final_obs": [None, [1, 2, 3]]}, ValueError, "final_obs must have shape"),
        ({"final_obs": [None]}, ValueError, "final_obs must have an entry for each"),
    ],
)
def test_a_failed_add_or_extend_changes_nothing(backend, change, error, message):
    buffer = ReplayBuffer(3, 2, autoreset="same_step")
    for _ in range(4):
        buffer.add(**GOOD, final_obs=GOOD["obs"])
    before, step = buffer.state_dict(), GOOD | change
    with pytest.raises(error, match=message):
        buffer.add(**step)
    with pytest.raises(error, match=message):
        buffer.extend(
            **{
                name: value[None] if torch.is_tensor(value) else value if type(value) is tuple else [value]
                for name, value in step.items()
            }
        )
    assert_same(buffer.state_dict(), before)


def test_a_failed_first_add_fixes_no_shape(backend):
    buffer = ReplayBuffer(3, 1, autoreset="next_step", dim=-1)
    with pytest.raises(ValueError, match=r"dim must be None \(a new axis\) or an axis of a frame of obs"):
        buffer.add([1.0], [0], [0], [0])
    with pytest.raises(ValueError, match=r"index \[1, 0\]. Does the environment reset in the same step"):
        buffer.extend(torch.ones(2, 1, 7), *torch.ones(3, 2, 1))
    with pytest.raises(ValueError, match="final_obs must be None"):
        buffer.add([[1.0]], [0], [0], [0], final_obs=[[1.0]])
    buffer.extend(torch.ones(0, 1, 7), *torch.ones(3, 0, 1))
    buffer.add([[1]], [0], [0], [0], action=[1])
    assert len(buffer) == 1


def test_other_refused_calls_change_nothing(backend):
    buffer = filled(11, alpha=1)
    batch, before, other = buffer.sample(3), buffer.state_dict(), filled(30, alpha=1).state_dict()
    for call, message in [
        (lambda: buffer.update(batch, [5, 5, math.nan]), "errors must be finite"),
        (lambda: buffer.update(batch, torch.ones(3, 2)), r"of shape \[3\] or \[3, 1\]"),
        (lambda: buffer.update(copy.deepcopy(buffer).sample(3), torch.ones(3)), "from this ReplayBuffer"),
        (lambda: buffer.restart([0, 2]), "envs must be from 0 to 1"),
        (lambda: buffer.restart([True]), "envs as a mask"),
        (lambda: buffer.load_state_dict(filled(3, autoreset="next_step").state_dict()), "autoreset"),
        (lambda: buffer.load_state_dict(other | {"obs": other["obs"].int()}), "obs must be torch.int64"),
        (lambda: buffer.load_state_dict(other | {"fields": {}}), "fields"),
        (lambda: buffer.load_state_dict(other | {"final_obs": torch.ones(99, 2).long()}), "final_obs"),
        (lambda: buffer.load_state_dict(other | {"leaves": -other["leaves"]}), "leaves"),
        (lambda: ReplayBuffer(6, 1, autoreset="next_step", frames=4, n_step=3), r"frames \+ n_step = 7"),
        (lambda: ReplayBuffer(9, 1, autoreset="next_step", length=2, n_step=2), "n_step must be 1"),
        (lambda: ReplayBuffer(9, 1, autoreset=None), "autoreset must be one of"),
        (
            lambda: ReplayBuffer(10**6, 1, autoreset="same_step").add(torch.ones(1, 10**7), [0], [0], [0]),
            "GB",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same(buffer.state_dict(), before)


def test_the_portable_path_reads_no_value_on_the_host(bodies_on_meta, monkeypatch):
    monkeypatch.setattr(torch, "Generator", lambda _, make=torch.Generator: make())
    with trajops.use_backend("torch"):
        buffer = ReplayBuffer(6, 3, autoreset="next_step", frames=2, length=2, alpha=1, device="meta")
        for _ in range(8):
            buffer.add(*torch.empty(4, 3, device="meta"), action=[1, 2, 3])
        buffer.restart([1])
        batch = buffer.sample(5)
        buffer.update(batch, batch.weights)
    assert all(part.is_meta for part in (*parts_of(batch)[:-1], batch.episodes.valid))
