"""Every op under torch's compilers and tracers. Each is traced on some inputs, and then run on others."""

import sys

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import trajops
from tests.whole import calls

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Model(torch.nn.Module):
    """An op as a function of its tensors. A parameter comes before it, and also goes round it."""

    def __init__(self, name):
        super().__init__()
        self.function, arguments = calls.build()[name]
        self.names = [key for key, value in arguments.items() if isinstance(value, torch.Tensor)]
        self.modules_given = torch.nn.ModuleDict(
            {key: value for key, value in arguments.items() if isinstance(value, torch.nn.Module)}
        )
        self.options = {key: value for key, value in arguments.items() if key not in self.modules_given}
        self.scale = torch.nn.Parameter(torch.tensor([0.75]))
        self.differentiable = name in calls.DIFFERENTIABLE

    def forward(self, *tensors):
        arguments = {**self.options, **self.modules_given, **dict(zip(self.names, tensors, strict=True))}
        if self.differentiable:
            arguments["x"] = arguments["x"] * self.scale
        return *self.function(**arguments), self.scale.square()


def inputs(name, seed):
    return tuple(
        value for value in calls.build(seed=seed)[name][1].values() if isinstance(value, torch.Tensor)
    )


def loss_of(outputs):
    return sum(output.square().sum() for output in outputs if output.requires_grad)


def train(model, tensors, parameters):
    outputs = model(*tensors)
    return outputs, torch.autograd.grad(loss_of(outputs), list(parameters))


def eager(name):
    model = Model(name)
    return train(model, inputs(name, 1), model.parameters())


def assert_as_eager(found, name):
    assert_close(found, eager(name), rtol=1e-4, atol=1e-5)


def strict_export(model, tensors):
    with torch._dynamo.config.patch(allow_rnn=True):
        return torch.export.export(model, tensors, strict=True)


TRACERS = {
    "export": lambda model, tensors: torch.export.export(model, tensors).module(),
    "strict export": lambda model, tensors: strict_export(model, tensors).module(),
    "make_fx": lambda model, tensors: make_fx(model)(*tensors),
    "jit.trace": lambda model, tensors: torch.jit.trace(model, tensors, check_trace=False),
}


@pytest.mark.slow
@pytest.mark.unix
@pytest.mark.parametrize("name", calls.NAMES)
def test_inductor(name):
    torch.compiler.reset()
    model = Model(name)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(model, fullgraph=name not in calls.ON_THE_HOST | calls.IN_CHUNKS)
        compiled(*inputs(name, 0))
        assert_as_eager(train(compiled, inputs(name, 1), model.parameters()), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", calls.NAMES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_and_its_gradients_are_right_or_raise(name, tracer):
    model = Model(name)
    try:
        traced = TRACERS[tracer](model, inputs(name, 0))
    except RuntimeError:
        if name not in calls.ON_THE_HOST | (calls.IN_CHUNKS if tracer == "strict export" else set()):
            raise
        return
    outputs = traced(*inputs(name, 1))
    expected_outputs, expected_gradients = eager(name)
    assert_close(outputs, expected_outputs, rtol=1e-4, atol=1e-5)
    parameters = list((traced if "export" in tracer else model).parameters())
    try:
        gradients = torch.autograd.grad(loss_of(outputs), parameters)
    except RuntimeError as error:
        assert "has no derivative" in str(error)  # noqa: PT017
    else:
        assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-5)


def through_a_trace(function, x):
    traced, x = make_fx(function)(x), x.clone().requires_grad_()
    return torch.autograd.grad(traced(x), x)[0].sum()


def through_vmap(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.vmap(function)(x[None]), x)[0].sum()


def in_forward_mode(function, x):
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


