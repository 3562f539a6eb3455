"""`unroll`, forward and backward, against the usual ways to run an RNN through resets.

Give row numbers as arguments to run only those shapes.
"""

import sys
import time

import torch
from torch import nn

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import bytes_of, headline
from trajops import Episodes, unroll

# T, B, input, hidden, and dones: a period in steps, or a chance.
SHAPES = [(97, 64, 128, 128, 7), (128, 8, 64, 64, 0.01), (24, 1024, 48, 256, 0.02), (24, 4096, 48, 256, 0.02)]
TIMED_ONCE_FROM = 1.0  # Seconds. For a slower peer, the call that checks its result is also its timing.


def each(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def step_loop(rnn, x, episodes, state):
    outputs = []
    for step, kept in zip(x.split(1), (~episodes.starts).float().unsqueeze(-1), strict=True):
        output, state = rnn(step, each(kept.mul, state))
        outputs.append(output)
    return torch.cat(outputs)


def segment_states(episodes, state):
    """The given state for each row's first segment, and zero for the others."""
    firsts, count = episodes.segment_ids[0], len(episodes.lengths)
    return each(lambda part: part.new_zeros(1, count, part.shape[-1]).index_copy(1, firsts, part), state)


def packed(rnn, x, episodes, state):
    return episodes.unpack(rnn(episodes.pack(x), segment_states(episodes, state))[0])


def padded(rnn, x, episodes, state):
    output, _ = rnn(episodes.pad(x).transpose(0, 1), segment_states(episodes, state))
    return episodes.unpad(output.transpose(0, 1))


METHODS = {
    "unroll": lambda rnn, x, episodes, state: unroll(rnn, x, episodes, state)[0],
    "step loop": step_loop,
    "packed": packed,
    "padded": padded,
    "no resets": lambda rnn, x, episodes, state: rnn(x, state)[0],
}
PEERS = {
    "step loop": "torch, a step at a time",
    "packed": "torch, on packed episodes",
    "padded": "torch, on padded episodes",
}


def measure(kind, steps, rows, features, hidden, ends):
    torch.manual_seed(0)
    rnn, x = kind(features, hidden), torch.randn(steps, rows, features, requires_grad=True)
    parts = [torch.randn(1, rows, hidden, requires_grad=True) for _ in range(1 + (kind is nn.LSTM))]
    incoming = torch.randn(steps, rows, hidden)
    if ends < 1:
        dones = torch.rand(steps, rows) < ends
    else:
        dones = torch.arange(steps * rows).view(rows, steps).T % ends == ends - 1
    state = tuple(parts) if kind is nn.LSTM else parts[0]

    def train(method):
        output = method(rnn, x, Episodes.from_dones(dones, time_dim=0), state)
        grads = torch.autograd.grad(output, [x, *parts, *rnn.parameters()], incoming)
        return output.detach(), *grads

    expected, times, errors = train(step_loop), {}, {}
    for name in ("unroll", "packed", "padded"):
        start = time.perf_counter()
        found = train(METHODS[name])
        elapsed = time.perf_counter() - start
        pairs = zip(found, expected, strict=True)
        errors[name] = max(float((got - wanted).abs().max() / wanted.abs().max()) for got, wanted in pairs)
        assert errors[name] < 1e-4, f"{name} is off by {errors[name]:.1e}"
        if name != "unroll" and elapsed > TIMED_ONCE_FROM:
            times[name] = elapsed
    contenders = {name: lambda m=method: train(m) for name, method in METHODS.items() if name not in times}
    times |= race(contenders, seconds=0.6, rounds=3)

    ours = times["unroll"]
    flops = 6 * steps * rows * (rnn.weight_ih_l0.numel() + rnn.weight_hh_l0.numel())
    if rows != 1024:
        fastest = min(PEERS, key=times.get)
        work, moved = f"{kind.__name__} with resets, T {steps}, B {rows}", 2 * bytes_of(x, incoming)
        headline(work, PEERS[fastest], times[fastest], ours, moved=moved, flops=flops)
    resets = f"{ends:.0%}" if ends < 1 else f"every {ends}"
    peers = (f"{duration(times[name])} ({times[name] / ours:.1f}x)" for name in list(METHODS)[1:])
    shape = f"{steps}, {rows}, {features} -> {hidden}, {resets}"
    return (
        kind.__name__,
        shape,
        duration(ours),
        f"{flops / ours / 1e9:.0f}",
        *peers,
        f"{errors['unroll']:.0e}",
    )


def main(chosen=()):
    print_machine()
    shapes = [SHAPES[int(index)] for index in chosen] or SHAPES
    print_table(
        "`unroll`, forward + backward (in brackets: times as long as unroll)",
        ["", "T, B, input -> hidden, dones", "unroll", "GFLOP/s", *list(METHODS)[1:], "error"],
        (measure(kind, *shape) for shape in shapes for kind in (nn.GRU, nn.LSTM)),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
