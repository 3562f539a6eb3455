"""The cases of `unroll`, forward and backward. Each call finds its episodes anew, as a trainer's does."""

from functools import partial

import torch
from torch import nn

from benchmarks.bench_unroll import METHODS, SHAPES
from benchmarks.gpu.work import Case, Work, size, with_gradients
from trajops import Episodes

FEW_ROWS_WIDE_LAYER = 128, 16, 512, 512, 0.01


def compiled_loop(compile):
    """The input's product for all steps at once, then one compiled step at a time."""

    @compile
    def step(sums, start, weight, bias, h, c=None):
        h = h.masked_fill(start, 0)
        own = nn.functional.linear(h, weight, bias)
        if c is None:
            (r, z, n), (own_r, own_z, own_n) = sums.chunk(3, 1), own.chunk(3, 1)
            return (torch.lerp((n + (r + own_r).sigmoid() * own_n).tanh(), h, (z + own_z).sigmoid()),)
        i, f, g, o = (sums + own).chunk(4, 1)
        c = f.sigmoid() * c.masked_fill(start, 0) + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def loop(rnn, x, episodes, state):
        parts, outputs = [part[0] for part in (state if isinstance(state, tuple) else [state])], []
        sums = nn.functional.linear(x, rnn.weight_ih_l0, rnn.bias_ih_l0)
        for of_step, start in zip(sums.unbind(), episodes.starts[..., None].unbind(), strict=True):
            parts = step(of_step, start, rnn.weight_hh_l0, rnn.bias_hh_l0, *parts)
            outputs.append(parts[0])
        return torch.stack(outputs)

    return loop


def unroll(kind, shape, device, dtype):
    steps, rows, features, hidden, ends = size(device, shape, (2, 3, 2, 4, 0.5))
    rnn = kind(features, hidden).to(device, dtype)

    def draw():
        if ends < 1:
            dones = torch.rand(steps, rows, device=device) < ends
        else:
            dones = torch.arange(steps * rows, device=device).view(rows, steps).T % ends == ends - 1
        shapes = [
            (steps, rows, hidden),
            (steps, rows, features),
            *[(1, rows, hidden)] * (1 + (kind is nn.LSTM)),
        ]
        return [dones.contiguous(), *(torch.randn(shape, device=device) for shape in shapes)]

    def train(method, dones, upstream, *leaves):
        def output(x, *state):
            episodes = Episodes.from_dones(dones, time_dim=0)
            return method(rnn, x, episodes, state if kind is nn.LSTM else state[0])

        return with_gradients(output, leaves, upstream, rnn.parameters())

    return Work(
        draw,
        partial(train, METHODS["unroll"]),
        lambda compile: partial(train, compiled_loop(compile)),
        peers={"packed cuDNN": partial(train, METHODS["packed"])},
        floors={"cuDNN, no resets": partial(train, METHODS["no resets"])},
        launches=2,
    )


def case(kind, shape, tf32):
    steps, rows, features, hidden, _ = shape
    return Case(
        f"unroll.{kind.__name__.lower()}.b{rows}.{'tf32' if tf32 else 'default'}",
        f"T {steps}, {features} -> {hidden}" + ", TF32" * tf32,
        partial(unroll, kind, shape),
        {"packed cuDNN": 1},
        tf32=tf32,
        coarse=True,
        compiled=tf32 and rows in (16, 4096),
    )


CASES = [
    case(kind, shape, tf32)
    for tf32 in (True, False)
    for kind in (nn.GRU, nn.LSTM)
    for shape in [FEW_ROWS_WIDE_LAYER, *SHAPES]
]
