import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.rollout.recurrent.helpers import (
    gated,
    map_state,
    parts_of,
    random_episodes,
    random_state,
    results_and_gradients,
)
from trajops import Episodes, unroll, use_backend


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.dones = rnn, torch.tensor([[0, 0], [1, 0], [0, 0], [0, 1]])

    def forward(self, x, state=None):
        return unroll(self.rnn, x, Episodes.from_dones(self.dones, time_dim=0), state)

    def loss(self, x):
        return self(x)[0].square().sum()


def everything(model, x, state=None):
    return results_and_gradients(lambda model, x, state: model(x, state), model, x, state)


@pytest.mark.slow
@gated
def test_first_and_second_derivatives_match_finite_differences(kind, backend):
    model = Model(kind(2, 2).double())
    names, weights = zip(*model.named_parameters(), strict=True)

    def run(x, *tensors):
        state = tensors[len(names) :]
        given = (x, state if kind is nn.LSTM else state[0])
        output, final = torch.func.functional_call(model, dict(zip(names, tensors, strict=False)), given)
        return output, *parts_of(final)

    inputs = [torch.randn(4, 2, 2).double(), *weights, *parts_of(random_state(model.rnn, 2))]
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(
        run, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(run, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_a_gradient_penalty_through_two_windows_of_one_module(backend):
    model, x = Model(nn.GRU(3, 3)), torch.randn(4, 2, 3, requires_grad=True)

    def penalty():
        loss = model(*model(x))[0].square().sum()
        grads = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
        return grads, torch.autograd.grad(
            sum(grad.square().sum() for grad in grads), list(model.parameters())
        )

    found = penalty()
    with use_backend("torch"):
        assert_close(found, penalty(), rtol=1e-4, atol=1e-4)


@gated
def test_function_transforms(kind, backend):
    model, xs = Model(kind(3, 5)), torch.randn(3, 4, 2, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(map(model.loss, xs)), xs)
    assert_close(torch.vmap(torch.func.grad(model.loss))(xs), expected)
    assert_close(torch.func.jacfwd(model.loss)(xs[0]), expected[0])
    with forward_ad.dual_level(), torch.no_grad():
        tangent = forward_ad.unpack_dual(model.loss(forward_ad.make_dual(xs[0], xs[1]))).tangent
    assert_close(tangent, (expected[0] * xs[1]).sum())


def test_vmap_over_an_ensemble(backend):
    models, x = [Model(nn.GRU(3, 5)) for _ in range(3)], torch.randn(4, 2, 3)
    weights, _ = torch.func.stack_module_state(models)
    found = torch.vmap(lambda weights: torch.func.functional_call(models[0], weights, x)[0])(weights)
    assert_close(found, torch.stack([model(x)[0] for model in models]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, nn.GRU, nn.LSTM])
def test_compile(kind, backend):
    torch.compiler.reset()
    model, x = Model(kind(3, 5)), torch.randn(4, 2, 3)
    state = random_state(model.rnn, 2)
    # By default Dynamo refuses to look at nn.RNNBase modules at all, though it takes their cells.
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(everything(compiled, x, state), everything(model, x, state))


@pytest.mark.slow
def test_compile_with_its_defaults(backend):
    torch.compiler.reset()
    model, x = Model(nn.GRU(3, 5)), torch.randn(4, 2, 3)
    assert_close(everything(torch.compile(model, backend="aot_eager"), x), everything(model, x))


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [True, False])
def test_the_ops_match_their_fakes(wanted, backend):
    forward_op, backward_op = torch.ops.trajops.recurrent_forward, torch.ops.trajops.recurrent_backward
    weights = [weight.detach() for weight in nn.LSTM(3, 5).parameters()]
    initial = torch.randn(2, 1, 5) if wanted else None
    inputs = (torch.randn(2, 4, 3, 3), torch.rand(2, 4, 3) < 0.3, torch.randn(2, 6, 5), initial, *weights)
    output, last, tape = forward_op(*inputs, True, backend)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(forward_op, (*inputs, wanted, backend), test_utils=checks)
    arguments = (*inputs[:6], tape, output, last, wanted, not wanted, backend)
    torch.library.opcheck(backward_op, arguments, test_utils=checks)


@gated
def test_autocast_keeps_the_precision_and_takes_its_own_types(kind, backend):
    model, x = Model(kind(3, 5)), torch.randn(4, 2, 3).bfloat16()
    state = random_state(model.rnn, 2)
    output, final = model(x.float(), state)
    with torch.autocast("cpu"):
        assert_close(model(x.float(), state), (output, final), rtol=0, atol=0)
        assert_close(model(x, state), (output.bfloat16(), final), rtol=0, atol=0)


@gated
def test_a_rollout_from_inference_mode_trains(kind, backend):
    rnn = kind(3, 5)
    with torch.inference_mode():
        x, episodes = torch.randn(4, 2, 3), random_episodes(4, 2)
        state = unroll(rnn, x, episodes)[1]
        expected = unroll(rnn, x, episodes, state)[0]
    output, final = unroll(rnn, x, episodes, state)
    (output.sum() + parts_of(final)[0].sum()).backward()
    assert_close(output, expected)
    assert rnn.weight_ih_l0.grad.any()


@gated
@pytest.mark.parametrize("trained", range(6))
def test_any_one_input_may_be_the_only_one_trained(kind, trained, backend):
    model, x = Model(kind(3, 5)), torch.randn(4, 2, 3)
    state = random_state(model.rnn, 2)
    tensors = [x, parts_of(state)[-1], *model.parameters()]
    grads = []
    for wanted in (tensors, [tensors[trained]]):
        for tensor in tensors:
            tensor.requires_grad_(any(tensor is other for other in wanted))
        grads += torch.autograd.grad(model(x, state)[0].square().sum(), tensors[trained])
    assert_close(*grads)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.RNNCell])
