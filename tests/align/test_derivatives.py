import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import trajops

LENGTHS = {"x_lengths": [4, 2], "y_lengths": [3, 5]}


def inputs(device="cpu"):
    return tuple(
        torch.randn(2, length, 2, dtype=torch.float64, device=device).requires_grad_() for length in (4, 5)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "cost", ["sqeuclidean", "euclidean", "manhattan", "cosine", lambda x, y: (x @ y.mT).sin()]
)
@pytest.mark.parametrize("function", [trajops.soft_dtw, trajops.soft_dtw_divergence, trajops.soft_alignment])
def test_first_and_second_order(backend, function, cost):
    def run(x, y):
        return function(x, y, gamma=0.8, band=1, cost=cost, **LENGTHS)

    assert gradcheck(run, inputs(), fast_mode=True)
    assert gradgradcheck(run, inputs(), fast_mode=True)


def test_given_costs_to_the_third_order(backend):
    def gradient(costs):
        return torch.autograd.grad(
            trajops.soft_dtw_from_cost(costs, **LENGTHS).sum(), costs, create_graph=True
        )[0]

    costs = torch.randn(2, 4, 5, dtype=torch.float64).index_fill(2, torch.tensor(1), 3).requires_grad_()
    assert gradcheck(gradient, costs, fast_mode=True)
    assert gradgradcheck(gradient, costs, fast_mode=True)


def test_hard_dtw_to_the_second_order(backend):
    assert gradcheck(trajops.dtw, inputs())
    assert gradgradcheck(trajops.dtw, inputs(), fast_mode=True)


@pytest.mark.contract
@pytest.mark.parametrize("band", [None, 0, 4])
@pytest.mark.parametrize("gamma", [1e-6, 0.5])
def test_the_hessian_kernel_on_diagonals_longer_than_a_vector(band, gamma):
    pytest.importorskip("numba")
    costs = torch.rand(5, 37, 29, dtype=torch.float64).masked_fill(torch.rand(5, 37, 29) < 0.02, torch.inf)
    direction, results = torch.randn_like(costs), []
    lengths = {"x_lengths": [37, 8, 1, 24, 16], "y_lengths": [29, 29, 20, 1, 17]}
    for name in ("torch", "numba"):
        with trajops.use_backend(name):
            values = trajops.soft_dtw_from_cost(costs.requires_grad_(), gamma=gamma, band=band, **lengths)
            (alignment,) = torch.autograd.grad(values.sum(), costs, create_graph=True)
            results += torch.autograd.grad(alignment, costs, direction)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "function", [trajops.soft_dtw, trajops.dtw, trajops.soft_alignment, trajops.pairwise_dtw]
)
def test_forward_mode_raises(function):
    x, y = (tensor.detach() for tensor in inputs())
    with pytest.raises(NotImplementedError):
        torch.func.jvp(lambda x: function(x, y), (x,), (x,))
    with pytest.raises(NotImplementedError):
        torch.func.hessian(lambda x: function(x, y).sum())(x)


def test_vmap_with_gradients_inside_and_outside(backend):
    x, y = torch.randn(3, 2, 4, 2, requires_grad=True), torch.randn(2, 5, 2)
    lengths = torch.tensor([[4, 2], [1, 3], [4, 4]])

    def loss(x, lengths):
        return trajops.soft_dtw_divergence(x, y, x_lengths=lengths).sum()

    expected = torch.autograd.grad(sum(map(loss, x, lengths)), x)[0]
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(x, lengths), expected)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(loss)(x, lengths).sum(), x)[0], expected)


def test_reverse_over_reverse_in_torch_func(backend):
    x, y = inputs()
    expected = torch.autograd.functional.hessian(lambda x: trajops.soft_dtw(x, y).sum(), x)
    torch.testing.assert_close(
        torch.func.jacrev(torch.func.grad(lambda x: trajops.soft_dtw(x, y).sum()))(x), expected
    )


def test_a_value_can_be_changed_in_place_and_differentiated_twice():
    x, y = inputs()
    values = trajops.soft_dtw(x, y)
    (once,) = torch.autograd.grad(values.sum(), x, retain_graph=True)
    values /= 2
    torch.testing.assert_close(torch.autograd.grad(values.sum(), x)[0], once / 2)


@pytest.mark.slow
def test_one_graph_serves_every_size(backend):
    def loss(x, y, lengths):
        options = {"band": 3, "x_lengths": lengths}
        return (
            trajops.soft_dtw_divergence(x, y, gamma=0.5, cost="cosine", **options)
            + trajops.dtw(x, y, **options)
            + trajops.soft_dtw_from_cost(x @ y.mT, **options)
        ).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", (4, 7, 9)), ("fail_on_recompile", (5, 12, 6))):
        x, y = (torch.randn(sizes[0], length, 3, requires_grad=True) for length in sizes[1:])
        lengths = torch.randint(1, sizes[1], sizes[:1])
        with torch.compiler.set_stance(stance):
            actual = torch.autograd.grad(compiled(x, y, lengths), (x, y))
        torch.testing.assert_close(actual, torch.autograd.grad(loss(x, y, lengths), (x, y)))


