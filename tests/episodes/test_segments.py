"""Windows, reductions, attention masks and statistics."""

import io
import itertools
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from torch.testing import assert_close

from tests.episodes.strategies import Boundaries, boundaries
from tests.oracles.episodes import rows_of, segments_of
from trajops import Episodes, EpisodeStats, gae, stack_frames

HOWS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


def reduced(x, truth, how):
    segments = segments_of(truth.dones, truth.time_dim)
    return torch.stack([HOWS[how](torch.stack([x[step] for step in steps])) for steps in segments])


def assert_describes(episodes, truth):
    assert (episodes.shape, episodes.time_dim) == (truth.dones.shape, truth.time_dim)
    edges = truth.cuts.select(truth.time_dim, 0), truth.cuts.select(truth.time_dim, -1)
    assert_close(
        (episodes.starts, episodes.dones, episodes.first, episodes.last), (truth.starts, truth.dones, *edges)
    )


@given(boundaries(), st.data())
def test_a_window_of_some_rows(truth, data):
    begin = data.draw(st.integers(0, truth.steps))
    end = data.draw(st.integers(begin, truth.steps))
    index, has_tensor = [], False
    for size in truth.dones.shape:
        picks = [slice(None), slice(1, None), slice(None, None, 2), size - 1, -size, torch.tensor(0)]
        if not has_tensor:
            picks += [torch.randint(-size, size, (3,)), torch.randint(size, (2, 1)), torch.rand(size) < 0.5]
        index.append(picks[data.draw(st.integers(0, len(picks) - 1))])
        has_tensor |= isinstance(index[-1], torch.Tensor)
    index[truth.time_dim] = slice(begin, end)
    episodes = truth.episodes[tuple(index)]

    index[truth.time_dim] = slice(begin, end + 1)
    assert_describes(episodes, Boundaries(truth.cuts[tuple(index)], episodes.time_dim, True))


def test_an_unknown_edge_stays_unknown_until_a_window_cuts_it_off():
    ids = Episodes.from_ids([7, 7, 3, 7], time_dim=0)

    def edges(episodes):
        return [None if edge is None else bool(edge) for edge in (episodes.first, episodes.last)]

    assert edges(ids) == edges(ids[:]) == edges(ids[:0]) == edges(ids[...].to("meta")) == [None, None]
    assert (edges(ids[:2]), edges(ids[1:]), edges(ids[-2:-1])) == ([None, True], [False, None], [True, True])
    assert edges(Episodes.from_dones([0, 1, 0], time_dim=0)[:2]) == [None, True]
    with pytest.raises(ValueError, match="`first`"):
        stack_frames(torch.ones(4), ids, 2, history=torch.ones(2))
    with pytest.raises(ValueError, match="`last`"):
        gae(torch.ones(4), torch.ones(4), ids, last_value=0)
    with pytest.raises(ValueError, match="`last`"):
        EpisodeStats().update(torch.ones(4), ids)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (0, "slice of step 1"),
        (slice(None, None, 2), "slice of step 1"),
        (torch.arange(2), "slice of step 1"),
        ((..., 4), "size 4, got 4"),
        ((..., [0, -5]), "size 4, got -5"),
        ((..., [0], [1]), "at most one index tensor"),
        ((..., None), "got None"),
        ((..., [0.5]), "integers"),
        ((..., [True]), "mask"),
        ((..., torch.ones(4, dtype=torch.uint8)), "wider"),
        ((slice(None),) * 4, "fit"),
    ],
)
def test_a_wrong_index(index, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Episodes.from_dones(torch.zeros(2, 3, 4), time_dim=0)[index]


@given(boundaries())
def test_from_ids(truth):
    axis = truth.time_dim
    ids = truth.starts.cumsum(axis) % 2
    edges = {"first": truth.cuts.select(axis, 0), "last": truth.cuts.select(axis, -1)}
    assert_describes(Episodes.from_ids(ids, time_dim=axis, **edges), truth)


def test_the_same_id_may_come_back(backend):
    episodes = Episodes.from_ids([7, 7, 3, 7], time_dim=0)
    assert episodes.reduce(torch.tensor([-3, -1, -2, -5]), "max").tolist() == [-1, -2, -5]
    assert episodes.complete.tolist() == [False, True, False]


@pytest.mark.contract
@given(boundaries(), st.sampled_from([(), (1,), (2, 3)]), st.sampled_from(list(HOWS)))
def test_reduce_and_its_gradient(backend, truth, features, how):
    x = torch.randint(-1, 2, (*truth.dones.shape, *features)).double().requires_grad_()  # With many ties.
    expected = reduced(x, truth, how)
    assert_close(truth.episodes.reduce(x.detach(), how), expected)
    assert_close(truth.episodes.reduce(x.detach().float(), how), expected.float())
    weights = torch.randn_like(expected)
    found = truth.episodes.reduce(x, how)
    assert_close(*(torch.autograd.grad(result, x, weights) for result in (found, expected)))


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64], ids=str
)
def test_reduce_in_other_dtypes(backend, how, dtype):
    truth = Boundaries(torch.rand(30, 2) < 0.2, 0, True)
    x = (torch.randint(200, (29, 2)) + (2**55 if dtype == torch.int64 else -20)).clamp(min=0).to(dtype)
    if dtype.is_complex and how in ("max", "min"):
        with pytest.raises(TypeError, match="real"):
            truth.episodes.reduce(x, how)
    else:
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        expected = reduced(x.float() if how == "mean" and is_integer else x, truth, how)
        assert_close(truth.episodes.reduce(x, how), expected)