def test_the_caller_may_overwrite_either_state(kind, backend):
    rnn, x = kind(3, 5), torch.randn(4, 2, 3, requires_grad=True)
    episodes, state = Episodes.from_starts(torch.zeros(4, 2), time_dim=0), random_state(rnn, 2)
    (expected,) = torch.autograd.grad(unroll(rnn, x, episodes, state)[0].sum(), x)
    output, final = unroll(rnn, x, episodes, state)
    map_state(torch.Tensor.zero_, state)
    map_state(torch.Tensor.zero_, final)
    assert_close(torch.autograd.grad(output.sum(), x)[0], expected)


@gated
def test_the_output_may_be_changed_in_place(kind, backend):
    model, x = Model(kind(3, 5)), torch.randn(4, 2, 3, requires_grad=True)
    assert_close(*(torch.autograd.grad(relu(model(x)[0]).sum(), x) for relu in (torch.relu_, torch.relu)))


@gated
def test_strided_input_and_state(kind, backend):
    model, x = Model(kind(3, 5, 2)), torch.randn(6, 2, 4).permute(2, 1, 0)[..., ::2]
    state = map_state(lambda part: part.mT.contiguous().mT, random_state(model.rnn, 2))
    dense = everything(model, x.contiguous(), map_state(torch.Tensor.contiguous, state))
    assert_close(everything(model, x, state), dense)


@pytest.mark.parametrize(
    "derive",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda rnn, name: prune.l1_unstructured(rnn, name, 0.5),
    ],
)
def test_derived_weights_follow_their_parameters(derive, backend):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        rnn = derive(nn.GRU(3, 5), "weight_hh_l0")
    x, optimizer = torch.randn(4, 2, 3), torch.optim.SGD(rnn.parameters(), 0.1)
    for _ in range(2):
        output, _ = unroll(rnn, x, random_episodes(4, 2, chance=0))
        assert_close(output, rnn(x)[0])
        output.sum().backward()
        optimizer.step()


def test_checkpointing_and_a_second_backward(backend):
    model, x = Model(nn.LSTM(3, 5)), torch.randn(4, 2, 3, requires_grad=True)
    loss = model.loss(x)
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    assert_close(torch.autograd.grad(loss, x), expected)
    assert_close(torch.autograd.grad(checkpoint(model.loss, x, use_reentrant=False), x), expected)


def test_python_threads(backend):
    model, xs = Model(nn.LSTM(40, 200)), torch.randn(16, 4, 2, 40)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: everything(copy.deepcopy(model), x), xs))
    assert_close(found, [everything(model, x) for x in xs], rtol=1e-4, atol=1e-4)


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_after_the_parent(threads):
    threads(2)
    model, x = Model(nn.LSTM(40, 256)).requires_grad_(False), torch.randn(4, 2, 40)
    expected = model(x)[0]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (found,) = DataLoader([x], batch_size=None, collate_fn=lambda x: model(x)[0], **options)
    assert_close(found, expected)
