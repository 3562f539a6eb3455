import pytest
import torch

pytest.importorskip("gymnasium")
from examples import prioritised_dqn as example


@pytest.mark.slow
def test_a_short_run_raises_the_return():
    assert example.train(max_steps=1200, target_return=35) >= 35  # A random policy gets 22.


def test_targets_from_a_ring_that_has_wrapped():
    """Frames count the steps of an episode. Odd episodes end at a time limit, and even ones for good."""
    replay, length = example.Replay(capacity=17, num_envs=1), 5
    for episode in range(9):
        for t in range(length + 1):
            done, frame = torch.tensor([t == length - 1]), torch.tensor([[episode, t]])
            replay.add(
                torch.tensor([t == length]), frame, t % 2, float(t < length), done & (episode % 2 == 0), done
            )
    _, drawn = replay.sample(200, beta=0.4)
    seen = set()
    for stack, action, total, discount, later, real in zip(*drawn, strict=True):
        episode, t = map(int, stack[-2:])
        seen.add((episode % 2, t))
        assert real == (t < length)
        if real:
            steps = min(3, length - t)
            assert action == t % 2
            for found, last in (stack, t), (later, t + steps):
                assert found.view(4, 2).tolist() == [[episode, max(last - back, 0)] for back in (3, 2, 1, 0)]
            assert float(total) == pytest.approx(sum(0.99**k for k in range(steps)))
            assert float(discount) == pytest.approx(
                0 if t + steps == length and episode % 2 == 0 else 0.99**steps
            )
    assert {(0, 4), (1, 4), (1, 0), (1, 5)} <= seen