@pytest.mark.slow
def test_compiled_code_refuses_the_derivatives_that_it_lacks():
    x, y = inputs()
    torch.compiler.reset()
    values = torch.compile(trajops.soft_dtw, backend="aot_eager")(x, y)
    (gradient,) = torch.autograd.grad(values.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (gradient.square().sum() + x.sum()).backward()

    def along(x):
        return torch.func.jvp(lambda x: trajops.soft_dtw(x, y.detach()), (x,), (x,))

    with pytest.raises(NotImplementedError):
        torch.compile(along, backend="aot_eager")(x.detach())


@pytest.mark.slow
def test_an_alignments_backward_pass_inside_compiled_code():
    def step(x, y):
        trajops.soft_alignment(x, y).square().sum().backward()

    x, y = inputs()
    step(x, y)
    once = x.grad.clone()
    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(x, y)
    torch.testing.assert_close(x.grad, 2 * once)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["value", "gradient", "alignment", "path"])
def test_opcheck(backend, mode):
    x, y = (tensor.detach().float() for tensor in inputs())
    arguments = (
        x,
        y,
        torch.tensor([4, 2]),
        None,
        "sqeuclidean",
        torch.tensor(0.0 if mode == "path" else 1.0),
        2,
        mode,
        *("symmetric2", torch.tensor(0.5), False, False),
        backend,
    )
    assert set(torch.library.opcheck(torch.ops.trajops.align, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck_of_the_cpu_ops():
    pytest.importorskip("numba")
    x, y = (tensor.detach() for tensor in inputs())
    column, limits = torch.full((2, 2, x.shape[1]), torch.inf).double(), torch.full((2,), 50.0).double()
    for name, *arguments in (
        ("alignment_tangent", x, -x, None, None, torch.tensor(1.0), 2),
        ("hard_block", x.float(), y.float(), None, None, "manhattan", 2, False, None),
        ("monotonic_alignment", x.mT.contiguous(), None, None),
        ("match_ends", x, y.flatten(0, 1), column, 0, "sqeuclidean", torch.tensor(0.5)),
        ("unpadded_lengths", x, None, torch.arange(2), "x", "x_lengths"),
        ("score_windows", x, y.flatten(0, 1), limits, 1, True, "sqeuclidean"),
    ):
        outcomes = torch.library.opcheck(getattr(torch.ops.trajops, name), (*arguments, "numba"))
        assert set(outcomes.values()) == {"SUCCESS"}


def test_no_value_is_read_on_the_host(bodies_on_meta):
    x = torch.empty(3, 8, 2, device="meta", requires_grad=True)
    lengths = torch.empty(3, dtype=torch.int64, device="meta")
    for function in (trajops.soft_dtw, trajops.soft_dtw_divergence, trajops.dtw):
        values = function(x, x, band=2, cost="cosine", x_lengths=lengths, y_lengths=[1, 2, 3])
        assert torch.autograd.grad(values.sum(), x)[0].shape == x.shape


def test_autocast_and_inference_mode_change_nothing(backend):
    x, y = torch.randn(2, 6, 3, requires_grad=True), torch.randn(2, 7, 3)

    def results():
        alignment = trajops.soft_alignment(x, y, cost="cosine")
        return trajops.soft_dtw(x, y), torch.autograd.grad(alignment.square().sum(), x)[0]

    with torch.inference_mode():
        inferred, lengths = trajops.soft_dtw(x, y), torch.tensor([7, 7])
    expected = results()
    with torch.autocast("cpu"):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert torch.equal(inferred, expected[0])
    assert torch.autograd.grad(trajops.soft_dtw(x, y, y_lengths=lengths).sum(), x)[0].any()


def test_the_second_derivative_of_a_nan_pair_is_nan(backend):
    costs = torch.rand(2, 4, 4, dtype=torch.float64)
    costs[0, 1, 2] = torch.nan
    values = trajops.soft_dtw_from_cost(costs.requires_grad_(), x_lengths=[3, 3])
    (alignment,) = torch.autograd.grad(values.sum(), costs, create_graph=True)
    (second,) = torch.autograd.grad(alignment, costs, torch.rand_like(costs))
    assert second[0, 1, 1].isnan()
    assert second[1].isfinite().all()
    assert not second[:, 3].any()


@pytest.mark.parametrize("band", [None, 1])
def test_the_entropy_of_an_alignment_ignores_the_cells_that_no_path_may_take(backend, band):
    """Its slope there is infinite."""
    costs = torch.rand(2, 5, 5, dtype=torch.float64, requires_grad=True)
    forbidden = torch.zeros(5, 5, dtype=torch.bool)
    forbidden[2, 1] = True

    def entropy(costs):
        values = trajops.soft_dtw_from_cost(costs.masked_fill(forbidden, torch.inf), band=band, **LENGTHS)
        (alignment,) = torch.autograd.grad(values.sum(), costs, create_graph=True)
        return torch.special.entr(alignment).sum()

    assert gradcheck(entropy, costs)


@pytest.mark.parametrize("steps", ["symmetric1", "symmetric2"])
def test_the_gradient_of_an_alignment_under_a_dispatch_mode(backend, steps):
    (x, y), upstream = inputs(), torch.randn(2, 4, 5, dtype=torch.float64)

    def gradients():
        return torch.autograd.grad(trajops.soft_alignment(x, y, steps=steps, **LENGTHS), (x, y), upstream)

    with FlopCounterMode(display=False):
        found = gradients()
    torch.testing.assert_close(found, gradients(), rtol=0, atol=0)
