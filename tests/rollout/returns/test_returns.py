import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.episodes.strategies import Boundaries, boundaries
from tests.oracles import returns as oracle
from trajops import Episodes, gae, vtrace


def on_policy_vtrace(rewards, values, episodes, **options):
    return vtrace(rewards, values, torch.zeros_like(values), episodes, **options)


both = pytest.mark.parametrize("estimate", [gae, on_policy_vtrace])


def check(name, truth, features=(), *, dtype=torch.float32, device="cpu", time_limits=True, **options):
    """Compare `gae` or `vtrace` with the oracle on random, strided data."""
    shape = (*truth.dones.shape, *features)
    *data, final_values = torch.randn(*shape, 3 if name == "gae" else 4).to(device, dtype).unbind(-1)
    options["last_value"] = torch.randn(shape).select(truth.time_dim, 0).to(device, dtype)
    if time_limits:
        options |= {
            "terminated": truth.dones & (torch.rand(truth.dones.shape) < 0.5),
            "final_values": final_values,
        }
    results = {"gae": gae, "vtrace": vtrace}[name](*data, truth.episodes, **options)
    expected = getattr(oracle, name)(*data, truth.dones, truth.time_dim, **options)
    tolerance = {torch.float64: 1e-13, torch.float32: 1e-5}.get(dtype, torch.finfo(dtype).eps)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.device.type) == (dtype, torch.device(device).type)
        assert result.is_contiguous()
        torch.testing.assert_close(result.double().cpu(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.contract
@settings(max_examples=25)
@given(boundaries(max_rows=3), st.sampled_from([(), (1,), (2,)]), st.booleans(), st.sampled_from([0.9, 0, 1]))
def test_gae_against_the_oracle(watch, device, truth, features, time_limits, lam):
    check("gae", truth, features, device=device, time_limits=time_limits, lam=lam, gamma=0.8)


@pytest.mark.contract
@settings(max_examples=25)
@given(
    boundaries(max_rows=3), st.sampled_from([(), (2,)]), st.booleans(), st.sampled_from([1.5, 0, math.inf])
)
def test_vtrace_against_the_oracle(watch, device, truth, features, time_limits, rho_clip):
    check("vtrace", truth, features, device=device, time_limits=time_limits, rho_clip=rho_clip, c_clip=0.9)


@pytest.mark.contract
@pytest.mark.parametrize("name", ["gae", "vtrace"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "time_dim"),
    [((70,), 0), ((3, 32), 1), ((5, 17), 1), ((6, 37), 0), ((2, 4, 32), 1), ((2, 2100), 0)],
)
def test_sizes_around_vectors_and_tiles(backend, name, dtype, shape, time_dim):
    cuts = torch.rand([size + (axis == time_dim) for axis, size in enumerate(shape)]) < 0.05
    check(name, Boundaries(cuts, time_dim, True), dtype=dtype)


@pytest.mark.parametrize("time_dim", [0, 1])
def test_threads_change_nothing(backend, threads, time_dim):
    rewards, values, log_ratios = torch.randn(3, 301, 1001)
    episodes = Episodes.from_dones(torch.rand(301, 1001) < 0.02, time_dim=time_dim)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(vtrace(rewards, values, log_ratios, episodes, last_value=1))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["gae", "vtrace"])
def test_other_precisions(every_backend, device, name, dtype):
    check(name, Boundaries(torch.rand(21, 2) < 0.1, 0, True), dtype=dtype, device=device)


@given(boundaries(min_steps=2), st.data())
def test_windows_equal_the_uncut_rollout(backend, truth, data):
    """The step after a window hands it the target that the rest of the episode would have given."""
    axis, cut = truth.time_dim, data.draw(st.integers(1, truth.steps - 1))
    rewards, values = torch.randn(2, *truth.dones.shape)
    whole = gae(rewards, values, truth.episodes, last_value=1, lam=0.5)[1]
    carried = torch.lerp(values, whole, 0.5).select(axis, cut)
    early = rewards.narrow(axis, 0, cut), values.narrow(axis, 0, cut), truth.window(0, cut).episodes
    torch.testing.assert_close(gae(*early, last_value=carried, lam=0.5)[1], whole.narrow(axis, 0, cut))


@both
@pytest.mark.parametrize("dones", [torch.tensor([1, 0], dtype=torch.uint8), [2, 0], [-1.0, -0.0], [1j, 0]])
def test_any_flag_but_zero_is_true(every_backend, device, estimate, dones):
    rewards, values = torch.ones(2, device=device), torch.zeros(2, device=device)
    episodes = Episodes.from_dones(dones, time_dim=0)
    for ends in ({}, {"terminated": dones, "final_values": rewards}):
        assert estimate(rewards, values, episodes, last_value=0, **ends)[0].tolist() == [1, 1]


@pytest.mark.parametrize(("gamma", "lam", "expected"), [(0, 0.9, [0, -1]), (1, 0, [2, 2]), (0, 0, [0, -1])])
def test_gamma_or_lam_of_zero(every_backend, device, gamma, lam, expected):
    rewards, values = torch.tensor([[1.0, 1.0], [1.0, 2.0]], device=device)
    episodes = Episodes.from_dones([0, 0], time_dim=0)
    assert gae(rewards, values, episodes, last_value=3, gamma=gamma, lam=lam)[0].tolist() == expected


@both
@pytest.mark.parametrize(("terminated", "expected"), [(0, 0), (1, -1)])
def test_only_a_time_limit_bootstraps_and_from_its_own_episode(
    every_backend, device, estimate, terminated, expected
):
    rewards, values = torch.tensor([[0.0, 0.0], [1.0, 100.0]], device=device)
    ends = {"terminated": [terminated, 0], "final_values": torch.ones(2, device=device)}
    advantages, _ = estimate(
        rewards, values, Episodes.from_dones([1, 0], time_dim=0), last_value=0, gamma=1, **ends
    )
    assert advantages[0] == expected


@pytest.mark.slow_in_triton
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", [0, 1, 2])
@pytest.mark.parametrize("features", [(), (2,)])
def test_nan_stays_in_its_episode(every_backend, device, poison, poisoned, features):
    episodes = Episodes.from_lengths([3, 14, 3])
    data = torch.randn(3, 20, *features, device=device)
    data[poisoned, 3:17] = poison
    unread = torch.full_like(data[0], poison)
    options = {"last_value": unread[0], "terminated": episodes.dones, "final_values": unread}
    for result in (*gae(*data[:2], episodes, **options), *vtrace(*data, episodes, **options)):
        assert result[:3].isfinite().all()
        assert result[17:].isfinite().all()
    assert result[3:17].isfinite().all() == (poisoned == 2 and poison == math.inf)


def test_extreme_ratios(every_backend, device):
    log_ratios = torch.tensor([-math.inf, -1e4, -80, 0, 80, 1e4, math.inf], device=device)
    data = (
        torch.ones_like(log_ratios),
        torch.zeros_like(log_ratios),
        log_ratios,
        Episodes.from_lengths([1] * 7),
    )
    for clip in (2, math.inf):
        advantages, _ = vtrace(*data, last_value=0, rho_clip=clip)
        torch.testing.assert_close(advantages, log_ratios.exp().clamp(max=clip), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("rewards", "values", "result"),
    [
        (torch.int64, torch.half, torch.half),
        (torch.float, torch.bfloat16, torch.float),
        (torch.double, torch.float, torch.double),
    ],
)
def test_mixed_dtypes_promote_under_autocast_too(every_backend, device, rewards, values, result):
    data = torch.ones(2, dtype=rewards, device=device), torch.ones(2, dtype=values, device=device)
    with torch.autocast(device.type):
        advantages, _ = gae(*data, Episodes.from_lengths([2]), last_value=0, gamma=0.5)
    assert (advantages.dtype, advantages.tolist()) == (result, [0.5, 0])


@both
@pytest.mark.parametrize("shape", [(0, 3, 1), (3, 0, 1), (3, 2, 0)])
def test_empty(every_backend, device, estimate, shape):
    zeros = torch.zeros(shape, device=device)
    results = estimate(zeros, zeros, Episodes.from_dones(torch.zeros(shape[:2]), time_dim=0), last_value=0)
    assert [result.shape for result in results] == [shape, shape]


def test_results_carry_no_gradient(backend):
    x, episodes = torch.randn(3, requires_grad=True), Episodes.from_lengths([3])
    results = vtrace(x, x, x, episodes, last_value=x[0], terminated=episodes.dones + 0 * x, final_values=x)
    assert not any(result.requires_grad for result in results)
    gradient = torch.func.grad(lambda x: (x * gae(x, x, episodes, last_value=0)[0]).sum())(x)
    assert torch.equal(gradient, gae(x, x, episodes, last_value=0)[0])


def rollout_loss(rewards, values, starts, last):
    episodes = Episodes.from_starts(starts, time_dim=0, last=last)
    ends = {"terminated": episodes.dones & (rewards > 0), "final_values": values}
    return (
        gae(rewards, values, episodes, last_value=0)[0]
        + vtrace(rewards, values, -rewards, episodes, last_value=values[0], **ends)[1]
    )


def test_vmap(backend):
    rewards, values, starts = torch.randn(5, 2, 3), torch.randn(5, 2), torch.rand(3, 5, 2) < 0.3
    mapped = torch.vmap(rollout_loss, (2, None, 0, None))(rewards, values, starts, True)
    looped = [rollout_loss(rewards[..., i], values, starts[i], True) for i in range(3)]
    torch.testing.assert_close(mapped, torch.stack(looped))


@pytest.mark.slow
def test_compiles_whole():
    compiled = torch.compile(rollout_loss, fullgraph=True, backend="aot_eager")
    for steps in (5, 7):
        inputs = (
            torch.randn(steps, 2),
            torch.randn(steps, 2),
            torch.rand(steps, 2) < 0.3,
            torch.tensor([0, 1]),
        )
        assert torch.equal(compiled(*inputs), rollout_loss(*inputs))


@pytest.mark.slow
def test_numbers_do_not_compile_again_for_each_value():
    def estimates(rewards, dones, number):
        episodes, options = Episodes.from_dones(dones, time_dim=0), {"last_value": number, "gamma": number}
        advantages, _ = gae(rewards, -rewards, episodes, lam=number, **options)
        return (
            advantages
            + vtrace(rewards, rewards, rewards, episodes, rho_clip=number, c_clip=number, **options)[1]
        )

    compiled = torch.compile(estimates, fullgraph=True, backend="aot_eager")
    inputs = torch.randn(5, 2), torch.rand(5, 2) < 0.3
    for number in torch.linspace(0.05, 0.95, 12).tolist():
        assert torch.equal(compiled(*inputs, number), estimates(*inputs, number))


FORKED = """
import os, signal, torch
from trajops import Episodes, gae, stack_frames

torch.set_num_threads(2)
x, starts = torch.ones(4, 200_000), torch.zeros(4, 200_000)
x.exp()
if os.fork() == 0:
    signal.alarm(100)
    episodes = Episodes.from_starts(starts, time_dim=0, last=False)
    ends = {"terminated": starts, "final_values": x}
    advantages, _ = gae(x, x, episodes, last_value=3.0, gamma=1, lam=1, **ends)
    print(advantages[:, -1].tolist(), stack_frames(x, episodes, 2)[-1, -1].tolist(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
@pytest.mark.unix
def test_a_forked_child_does_not_wait_for_its_parents_threads(backend):
    environment = os.environ | {"TRAJOPS_BACKEND": backend}
    done = subprocess.run([sys.executable, "-c", FORKED], env=environment, capture_output=True, text=True)
    assert done.stdout == "[6.0, 5.0, 4.0, 3.0] [1.0, 1.0]\n", done.stderr


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rewards": torch.zeros(2, 3)}, ValueError, r"rewards must have the episodes' shape \[3, 2\]"),
        ({"rewards": torch.zeros(3, 2, dtype=torch.cfloat)}, TypeError, "rewards must be real"),
        ({"rewards": torch.zeros(3, 2, device="meta")}, ValueError, "rewards must be on cpu"),
        ({"values": torch.zeros(3, 2, 1)}, ValueError, r"values must have shape \[3, 2\]"),
        ({"values": torch.zeros(3, 2).long()}, TypeError, "values must be float"),
        ({"log_ratios": None}, TypeError, "log_ratios must be a tensor"),
        ({"last_value": torch.zeros(1)}, ValueError, r"last_value must have shape \[2\]"),
        ({"last_value": "0"}, TypeError, "last_value must be a number"),
        ({"episodes": Episodes.from_starts(torch.zeros(3, 2), time_dim=0)}, ValueError, "`last`"),
        ({"final_values": torch.zeros(3, 2)}, ValueError, "so it needs terminated"),
        ({"terminated": [0, 0], "final_values": torch.zeros(3, 2)}, ValueError, "terminated must have"),
        ({"gamma": 1.5}, ValueError, "gamma must be at most 1"),
        ({"gamma": "0.9"}, TypeError, "gamma must be a number"),
        ({"rho_clip": -1}, ValueError, "rho_clip must be at least 0"),
        ({"c_clip": math.nan}, ValueError, "c_clip must be a number"),
    ],
)
def test_bad_input(change, error, message):
    zeros = torch.zeros(3, 2)
    good = {"rewards": zeros, "values": zeros, "log_ratios": zeros, "last_value": zeros[0]}
    with pytest.raises(error, match=message):
        vtrace(**good | {"episodes": Episodes.from_dones(zeros, time_dim=0)} | change)
