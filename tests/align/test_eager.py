"""The short cuts of eager calls change no result, and hide no op from a trace."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import trajops
from tests.align.batches import ragged

N, M = [5, 2, 4], [3, 6, 6]


def ragged_values(x, y):
    return trajops.soft_dtw(x, y, x_lengths=N, y_lengths=M)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("upstream", [[1.0, 1.0, 1.0], [1.0, -2.0, 0.0]])
def test_only_the_last_backward_pass_uses_up_the_gradients(backend, dtype, upstream):
    inputs, upstream = (ragged(N, 2, dtype), ragged(M, 2, dtype)), torch.tensor(upstream, dtype=dtype)
    expected = torch.func.vjp(ragged_values, *inputs)[1](upstream)
    values = ragged_values(*inputs)
    values += 1
    for retain_graph in (True, True, False):
        gradients = torch.autograd.grad(values, inputs, upstream, retain_graph=retain_graph)
        torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
        for gradient in gradients:
            gradient.fill_(7)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(values, inputs, upstream)


@pytest.mark.parametrize("factor", [math.nan, math.inf, 1e300])
def test_no_upstream_gradient_reaches_padding_or_a_pair_with_no_path(backend, factor):
    x, y = ragged(N, 2), ragged(M, 2)
    with torch.no_grad():
        x[2, 1] = math.inf
    # The divergence's own upstream is float64, where 1e300 is finite.
    for function in (trajops.soft_dtw, trajops.soft_dtw_divergence):
        values = function(x, y, x_lengths=N, y_lengths=M).double()
        x_gradient, y_gradient = torch.autograd.grad((values * factor).sum(), (x, y))
        assert not x_gradient[0].isfinite().any()
        for untouched in (x_gradient[1, 2:], y_gradient[0, 3:], x_gradient[2], y_gradient[2]):
            assert not untouched.any()


def test_batched_upstream_gradients_and_checkpoints(backend):
    x, y, upstreams = ragged(N, 2), ragged(M, 2), torch.randn(4, 3)
    expected = torch.stack([torch.autograd.grad(ragged_values(x, y), x, row)[0] for row in upstreams])
    (batched,) = torch.autograd.grad(ragged_values(x, y), x, upstreams, is_grads_batched=True)
    torch.testing.assert_close(batched, expected)
    values = checkpoint(ragged_values, x, y, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(values, x, upstreams[0])[0], expected[0])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_holds_the_op_and_not_its_results():
    def values(x, y):
        return trajops.soft_dtw(x, y)

    def gradient(x, y):
        return torch.autograd.grad(values(x, y).square().sum(), x)[0]

    example, fresh = ((torch.randn(2, 4, 3, requires_grad=True), torch.randn(2, 5, 3)) for _ in range(2))
    with torch.no_grad():
        torch.testing.assert_close(torch.jit.trace(values, example)(*fresh), values(*fresh))
    traced, expected = make_fx(gradient)(*example), gradient(*fresh)
    with torch.no_grad():
        torch.testing.assert_close(traced(*fresh), expected)
    with FakeTensorMode() as mode:
        assert gradient(*map(mode.from_tensor, example)).shape == (2, 4, 3)


def test_large_results_outlive_the_next_call():
    x, y = torch.randn(2, 2, 300, 512).unbind()
    kept = torch.autograd.grad(trajops.soft_dtw(x.requires_grad_(), y).sum(), x)[0]
    copy = kept.clone()
    for _ in range(3):
        torch.autograd.grad(trajops.soft_dtw(x, -y).sum(), x)
    assert torch.equal(kept, copy)


@pytest.mark.parametrize("channels", [2, 512, 4096])
def test_gradients_of_any_size_can_be_resized(channels):
    x, y = (torch.randn(2, 300, channels, requires_grad=True) for _ in range(2))
    costs = torch.randn(2, 300, channels, requires_grad=True)
    (trajops.soft_dtw(x, y) + trajops.soft_dtw_from_cost(costs)).sum().backward()
    for gradient in (x.grad, y.grad, costs.grad):
        first = gradient.clone()
        assert torch.equal(gradient.resize_(3, 300, channels)[:2], first)


def test_an_upstream_gradient_with_no_storage(backend):
    """The derivative of a sign is such a tensor."""
    x, y = torch.randn(2, 2, 4, 2, dtype=torch.float64).unbind()
    assert gradgradcheck(lambda x: trajops.soft_dtw(x, y).abs(), x.requires_grad_(), fast_mode=True)


def test_saved_gradients_are_scaled_in_place_unless_a_hook_had_them(backend):
    x, y, store = torch.randn(2, 4, 2, requires_grad=True), torch.randn(2, 5, 2), {}
    values = trajops.soft_dtw(x, y)
    saved = [tensor.data_ptr() for tensor in values.grad_fn.saved_tensors if tensor is not None]
    (expected,) = torch.autograd.grad(5 * values.sum(), x)
    assert expected.data_ptr() in saved

    def store_once(tensor):
        return store.setdefault(str(tensor.tolist()), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(store_once, lambda tensor: tensor):
        loss = 2 * trajops.soft_dtw(x, y).sum() + 3 * trajops.soft_dtw(x, y).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_the_profiler_sees_the_op():
    with torch.profiler.profile() as profile:
        trajops.soft_dtw(*torch.randn(2, 1, 3, 1))
    assert "trajops::align" in {event.name for event in profile.events()}
