from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trajops import use_backend
from trajops._runtime.backend import select_backend
from trajops._runtime.ops import define_op, fold_into_batch

pytest.importorskip("numba")  # Backends are chosen among those installed.

CPU = torch.device("cpu")


def portable(x, y):
    return x * y


def marked(x, y):
    return x * y + 1


product = define_op(
    "test_product(Tensor x, Tensor y, str backend) -> Tensor",
    bodies={"torch": f"{__name__}:portable", "numba": f"{__name__}:marked"},
    fake=lambda x, y: x.new_empty(x.shape),
    vmap=fold_into_batch,
)


class Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y, backend):
        return product(x, y, backend)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x, None


def multiply(x, y):
    return Product.apply(x, y, select_backend(x.device, ["numba"]))


def test_auto_takes_the_kernel_that_fits_the_device():
    assert select_backend(CPU, ["numba"]) == "numba"
    assert select_backend(CPU, []) == "torch"
    assert select_backend(torch.device("mps"), ["numba"]) == "torch"


def test_a_forced_backend_nests_and_ends_with_its_block():
    with use_backend("torch"):
        with pytest.raises(KeyError), use_backend("numba"):
            raise KeyError
        assert select_backend(CPU, ["numba"]) == "torch"
    assert select_backend(CPU, ["numba"]) == "numba"


def test_a_forced_backend_stays_in_its_thread():
    with use_backend("torch"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(select_backend, CPU, ["numba"]).result() == "numba"


def test_wrong_backends_are_refused():
    with pytest.raises(ValueError, match=r"'torch'.*got 'cuda'"), use_backend("cuda"):
        pass
    with use_backend("numba"), pytest.raises(ValueError, match="needs cpu tensors"):
        select_backend(torch.device("cuda"), ["numba"])


def test_opcheck():
    results = torch.library.opcheck(product, (torch.randn(3), torch.randn(3), "numba"))
    assert set(results.values()) == {"SUCCESS"}


def test_compiled_code_follows_the_backend():
    compiled = torch.compile(multiply, fullgraph=True, backend="aot_eager")
    x, y = torch.tensor([2.0], requires_grad=True), torch.tensor([3.0])
    assert compiled(x, y).item() == 7
    with use_backend("torch"):
        assert compiled(x, y).item() == 6
    assert torch.autograd.grad(compiled(x, y), x)[0].item() == 3


def test_vmap_over_any_axis():
    x, y = torch.randn(3, 5), torch.randn(3)
    torch.testing.assert_close(torch.vmap(multiply, (1, None))(x, y), x.T * y + 1)


def test_forward_mode_raises():
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: multiply(x, x), (torch.ones(2),), (torch.ones(2),))
