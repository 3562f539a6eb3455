import pytest
from torch.nn.functional import mse_loss

from examples import average_series, nearest_neighbour, shape_and_time_forecast


@pytest.mark.parametrize(
    ("name", "band", "published"),
    [("gunpoint", None, 0.0933), ("gunpoint", 0, 0.0867), ("japanese_vowels", None, 0.0514)],
)
def test_nearest_neighbour_error_rates(data, name, band, published):
    assert round(nearest_neighbour.error_rate(data / "series" / f"{name}.npz", band), 4) == published


def test_the_barycenter_of_gunpoint(data):
    distances = average_series.mean_distances(data / "series" / "gunpoint.npz")
    assert distances["plain mean"] == pytest.approx(2.451, abs=5e-4)
    assert distances["barycenter"] <= 0.83


@pytest.mark.slow
def test_the_shape_and_time_loss_gives_sharper_forecasts():
    plain, sharp = (
        shape_and_time_forecast.train(loss, 200) for loss in (mse_loss, shape_and_time_forecast.dilate)
    )
    assert sharp["DTW"] < 0.8 * plain["DTW"]
