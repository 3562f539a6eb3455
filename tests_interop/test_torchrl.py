import copy
import pickle

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import CatFrames as Original
from torchrl.envs import Compose, EnvBase, GymEnv, InitTracker, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs
from torchrl.objectives.value import functional

import trajops
from trajops import gae, vtrace
from trajops.interop.torchrl import CatFrames, episodes_of

pytestmark = pytest.mark.filterwarnings("ignore:The last dimension of the tensordict")
paddings = pytest.mark.parametrize("padding", [{}, {"padding": "constant", "padding_value": -1}], ids=str)
KEYS = {"in_keys": ["observation"], "out_keys": ["stack"]}
BOTH_KEYS = {"in_keys": ["observation", ("next", "observation")], "out_keys": ["stack", ("next", "stack")]}


def cartpoles(transform, kind="serial"):
    bases = {
        "one": lambda: GymEnv("CartPole-v1"),
        "serial": lambda: SerialEnv(3, lambda: GymEnv("CartPole-v1")),
        "autoreset": lambda: GymEnv("CartPole-v1", num_envs=2, native_autoreset=True),
    }
    limit = [] if kind == "autoreset" else [StepCounter(15)]
    env = TransformedEnv(bases[kind](), Compose(*limit, InitTracker(), transform))
    env.set_seed(0)
    torch.manual_seed(0)
    return env


def rollout(env, steps=40):
    data = env.rollout(steps, break_when_any_done=False)
    env.close()
    return data


def assert_same(ours, theirs, keys=BOTH_KEYS["out_keys"]):
    for key in keys:
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0, equal_nan=True)


@paddings
@pytest.mark.parametrize(
    ("kind", "out_key"), [("one", "stack"), ("serial", "stack"), ("autoreset", "observation")]
)
def test_in_an_environment(padding, kind, out_key):
    ours, theirs = (
        rollout(cartpoles(transform(4, -1, ["observation"], [out_key], **padding), kind))
        for transform in (CatFrames, Original)
    )
    assert ours["next", "done"].any()
    assert_same(ours, theirs, [out_key, ("next", out_key)])