@pytest.mark.contract
@pytest.mark.parametrize("time_dim", [0, 1])
def test_reduce_over_many_rows_and_threads(threads, time_dim):
    threads(3)
    x, episodes = torch.randn(130, 1100), Episodes.from_dones(torch.rand(130, 1100) < 0.05, time_dim=time_dim)
    assert_close(episodes.reduce(x, "sum"), episodes.pad(x.double()).sum(1).float())
    assert_close(episodes.reduce(x, "min"), episodes.pad(x, math.inf).amin(1))


def test_a_long_sum_keeps_its_digits(backend):
    total = Episodes.from_lengths([10**6]).reduce(torch.full((10**6,), 0.1), "sum")
    assert_close(total, torch.tensor([1e5]))


@pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])
def test_a_nan_stays_in_its_segment(backend, how):
    x = torch.tensor([1, 2, 3, math.nan, 4, 5], requires_grad=True)
    episodes = Episodes.from_lengths([2, 3, 1])
    assert episodes.reduce(x.detach(), how).isnan().tolist() == [False, True, False]
    assert torch.autograd.grad(episodes.reduce(x, how).square().sum(), x)[0][[0, 1, 5]].isfinite().all()


def test_empty_segments_and_batches(backend):
    episodes = Episodes.from_lengths([0, 2, 0])
    assert episodes.reduce(torch.ones(2, 1), "sum").tolist() == [[0], [2], [0]]
    assert episodes.complete.all()
    with pytest.raises(ValueError, match="segment 0 is empty"):
        episodes.reduce(torch.ones(2), "last")
    assert [part.tolist() for part in EpisodeStats().update(torch.ones(2), episodes)] == [[0, 2, 0]] * 2 + [
        [0] * 3
    ]
    for shape in (0, 3), (3, 0):
        empty = Episodes.from_ids(torch.zeros(shape), time_dim=0, last=True)
        assert all(empty.reduce(torch.ones(*shape, 2), how).shape == (0, 2) for how in HOWS)
        assert empty.attention_mask().shape == (shape[1], shape[0], shape[0])
        assert not any(map(len, EpisodeStats().update(torch.ones(shape), empty)))


@given(boundaries())
def test_complete(backend, truth):
    segments = segments_of(truth.dones, truth.time_dim)
    expected = [bool(truth.starts[steps[0]] & truth.dones[steps[-1]]) for steps in segments]
    assert truth.episodes.complete.tolist() == expected


@given(boundaries())
def test_unnest(truth):
    x = torch.randn(*truth.dones.shape, 2, requires_grad=True)
    found = truth.episodes.unnest(truth.episodes.nested(x) * 2)
    assert_close((found, *torch.autograd.grad(found.sum(), x)), (2 * x, torch.full_like(x, 2)))


def test_unnest_refuses_other_sequences():
    episodes, x = Episodes.from_lengths([2, 1]), torch.randn(3, 2, 4)
    with pytest.raises(ValueError, match=r"lengths \[2, 1\], got lengths \[1, 2\]"):
        episodes.unnest(Episodes.from_lengths([1, 2]).nested(x))
    with pytest.raises(ValueError, match="ragged axis second"):
        episodes.unnest(episodes.nested(x).transpose(1, 2))
    with pytest.raises(TypeError, match="jagged"):
        episodes.unnest(x)
    gaps = torch.nested.nested_tensor_from_jagged(x[:, 0], torch.tensor([0, 2, 3]), torch.tensor([1, 1]))
    assert_close(Episodes.from_lengths([1, 1]).unnest(gaps), x[::2, 0])


