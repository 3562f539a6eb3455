"""Mixed dtypes, NumPy arrays, a tensor as gamma, and options that change under torch.compile."""

import math
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import trajops
from tests.align.batches import assert_near, ragged
from tests.oracles import align as oracle

SOFT = [trajops.soft_dtw, trajops.soft_dtw_divergence, trajops.soft_alignment, trajops.pairwise_dtw]


@pytest.mark.parametrize("length", [2, 3])
def test_a_list_of_float16_series_under_autocast_to_bfloat16(length):
    x, y = [torch.ones(3, 1).half(), torch.ones(length, 1).half()], torch.zeros(2, 1, 1).half()
    with torch.autocast("cpu"), trajops.use_backend("torch"):
        assert trajops.dtw(x, y).tolist() == [3, length]


def test_a_half_prediction_and_a_float32_target_under_autocast(backend):
    model, (x, target) = torch.nn.Linear(3, 3), torch.randn(2, 4, 9, 3)
    with torch.autocast("cpu"):
        prediction = model(x)
        loss = trajops.SoftDTWLoss()(prediction, target)
    assert prediction.dtype == torch.bfloat16
    assert_close(loss, trajops.soft_dtw(prediction.float(), target).mean())
    loss.backward()
    assert model.weight.grad.any()


@pytest.mark.parametrize("function", [*SOFT, trajops.dtw, trajops.dtw_path])
def test_arrays_serve_as_tensors_and_dtypes_promote(function, backend):
    x, y = np.random.default_rng(0).standard_normal((2, 3, 7, 2))
    x = x.astype(np.float32)
    y.flags.writeable = False
    expected = function(torch.tensor(x).double().flip(1), torch.tensor(y))
    assert_close(function(x[:, ::-1], y), expected)
    assert_close(function(list(x[:, ::-1]), torch.tensor(y)), expected)


@pytest.mark.parametrize("cost", ["sqeuclidean", "euclidean", "manhattan"])
def test_the_gradient_of_gamma_against_the_oracle(cost, backend):
    x, y, gamma = ragged([9, 4], 2), ragged([7, 8], 2), torch.tensor(0.3, requires_grad=True)
    values = trajops.soft_dtw(x, y, gamma=gamma, cost=cost, x_lengths=[9, 4], y_lengths=[7, 8])

    def expected(gamma):
        return oracle.from_series(x[1, :4].numpy(force=True), y[1].numpy(force=True), gamma, None, cost)[0]

    assert values.dtype == torch.float32
    assert_near(values[1], expected(0.3), 1e-6)
    assert_near(torch.autograd.grad(values[1], gamma)[0], (expected(0.3001) - expected(0.2999)) / 2e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("function", SOFT)
@pytest.mark.parametrize("cost", ["sqeuclidean", "cosine", lambda x, y: (x @ y.mT).exp()])
def test_a_tensor_as_gamma_gives_the_same_values_and_has_derivatives(function, cost, backend):
    x, y = torch.randn(2, 2, 3, 2, dtype=torch.float64)
    gamma = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    assert_close(function(x, y, gamma=gamma, cost=cost), function(x, y, gamma=0.7, cost=cost))
    inputs = x.requires_grad_(), gamma
    assert torch.autograd.gradcheck(lambda x, gamma: function(x, y, gamma=gamma, cost=cost), inputs)
    assert torch.autograd.gradgradcheck(lambda x, gamma: function(x, y, gamma=gamma, cost=cost), inputs)


def test_a_loss_learns_gamma_as_a_parameter():
    loss, (x, y) = trajops.SoftDTWLoss(torch.nn.Parameter(torch.tensor(0.5))), torch.randn(2, 2, 5, 1)
    loss(x, y).backward()
    assert [parameter.grad < 0 for parameter in loss.parameters()] == [True]


@pytest.mark.parametrize("gamma", [0.0, -1.0, math.nan, math.inf, [1.0]])
def test_a_wrong_tensor_as_gamma_is_refused(gamma):
    with pytest.raises(ValueError, match="gamma must be"):
        trajops.soft_dtw(*torch.ones(2, 1, 3, 1), gamma=torch.tensor(gamma))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("gamma", lambda i: i / 7), ("gamma", lambda i: torch.tensor(i / 7)), ("band", int)]
)
def test_no_recompile_for_each_value(name, kind):
    torch.compiler.reset()
    x, y = torch.randn(2, 2, 20, 2)
    x.requires_grad_()
    compiled = torch.compile(trajops.soft_dtw, fullgraph=True, backend="aot_eager")
    for index in range(2, 14):
        with torch.compiler.set_stance("fail_on_recompile" if index > 3 else "default"):
            found = compiled(x, y, **{name: kind(index)})
        expected = trajops.soft_dtw(x, y, **{name: kind(index)})
        assert_close(*((value, torch.autograd.grad(value.sum(), x)) for value in (found, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[3, 5], torch.tensor([3, 5])])
def test_host_lengths_beside_another_device_compile_whole(lengths):
    torch.compiler.reset()
    x = torch.empty(2, 5, 1, device="meta")
    compiled = torch.compile(
        partial(trajops.soft_dtw, x_lengths=lengths), fullgraph=True, backend="aot_eager"
    )
    assert (compiled(x, x).shape, compiled(x, x).device) == ((2,), x.device)


@pytest.mark.unix
def test_ctrl_c_stops_a_long_alignment(ctrl_c):
    pytest.importorskip("numba")
    x = torch.randn(1, 500_000, 1)  # Minutes of work.
    trajops.soft_dtw(x[:, :500], x[:, :500])
    threading.Timer(1, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        trajops.soft_dtw(x, x)
    assert trajops.soft_dtw(x[:, :1], x[:, :1]).item() == 0
