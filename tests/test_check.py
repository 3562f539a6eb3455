"""`trajops check` must pass here, and must fail on each kind of fault."""

import math
from importlib.metadata import PackageNotFoundError

import pytest
import torch

import trajops
from tests.gpu_watch import watched
from trajops import check
from trajops._runtime.backend import chosen_backend
from trajops.check import compare
from trajops.cli import main
from trajops.rollout.returns import api


@pytest.fixture(autouse=True)
def _restore_the_precision():
    """Once set, these no longer follow `torch.backends.fp32_precision`."""
    yield
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.slow
def test_every_op_passes_on_every_backend_with_no_race(capsys):
    pytest.importorskip("numba")
    pytest.importorskip("triton")
    with watched():
        code, report = main(["check", "--repeats", "2"]), capsys.readouterr().out
    assert code == 0, report
    for words in (
        f"torch {torch.__version__.partition('+')[0]}",
        "threads",
        "torch on cpu",
        "numba on cpu",
        "triton on",
        "passed",
    ):
        assert words in report
    assert all(f"\n{name} " in report for name in check.CASES)


def test_no_public_op_is_left_out():
    results = {"Batches", "InflightBatch", "ReplayBatch"}
    reached_through_others = {"set_backend", "use_backend", "SoftDTWLoss", "InflightScheduler"}
    public = {name for name in dir(trajops) if callable(getattr(trajops, name)) and name[0] != "_"}
    assert public - results - reached_through_others - {"find_budget"} == set(check.CASES) - {"unroll.tf32"}


def plant(monkeypatch, backend, fault):
    """Let `fault` see the advantages that this backend computes without a mask or extra steps."""
    scan = api.returns_op

    def faulty(job):
        results = scan(job)
        if (
            chosen_backend() == backend
            and job.mask is job.extra is None
            and results[0].dtype == torch.float32
        ):
            fault(results[0])
        return results

    monkeypatch.setattr(api, "returns_op", faulty)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda advantages: advantages[1, 1].add_(0.01), "result 0 is off by"),
        (lambda advantages: advantages[1, 1].fill_(math.nan), "result 0 is off by inf"),
        (lambda advantages: advantages[10**6], "IndexError"),
    ],
)
def test_a_planted_fault_fails_its_op_and_backend_alone(monkeypatch, capsys, backend, fault, message):
    plant(monkeypatch, backend, fault)
    assert main(["check", "gae", "Episodes"]) == 1
    report = capsys.readouterr().out
    assert f"gae, {backend} on cpu: {message}" in report
    assert report.count("FAILED") == 1 + (backend == "torch") * torch.cuda.device_count()


@pytest.mark.slow
def test_a_gpu_is_checked_repeatedly(monkeypatch, capsys):
    calls = []
    plant(monkeypatch, "torch", lambda advantages: calls.append(advantages.add_(len(calls) == 4).shape))
    monkeypatch.setattr(compare, "_targets", lambda _: [compare.Target("torch", torch.device("cpu"), "gpu")])
    assert main(["check", "gae", "--repeats", "5"]) == 1
    assert "in run 3" in capsys.readouterr().out
    assert calls[0].numel() > 10**6


def test_triton_alone_can_be_chosen_and_an_op_that_launched_nothing_is_marked(capsys):
    pytest.importorskip("triton")
    assert main(["check", "gae", "Episodes", "--backend", "triton", "--repeats", "1"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert {"torch", "numba"}.isdisjoint(lines["op"].split())
    assert "no kernel" in lines["Episodes"]
    assert "no kernel" not in lines["gae"]


def test_a_backend_that_cannot_run_is_an_error_and_not_a_pass(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["check", "--backend", "triton"]) == 1
    assert "a CUDA device or TRITON_INTERPRET=1" in capsys.readouterr().err


def test_a_check_turns_tf32_off(monkeypatch):
    seen = set()
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.rnn
    plant(monkeypatch, "torch", lambda _: seen.update(each.fp32_precision == "tf32" for each in settings))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.set_float32_matmul_precision("high")
    assert main(["check", "gae", "--backend", "torch"]) == 0
    assert seen == {False}


@pytest.mark.slow
def test_unroll_is_checked_with_both_of_its_gpu_kernels(monkeypatch, capsys):
    pytest.importorskip("triton")
    from trajops.rollout.recurrent import gpu

    in_tf32, launch = set(), gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda *args, **kw: (in_tf32.add(kw["TF32"]), launch(*args, **kw)))
    assert main(["check", "unroll", "--backend", "triton", "--repeats", "1"]) == 0
    assert "\nunroll.tf32 " in capsys.readouterr().out
    assert in_tf32 == {False, not torch.version.hip}
    assert not torch.backends.cudnn.allow_tf32


def test_versions_need_no_package_metadata(monkeypatch, capsys):
    def absent(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr(compare, "version", absent)
    assert main(["check", "Episodes", "--backend", "torch"]) == 0
    assert f"trajops {trajops.__version__}, torch of unknown version" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, math.inf, math.nan], [1.0, math.inf, math.nan], 0),
        ([1.0, 4.0, math.inf], [2.0, 4.0, math.inf], 0.25),
        ([1.0, 1e30], [1.0, math.inf], math.inf),
        ([1.0, 0.0], [1.0, math.nan], math.inf),
        ([1e-9], [0.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([10**9], [10**9 + 1], math.inf),
    ],
)
def test_the_measure_of_error(actual, expected, error):
    assert compare.error_of(torch.tensor(actual), torch.tensor(expected)) == error


def test_an_unknown_op_is_an_error_that_lists_the_ops(capsys):
    assert main(["check", "softdtw"]) == 1
    assert "soft_dtw, " in capsys.readouterr().err
