"""The lines that only a GPU runs, on a mock of `torch.cuda` that holds them to torch's signatures."""

from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from benchmarks.gpu import devices, measure
from benchmarks.gpu.report import Report
from benchmarks.gpu.work import Case, Work
from trajops._runtime.backend import chosen_backend

CUDA = "synchronize empty_cache memory_allocated max_memory_allocated reset_peak_memory_stats"
CUDA += " CUDAGraph Stream stream graph is_available get_device_name mem_get_info"


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays the ops on the tensors of its capture, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.ops.append(lambda: result.copy_(function(*args, **kwargs or {})))
        return result


@pytest.fixture
def mock(monkeypatch):
    """Time passes only where a test adds to `queued`, and only once the host waits for it."""
    mock = SimpleNamespace(now=0.0, queued=0.0, gpu=devices.Cuda(), cuda=MagicMock())
    for name in CUDA.split():
        mock.cuda.attach_mock(create_autospec(getattr(torch.cuda, name)), name)
        monkeypatch.setattr(torch.cuda, name, getattr(mock.cuda, name))

    def synchronize():
        mock.now, mock.queued = mock.now + mock.queued, 0.0

    def capture(graph, stream):
        recorded = Graph()

        def replay():
            mock.queued += 0.005
            for op in recorded.ops:
                op()

        graph.replay.side_effect = replay
        return recorded

    mock.cuda.synchronize.side_effect, mock.cuda.graph.side_effect = synchronize, capture
    mock.cuda.stream.return_value = MagicMock()
    mock.cuda.memory_allocated.return_value, mock.cuda.max_memory_allocated.return_value = 10**6, 3 * 10**6
    mock.gpu.device = torch.device("cpu")
    monkeypatch.setattr(devices, "time", SimpleNamespace(perf_counter=lambda: mock.now))
    monkeypatch.setattr(measure, "COPIED", 4000)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)
    copy = torch.Tensor.copy_

    def timed_copy(target, source):
        mock.queued += 0.001 * (source.nbytes == measure.COPIED)
        return copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", timed_copy)
    return mock


def report_of(mock, kernel, launches=0, **fields):
    """Of an op that doubles a tensor. Its portable path takes 40 ms, and `kernel` 10 ms."""

    def ours(x):
        is_kernel = chosen_backend() == "triton"
        mock.queued += 0.01 if is_kernel else 0.04
        return [kernel(x) if is_kernel else 2 * x]

    work = Work(lambda: [torch.randn(250_000)], ours, launches=launches, **fields)
    case = Case("op", "doubles", lambda *_: work, {"call": 0.02, "peak": 2e6, "rate": 0.7, "graph": 0.006})
    report = Report("a mock", False, {"Ops": [case]})
    for message in measure.timed_case(mock.gpu, case, compiled=False):
        if isinstance(message, str):
            during = message
        elif message:
            report.add("op", message | {"during": during})
    return report


def test_the_figures_and_their_targets(mock):
    text = report_of(mock, lambda x: x + x, moved=lambda x: 20_000).text()
    assert "| `op`: doubles | 10 ms | 5 ms | 0 | 0 | 3.0 MB | 50% | 40 ms (4.00 x) |" in text
    for row in (
        "a call | 10 ms | at most 20 ms | met",
        "peak memory | 3.0 MB | at most 2.0 MB | missed",
        "rate | 50% | at least 70% | missed",
        "in a graph | 5 ms | at most 6 ms | met",
    ):
        assert row in text


def test_a_capture_is_warmed_on_its_own_stream(mock):
    mock.gpu.capture(mock.cuda.op, warm=2)
    names = [call[0] for call in mock.cuda.mock_calls]
    assert names[names.index("synchronize") :] == [
        *("synchronize", "stream", "op", "op", "graph", "op"),
    ]
    assert mock.cuda.graph.call_args.kwargs["stream"] is mock.cuda.stream.call_args.args[0]


def test_the_card_is_named_with_its_free_memory(mock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", MagicMock(side_effect=RuntimeError("a wrong cuDNN")))
    mock.cuda.get_device_name.return_value, mock.cuda.mem_get_info.return_value = "H100", (70, 80)
    name, free = mock.gpu.describe()
    assert (name.split()[0], free) == ("H100", 70)


@pytest.mark.parametrize(
    ("kernel", "launches", "fault"),
    [
        (lambda x: 2 * x, 1, "it took the portable path: 0 of 1 kernels ran"),
        (lambda x: 2.001 * x, 0, "result 0 of a call is off by 5.0e-04"),
        (lambda x: x.view(7), 0, "RuntimeError"),
    ],
)
def test_a_fall_back_or_a_wrong_kernel_fails_and_gets_no_time(mock, kernel, launches, fault):
    report = report_of(mock, kernel, launches)
    assert fault in "".join(report.faults)
    assert "| `op`: doubles | FAILED | FAILED |  |  |  |  | 40 ms |" in report.text()
    assert report.text().count("not measured") == 4


def test_a_value_that_the_capture_froze_fails_the_replay(mock):
    report = report_of(mock, lambda x: 2 * (x - x[0]) + 2 * x[0].item())
    assert "during the graph of trajops: AssertionError: result 0 of a graph's replay" in report.faults[0]
    assert "| 10 ms | FAILED |" in report.text()


def test_a_wrong_peer_gets_no_time_and_a_floor_is_not_compared(mock):
    def idle(x):
        mock.queued += 0.02
        return [x]

    report = report_of(mock, lambda x: x + x, peers={"a peer": idle}, floors={"a floor": idle})
    assert "| 40 ms (4.00 x) | 20 ms (2.00 x) | FAILED |" in report.text()
    assert len(report.faults) == 1


def test_a_fatal_error_ends_the_job_before_it_blames_a_peer(mock):
    def kernel(x):
        mock.cuda.synchronize.side_effect = RuntimeError("an illegal memory access")
        return x + x

    peer = MagicMock()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        report_of(mock, kernel, peers={"a peer": peer})
    peer.assert_not_called()
