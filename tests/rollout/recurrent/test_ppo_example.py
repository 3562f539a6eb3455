import pytest
import torch
from torch.testing import assert_close

gymnasium = pytest.importorskip("gymnasium")
from examples import recurrent_ppo as example  # noqa: E402


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["gru", "mingru", "attention"])
def test_a_few_updates_raise_the_return(memory):
    _, mean = example.train(memory, max_updates=6)
    assert mean > 35  # A random policy gets 22.


@pytest.mark.slow
def test_the_step_loop_trains_the_same_agent():
    agents = [example.train(memory, num_envs=4, steps=32, max_updates=1)[0] for memory in ("gru", "loop")]
    assert_close(*(agent.state_dict() for agent in agents), rtol=0, atol=1e-4)


@pytest.mark.parametrize("memory", example.MEMORIES)
def test_windows_replay_as_they_were_collected_and_reset_after_the_extra_step(memory):
    agent, envs = example.Agent(memory), gymnasium.make_vec("CartPole-v1", 4, max_episode_steps=12)
    windows = example.rollouts(agent, envs, 20, 0, scores := [])
    for _ in range(3):
        episodes, state, observations, actions, log_probs, _, _ = next(windows)
        real = episodes.valid
        assert_close(agent(observations, episodes, state)[0].log_prob(actions), log_probs)
        assert not real.all()
        assert torch.equal(episodes.starts[1:], ~real[:-1])
        assert observations[episodes.starts].abs().max() <= 0.05  # As CartPole resets.
        # Nothing of an earlier episode reaches a start.
        alone = example.Episodes.from_starts(torch.ones_like(real), time_dim=0)
        values = [agent(observations, given, state)[1][episodes.starts] for given in (episodes, alone)]
        assert_close(*values)
    assert 8 <= min(scores) <= max(scores) == 12
