import mmap
from collections import deque

import pytest
import torch

from trajops._runtime import recycling
from trajops._runtime.recycling import recycled

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="this system takes no memory back")
SHAPE = (1024, 1025)


@pytest.fixture(autouse=True)
def dead(monkeypatch):
    monkeypatch.setattr(recycling, "_dead", deque(maxlen=recycling._dead.maxlen))
    return recycling._dead


def test_memory_is_used_again_only_after_its_last_view_dies(dead):
    view = recycled(SHAPE, torch.float32).fill_(1)[0].numpy()
    address = view.ctypes.data
    other = recycled(SHAPE, torch.float32).fill_(2)
    assert (view == 1).all()
    assert not dead
    del view
    assert len(dead) == 1
    again = recycled(SHAPE, torch.float32)
    assert not dead
    assert again.data_ptr() == address != other.data_ptr()
    assert (again.shape, again.dtype, again.is_contiguous()) == (SHAPE, torch.float32, True)


def test_few_blocks_are_kept_and_changing_sizes_do_not_pile_up(dead):
    tensors = [recycled(SHAPE, torch.float32) for _ in range(20)]
    del tensors
    assert len(dead) == 8
    dead.clear()
    for megabytes in (5, 11, 23, 47, 5):
        recycled((megabytes << 20,), torch.uint8)
    assert [len(block) for block in dead] == [6 << 20]
