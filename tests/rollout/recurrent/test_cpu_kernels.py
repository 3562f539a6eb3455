"""Sizes that reach every edge of the CPU kernels' tiles, panels, blocks, shares and chunks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.rollout.recurrent.helpers import (
    assert_matches_oracle,
    assert_matches_portable,
    gated,
    random_episodes,
    random_state,
    results_and_gradients,
)
from trajops import unroll

pytest.importorskip("numba")
from trajops._runtime import threads as runtime_threads
from trajops._runtime.cpu import launch
from trajops.rollout.recurrent.cpu import backward, forward, plan


@pytest.fixture(autouse=True)
def _poisoned_memory(monkeypatch):
    """What a kernel reads without having written it is NaN."""
    empty, scratch_at = backward.empty, launch.scratch_at

    def poisoned_scratch(size):
        memory, address = scratch_at(size)
        memory[:size] = 255
        return memory, address

    for module, allocator in (backward, "empty"), (backward, "recycled"), (forward, "recycled"):
        monkeypatch.setattr(module, allocator, lambda *args: empty(*args).fill_(torch.nan))
    monkeypatch.setattr(launch, "scratch_at", poisoned_scratch)


@pytest.mark.contract
@gated
@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 14)),
    features=st.sampled_from([1, 7, 16, 33, 64, 70]),
    hidden=st.sampled_from([1, 15, 16, 32, 49, 64, 65, 130]),
    count=st.sampled_from([1, 2, 3, 7]),
    block=st.sampled_from([2, 7, 48]),
    lines=st.sampled_from([1, 20, 256]),
    shared=st.booleans(),
    with_initial=st.booleans(),
)
def test_any_cut_of_the_work(
    kind, monkeypatch, threads, shape, features, hidden, count, block, lines, shared, with_initial
):
    threads(count)
    monkeypatch.setattr(runtime_threads, "_MICROSECONDS_PER_THREAD", 1e-9)
    monkeypatch.setattr(plan, "_BLOCK_ROWS", block)
    monkeypatch.setattr(forward, "FORWARD_LINES", lines)
    monkeypatch.setattr(backward, "BACKWARD_LINES", lines)
    monkeypatch.setattr(plan, "_SHARED_FROM_BYTES", 0 if shared else 1 << 40)
    assert_matches_portable(
        kind(features, hidden), random_episodes(*shape, time_dim=1), with_initial=with_initial
    )


@pytest.mark.contract
@gated
@pytest.mark.parametrize(("steps", "rows", "features", "hidden"), [(9, 430, 48, 64), (600, 1, 5, 256)])
def test_the_default_plans(kind, threads, steps, rows, features, hidden):
    threads(2)
    assert_matches_portable(kind(features, hidden), random_episodes(steps, rows, chance=0.05))


@gated
def test_float64_is_exact_to_rounding(kind):
    assert_matches_oracle(kind(9, 37, 2).double(), random_episodes(3, 7, time_dim=1))


@gated
def test_saturated_gates(kind):
    rnn, episodes = kind(1, 20), random_episodes(6, 3)
    assert_matches_oracle(rnn, episodes, scale=1e8)
    x = torch.tensor([3e38, -3e38, torch.inf, -torch.inf, 0, 0]).view(6, 1, 1).expand(6, 3, 1)
    assert unroll(rnn, x, episodes)[0].abs().max() <= 1


@gated
def test_small_signals_keep_their_digits(kind):
    rnn, x, episodes = kind(3, 20, bias=False), 1e-12 * torch.randn(5, 2, 3), random_episodes(5, 2, chance=0)
    assert_close(1e12 * unroll(rnn, x, episodes)[0], 1e12 * rnn(x)[0])


@gated
def test_a_repeat_on_several_threads_is_bit_for_bit(kind, threads):
    threads(2)
    rnn, x, episodes = kind(20, 70), torch.randn(12, 130, 20), random_episodes(12, 130)
    state = random_state(rnn, 130)
    first, *others = (
        results_and_gradients(lambda rnn, x, state: unroll(rnn, x, episodes, state), rnn, x, state)
        for _ in range(4)
    )
    assert_close(others, [first] * 3, rtol=0, atol=0)


def test_denormals_work_again_afterwards():
    unroll(nn.GRU(3, 5), torch.randn(4, 3), random_episodes(4))[0].sum().backward()
    assert (torch.tensor(1e-38) / 4).view(torch.int32) > 0
