import math

import numpy as np
import pytest
import torch

import trajops
from tests.oracles import align as oracle


def bumps(lengths=(30, 24, 27, 30)):
    return [
        torch.exp(-((torch.linspace(0, 1, n) - 0.3 - 0.12 * k) ** 2) * 60)[:, None]
        for k, n in enumerate(lengths)
    ]


def test_it_is_a_minimum_of_the_weighted_sum(backend):
    x, weights = [series.double() for series in bumps((12, 9, 10))], torch.tensor([1.0, 3.0, 0.5])
    centre = trajops.barycenter(x, weights=weights, gamma=0.1, band=5, tol=1e-12).requires_grad_()
    assert centre.shape == (12, 1)
    (gradient,) = torch.autograd.grad(
        (weights * trajops.soft_dtw([centre] * 3, x, gamma=0.1, band=5)).sum(), centre
    )
    assert gradient.abs().max() < 1e-4


@pytest.mark.parametrize("scale", [100, 1e-4])
def test_it_scales_with_the_data(scale):
    plain = trajops.barycenter(bumps(), gamma=0.1)
    scaled = trajops.barycenter([series * scale for series in bumps()], gamma=0.1 * scale**2)
    torch.testing.assert_close(scaled / scale, plain, rtol=0, atol=2e-3)
    assert plain.max() > 1.3 * stretched(bumps()).mean(0).max()


def stretched(every):
    """To the longest, as `[B, N, 1]`."""
    times = np.linspace(0, 1, max(map(len, every)))
    return np.stack([np.interp(times, np.linspace(0, 1, len(x)), x[:, 0]) for x in every])[..., None]


def test_the_default_keeps_peaks_and_has_no_scale():
    x = [(series - series.mean()) / series.std() for series in bumps()]
    centre = trajops.barycenter(x)
    assert centre.max() > 0.95 * min(series.max() for series in x)
    torch.testing.assert_close(trajops.barycenter([100 * series for series in x]) / 100, centre)


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("seed", range(4))
def test_it_starts_from_the_best_of_the_means_and_the_medoid(gamma, seed):
    random = np.random.default_rng(seed)
    x = [random.normal(size=(n, 1)) if seed % 2 else np.eye(n)[n % 3 + 1, :, None] * n for n in (5, 9, 7, 6)]
    weights = random.random(4)

    def objective(centre, gamma):
        return weights @ [oracle.from_series(centre, series, gamma)[0] for series in x]

    medoid = stretched(x)[np.argmin([objective(series, 0) for series in x])]
    unstretched = np.ma.masked_invalid(
        [np.pad(s, ((0, 9 - len(s)), (0, 0)), constant_values=np.nan) for s in x]
    )
    starts = [np.average(stretched(x), 0, weights), medoid]
    starts += [] if gamma else [np.ma.average(unstretched, 0, weights).data]
    expected = min(starts, key=lambda start: objective(start, gamma))
    assert (expected is medoid) != seed % 2
    np.testing.assert_allclose(
        trajops.barycenter(x, weights=weights, gamma=gamma, max_iter=0), expected, atol=1e-12
    )


@pytest.mark.parametrize("count", [20, 300])
def test_shifted_steps_are_not_stuck_near_their_mean(count):
    """A drop and a climb back, at varying times. Their mean is a shallow dish, where DBA gets stuck."""
    times = torch.arange(100) - torch.randint(15, 60, (count, 1))
    x = torch.where(times < 0, 1, (times / 8 - 2).clamp(max=1)) + 0.02 * torch.randn(count, 100)
    centres = torch.stack([trajops.barycenter(x), trajops.barycenter(x, init=x.mean(0))])
    default, from_the_mean = trajops.pairwise_dtw(centres, x).mean(1)
    assert default <= trajops.pairwise_dtw(x).mean(1).min() < from_the_mean


def test_series_of_no_weight_are_not_the_medoid_of_a_sample():
    x, weights = torch.eye(9)[torch.arange(900) % 7 + 1], (torch.arange(900) % 3 == 1).float()
    assert trajops.barycenter(x * (5 - 4 * weights[:, None]), weights=weights, max_iter=0).max() == 1


def test_init_sets_the_length_and_is_left_alone(capsys):
    init = torch.zeros(7, 1)
    with torch.inference_mode():
        assert trajops.barycenter(bumps(), init=init, progress=True).shape == (7, 1)
    assert not init.any()
    assert "iteration" in capsys.readouterr().err


def test_padding_and_constant_data():
    x = torch.tensor([[2, 2, math.nan, math.nan], [2, 2, 2, math.nan]], dtype=torch.float16)[..., None]
    assert torch.equal(trajops.barycenter(x, lengths=[2, 3]), torch.full((3, 1), 2, dtype=torch.float16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": []}, "at least one series"),
        ({"x": torch.tensor([[[0.0]], [[math.inf]]])}, "NaN or inf in series 1"),
        ({"weights": [1, -1, 1, 1]}, "weights must be finite, not negative"),
        ({"weights": [0, 0, 0, 0]}, "not all 0"),
        ({"weights": [1]}, "weights must be 4 numbers"),
        ({"init": torch.zeros(5, 2)}, r"init must be \[time, 1\]"),
        ({"x": torch.zeros(1, 3, 1), "lengths": [4]}, "lengths must be from 1 to 3"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        trajops.barycenter(**{"x": bumps()} | changes)


def test_a_list_of_weights_keeps_its_precision():
    x = torch.tensor([0.0, 1.0], dtype=torch.float64).view(2, 1, 1)
    for weights in [0.9, 0.1], [9e-60, 1e-60]:
        assert trajops.barycenter(x, weights=weights, max_iter=0).item() == pytest.approx(0.1, abs=1e-15)