@given(boundaries(), st.sampled_from([None, 1, 3]))
def test_attention_masks(truth, window):
    rows = [steps for _, steps in rows_of(truth.dones.shape, truth.time_dim)]
    expected = torch.zeros(len(rows), truth.steps, truth.steps, dtype=torch.bool)
    for row, steps in enumerate(rows):
        for t in range(truth.steps):
            for s in range(t + 1):
                apart = any(truth.dones[step] for step in steps[s:t])
                expected[row, t, s] = not apart and t - s < (window or math.inf)
    assert_close(truth.episodes.attention_mask(window), expected)
    flex = create_mask(truth.episodes.mask_mod(window), len(rows), 1, truth.steps, truth.steps, "cpu")
    assert_close(flex[:, 0], expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_both_masks_in_their_attention():
    episodes, x = Episodes.from_dones(torch.rand(150, 2) < 0.05, time_dim=0), torch.randn(2, 3, 150, 16)
    blocks = create_block_mask(episodes.mask_mod(9), 2, None, 150, 150, "cpu")
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, episodes.attention_mask(9)[:, None])
    assert_close(flex_attention(x, x, x, block_mask=blocks), expected)


@given(boundaries(), st.sampled_from([(), (2,)]), st.data())
def test_statistics_over_windows_cut_anywhere(backend, truth, features, data):
    axis = truth.time_dim
    rewards = torch.randn(*truth.dones.shape, *features)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, truth.steps), max_size=3))), truth.steps]
    stats = EpisodeStats()
    for begin, end in itertools.pairwise(cuts):
        returns, lengths, rows = stats.update(
            rewards.narrow(axis, begin, end - begin), truth.window(begin, end).episodes
        )
        ended = [
            steps
            for steps in segments_of(truth.dones, axis)
            if truth.starts[steps[0]] and truth.dones[steps[-1]] and begin <= steps[-1][axis] < end
        ]
        numbers = {
            step: row for row, (_, steps) in enumerate(rows_of(truth.dones.shape, axis)) for step in steps
        }
        assert (lengths.tolist(), rows.tolist()) == (
            [*map(len, ended)],
            [numbers[steps[0]] for steps in ended],
        )
        assert_close(list(returns), [sum(rewards[step] for step in steps) for steps in ended])

        file = io.BytesIO()
        torch.save(stats.state_dict(), file)
        stats = EpisodeStats()
        stats.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def test_statistics_of_an_episode_in_two_windows():
    stats = EpisodeStats()
    assert not len(stats.update(torch.tensor([1, 2]), Episodes.from_dones([0, 0], time_dim=0))[0])
    found = stats.update(torch.tensor([4, 8]), Episodes.from_dones([1, 0], time_dim=0))
    assert [part.tolist() for part in found] == [[7], [3], [0]]
    with pytest.raises(ValueError, match="earlier windows"):
        stats.update(torch.ones(1, 2), Episodes.from_dones([[1, 1]], time_dim=0))
    saved = stats.state_dict()
    assert stats.update(torch.tensor([0.5]), Episodes.from_dones([1], time_dim=0))[0].tolist() == [8.5]
    stats.load_state_dict(saved)
    restarted = Episodes.from_dones([1], time_dim=0, first=True)
    assert stats.update(torch.tensor([0.5]), restarted)[0].tolist() == [0.5]


@pytest.mark.parametrize("other", [[0, 0, 0, 0, 1, 0], [1, 1, 0, 1, 1, 0], [0, 0, 0, 1, 1, 0]])
def test_make_fx_follows_the_number_of_segments_or_refuses(other):
    x, traced_on, other = torch.arange(6.0), torch.tensor([0, 1, 0, 0, 1, 0]), torch.tensor(other)

    def views(dones):
        episodes = Episodes.from_dones(dones, time_dim=0)
        return episodes.lengths, episodes.complete, *(episodes.reduce(x, how) for how in HOWS)

    assert_close(make_fx(views)(traced_on)(other), views(other))
    padding = make_fx(lambda dones: Episodes.from_dones(dones, time_dim=0).pad(x))(traced_on)
    assert_close(padding(traced_on), Episodes.from_dones(traced_on, time_dim=0).pad(x))
    with pytest.raises(RuntimeError):
        padding(other)


def test_a_mean_is_narrowed_last(backend):
    episodes = Episodes.from_lengths([2])
    assert episodes.reduce(torch.tensor([2**24 + 1, -(2**24)]), "mean") == 0.5
    assert episodes.reduce(torch.tensor([3e38, 3e38]), "mean") == 3e38


def test_statistics_of_version_1_continue():
    stats = EpisodeStats()
    stats.load_state_dict(torch.load(Path(__file__).parents[1] / "fixtures/episode_stats_v1.pt"))
    found = stats.update(torch.ones(1, 2), Episodes.from_dones([[1, 1]], time_dim=0))
    assert [part.tolist() for part in found] == [[6, 9], [3, 2], [0, 1]]
