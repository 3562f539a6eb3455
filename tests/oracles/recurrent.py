"""Recurrent networks over resets, a row and a step at a time in float64, from torch.nn's equations."""

import itertools

import torch
from torch import nn


def _step(rnn, suffix, x, h, c):
    def affine(side, vector):
        product = getattr(rnn, f"weight_{side}{suffix}").double() @ vector
        return product + getattr(rnn, f"bias_{side}{suffix}").double() if rnn.bias else product

    a, b, n = affine("ih", x), affine("hh", h), rnn.hidden_size
    if isinstance(rnn, nn.GRU | nn.GRUCell):
        r = torch.sigmoid(a[:n] + b[:n])
        z = torch.sigmoid(a[n : 2 * n] + b[n : 2 * n])
        return (1 - z) * torch.tanh(a[2 * n :] + r * b[2 * n :]) + z * h, c
    if isinstance(rnn, nn.LSTM | nn.LSTMCell):
        i, f, g, o = (a + b).split(n)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return (getattr(rnn, f"weight_hr{suffix}").double() @ h if getattr(rnn, "proj_size", 0) else h), c
    return (torch.tanh(a + b) if rnn.nonlinearity == "tanh" else torch.relu(a + b)), c


def _scan(rnn, suffix, inputs, resets, h, c, at_start):
    outputs = []
    for x, reset in zip(inputs, resets, strict=True):
        if reset:
            h, c = at_start
        h, c = _step(rnn, suffix, x, h, c)
        outputs.append(h)
    return outputs, h, c


def unroll(rnn, x, starts, dones, time_dim, state=None, initial=None):
    """The output and the next window's state, with no dropout."""
    is_cell, is_lstm = isinstance(rnn, nn.RNNCellBase), isinstance(rnn, nn.LSTM | nn.LSTMCell)
    suffixes = [""] if is_cell else [f"_l{layer}" for layer in range(rnn.num_layers)]
    both_ways = getattr(rnn, "bidirectional", False)
    x, starts, dones = x.double().movedim(time_dim, -2), *(f.movedim(time_dim, -1) for f in (starts, dones))
    zero_h, zero_c = (
        x.new_zeros(getattr(rnn, "proj_size", 0) or rnn.hidden_size),
        x.new_zeros(rnn.hidden_size),
    )

    def h_and_c(given, layer, row, default):
        if given is None:
            return default
        parts = [(part if is_cell else part[layer])[row].double() for part in (given if is_lstm else [given])]
        return parts if is_lstm else (parts[0], zero_c)

    rows, last_h, last_c = [], [], []
    for row, index in enumerate(itertools.product(*map(range, starts.shape[:-1]))):
        values = list(x[index])
        for layer, suffix in enumerate(suffixes):
            at_start = h_and_c(initial, layer, 0, (zero_h, zero_c))
            h, c = h_and_c(state, layer, row, at_start)
            outputs, h, c = _scan(rnn, suffix, values, starts[index].tolist(), h, c, at_start)
            if both_ways:
                ends = dones[index].tolist()[::-1]
                behind, _, _ = _scan(rnn, f"{suffix}_reverse", values[::-1], ends, zero_h, zero_c, at_start)
                outputs = [torch.cat(pair) for pair in zip(outputs, behind[::-1], strict=True)]
            values = outputs
            last_h.append(at_start[0] if dones[index][-1] else h)
            last_c.append(at_start[1] if dones[index][-1] else c)
        rows.append(torch.stack(values))

    output = torch.stack(rows).reshape(*starts.shape, -1).movedim(-2, time_dim)
    if both_ways:
        return output, None
    h, c = (torch.stack(part).unflatten(0, (len(rows), -1)).transpose(0, 1) for part in (last_h, last_c))
    if is_cell:
        h, c = h[0], c[0]
    return output, (h, c) if is_lstm else h
