import math

import pytest

from examples import adaptive_starts as example


def test_only_a_policy_that_knows_the_current_has_mastered_the_clips():
    def knowing(inputs):
        return inputs[:, 1:] - example.current(inputs[:, :1])

    library = example.make_library()
    assert example.has_mastered(knowing, library)
    assert not example.has_mastered(lambda inputs: inputs[:, 1:], library)


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "steps"), [(1e9, example.TEST_EVERY), (0, math.inf)])
def test_it_reports_the_steps_of_both_kinds_of_start(monkeypatch, capsys, tolerance, steps):
    monkeypatch.setattr(example, "FAILS_BEYOND", tolerance)
    assert example.main(seeds=1, limit=30) == {"adaptive": [steps], "uniform": [steps]}
    assert f"uniform: median {steps}" in capsys.readouterr().out
