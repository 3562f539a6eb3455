"""Sets of series as people hold them: integers, tables, NaN as padding, and very unequal lengths."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trajops
from tests.oracles import align as oracle
from trajops.align import pairwise, sets

AS_PADDING = {
    "nearest_dtw": lambda x, **options: trajops.nearest_dtw(x, x, k=3, **options),
    "barycenter": partial(trajops.barycenter, max_iter=2),
    "soft barycenter": partial(trajops.barycenter, gamma=1, max_iter=2),
    "dtw_kmeans": partial(trajops.dtw_kmeans, k=3, max_iter=2),
    "soft dtw_kmeans": partial(trajops.dtw_kmeans, k=2, gamma=1, max_iter=1),
}
FUNCTIONS = AS_PADDING | {
    "pairwise_dtw": trajops.pairwise_dtw,
    "divergences": partial(trajops.pairwise_dtw, gamma=1, divergence=True),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
nan_is_padding = pytest.mark.parametrize("function", AS_PADDING.values(), ids=AS_PADDING)
RAGGED = {
    "list": list,
    "packed": partial(pack_sequence, enforce_sorted=False),
    "jagged": partial(torch.nested.as_nested_tensor, layout=torch.jagged),
}


def uneven(lengths=(3, 40, 1, 2, 9, 3, 2, 1, 3, 33, 2, 3, 1, 2)):
    return [torch.randn(n, 2, dtype=torch.float64) for n in lengths]


@pytest.fixture
def split(monkeypatch):
    """From its call on, even a small set is held in groups, and aligned a few series at a time."""

    def start():
        monkeypatch.setattr(sets, "_FEW_FRAMES", 0)
        monkeypatch.setattr(sets, "_CHUNK_ELEMENTS", 800)
        assert len(sets.as_set("x", uneven(), "lengths", None).groups) == 4

    return start


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_count_as_floats_that_hold_them(name):
    top = min(np.iinfo(name).max, 2**40)
    x, y = np.array([[[top], [top - 1]]], name), np.array([[[top - 3]]], name)
    for form in np.asarray, torch.from_numpy, lambda batch: [batch[0, :, 0]]:
        found = trajops.dtw(form(x), form(y))
        assert (found.item(), found.dtype) == (13, torch.float32 if x.itemsize <= 2 else torch.float64)


@every_function
def test_one_channel_needs_no_axis(function):
    x = np.random.default_rng(0).integers(-99, 99, (6, 7))
    expected = function(torch.tensor(x).double()[..., None])
    for form in x, torch.tensor(x), list(x), x.tolist(), x.astype(object), x.astype(">f8"):
        assert_close(function(form), expected)
    with pytest.raises(ValueError, match=r"x is ambiguous as .* \[6, 1\]: pass x\[None\] for one series"):
        function(x[:, :1])


@every_function
def test_data_frames(function):
    pandas = pytest.importorskip("pandas")
    x = np.random.default_rng(0).integers(-99, 99, (6, 7))
    table = pandas.DataFrame(x)
    for form in table, table.astype("Int64"), pandas.Series(list(x)), [row for _, row in table.iterrows()]:
        assert_close(function(form), function(x))
    with pytest.raises(TypeError, match=r"^x must"):
        function(table.assign(label="1"))


def test_data_frames_as_a_stream_and_beside_the_functions_of_pairs():
    table = pytest.importorskip("pandas").DataFrame({"a": [5, 1, 2, 7], "b": [0.5] * 4})
    assert [part.item() for part in trajops.dtw_search([table[1:3]], table)] == [0, 1, 3]
    assert [part.item() for part in trajops.dtw_search(table.a[1:3], table.a)] == [0, 1, 3]
    with pytest.raises(ValueError, match=r"x must be \[batch, time, channels\]"):
        trajops.dtw(table, table)


@nan_is_padding
def test_trailing_nan_is_padding(function, split):
    x = uneven()
    padded = torch.nn.functional.pad(pad_sequence(x, True, math.nan), (0, 0, 0, 5), value=math.nan)
    expected = function(x, band=0.1)
    assert_close(function(padded, band=0.1), expected)
    split()
    assert_close(function(padded, band=0.1), expected)
    assert_close(
        function([series[: len(own) + 2] for series, own in zip(padded, x, strict=True)], band=0.1), expected
    )


@nan_is_padding
@pytest.mark.parametrize(("where", "time"), [((4, 0), 4), ((8, 1), 8), (slice(None), 0)])
def test_any_other_nan_is_refused_and_its_series_named(function, where, time, split):
    x = uneven()
    x[4][where] = math.nan
    split()
    for form in x, pad_sequence(x, True, math.nan):
        with pytest.raises(ValueError, match=f"^[xy] may hold NaN only as padding .* in series 4 at {time}$"):
            function(form)


def test_nan_within_given_lengths_is_padding_too_and_gets_no_gradient():
    x = torch.tensor([[1, 2, math.nan, 9], [3, 1, 1, math.nan]], requires_grad=True)
    values, _ = trajops.nearest_dtw(x, torch.zeros(1, 2), x_lengths=[3, 1])
    assert values.tolist() == [[5], [18]]
    assert torch.autograd.grad(values.sum(), x)[0].tolist() == [[2, 4, 0, 0], [12, 0, 0, 0]]
    assert trajops.pairwise_dtw(x, x_lengths=[3, 1])[0].isnan().all()


def test_compiled_neighbours_read_nan_as_eager_ones_do():
    compiled = torch.compile(trajops.nearest_dtw, fullgraph=True, backend="aot_eager")
    y = torch.tensor([[3, 3, 3], [1, math.nan, math.nan]])
    assert [part.item() for part in compiled(torch.zeros(1, 2), y)] == [2, 1]
    with pytest.raises(ValueError, match="in series 1 at 0"):
        compiled(torch.zeros(1, 2), y.flip(1))


def test_japanese_vowels_padded_with_nan(data):
    with np.load(data / "series" / "japanese_vowels.npz") as file:
        test, train = (
            np.where((np.arange(x.shape[1]) < lengths[:, None])[..., None], x, np.nan)
            for x, lengths in ((file[f"{part}_x"], file[f"{part}_lengths"]) for part in ("test", "train"))
        )
        predicted = file["train_labels"][trajops.nearest_dtw(test, train)[1][:, 0]]
        assert round((predicted != file["test_labels"]).mean(), 4) == 0.0514


@every_function
def test_a_band_may_be_a_fraction_of_the_longest_series(function):
    x = uneven([100, 90, 99, 70])
    assert 0.29 * 100 < 29
    for fraction, frames in (0.0, 0), (0.029, 2), (np.float32(0.03125), 3):
        assert_close(function(x, band=fraction), function(x, band=frames), rtol=0, atol=0)
    assert sets.band_in_frames(0.29, lambda: 100) == 29
    for wrong in 1.0, -0.1, math.nan:
        with pytest.raises(ValueError, match=r"band must be .* None for no band, or 1 for one frame"):
            function(x, band=wrong)


def test_the_longest_series_may_be_on_either_side():
    short, long = torch.randn(4, 20, 1), torch.randn(3, 30, 1)
    for call in (
        partial(trajops.pairwise_dtw, short, long, y_lengths=[20, 25, 9]),
        partial(trajops.nearest_dtw, long, short, k=4, x_lengths=[20, 25, 9]),
        partial(trajops.barycenter, short, init=long[0, :25]),
        partial(trajops.dtw_kmeans, short, 3, init=long[:, :25]),
    ):
        assert_close(call(band=0.08), call(band=2), rtol=0, atol=0)


@every_function
@pytest.mark.parametrize("form", RAGGED.values(), ids=RAGGED)
def test_groups_change_no_result(function, form, split):
    x = uneven()
    expected = function(x)
    split()
    assert_close(function(form(x)), expected)


def test_a_group_of_no_weight_does_not_move_the_barycenter(backend, split):
    x, init = uneven(), torch.zeros(4, 2)
    split()
    found = trajops.barycenter(x, weights=[len(series) < 9 for series in x], init=init)
    assert_close(found, trajops.barycenter([series for series in x if len(series) < 9], init=init))


@pytest.mark.parametrize("cost", ["sqeuclidean", lambda x, y: (x[:, :, None] - y[:, None]).square().sum(3)])
def test_pairs_across_groups_and_their_gradients(cost, backend, split, capsys):
    x = [series.round().requires_grad_() for series in uneven()]  # Whole numbers tie.
    cells = [[oracle.from_series(a.detach(), b.detach(), 0)[0] for b in x] for a in x]
    expected, upstream = torch.tensor(cells), torch.randn(14, 14, dtype=torch.float64)

    def results():
        every = trajops.pairwise_dtw(x, cost=cost, progress=True)
        nearest = trajops.nearest_dtw(x, x, k=9, cost=cost, progress=True)
        assert_close((every, nearest), (expected, [part[:, :9] for part in expected.sort(stable=True)]))
        assert "196/196" in capsys.readouterr().err
        return torch.autograd.grad((upstream * every).sum() + (upstream[:, :9] * nearest[0]).sum(), x)

    whole = results()
    split()
    assert_close(results(), whole)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if type(result) is torch.Tensor:
            self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize(
    "name", ["nearest_dtw", "barycenter", "soft barycenter", "dtw_kmeans", "pairwise_dtw"]
)
def test_one_long_series_pads_no_other(name, monkeypatch):
    pytest.importorskip("numba")
    for module in sets, pairwise:
        monkeypatch.setattr(module, "_CHUNK_ELEMENTS", 20_000)
    x = [torch.randn(n) for n in [3] * 99 + [1000]]
    with LargestTensor() as largest:
        FUNCTIONS[name](x)
    assert 1000 <= largest.size < 30_000
