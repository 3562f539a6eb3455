"""How episodes end: `terminated`, extra steps, and the flags that are refused."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import trajops
from tests.episodes.strategies import next_step_rollouts
from trajops import Episodes, EpisodeStats


def late(terminated, truncated, previous=None, **options):
    options = {"time_dim": 0, "autoreset": "next_step"} | options
    return Episodes.from_gymnasium(terminated, truncated, previous=previous, **options)


def facts(episodes):
    return episodes.starts, episodes.dones, episodes.terminated, episodes.valid, episodes.first, episodes.last


def test_gymnasiums_default_with_episodes_of_five_steps():
    truncated = torch.arange(17) % 6 == 4
    episodes = late(torch.zeros(17), truncated)
    assert episodes.lengths.tolist() == [6, 6, 5]
    assert torch.equal(episodes.dones, torch.arange(17) % 6 == 5)
    assert torch.equal(episodes.valid, ~episodes.dones)
    assert EpisodeStats().update(torch.ones(17), episodes)[1].tolist() == [5, 5, 5]


@given(next_step_rollouts(), st.data())
def test_a_slice_equals_the_window_that_follows_another(truth, data):
    axis, steps = truth.time_dim, truth.terminated.shape[truth.time_dim]
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, steps), min_size=2, max_size=2))), steps]
    built = sliced = None
    for begin, end in itertools.pairwise(cuts):
        index = (slice(None),) * axis + (slice(begin, end),)
        flags = truth.terminated[index], truth.truncated[index]
        built, after_slice = (late(*flags, previous, time_dim=axis) for previous in (built, sliced))
        sliced = truth.episodes[index]
        assert_close([facts(built), facts(after_slice)], [facts(sliced)] * 2)
        assert torch.equal(sliced.valid, ~truth.extra[index])


def test_rows_and_devices_keep_the_endings():
    episodes = late([[0, 0], [1, 0], [0, 0]], [[0, 0], [0, 0], [0, 1]])
    assert_close(facts(episodes[:, [1, 0]]), tuple(fact[..., [1, 0]] for fact in facts(episodes)))
    assert late([0], [0], episodes[:, 1]).valid.tolist() == [False]
    assert all(fact.is_meta for fact in facts(episodes.to("meta")))


def test_no_extra_step_follows_a_restart():
    episodes = late(torch.zeros(1, 3), torch.zeros(1, 3), late([[1, 1, 0]], [[0, 0, 0]]), restarted=[0, 1, 1])
    assert (episodes.valid.tolist(), episodes.first.tolist()) == ([[False, True, True]], [False, True, True])


def test_plain_episodes_have_only_valid_steps():
    episodes = Episodes.from_lengths([2, 1])
    assert (episodes.terminated, episodes.valid.tolist()) == (None, [True] * 3)


@pytest.mark.parametrize("wrap", [torch.as_tensor, np.asarray])
def test_refilled_flags_change_nothing(wrap):
    dones = wrap([[False, True], [True, False], [False, True]])
    every = [
        Episodes.from_dones(dones, time_dim=0, first=dones[-1], terminated=dones),
        Episodes.from_starts(dones, time_dim=0, last=dones[-1]),
        Episodes.from_ids(dones, time_dim=0, first=dones[0], last=dones[-1]),
        late(dones, dones, restarted=dones[0]),
        late(dones, dones, autoreset="same_step"),
    ]
    before = [facts(episodes) for episodes in every]
    copies = [[None if fact is None else fact.clone() for fact in each] for each in before]
    dones[:] = ~dones
    for fact in (fact for each in before for fact in each if fact is not None):
        fact.logical_not_()
    assert_close([list(facts(episodes)) for episodes in every], copies)


def test_flags_with_a_last_axis_of_1_fit_data_without_it():
    dones, x = torch.rand(6, 3) < 0.3, torch.randn(6, 3)

    def results(flags):
        episodes = Episodes.from_dones(flags, time_dim=0, first=True, terminated=flags)
        return [
            trajops.stack_frames(x, episodes, 2),
            trajops.linear_scan(x, x, episodes),
            trajops.unroll_cell(lambda x, h: (x + h,) * 2, x, episodes, x[0]),
            trajops.gae(x, x, episodes, last_value=x[0], mask=~flags, terminated=flags, gamma=0.9 * ~flags),
            trajops.vtrace(x, x, x, episodes, last_value=1),
            trajops.lambda_returns(x, x, episodes),
            trajops.n_step_returns(x, episodes, 2),
            EpisodeStats().update(x, episodes),
            (episodes.reduce(x, "sum"), episodes.pad(x), episodes.pack(x).data, episodes.nested(x).values()),
        ]

    assert_close(results(dones[..., None]), results(dones))


LAST_OF_MANY = torch.zeros(100_000).index_fill(0, torch.tensor(99_999), math.nan)
REFUSED = {
    "dones must be true or false, got 0.99 at index": lambda x: Episodes.from_dones(x * 0.99, time_dim=0),
    r"got nan at index \[99999\]": lambda x: Episodes.from_starts(LAST_OF_MANY * x[0], time_dim=0),
    "first must be true or false": lambda x: Episodes.from_dones(x, time_dim=0, first=x[0] / 2),
    "truncated must be true or false": lambda x: late(0 * x, x / 2),
    r"only at an episode's last real step, got a flag at index \[0\]": lambda x: Episodes.from_dones(
        0 * x, time_dim=0, terminated=x
    ),
    r"index \[1\]. Does the environment reset in the same step": lambda x: late(x, 0 * x),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("how", ["eager", "vmap", pytest.param("compiled", marks=pytest.mark.slow)])
def test_wrong_flags_are_refused(message, how):
    def function(x):
        return [fact for fact in facts(REFUSED[message](x)) if fact is not None]

    torch.compiler.reset()
    if how == "vmap":  # The index then counts the mapped axis too.
        with pytest.raises(ValueError, match="must be"):
            torch.vmap(function)(torch.ones(2, 4))
        return
    with pytest.raises(ValueError, match=message):
        (function if how == "eager" else torch.compile(function, fullgraph=True, backend="aot_eager"))(
            torch.ones(4)
        )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"autoreset": "NextStep"}, ValueError, "autoreset must be one of 'next_step', 'same_step'"),
        ({"previous": torch.zeros(2)}, TypeError, "previous must be the Episodes of the window before"),
        ({"previous": late([[0] * 3], [[0] * 3])}, ValueError, r"the same rows, \[2\], got \[3\]"),
        ({"previous": Episodes.from_dones([[0, 1]], time_dim=0)}, ValueError, "the same autoreset"),
        ({"restarted": [0]}, ValueError, "restarted must be a bool or one flag a row"),
        ({"truncated": [0, 0]}, ValueError, r"truncated must have shape \[1, 2\]"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        late(**{"terminated": [[0, 0]], "truncated": [[0, 0]]} | options)


def test_an_episode_whose_beginning_was_not_seen_is_left_out():
    stats, ones = EpisodeStats(), torch.ones(2, 2)
    assert (
        stats.update(ones, Episodes.from_dones(0 * ones, time_dim=0, first=[False, True]))[1].tolist() == []
    )
    resumed = EpisodeStats()
    resumed.load_state_dict(stats.state_dict())
    _, lengths, rows = resumed.update(ones, Episodes.from_dones(ones, time_dim=0))
    assert (lengths.tolist(), rows.tolist()) == ([1, 3, 1], [0, 1, 1])
    for first, expected in (False, []), (None, [3]):
        episodes = Episodes.from_dones([0, 0, 1, 0], time_dim=0, first=first)
        assert EpisodeStats().update(torch.ones(4), episodes)[1].tolist() == expected


def test_a_state_of_version_2_knows_which_beginnings_were_seen():
    stats = EpisodeStats()
    stats.load_state_dict(
        torch.load(Path(__file__).parents[1] / "fixtures/episode_stats_v2.pt", weights_only=True)
    )
    found = stats.update(torch.ones(1, 2), Episodes.from_dones([[1, 1]], time_dim=0))
    assert [part.tolist() for part in found] == [[3], [2], [1]]


def on_rollout(x, dones):
    episodes, stack = (
        Episodes.from_dones(dones, time_dim=0, first=True, terminated=dones),
        trajops.FrameStack(2),
    )
    torch.manual_seed(0)
    return [
        trajops.stack_frames(x, episodes, 2, next_frames=x),
        trajops.gae(x, x, episodes, last_value=x[0], final_values=x, gamma=x, mask=dones),
        trajops.vtrace(x, x, x, episodes, last_value=1, lam=x),
        trajops.lambda_returns(x, x, episodes, terminated=dones),
        trajops.n_step_returns(x, episodes, 2, gamma=x),
        trajops.linear_scan(x, x, episodes, x[0]),
        trajops.unroll(torch.nn.GRUCell(1, 1), x[..., None], episodes, x[0, :, None]),
        trajops.unroll_cell(lambda x, h: (x + h,) * 2, x, episodes, x[0]),
        (stack.push(x[0]), stack.peek(x[1]), stack.restart(x[2], dones[0])),
        (*EpisodeStats().update(x, episodes), episodes.reduce(x, "sum"), episodes.pad(x)),
    ]


def test_arrays_work_where_tensors_do():
    x, dones = torch.rand(6, 3), torch.rand(6, 3) < 0.3
    assert_close(on_rollout(x.numpy(), dones.numpy()), on_rollout(x, dones))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_float_flags_and_terminated_can_be_traced():
    def advantages(x, dones):
        return trajops.gae(x, x, Episodes.from_dones(dones, time_dim=0, terminated=dones), last_value=0)

    traced, other = ((torch.rand(6, 3), torch.rand(6, 3).round()) for _ in range(2))
    assert_close(torch.jit.trace(advantages, traced, check_trace=False)(*other), advantages(*other))