class Agents(EnvBase):
    """Three agents, which end apart. A reset of all has one flag, and any other has one for each agent."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(agents=Composite(x=Unbounded((3, 2)), shape=(3,)))
        done = Categorical(2, (3, 1), dtype=torch.bool)
        self.full_done_spec = Composite(agents=Composite(done=done, shape=(3,)))
        self.action_spec = Unbounded(1)

    def _reset(self, tensordict):
        return TensorDict(agents=TensorDict({"x": torch.randn(3, 2)}, [3]))

    def _step(self, tensordict):
        return self._reset(None).set(("agents", "done"), torch.rand(3, 1) < 0.2).set("reward", torch.zeros(1))

    def _set_seed(self, seed):
        torch.manual_seed(seed)


@paddings
def test_agents_that_reset_apart(padding):
    found, key = [], ("agents", "stack")
    for kind in (CatFrames, Original):
        env = TransformedEnv(Agents(), kind(3, -1, [("agents", "x")], [key], **padding))
        env.set_seed(0)
        found.append(torch.cat([env.rollout(20, break_when_any_done=False) for _ in range(2)]))
    assert found[0]["next", "agents", "done"].any()
    assert_same(*found, [key, ("next", *key)])


def test_specs_hold():
    check_env_specs(cartpoles(CatFrames(4, -1, **KEYS)))


@paddings
@pytest.mark.parametrize("time_dim", [0, 1])
def test_offline_gives_what_the_environment_saw(padding, time_dim):
    online = rollout(cartpoles(Original(4, -1, **KEYS, **padding))).transpose(1, time_dim)
    stored = online.exclude(*BOTH_KEYS["out_keys"])
    assert_same(CatFrames(4, -1, **BOTH_KEYS, **padding)(stored), online)


@paddings
@pytest.mark.parametrize(("frame", "dim"), [((2, 5, 5), -3), ((3,), -1)])
@pytest.mark.parametrize("options", [BOTH_KEYS, KEYS | {"future": True, "mask_key": "mask"}])
def test_offline_equals_the_original_on_any_data(padding, frame, dim, options):
    following = {"observation": torch.randn(3, 9, *frame), "done": torch.rand(3, 9, 1) < 0.3}
    data = TensorDict({"observation": torch.randn(3, 9, *frame), "next": following}, [3, 9])
    theirs = Original(3, dim, **options, **padding)(data.clone())
    for given in (data.clone(), lazy_stack(list(data.clone()))):
        assert_same(CatFrames(3, dim, **options, **padding)(given), theirs, options["out_keys"])


def test_next_stacks_of_channels_last_images():
    frames = torch.randn(5, 6, 6, 2)
    data = TensorDict(
        {"observation": frames[:4], ("next", "observation"): frames[1:], ("next", "done"): [0] * 4}, [4]
    )
    expected = torch.stack(
        [torch.cat([frames[max(t - 1, 0)], frames[t], frames[t + 1]], -1) for t in range(4)]
    )
    assert torch.equal(CatFrames(3, -1, **BOTH_KEYS)(data)["next", "stack"], expected)


def test_same_padding_of_a_single_row_repeats_the_whole_frame():
    data = TensorDict({"observation": [[[1, 2], [3, 4]]], ("next", "done"): [[[False], [False]]]}, [1, 2])
    assert CatFrames(2, -1, **KEYS)(data)["stack"].tolist() == [[[1, 2, 1, 2], [1, 2, 3, 4]]]


def test_next_stacks_of_a_nested_key_continue_the_steps_own():
    frames = torch.arange(3.0)[:, None]
    data = TensorDict(
        {("a", "x"): frames[:2], ("next", "a", "x"): frames[1:], ("next", "done"): [[0], [0]]}, [2]
    )
    CatFrames(2, -1, [("a", "x"), ("next", "a", "x")])(data)
    assert data["next", "a", "x"].tolist() == [[0, 1], [1, 2]]


def test_from_a_collector_through_a_replay_buffer():
    samples = []
    for kind in (CatFrames, Original):
        stacking = kind(4, -1, **KEYS)
        env = cartpoles(stacking, "one")
        transform, sampler = stacking.make_rb_transform_and_sampler(16, traj_key=("collector", "traj_ids"))
        buffer = ReplayBuffer(
            storage=LazyTensorStorage(100), sampler=sampler, batch_size=16, transform=transform
        )
        collector = Collector(env, frames_per_batch=50, total_frames=100)
        for batch in collector:
            buffer.extend(batch.set("saved", batch["stack"]))
        collector.shutdown()
        samples.append(buffer.sample())
    assert torch.equal(samples[0]["stack"], samples[0]["saved"])
    assert_same(*samples)


@pytest.mark.parametrize(("saver", "loader"), [(CatFrames, Original), (Original, CatFrames)])
def test_checkpoints_pass_both_ways(saver, loader):
    steps = TensorDict({"observation": torch.randn(4, 2, 3, 5)}, [4, 2, 3])
    saved, loaded = saver(3, -1, **KEYS), loader(3, -1, **KEYS)
    loaded._call(steps[3].clone())
    for step in steps[:3]:
        saved._call(step.clone())
    loaded.load_state_dict(saved.state_dict())
    copies = [loaded, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))]
    expected = torch.cat(list(steps["observation"][1:]), -1)
    for transform in (*copies, saved):
        assert torch.equal(transform._call(steps[3].clone())["stack"], expected)


def test_returns_agree_with_torchrl_on_a_rollout_with_both_kinds_of_end():
    data = rollout(cartpoles(CatFrames(2, -1, **KEYS)), 60)
    reward, done, terminated = (data["next", key] for key in ("reward", "done", "terminated"))
    assert terminated.any()
    assert (done & ~terminated).any()
    critic = torch.nn.Linear(8, 1).requires_grad_(False)
    value, next_value, log_ratio = (
        critic(data["stack"]),
        critic(data["next", "stack"]),
        torch.randn_like(reward),
    )
    ends = {"last_value": next_value[:, -1], "terminated": terminated[..., 0], "final_values": next_value}
    theirs = value, next_value, reward, done, terminated
    torch.testing.assert_close(
        gae(reward, value, episodes_of(data), **ends),
        functional.generalized_advantage_estimate(0.99, 0.95, *theirs),
    )
    torch.testing.assert_close(
        vtrace(reward, value, log_ratio, episodes_of(data), **ends),
        functional.vtrace_advantage_estimate(0.99, log_ratio, 0 * log_ratio, *theirs),
    )


def test_episodes_of():
    data = TensorDict(
        {("next", "done"): torch.tensor([[1, 0, 0, 0]]).T[..., None]}, [4, 1], names=["time", None]
    )
    assert (episodes_of(data).lengths.tolist(), episodes_of(data).first) == ([1, 3], None)
    data["is_init"] = torch.tensor([[1, 1, 0, 1]]).T
    assert (episodes_of(data).lengths.tolist(), episodes_of(data).first.tolist()) == ([1, 2, 1], [True])
    with pytest.raises(ValueError, match=r"'ended'.* one flag a step"):
        episodes_of(data, "ended")
    assert episodes_of(data).terminated is None
    data["next", "truncated"] = torch.zeros(4, 1, 1)
    assert episodes_of(data).terminated.flatten().tolist() == [True, False, False, False]


def test_a_time_limit_in_episodes_of_is_never_taken_for_a_terminal_step():
    rollout = GymEnv("Pendulum-v1").rollout(205, break_when_any_done=False)
    episodes, rewards, values = episodes_of(rollout), rollout["next", "reward"], torch.full((205, 1), -580.0)
    with pytest.raises(ValueError, match="final_values must be given"):
        trajops.gae(rewards, values, episodes, last_value=0)
    _, returns = trajops.gae(rewards, values, episodes, last_value=0, final_values=values)
    torch.testing.assert_close(returns[199], rewards[199] - 0.99 * 580)


@pytest.mark.parametrize("name", ["GRU", "LSTM", "GRUCell", "LSTMCell"])
def test_its_own_recurrent_modules_run_through_unroll_cell(name):
    from torchrl import modules

    stock, is_lstm = getattr(torch.nn, name)(3, 5), "LSTM" in name
    theirs = getattr(modules, name)(3, 5, **({} if "Cell" in name else {"batch_first": True}))
    theirs.load_state_dict(stock.state_dict())

    def cell(x, state):
        if "Cell" in name:
            state = theirs(x, state)
            return state[0] if is_lstm else state, state
        output, state = theirs(x[:, None], tuple(part[None] for part in state) if is_lstm else state[None])
        return output[:, 0], tuple(part[0] for part in state) if is_lstm else state[0]

    x, episodes = torch.randn(4, 9, 3), trajops.Episodes.from_dones(torch.rand(4, 9) < 0.3, time_dim=1)
    with pytest.raises(TypeError, match="unroll_cell"):
        trajops.unroll(theirs, x, episodes)
    initial = (torch.zeros(1, 5),) * 2 if is_lstm else torch.zeros(1, 5)
    found, expected = (
        trajops.unroll_cell(cell, x, episodes, initial=initial)[0],
        trajops.unroll(stock, x, episodes)[0],
    )
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(y.sum(), [*m.parameters()]) for y, m in ((found, theirs), (expected, stock))
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
