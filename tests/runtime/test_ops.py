from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from trajops import set_backend, use_backend
from trajops._runtime.backend import chosen_backend, resolve_backend
from trajops._runtime.ops import define_op
from trajops._runtime.vmap import fold_into_batch

pytest.importorskip("numba")  # Only an installed backend can be chosen.


class Job(NamedTuple):
    x: Tensor
    y: Tensor
    shift: float = 0.0


# The bodies differ by 1, so that a result tells which one ran.
product = define_op(
    "test_product",
    Job,
    results=Tensor,
    bodies={
        "torch": lambda job: job.x * job.y + job.shift,
        "numba": lambda job: job.x * job.y + job.shift + 1,
    },
    fake=lambda job: job.x.new_empty(job.x.shape),
    vmap=fold_into_batch,
)


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return product(Job(x, y))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x


def multiply(x, y):
    return Product.apply(x, y)


@pytest.fixture
def restore_backend():
    before = chosen_backend()
    yield
    set_backend(before)


def test_auto_takes_the_kernel_that_fits_the_device():
    assert resolve_backend("auto", ["numba"], torch.empty(1)) == "numba"
    assert resolve_backend("auto", [], torch.empty(1)) == "torch"
    assert resolve_backend("auto", ["numba"], torch.empty(1, device="meta")) == "torch"


def test_a_forced_backend_nests_and_ends_with_its_block():
    with use_backend("torch"):
        with pytest.raises(KeyError), use_backend("numba"):
            raise KeyError
        assert chosen_backend() == "torch"
    assert chosen_backend() == "auto"


def test_a_block_stays_in_its_thread_and_a_setting_reaches_all(restore_backend):
    with ThreadPoolExecutor(1) as pool:
        with use_backend("torch"):
            assert pool.submit(chosen_backend).result() == "auto"
        set_backend("torch")
        assert pool.submit(product, Job(torch.ones(1), torch.ones(1))).result() == 1
    with use_backend("auto"):
        assert product(Job(torch.ones(1), torch.ones(1))) == 2


def test_wrong_backends_are_refused_and_change_nothing():
    with pytest.raises(ValueError, match=r"'torch'.*got 'cuda'"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match=r"'torch'.*got 'cuda'"):
        set_backend("cuda")
    assert chosen_backend() == "auto"
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="needs cpu tensors"):
        resolve_backend("numba", ["numba"], torch.empty(1, device="cuda"))


@pytest.mark.slow
def test_opcheck():
    arguments = torch.randn(3), torch.randn(3), torch.tensor(0.5), "numba"
    assert set(torch.library.opcheck(torch.ops.trajops.test_product, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compiled_code_follows_the_backend(restore_backend):
    compiled = torch.compile(multiply, fullgraph=True, backend="aot_eager")
    x, y = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0])
    assert compiled(x, y).item() == 7
    with use_backend("torch"):
        assert compiled(x, y).item() == 6
    assert torch.autograd.grad(compiled(x, y), x)[0].item() == 3
    set_backend("torch")
    assert compiled(x, y).item() == 6


@pytest.mark.slow
def test_a_float_does_not_recompile_for_each_value():
    compiled = torch.compile(lambda x, shift: product(Job(x, x, shift)), fullgraph=True, backend="aot_eager")
    for shift in range(20):
        assert compiled(torch.ones(1), shift / 8).item() == 2 + shift / 8


def test_vmap_over_any_axis():
    x, y = torch.randn(3, 5), torch.randn(3)
    torch.testing.assert_close(torch.vmap(multiply, (1, None))(x, y), x.T * y + 1)


def test_forward_mode_raises():
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: multiply(x, x), (torch.ones(2),), (torch.ones(2),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        product(Job(forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.ones(2)))


def test_a_raw_op_that_autograd_reaches_raises_in_backward():
    x = torch.ones(2, requires_grad=True)
    result = make_fx(lambda x: product(Job(x, x)) + x)(x.detach())(x)
    assert result.tolist() == [3, 3]
    with pytest.raises(NotImplementedError, match="test_product has no derivative"):
        result.sum().backward()


def test_modes_and_the_profiler_see_the_op():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(function.name())
            return function(*args, **kwargs or {})

    names, job = [], Job(torch.ones(2), torch.ones(2))
    with Seen():
        product(job)
    with torch.profiler.profile() as profile:
        product(job)
    assert "trajops::test_product" in set(names) & {event.name for event in profile.events()}
