"""What the alignments are asked."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import trajops
from trajops.check._inputs import Case, Inputs


def _series(given: Inputs, hard: bool, wide: bool = False) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Whole numbers for hard DTW, so that rounding cannot break a tie. Wide frames have their own kernel."""
    batch = given.size(1, 19, 8 if wide else 24)  # The reference of many wide frames takes a minute.
    channels = given.size(2, 150, 150) if wide else given.size(2, 5, 19)
    series, lengths = [], {}
    for name, longest in (("x_lengths", given.size(5, 90, 400)), ("y_lengths", given.size(4, 75, 333))):
        frames = given.floats(batch, longest, channels)
        series.append(((4 * frames).round() if hard else frames).requires_grad_())
        lengths[name] = longest - given.integers(longest, batch) * torch.arange(batch).bool().to(given.device)
    return series[0], series[1], lengths


def _values(function: Callable[..., Tensor], settings: list[dict[str, Any]], given: Inputs) -> list[Tensor]:
    x, y, lengths = _series(given, hard=function is trajops.dtw, wide=function is trajops.soft_dtw_divergence)
    results = []
    for options in settings:
        results += given.with_gradients([function(x, y, **lengths, **options)], x, y)
        results.append(function(x.detach(), y.detach(), **lengths, **options))
    return results


def _from_cost(given: Inputs) -> list[Tensor]:
    x, y, lengths = _series(given, hard=False)
    shape = len(x), x.shape[1], y.shape[1]
    costs = given.floats(*shape).masked_fill(given.flags(30, *shape), math.inf).requires_grad_()
    return given.with_gradients([trajops.soft_dtw_from_cost(costs, gamma=0.5, **lengths)], costs)


def _soft_alignment(given: Inputs) -> list[Tensor]:
    x, y, lengths = _series(given, hard=False)
    return given.with_gradients([trajops.soft_alignment(x, y, gamma=5, band=70, **lengths)], x, y)


def _dtw_path(given: Inputs) -> list[Tensor]:
    x, y, lengths = _series(given, hard=True)
    return trajops.dtw_path(x, y, **lengths)


def _whole_costs(given: Inputs) -> Tensor:
    rows = given.size(3, 40, 150)
    return (4 * given.floats(given.size(1, 5, 19), rows, rows + given.size(2, 130, 400))).round()


def _dtw_from_cost(given: Inputs) -> list[Tensor]:
    costs = _whole_costs(given).requires_grad_()
    return given.with_gradients([trajops.dtw_from_cost(costs, **options) for options in [{}, *_STEPS]], costs)


def _dtw_path_from_cost(given: Inputs) -> list[Tensor]:
    costs = _whole_costs(given)
    settings = [{}, *_STEPS, {"steps": "monotonic", "open_begin": True, "open_end": True}]
    return [path for options in settings for path in trajops.dtw_path_from_cost(costs, **options)]


def _monotonic_alignment(given: Inputs) -> list[Tensor]:
    batch, rows, spare = given.size(2, 5, 7), given.size(3, 40, 600), given.size(2, 130, 130)
    scores, n = (4 * given.floats(batch, rows, rows + spare)).round(), rows - given.integers(rows, batch)
    return [
        trajops.monotonic_alignment(scores),
        trajops.monotonic_alignment(scores, x_lengths=n, y_lengths=n + given.integers(spare, batch)),
    ]


def _warp(given: Inputs) -> list[Tensor]:
    x, y, lengths = _series(given, hard=True)
    options: dict[str, Any] = {"x_lengths": lengths["x_lengths"], "onto_lengths": lengths["y_lengths"]}
    return given.with_gradients([trajops.warp(x, y, gamma=gamma, **options) for gamma in (0, 50)], x)


def _walks(given: Inputs, *shape: int) -> Tensor:
    return given.floats(*shape, 2).round().cumsum(-2)


def _nearest_dtw(given: Inputs) -> list[Tensor]:
    x, y = (
        _walks(given, count, given.size(3, 20, 40))
        for count in (given.size(1, 3, 3), given.size(3, 400, 1500))
    )
    return list(trajops.nearest_dtw(x, y, k=2, band=3))


def _dtw_search(given: Inputs) -> list[Tensor]:
    count = given.size(1, 2, 2)
    query, stream = _walks(given, count, given.size(3, 20, 20)), _walks(given, given.size(5, 5000, 20_000))
    # One match runs along a plateau, too far for the thread or the program that ends it to guess its start.
    long_query = _walks(given, count, given.size(3, 20, 150))
    first, last = long_query[0].tensor_split(2)
    plateau = torch.cat([first, first[-1].expand(given.size(130, 2000, 2000), -1), last])
    return [
        *trajops.dtw_search(long_query, torch.cat([stream, plateau]), k=3),
        *trajops.dtw_search(query, stream, k=2, penalty=0.5),
        *trajops.dtw_search(query, stream, k=3, fixed_length=True, band=3),
    ]


def _dtw_kmeans(given: Inputs) -> list[Tensor]:
    x = given.floats(given.size(2, 12, 12), given.size(3, 40, 150), 2)
    return list(trajops.dtw_kmeans(x, 2, init=x[:2], max_iter=1))


def _pairwise_dtw(given: Inputs) -> list[Tensor]:
    x = given.floats(given.size(2, 20, 60), given.size(3, 30, 70), 2)  # More pairs than a GPU runs at once.
    return [trajops.pairwise_dtw(x), trajops.pairwise_dtw(x, x[:5].flip(1), gamma=1, divergence=True)]


def _barycenter(given: Inputs) -> list[Tensor]:
    x = given.floats(given.size(2, 5, 5), given.size(3, 40, 150), 2)
    return [trajops.barycenter(x, max_iter=2), trajops.barycenter(x, gamma=1, max_iter=1)]


_STEPS: list[dict[str, Any]] = [
    {"penalty": 0.5, "open_begin": True, "open_end": True},
    {"steps": "symmetric2", "penalty": 0.5, "band": 20},
    {"steps": "asymmetric", "open_begin": True, "open_end": True},
    {"steps": "monotonic", "penalty": 0.5},
]
_SOFT: list[dict[str, Any]] = [
    {"gamma": 0.5},
    {"gamma": 2, "cost": "euclidean", "band": 20},
    {"cost": "manhattan"},
    {"cost": "cosine", "band": 70},
]

CASES: dict[str, Case] = {
    "soft_dtw": partial(_values, trajops.soft_dtw, _SOFT + _STEPS),
    "soft_dtw_divergence": partial(_values, trajops.soft_dtw_divergence, [{"gamma": 20}]),
    "soft_dtw_from_cost": _from_cost,
    "soft_alignment": _soft_alignment,
    "dtw": partial(_values, trajops.dtw, [{}, {"cost": "manhattan", "band": 20}]),
    "dtw_path": _dtw_path,
    "dtw_from_cost": _dtw_from_cost,
    "dtw_path_from_cost": _dtw_path_from_cost,
    "monotonic_alignment": _monotonic_alignment,
    "warp": _warp,
    "pairwise_dtw": _pairwise_dtw,
    "nearest_dtw": _nearest_dtw,
    "dtw_search": _dtw_search,
    "dtw_kmeans": _dtw_kmeans,
    "barycenter": _barycenter,
}
