import pytest

pytest.importorskip("gymnasium")
from examples import prioritised_dqn as example


@pytest.mark.slow
def test_a_short_run_raises_the_return():
    assert example.train(max_steps=1200, target_return=35) >= 35  # A random policy gets 22.
