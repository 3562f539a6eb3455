import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.episodes.strategies import boundaries
from tests.oracles.episodes import segments_of
from trajops import Episodes, ReplaySampler

OFFSETS = st.lists(st.integers(-40, 40) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=5)


def check(episodes, segments, offsets, device="cpu"):
    """`segments` lists the indices of each segment's steps, in order."""
    at = torch.tensor([step for segment in segments for step in segment], device=device).T
    from_the_end = at - at.new_tensor(episodes.shape)[:, None] * (torch.rand(at.shape, device=device) < 0.3)
    index, inside = episodes.window(tuple(from_the_end), offsets)
    wanted = [
        [(segment, t + offset) for offset in offsets] for segment in segments for t in range(len(segment))
    ]
    assert inside.tolist() == [[0 <= t < len(segment) for segment, t in row] for row in wanted]
    expected = [[list(segment[min(max(t, 0), len(segment) - 1)]) for segment, t in row] for row in wanted]
    assert torch.stack(index, -1).tolist() == expected


@pytest.mark.contract
@given(boundaries(max_steps=30, max_rows=3), OFFSETS, st.booleans())
def test_against_the_segments(every_backend, device, truth, offsets, is_cut):
    episodes = truth.episodes.to(device)
    if is_cut and truth.steps > 2:  # Its flags are then a view, with neighbours that must not be read.
        episodes, truth = (
            episodes[(slice(None),) * truth.time_dim + (slice(1, -1),)],
            truth.window(1, truth.steps - 1),
        )
    check(episodes, list(segments_of(truth.dones, truth.time_dim)), offsets, device)


@pytest.mark.contract
@given(st.integers(1, 25), st.integers(1, 60), st.sampled_from([1, 2]), st.sampled_from([0, 0.1]), OFFSETS)
def test_a_ring_wraps_round_and_stops_at_its_oldest_and_newest_steps(
    backend, capacity, added, rows, chance, offsets
):
    sampler, dones = ReplaySampler(capacity, rows), torch.rand(added, rows) < chance
    for flags in dones:
        sampler.add(flags)
    oldest = max(added - capacity, 0)
    segments = [
        [((oldest + t) % capacity, env) for t, env in segment] for segment in segments_of(dones[oldest:], 0)
    ]
    check(sampler.episodes, segments, offsets)


def test_the_index_has_the_form_of_at(backend, tmp_path):
    np.save(tmp_path / "actions.npy", 10 * np.arange(5))
    actions, episodes = np.load(tmp_path / "actions.npy", mmap_mode="r"), Episodes.from_lengths([3, 0, 2])
    for at, offsets in itertools.product([np.int32([1, 3]), (np.array([1, 3]),)], [range(3), np.arange(3)]):
        index, inside = episodes.window(at, offsets)
        assert actions[index].tolist() == [[10, 20, 20], [30, 40, 40]]
        assert (type(inside), isinstance(index, tuple)) == (np.ndarray, isinstance(at, tuple))
    assert episodes.window(1, [-2, 0])[0].tolist() == [0, 1]
    assert episodes.window([1, 4], [-2])[0].tolist() == [[0], [3]]
    assert episodes.window(torch.zeros(0, 2).long(), [1, 2, 3])[1].shape == (0, 2, 3)
    index, _ = Episodes.from_dones(torch.zeros(4, 3, 1), time_dim=0).window(
        (torch.arange(4)[:, None], [0, 2]), [1]
    )
    assert torch.ones(4, 3)[index].shape == (4, 2, 1)


def test_an_extra_step_is_inside(backend):
    episodes = Episodes.from_gymnasium(
        [0, 1, 0, 0], [0] * 4, time_dim=0, autoreset="next_step", previous=None
    )
    assert episodes.window(1, range(3))[1].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("at", "offsets", "error", "message"),
    [
        (([4], [0]), [0], ValueError, r"at\[0\] must be from -4 to 3, got 4"),
        (([0], [-3]), [], ValueError, r"at\[1\] must be from -2 to 1, got -3"),
        (torch.tensor([0, 1]), [0], TypeError, "at must be a tuple"),
        (([0.0], [0]), [0], TypeError, "at must hold integers"),
        (([0], [0]), [0.1], TypeError, "offsets must hold integers"),
        (([0], [0]), 3, ValueError, "offsets must be K integers"),
    ],
)
def test_bad_input(backend, at, offsets, error, message):
    with pytest.raises(error, match=message):
        Episodes.from_dones(torch.zeros(4, 2), time_dim=0).window(at, offsets)


def test_it_reads_no_value_of_the_device_on_the_host(bodies_on_meta):
    at = torch.zeros(5, dtype=torch.int64, device="meta")
    index, inside = Episodes.from_dones(torch.zeros(9, device="meta"), time_dim=0).window(at, range(-2, 4))
    assert (index.shape, inside.is_meta) == ((5, 6), True)


@pytest.mark.slow
def test_the_example_learns_action_chunks():
    from examples import action_chunks as example

    data = example.record(60)
    assert example.distance_left(example.train(*data, updates=0)) > 0.8
    assert example.distance_left(example.train(*data, updates=600)) < 0.1
