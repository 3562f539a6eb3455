"""Soft-DTW beside tslearn and pysdtw. Arguments pick from `TABLES`."""

import sys
import warnings

import torch

import trajops
from benchmarks.harness import duration, peak_megabytes, print_machine, print_table, race
from benchmarks.headline import bytes_of, headline

HEADLINE = [(128, 100, 100, 2), (32, 512, 512, 64), (1, 4096, 4096, 16)]
ODD = [
    (2, 300, 300, 3),
    (3, 1000, 37, 1),
    (5, 211, 173, 13),
    (9, 45, 700, 5),
    (17, 129, 129, 7),
    (20, 150, 150, 32),
    (1000, 24, 24, 1),
    (4, 400, 400, 512),
    (4, 10, 5000, 2),
    (8, 32, 32, 2),
]
RAGGED = [(64, 300, 300, 8), (7, 800, 500, 3)]
# Two exponentials and a logarithm at 15 each, and 10 more; a channel adds 3. The backward pass is not
# counted, as it skips the tiles that hold next to none of the paths.
SOFT_CELL_FLOPS = 55


def matmul_cost(x, y):
    return torch.baddbmm(x.square().sum(2)[:, :, None] + y.square().sum(2)[:, None], x, y.mT, alpha=-2)


def peers(cost=None):
    import pysdtw
    from tslearn.metrics import SoftDTWLossPyTorch

    return {
        "tslearn": SoftDTWLossPyTorch(gamma=1.0, dist_func=cost or matmul_cost),
        "pysdtw": pysdtw.SoftDTW(
            gamma=1.0, dist_func=cost or pysdtw.distance.pairwise_l2_squared, use_cuda=False
        ),
    }


def with_gradients(loss, *inputs):
    def run():
        values = loss(*inputs)
        return values, *torch.autograd.grad(values.sum(), inputs)

    return run


def gradient_error(results, exact):
    """Relative L2, of the first pair."""
    return max(((a[0] - b[0]).norm() / b.norm()).item() for a, b in zip(results[1:], exact[1:], strict=True))


def exact_first_pair(x, y, lengths):
    x, y = (series[:1].detach().double().requires_grad_() for series in (x, y))
    with trajops.use_backend("torch"):
        return with_gradients(
            lambda x, y: trajops.soft_dtw(x, y, **{k: v[:1] for k, v in lengths.items()}), x, y
        )()


def turns(cells):
    """Many short turns outlast a slow spell of the machine, but a peer's call on many cells takes seconds."""
    return {"seconds": 1, "rounds": 10 if cells < 5e6 else 5}


