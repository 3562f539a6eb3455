import mmap
from collections import deque

import pytest
import torch

from trajops._runtime import memory
from trajops._runtime.memory import as_array, check_fits, empty, recycled, scratch

LARGE = (1024, 1025)


@pytest.fixture
def freed(monkeypatch):
    if not hasattr(mmap, "MADV_FREE"):
        pytest.skip("this system takes no memory back")
    monkeypatch.setattr(memory, "_freed", deque(maxlen=memory._freed.maxlen))
    return memory._freed


@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (1000, 1100)])
def test_empty_is_a_plain_contiguous_tensor(shape):
    tensor = empty(shape, torch.float32)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (shape, (shape[1], 1), torch.float32)
    assert tensor._base is None
    assert tensor.data_ptr() % 64 == 0
    assert tensor.fill_(1).sum() == tensor.numel()
    assert tensor.untyped_storage().resizable()


def test_reading_a_tensor_leaves_it_resizable():
    tensor = torch.arange(3.0, requires_grad=True)
    assert as_array(tensor).tolist() == [0, 1, 2]
    assert tensor.untyped_storage().resizable()


def test_memory_is_recycled_only_after_its_last_view_dies(freed):
    view = recycled(LARGE, torch.float32).fill_(1)[0].numpy()
    address = view.ctypes.data
    other = recycled(LARGE, torch.float32).fill_(2)
    assert (view == 1).all()
    assert not freed
    del view
    assert len(freed) == 1
    again = recycled(LARGE, torch.float32)
    assert not freed
    assert again.data_ptr() == address != other.data_ptr()
    assert (again.shape, again.dtype, again.is_contiguous()) == (LARGE, torch.float32, True)


def test_few_blocks_are_kept_and_changing_sizes_do_not_pile_up(freed):
    tensors = [recycled(LARGE, torch.float32) for _ in range(20)]
    del tensors
    assert len(freed) == 8
    freed.clear()
    for megabytes in (5, 11, 23, 47, 5):
        recycled((megabytes << 20,), torch.uint8)
    assert [len(block) for block in freed] == [6 << 20]


@pytest.mark.parametrize("size", [1, 1000, 100, 20 << 20])
def test_scratch_is_aligned(size):
    assert (scratch(size).size, scratch(size).ctypes.data % 64) == (size, 0)


def test_what_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"the result needs 1,000,000\.0 GB"):
        check_fits("the result", 10**15, torch.device("cpu"))


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/", {"memory.max": 5e8}),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 5e8, "slurm/job/step/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": 5e8}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 5e8}),
    ],
    ids=["v2", "v2 nested", "v1 nested", "v1 in a container"],
)
def test_the_limit_of_a_control_group_counts(listing, limits, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content if isinstance(content, str) else int(content)}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    check_fits("the result", 4 * 10**8, torch.device("cpu"))
    with pytest.raises(ValueError, match=r"needs 0\.6 GB, but cpu has 0\.5 GB"):
        check_fits("the result", 6 * 10**8, torch.device("cpu"))
