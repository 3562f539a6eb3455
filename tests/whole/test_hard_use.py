"""Every op in workers, threads and torch's modes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import trajops
from tests.whole import calls

SCALE = 150  # Enough work for the kernels to start threads.
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def expected():
    return calls.run_all(SCALE)


def in_arrays(gradients):
    """Tensors would each hold a file descriptor on their way out of a worker."""
    found = calls.run_all(SCALE, gradients)
    return {name: [result.numpy() for result in results] for name, results in found.items()}


@pytest.mark.slow
@pytest.mark.parametrize("start", [pytest.param("fork", marks=pytest.mark.unix), "spawn"])
def test_dataloader_workers_after_the_parent(expected, start):
    # Beside a GPU autograd has threads. Once a process has used it, torch refuses it to a forked child.
    gradients = start == "spawn" or not torch.accelerator.is_available()
    expected = expected if gradients else calls.run_all(SCALE, gradients=False)
    loader = DataLoader(
        [gradients],
        batch_size=None,
        collate_fn=in_arrays,
        num_workers=1,
        multiprocessing_context=start,
        timeout=300,
    )
    (found,) = loader
    for name, arrays in found.items():
        if name.startswith("Replay"):  # Each worker draws its own batches.
            assert [array.shape for array in arrays] == [result.shape for result in expected[name]]
        else:
            assert_close({name: list(map(torch.from_numpy, arrays))}, {name: expected[name]})


@pytest.mark.slow
def test_four_threads(expected):
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(calls.run_all, [SCALE] * 4):
            assert_close(found, expected)


@pytest.mark.slow
def test_without_numba_or_triton(tmp_path):
    script = f"""
import sys
sys.modules.update(numba=None, llvmlite=None, triton=None)
import torch
from tests.whole import calls
torch.save(calls.run_all(), {str(tmp_path / "results")!r})
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    assert_close(torch.load(tmp_path / "results"), calls.run_all(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", calls.NAMES)
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"]
)
def test_modes_change_no_result(name, mode):
    function, arguments = calls.build()[name]
    with mode():
        found = function(**arguments)
    assert_close(found, function(**arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", calls.DIFFERENTIABLE)
def test_arguments_from_inference_mode_serve_a_gradient(name):
    function, arguments = calls.build()[name]
    with torch.inference_mode():
        inferred = {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in arguments.items()
        }
    x = arguments["x"].requires_grad_()
    gradients = [
        torch.autograd.grad(function(**given | {"x": x})[0].sum(), x) for given in (inferred, arguments)
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("name", calls.DIFFERENTIABLE)
def test_vmap_of_grad(name):
    function, arguments = calls.build()[name]

    def loss(x):
        return function(**arguments | {"x": x})[0].square().sum()

    xs = torch.stack([arguments["x"], 1 - arguments["x"]]).requires_grad_()
    assert_close(torch.vmap(torch.func.grad(loss))(xs), torch.autograd.grad(sum(map(loss, xs)), xs)[0])


def test_all_that_promises_one_graph_compiles_to_one():
    """Not marked slow, so that the oldest and the newest torch each compile something."""
    names = (
        "stack_frames",
        "stack_frames at",
        "gae",
        "vtrace",
        "soft_dtw",
        "soft_dtw_divergence",
        "soft_dtw_from_cost",
        "dtw",
    )
    chosen = [call for name, call in calls.build().items() if name in names]

    def run():
        return [function(**arguments) for function, arguments in chosen]

    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(), run())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unroll", "soft_alignment", "dtw_path", "pairwise_dtw", "MotionLibrary"])
def test_the_rest_runs_inside_compiled_code(name):
    function, arguments = calls.build()[name]
    torch.compiler.reset()
    assert_close(torch.compile(function, backend="aot_eager")(**arguments), function(**arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stack_frames", "unroll", "soft_dtw", "soft_alignment", "pairwise_dtw"])
@pytest.mark.parametrize("way", ["autograd", "func.grad", "vmap"])
def test_gradients_through_compiled_code(name, way):
    function, arguments = calls.build()[name]

    def loss(x):
        return function(**arguments | {"x": x})[0].square().sum()

    x = arguments["x"].requires_grad_()
    torch.compiler.reset()
    if way == "func.grad":
        found = torch.compile(torch.func.grad(loss), backend="aot_eager")(x.detach())
    else:
        whole = loss if way == "autograd" else lambda x: torch.vmap(loss)(x[None])[0]
        (found,) = torch.autograd.grad(torch.compile(whole, backend="aot_eager")(x), x)
    assert_close(found, torch.autograd.grad(loss(x), x)[0])


@pytest.mark.slow
def test_a_kernel_may_first_run_after_a_graph_break():
    script = """
import torch, trajops
x = torch.rand(1, 3, 5, 2)
mapped = torch.vmap(lambda x: trajops.soft_dtw(x, x + 1))
torch.testing.assert_close(torch.compile(mapped, backend="eager")(x), mapped(x))
scheduler = trajops.InflightScheduler([1, 2, 3], 4)
assert torch.compile(lambda: scheduler.admit(), backend="eager")().tolist() == [0, 1]
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


class Tracker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.loss = torch.nn.GRU(4, 2), trajops.SoftDTWLoss(divergence=True)

    def forward(self, x):
        episodes = trajops.Episodes.from_dones(x[..., 0] > 1, time_dim=1)
        output, _ = trajops.unroll(self.rnn, trajops.stack_frames(x, episodes, 2, dim=-1), episodes)
        return self.loss(output, x)


def train_one_rank(rank, folder, x):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = DistributedDataParallel(Tracker())
    for _ in range(2):  # A second step fails if the first left a parameter without its gradient.
        model.zero_grad()
        model(x.chunk(2)[rank]).backward()
    torch.save([parameter.grad for parameter in model.parameters()], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.unix
def test_ddp_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    x, model = torch.randn(6, 10, 2), Tracker()
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    torch.multiprocessing.spawn(train_one_rank, (tmp_path, x), nprocs=2)
    for rank in "01":
        assert_close(torch.load(tmp_path / rank), expected)