def speed_row(batch, rows, columns, channels, ragged=False):
    x, y = (torch.randn(batch, length, channels, requires_grad=True) for length in (rows, columns))
    n, m = (torch.randint(length // 4, length + 1, (batch,)) for length in (rows, columns))
    lengths = {"x_lengths": n, "y_lengths": m} if ragged else {}
    contenders = {"trajops": with_gradients(lambda x, y: trajops.soft_dtw(x, y, **lengths), x, y)}
    exact, results = exact_first_pair(x, y, lengths), contenders["trajops"]()
    errors = {"trajops": gradient_error(results, exact)}
    assert errors["trajops"] < 1e-4
    for name, loss in peers().items():
        contenders[name] = with_gradients(loss, x, y)
        if ragged:  # They take no lengths. The padded batch gives other values, but it races too.

            def one_by_one(x, y, loss=loss):
                return torch.cat(
                    [loss(a[None, :i], b[None, :j]) for a, b, i, j in zip(x, y, n, m, strict=True)]
                )

            contenders[f"{name}, padded"], contenders[name] = (
                contenders[name],
                with_gradients(one_by_one, x, y),
            )
        theirs = contenders[name]()
        torch.testing.assert_close(results[0], theirs[0], rtol=1e-4, atol=1e-3)
        errors[name] = gradient_error(theirs, exact)
    times = race(contenders, **turns(batch * rows * columns))
    ours = times.pop("trajops")
    fastest = min(times, key=times.get)
    cells = int((n * m).sum()) if ragged else batch * rows * columns
    shape = f"{batch}, {rows} x {columns}, {channels}{', ragged' * ragged}"
    peer = f"{duration(times[fastest])} ({fastest})"
    shown = f"{times[fastest] / ours:.1f} x"
    if (batch, rows, columns, channels) in (*HEADLINE, ODD[-1]):
        work, flops = f"soft-DTW, B {batch}, N {rows}, D {channels}", cells * (3 * channels + SOFT_CELL_FLOPS)
        headline(work, fastest, times[fastest], ours, moved=2 * bytes_of(x, y), flops=flops)
    accuracy = f"{errors['trajops']:.0e} against {errors[fastest.split(',')[0]]:.0e}"
    return (
        shape,
        duration(ours),
        f"{ours / cells * 1e9:.2f}",
        peer,
        shown,
        accuracy,
    )


def speed(title, shapes, **options):
    header = ["B, N x M, D", "trajops", "ns a cell", "fastest peer", "ratio", "gradient error"]
    print_table(title, header, (speed_row(*shape, **options) for shape in shapes))


def batch_sizes():
    sizes = range(2, 21)
    ratios = [speed_row(batch, 200, 200, 8)[4].removesuffix(" x") for batch in sizes]
    print_table(
        "Soft-DTW at every small batch, N = M 200, D 8", ["B", *map(str, sizes)], [["ratio", *ratios]]
    )


def given_row(batch, rows, columns):
    costs = matmul_cost(torch.randn(batch, rows, 2), torch.randn(batch, columns, 2)).requires_grad_()
    ours = with_gradients(trajops.soft_dtw_from_cost, costs)
    contenders = {
        name: with_gradients(lambda costs, loss=loss: loss(costs, costs), costs)
        for name, loss in peers(lambda costs, _: costs).items()
    }
    for theirs in contenders.values():
        torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=5e-3)
    times = race(contenders | {"trajops": ours}, **turns(costs.numel()))
    time = times.pop("trajops")
    fastest = min(times, key=times.get)
    return (
        f"{batch}, {rows} x {columns}",
        duration(time),
        f"{time / costs.numel() * 1e9:.2f}",
        f"{duration(times[fastest])} ({fastest})",
        f"{times[fastest] / time:.1f} x",
    )


def given():
    header = ["B, N x M", "trajops", "ns a cell", "fastest peer", "ratio"]
    print_table("Soft-DTW of given costs", header, (given_row(*shape[:3]) for shape in HEADLINE[:2]))


def memory_row(batch, length, channels, band=None, gradient=True):
    setup = f"""
import torch, trajops
def run(x, y):
    values = trajops.soft_dtw(x, y, band={band})
    return torch.autograd.grad(values.sum(), (x, y)) if {gradient} else values
run(*(torch.randn(2, 9, 2, requires_grad={gradient}) for _ in "xy"))
x, y = (torch.randn({batch}, {length}, {channels}, requires_grad={gradient}) for _ in "xy")
"""
    notes = (f", band {band}" if band else "") + ("" if gradient else ", no gradient")
    return f"{batch}, {length:,}, {channels}{notes}", f"{peak_megabytes(setup, 'run(x, y)'):.1f} MB"


def memory():
    cases = [
        (32, 512, 64),
        (1, 40_000, 4),
        (1, 40_000, 4, None, False),
        (1, 40_000, 4, 10),
        (1, 400_000, 4, 10),
        (16, 100_000, 1, 50),
    ]
    print_table(
        "Soft-DTW: peak memory beyond the inputs", ["B, N = M, D", "trajops"], (memory_row(*c) for c in cases)
    )


TABLES = {
    "headline": lambda: speed("Soft-DTW, forward and backward", HEADLINE),
    "odd": lambda: speed("Soft-DTW at odd shapes", ODD),
    "ragged": lambda: speed("Soft-DTW, lengths from a quarter to all of N and M", RAGGED, ragged=True),
    "batches": batch_sizes,
    "given": given,
    "memory": memory,
}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="tslearn|pysdtw|numba")
    torch.manual_seed(0)
    print_machine("tslearn", "pysdtw")
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
