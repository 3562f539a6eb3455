from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trajops._runtime import lending
from trajops._runtime.lending import lent

SHAPE = (512, 513)


@pytest.fixture(autouse=True)
def held(monkeypatch):
    monkeypatch.setattr(lending, "_held", deque(maxlen=lending._held.maxlen))
    return lending._held


def saved_by_autograd(tensor):
    return torch.ones(1, requires_grad=True) * tensor


@pytest.mark.parametrize(
    "hold", [torch.detach, lambda t: t[0], torch.Tensor.untyped_storage, torch.to_dlpack, saved_by_autograd]
)
def test_a_storage_is_lent_again_only_when_nothing_holds_it(held, hold):
    holder = hold(lent(SHAPE, torch.float32))
    address = held[0].data_ptr()
    other = lent(SHAPE, torch.float32)
    del holder
    again = lent(SHAPE, torch.int32)
    assert again.data_ptr() == address != other.data_ptr()
    assert len(held) == 2
    assert (again.shape, again.dtype, again.is_contiguous()) == (SHAPE, torch.int32, True)


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.numpy,
        torch.Tensor.share_memory_,
        lambda t: t.resize_(1024, 513),
        lambda t: t.untyped_storage().resize_(0),
    ],
)
def test_a_changed_storage_is_not_lent_again(held, change):
    change(lent(SHAPE, torch.float32))
    storage = lent(SHAPE, torch.float32).untyped_storage()
    assert storage is not held[0]
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (512 * 513 * 4, True, False)


def test_little_is_held(held):
    for extra in range(20):
        lent((2**20 + extra,), torch.uint8)
    assert len(held) == 8
    for megabytes in (60, 50, 40, 100):
        lent((megabytes << 20,), torch.uint8)
    assert [storage.nbytes() >> 20 for storage in held] == [50, 40]


def test_threads_never_get_the_same_memory():
    def keeps_its_own(number):
        tensor = lent(SHAPE, torch.int32).fill_(number)
        return bool((tensor == number).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(keeps_its_own, range(300)))
