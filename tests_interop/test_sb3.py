import gymnasium
import numpy as np
import pytest
import sb3_contrib.ppo_recurrent as original
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from torch.testing import assert_close

from trajops.interop import sb3


def as_dict(env):
    return gymnasium.wrappers.TransformObservation(
        env, lambda obs: {"state": obs}, gymnasium.spaces.Dict(state=env.observation_space)
    )


def as_image(env):
    def draw(obs):
        return np.resize(128 + 25 * obs, (1, 36, 36)).clip(0, 255).astype(np.uint8)

    return gymnasium.wrappers.TransformObservation(
        env, draw, gymnasium.spaces.Box(0, 255, (1, 36, 36), np.uint8)
    )


def trained(policy, wrapper=None, **policy_kwargs):
    """After one update. The short time limit makes some episodes bootstrap."""
    env = make_vec_env("CartPole-v1", 3, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 20})
    options = {"n_steps": 32, "batch_size": 48, "n_epochs": 2, "seed": 0, "policy_kwargs": policy_kwargs}
    return RecurrentPPO(policy, env, device="cpu", **options).learn(96)


@pytest.mark.parametrize(
    ("name", "wrapper", "options"),
    [
        ("MlpLstmPolicy", None, {}),
        ("MlpLstmPolicy", None, {"n_lstm_layers": 2, "lstm_hidden_size": 24}),
        ("MlpLstmPolicy", None, {"shared_lstm": True, "enable_critic_lstm": False, "lstm_hidden_size": 24}),
        ("MultiInputLstmPolicy", as_dict, {"lstm_hidden_size": 24}),
        ("CnnLstmPolicy", as_image, {"lstm_hidden_size": 24}),
    ],
)
def test_one_update_gives_the_same_weights(name, wrapper, options):
    expected = trained(getattr(original, name), wrapper, **options)
    found = trained(getattr(sb3, name), wrapper, **options)
    assert_close(found.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=1e-5)
    moments = [
        model.policy.optimizer.state[model.policy.lstm_actor.weight_hh_l0]["exp_avg"]
        for model in (found, expected)
    ]
    assert (moments[0] - moments[1]).norm() < 1e-3 * moments[1].norm()


@pytest.mark.parametrize(("saver", "loader"), [(sb3, None), (sb3, original), (original, sb3)])
def test_checkpoints_load_either_way(saver, loader, tmp_path):
    model = trained(saver.MlpLstmPolicy, lstm_hidden_size=24)
    model.save(tmp_path / "model.zip")
    swap = {"policy_class": loader.MlpLstmPolicy} if loader else None
    loaded = RecurrentPPO.load(tmp_path / "model.zip", device="cpu", custom_objects=swap)
    assert type(loaded.policy) is (loader or saver).MlpLstmPolicy
    assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)

    observations, states = np.random.default_rng(0).normal(size=(3, 2, 4)), [None, None]
    for obs, starts in zip(observations, [[True, True], [False, False], [False, True]], strict=True):
        results = [
            m.predict(obs, s, np.array(starts), True) for m, s in zip((model, loaded), states, strict=True)
        ]
        assert_close(*results)
        states = [state for _, state in results]


def test_the_lstm_is_stepped_only_if_it_has_hooks():
    model, calls = trained(sb3.MlpLstmPolicy, lstm_hidden_size=24), []
    lstm = model.policy.lstm_actor
    lstm.check_forward_args = lambda *args: calls.append(args)  # Its `forward` begins with this.
    model.learn(96)
    assert not calls
    lstm.register_forward_hook(lambda *_: None)
    model.learn(96)
    assert calls