@pytest.mark.parametrize("name", calls.DIFFERENTIABLE)
@pytest.mark.parametrize("derivative", [through_a_trace, through_vmap, in_forward_mode])
def test_a_derivative_that_its_input_does_not_announce_is_right_or_raises(name, derivative):
    """In each of these, the op sees an x whose `requires_grad` is False."""
    function, arguments = calls.build()[name]

    def loss(x):
        outputs = function(**arguments | {"x": x})
        return x.sum() + sum(output.square().sum() for output in outputs if output.is_floating_point())

    x = arguments["x"].clone().requires_grad_()
    expected = torch.autograd.grad(loss(x), x)[0].sum()
    try:
        found = derivative(loss, x.detach())
    except (RuntimeError, NotImplementedError):
        return
    assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stack_frames", "stack_frames at", "unroll"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_of_the_portable_path_trains(name, tracer):
    model = Model(name)
    with trajops.use_backend("torch"):
        traced = TRACERS[tracer](model, inputs(name, 0))
    assert_as_eager(
        train(traced, inputs(name, 1), (traced if "export" in tracer else model).parameters()), name
    )


@pytest.mark.parametrize("name", calls.DIFFERENTIABLE)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward_backend", ["auto", "torch"])
def test_checkpointing(name, reentrant, forward_backend):
    model = Model(name)
    anchor = torch.zeros((), requires_grad=True)  # The reentrant kind needs an input with a gradient.
    with trajops.use_backend(forward_backend):  # The backward pass, and its recomputation, lie outside.
        outputs = checkpoint(lambda _: model(*inputs(name, 1)), anchor, use_reentrant=reentrant)
    loss_of(outputs).backward()
    assert_as_eager((outputs, [parameter.grad for parameter in model.parameters()]), name)


@pytest.mark.parametrize("name", calls.NAMES)
def test_inputs_parameters_and_gradients_stay_resizable(name, backend):
    function, arguments = calls.build()[name]
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    modules = [value for value in arguments.values() if isinstance(value, torch.nn.Module)]
    leaves = [parameter for module in modules for parameter in module.parameters()]
    if name in calls.DIFFERENTIABLE:
        leaves.append(arguments["x"].requires_grad_())
    outputs = function(**arguments)
    gradients = torch.autograd.grad(loss_of(outputs), leaves) if leaves else ()
    assert all(tensor.untyped_storage().resizable() for tensor in (*tensors, *leaves, *gradients))


@pytest.mark.parametrize("name", calls.NAMES)
def test_lists_under_a_meta_default_device(name):
    function, arguments = calls.build()[name]
    listed = {
        key: value.tolist() if isinstance(value, torch.Tensor) and not value.is_floating_point() else value
        for key, value in arguments.items()
    }
    expected = function(**arguments)
    with torch.device("meta"):
        assert_close(function(**listed), expected)


def shard_and_train(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, found = torch.distributed.init_device_mesh("cpu", (2,)), {}
    for name in calls.NAMES:
        model = fully_shard(Model(name), mesh=mesh, reshard_after_forward=True)
        for seed in range(2):  # FSDP frees the parameters' storage after each pass, and regrows it.
            model.zero_grad()
            outputs = model(*inputs(name, seed))
            loss_of(outputs).backward()
        found[name] = outputs, [parameter.grad.full_tensor() for parameter in model.parameters()]
    torch.save(found, f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.unix
def test_fsdp2_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(shard_and_train, (tmp_path,), nprocs=2)
    for name, found in torch.load(tmp_path / "0").items():
        assert_as_eager(found, name)


class Policy(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.encoder, self.rnn, self.head = torch.nn.Linear(6, 4), kind(4, 5), torch.nn.Linear(5, 2)

    def forward(self, x, dones, first):
        episodes = trajops.Episodes.from_dones(dones, time_dim=0, first=first)
        output, _ = trajops.unroll(
            self.rnn, self.encoder(trajops.stack_frames(x, episodes, 3, dim=-1)), episodes
        )
        return self.head(output)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
@pytest.mark.parametrize("dynamo", [True, False])
def test_a_policy_runs_in_onnxruntime(kind, dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy, path = Policy(kind).eval(), str(tmp_path / "policy.onnx")
    traced, other = ((torch.randn(5, 3, 2), torch.rand(5, 3) < 0.3, torch.rand(3) < 0.5) for _ in range(2))
    torch.onnx.export(policy, traced, path, dynamo=dynamo)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), other, strict=False)}
    assert_close(torch.from_numpy(session.run(None, feeds)[0]), policy(*other).detach())
