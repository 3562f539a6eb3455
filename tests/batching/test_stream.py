"""`stream_batches`, and `collate_packed` for its batches."""

import weakref
from itertools import count, islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.batching import workloads
from tests.batching.strategies import problems
from tests.batching.test_padded_and_floats import check_padded
from tests.oracles.batching import check_batches
from trajops import collate_packed, stream_batches

pytestmark = pytest.mark.filterwarnings("ignore:item .* left out", "ignore:.*(worker processes|fork)")


def watched(sizes, buffer, **options):
    """The batches of ids. Fails if an item waits too long, or more than `buffer` are alive in the stream."""

    class Item:
        def __init__(self, id):
            self.id = id

    def source():
        nonlocal read
        for id in range(len(sizes)):
            assert len(alive) < buffer
            alive.add(item := Item(id))
            read += 1
            yield item
            del item

    read, alive, batches = 0, weakref.WeakSet(), []
    for batch in stream_batches(source(), lambda item: sizes[item.id], buffer=buffer, **options):
        batches.append([item.id for item in batch])
        assert read - 1 - min(batches[-1]) <= 4 * buffer
        batch.clear()
    return batches


@given(problems(most=60), st.integers(1, 12), st.booleans())
def test_every_item_comes_once_and_in_time(backend, problem, buffer, padded):
    batches = watched(**problem, buffer=buffer, padded=padded)
    (check_padded if padded else check_batches)(batches, **problem)


def test_an_item_that_fits_with_no_other_does_not_starve():
    batches = watched([7] + [5] * 500, buffer=20, budget=10)
    assert [0] in batches[:45]


def test_wikipedia_is_99_per_cent_full_with_a_buffer_of_1000(data):
    sizes = workloads.lengths(data, "wikipedia_512", 100_000).tolist()
    assert sum(sizes) / 512 / len(watched(sizes, buffer=1000, budget=512)) >= 0.99


def test_batches_of_many_items_are_full_too():
    sizes = workloads.lognormal(50_000)[0][:, 0].tolist()
    assert sum(sizes) / 4096 / len(watched(sizes, buffer=1000, budget=4096)) >= 0.997


def test_an_endless_stream_is_read_as_it_is_needed():
    source = count()
    batches = stream_batches(source, lambda _: 1, 4, buffer=8)
    assert list(map(len, islice(batches, 3))) == [4, 4, 4]
    assert next(source) == 16


@pytest.mark.parametrize(
    "form", [torch.tensor, np.int32, float, lambda size: (size, 0), lambda size: torch.tensor([size, 0])]
)
def test_sizes_in_any_form(form):
    assert list(stream_batches([3, 2, 1, 2], form, 4)) == [[3, 1], [2, 2]]


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (9, ValueError, "item 12 of the stream, 9, exceeds the budget 4"),
        (-1, ValueError, r"size\(item\) must be from 0 .* for item 12"),
        (float("nan"), ValueError, "got nan for item 12"),
        ((1, 1), ValueError, "must always give 1 numbers, got 2 for item 12"),
        (None, TypeError, r"size\(item\) must be"),
    ],
)
def test_a_bad_size_is_named_by_its_place_in_the_stream(last, error, message):
    with pytest.raises(error, match=message):
        list(stream_batches([2] * 12 + [last], lambda size: size, 4, buffer=4))


def test_dropping_names_the_first_item_and_counts_all_at_the_end():
    with pytest.warns(UserWarning, match="of the stream") as caught:
        assert list(stream_batches([4, 9] * 500, int, 4, buffer=10, oversize="drop")) == [[4]] * 500
    assert [str(warning.message)[:9] for warning in caught] == ["item 1 of", "500 items"]
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize("wrong", [{"size": 3}, {"budget": 0}, {"buffer": 0}, {"items": 5}, {"oversize": ""}])
def test_bad_arguments_raise_at_the_call(wrong):
    with pytest.raises((TypeError, ValueError)):
        stream_batches(**{"items": [], "size": len, "budget": 4} | wrong)


class Sequences(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        mine = (torch.full([1 + id % 7], id) for id in range(worker.id, 300, worker.num_workers))
        return stream_batches(mine, len, 16, buffer=50)


def test_in_an_iterable_dataset_with_workers():
    batches = list(DataLoader(Sequences(), batch_size=None, collate_fn=collate_packed, num_workers=2))
    assert max(len(batch.values) for batch in batches) == 16
    firsts = torch.cat([batch.values[batch.cu_seqlens[:-1]] for batch in batches])
    assert sorted(firsts.tolist()) == list(range(300))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6))
def test_collated_items_can_be_cut_apart_again(lengths):
    items = [torch.randn(length, 2) for length in lengths]
    values, cu_seqlens, position_ids, max_length = collate_packed(items)
    assert (cu_seqlens.dtype, position_ids.dtype, max_length) == (torch.int32, torch.int64, max(lengths))
    assert cu_seqlens.tolist() == [sum(lengths[:end]) for end in range(len(lengths) + 1)]
    assert position_ids.tolist() == [place for length in lengths for place in range(length)]
    assert all(map(torch.equal, values.split(lengths), items))


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([{"ids": torch.ones(2)}], TypeError, "write a collate_fn"),
        (["text"], TypeError, r"items\[0\] must be a tensor"),
        ([torch.tensor(1)], ValueError, "differ only in n"),
        ([torch.ones(2, 3), torch.ones(2, 4)], ValueError, "at 1, a float32 tensor of shape"),
        ([torch.ones(2), torch.ones(2).long()], ValueError, "at 1, a int64"),
        ([torch.ones(1).expand(2**30)] * 2, ValueError, "fewer than 2"),
    ],
)
def test_items_that_cannot_be_joined_are_refused(items, error, message):
    with pytest.raises(error, match=message):
        collate_packed(items)
