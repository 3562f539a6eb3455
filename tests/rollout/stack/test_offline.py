import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.episodes.strategies import boundaries
from tests.oracles.stack import stacks
from trajops import Episodes, stack_frames, use_backend
from trajops.episodes.flags import Marks


def random_frames(shape, dtype=torch.float32, device="cpu"):
    return torch.randint(0, 2 if dtype == torch.bool else 100, shape).to(device, dtype)


def scattered(x, how):
    """The same values with other strides."""
    if how == "sliced" and x.ndim:
        return x.repeat_interleave(2, 0)[::2]
    backwards = list(range(x.ndim))[::-1]
    return x.permute(backwards).contiguous().permute(backwards) if how == "reversed" else x


def padding_of(fill):
    return {} if fill is None else {"padding": "constant", "value": fill}


@pytest.mark.contract
@settings(max_examples=120)
@given(boundaries(max_steps=6, max_rows=3), st.data())
def test_every_option_against_the_oracle(watch, device, truth, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    axis, shape = truth.time_dim, truth.starts.shape
    n, fill, frame = pick(3, 1, 2, 8), pick(None, 7), pick((2, 3), (), (1,), (3, 1, 2), (33,))
    dim = pick(None, *range(-len(frame), 0))
    x = random_frames((*shape, *frame), pick(torch.float32, torch.uint8, torch.float64), device)
    options, starts = {"dim": dim}, truth.starts.clone()
    past = pick("history", "circular", None)
    if past == "history":
        history = stacks(x, starts, axis, n, dim=dim).select(axis, 0)
        options["history"] = scattered(random_frames(history.shape, x.dtype, device), pick(None, "reversed"))
    elif past == "circular":
        options["circular"] = True
        starts.select(axis, 0).logical_or_(truth.dones.select(axis, -1))
    if pick(False, True):
        options["next_frames"] = scattered(x + 100, pick(None, "sliced", "reversed"))
    expected = stacks(x, starts, axis, n, fill=fill, **options)
    if pick(False, True):
        options["at"] = tuple(torch.randint(-size, size, pick((12,), (2, 1), ())) for size in shape)
        expected = expected[options["at"]]
    if pick(False, True):
        options["out"] = scattered(torch.zeros_like(expected), pick(None, "reversed"))

    x = scattered(x, pick(None, "sliced", "reversed"))
    result = stack_frames(x, truth.episodes, n, **options, **padding_of(fill))
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert result is options["out"] if "out" in options else result.is_contiguous()


@given(boundaries(min_steps=2), st.integers(1, 5), st.sampled_from([None, -1]), st.data())
def test_windows_equal_the_uncut_rollout(backend, truth, n, fill, data):
    axis = truth.time_dim
    x = torch.randn(*truth.starts.shape, 2, 2)
    cuts = sorted(data.draw(st.sets(st.integers(1, truth.steps - 1), min_size=1)))
    parts, history = [], None
    for begin, end in zip([0, *cuts], [*cuts, truth.steps], strict=True):
        window, episodes = x.narrow(axis, begin, end - begin), truth.window(begin, end).episodes
        parts.append(stack_frames(window, episodes, n, dim=-1, history=history, **padding_of(fill)))
        history = parts[-1].select(axis, -1)
    assert torch.equal(torch.cat(parts, axis), stack_frames(x, truth.episodes, n, dim=-1, **padding_of(fill)))


def test_same_padding_repeats_the_whole_frame(backend):
    episodes = Episodes.from_dones([[0, 0]], time_dim=1)
    result = stack_frames(torch.tensor([[[1, 2], [3, 4]]]), episodes, 2, dim=-1)
    assert result.tolist() == [[[1, 2, 1, 2], [1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("dones", "expected"), [([0], [[1, 1]]), ([0, 0], [[1, 1], [1, 2]]), ([0, 1], [[1, 1], [1, 2]])]
)
def test_one_short_row(backend, dones, expected):
    x = torch.arange(1, len(dones) + 1)[None]
    assert stack_frames(x, Episodes.from_dones([dones], time_dim=1), 2).tolist() == [expected]


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_nan_stays_in_its_episode(backend, padding):
    x = torch.tensor([torch.nan, 1], requires_grad=True)
    episodes = Episodes.from_dones([1, 0], time_dim=0)
    assert stack_frames(x.detach(), episodes, 2, padding=padding)[1].isfinite().all()
    stack_frames(x, episodes, 2, padding=padding).square().sum().backward()
    assert x.grad[1].isfinite()


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int8, torch.uint16, torch.int64, torch.half, torch.bfloat16, torch.complex128],
    ids=str,
)
def test_any_dtype(every_backend, device, dtype):
    x, starts = random_frames((5, 2, 3), dtype, device), torch.rand(5, 2) < 0.3
    result = stack_frames(x, Episodes.from_starts(starts, time_dim=0), 3, padding="constant", value=1)
    assert result.dtype == dtype
    assert result.tolist() == stacks(x, starts, 0, 3, fill=1).tolist()


@pytest.mark.parametrize(
    "flags",
    [
        torch.tensor([0, 2, 0, 128], dtype=torch.uint8),
        torch.tensor([0, 256, 0, -(2**15)], dtype=torch.int16),
        torch.tensor([0, 2**32, 0, -(2**63)]),
        *(torch.tensor([0, torch.inf, -0.0, -2], dtype=d) for d in (torch.half, torch.float, torch.double)),
        torch.tensor([0, 1j, 0, 1]),
    ],
    ids=lambda flags: str(flags.dtype),
)
@pytest.mark.parametrize("at", [None, ([0, 1, 2, 3],)])
def test_any_flag_but_zero_is_true(every_backend, device, flags, at):
    result = stack_frames(torch.arange(4, device=device), Episodes.from_starts(flags, time_dim=0), 2, at=at)
    assert result.tolist() == [[0, 0], [1, 1], [1, 2], [3, 3]]


@pytest.mark.contract
@pytest.mark.slow_in_triton
@pytest.mark.parametrize(("n", "frame"), [(4, (47, 44, 1)), (3, (37, 19, 3)), (4, (16, 1)), (4, (15, 1))])
def test_channels_last_images(every_backend, device, threads, n, frame):
    threads(2)
    rows = 2 if every_backend == "triton" else 40  # Enough for two threads, or for several tiles.
    x, starts = random_frames((6, rows, *frame), torch.uint8, device), torch.rand(6, rows) < 0.2
    options = {"dim": -1, "history": random_frames((rows, *frame[:-1], n * frame[-1]), torch.uint8, device)}
    result = stack_frames(x, Episodes.from_starts(starts, time_dim=0), n, **options, **padding_of(9))
    assert torch.equal(result, stacks(x, starts, 0, n, fill=9, **options))


def shifted(x, before, offset):
    """A copy whose storage starts `before` elements past an aligned address, and `offset` before the copy."""
    storage = torch.from_dlpack(x.new_empty(before + offset + x.numel())[before:])
    return storage[offset:].view(x.shape).copy_(x)


def test_frames_that_another_library_has_sliced(watch, device):
    x, starts = torch.from_dlpack(torch.randn(5, 3, 8, device=device)[..., 1:7]), torch.rand(5, 3) < 0.3
    assert (x.storage_offset(), x.data_ptr() % 8) == (0, 4)
    assert torch.equal(stack_frames(x, Episodes.from_starts(starts, time_dim=0), 2), stacks(x, starts, 0, 2))


@pytest.mark.parametrize("moved", ["x", "history", "next_frames", "out"])
@pytest.mark.parametrize(("before", "offset"), [(1, 0), (4, 0), (0, 2), (3, 5)])
def test_any_operand_may_start_at_any_address(watch, device, moved, before, offset):
    shapes = {"x": (2, 1, 8), "history": (1, 3, 8), "next_frames": (2, 1, 8), "out": (2, 1, 3, 8)}
    given = {name: random_frames(shape, torch.uint8, device) for name, shape in shapes.items()}
    given[moved], starts = shifted(given[moved], before, offset), torch.zeros(2, 1)
    result = stack_frames(**given, episodes=Episodes.from_starts(starts, time_dim=0), n=3)
    expected = stacks(given["x"], starts, 0, 3, history=given["history"], next_frames=given["next_frames"])
    assert torch.equal(result, expected)


@pytest.mark.contract
def test_frames_of_every_small_size(backend):
    episodes = Episodes.from_starts([1, 0], time_dim=0)
    for size in range(200):
        x = random_frames((2, size), torch.uint8)
        assert torch.equal(stack_frames(x, episodes, 2), x[torch.tensor([[0, 0], [0, 1]])])


@pytest.mark.parametrize("size", [1000, 1001])
def test_a_large_out_is_filled_and_nothing_beside_it(backend, size):
    x = random_frames((2000, size))
    memory = torch.full((2000 * 4 * size + 2,), -1.0)
    stack_frames(x, Episodes.from_lengths([2000]), 4, out=memory[1:-1].view(2000, 4, size))
    expected = x[(torch.arange(2000)[:, None] + torch.arange(-3, 1)).clamp(min=0)]
    assert torch.equal(memory[1:-1], expected.flatten())
    assert memory[0] == memory[-1] == -1


def test_out_may_hold_the_inputs(every_backend, device):
    episodes = Episodes.from_starts(torch.zeros(2, 3), time_dim=0)
    x, out = torch.randn(2, 3, device=device), torch.randn(2, 3, 4, device=device)
    expected = stack_frames(x, episodes, 4, history=out[0])
    assert torch.equal(stack_frames(x, episodes, 4, history=out[0], out=out), expected)
    expected = stack_frames(out[..., 0], episodes, 4)
    assert torch.equal(stack_frames(out[..., 0], episodes, 4, out=out), expected)


@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag], ids=["conjugate", "negative"])
def test_lazy_views_as_frames_and_as_out(every_backend, device, lazy):
    x, out = (lazy(torch.randn(shape, dtype=torch.cfloat, device=device)) for shape in ((4, 3), (4, 2, 3)))
    starts = torch.tensor([1, 0, 1, 0])
    episodes, expected = Episodes.from_starts(starts, time_dim=0), stacks(x.clone(), starts, 0, 2)
    assert stack_frames(x, episodes, 2, out=out) is out
    assert torch.equal(out, expected)
    assert torch.equal(stack_frames(x, episodes, 2), expected)
    assert torch.equal(stack_frames(x, episodes, 2, out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize("at", [None, ([3, 0], [1, 0])])
@pytest.mark.parametrize("wide", ["x", "history", "next_frames"])
def test_mixed_floats_promote(every_backend, device, wide, at):
    starts = torch.tensor([[0, 1], [0, 0], [1, 0], [0, 0]])
    shapes = {"x": (4, 2, 5), "history": (2, 3, 5), "next_frames": (4, 2, 5)}
    given = {
        name: torch.randn(shape, device=device).to(torch.float64 if name == wide else torch.bfloat16)
        for name, shape in shapes.items()
    }
    promoted = {name: frames.double().requires_grad_() for name, frames in copy.deepcopy(given).items()}
    expected = stacks(promoted["x"], starts, 0, 3, fill=0.1, **{k: promoted[k] for k in list(shapes)[1:]})
    expected = expected if at is None else expected[at]
    options = {"episodes": Episodes.from_starts(starts, time_dim=0), "n": 3, "at": at, **padding_of(0.1)}
    for out in (None, torch.zeros_like(expected)):
        torch.testing.assert_close(stack_frames(**given, **options, out=out), expected, rtol=0, atol=0)

    stack_frames(
        **{name: frames.requires_grad_() for name, frames in given.items()}, **options
    ).sum().backward()
    expected.sum().backward()
    assert all(torch.equal(given[name].grad.double(), promoted[name].grad) for name in shapes)


def test_autograd_notices_a_write_to_out(every_backend, device):
    out, weight = torch.zeros(2, 2, device=device), torch.ones((), requires_grad=True)
    loss = (out * weight).sum()
    stack_frames(torch.ones(2, device=device), Episodes.from_lengths([2]), 2, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_work_outside(backend):
    with torch.inference_mode():
        episodes, out = Episodes.from_dones([0, 0], time_dim=0, first=False), torch.zeros(2, 2)
        history, at = torch.tensor([8.0, 9.0]), (torch.tensor([1, 0]),)
    x = torch.tensor([1.0, 2.0])
    assert stack_frames(x, episodes, 2, history=history, at=at, out=out).tolist() == [[1, 2], [9, 1]]
    stack_frames(x.requires_grad_(), episodes, 2, history=history, at=at).sum().backward()
    assert x.grad.tolist() == [2, 1]


@pytest.mark.parametrize("transposed", [False, True])
def test_at_reads_only_its_steps(every_backend, device, transposed):
    """A ring of 10^12 steps, in a few bytes: anything that touched all of it would run out of memory."""
    frame = torch.arange(6.0, device=device).view(2, 3)
    frame = frame.T if transposed else frame
    flags = torch.tensor(False, device=device).expand(10**11, 10)
    episodes = Episodes(Marks(flags, True, None), 0)  # A constructor would copy them.
    x = frame.expand(10**11, 10, -1, -1)
    result = stack_frames(x, episodes, 2, at=([0, 10**10], [3, 9]), circular=True, next_frames=x)
    assert torch.equal(result, frame.expand(2, 2, -1, -1))


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
@pytest.mark.parametrize("circular", [False, True])
def test_empty(every_backend, device, shape, circular):
    x, episodes = torch.zeros(shape, device=device), Episodes.from_dones(torch.zeros(shape[:2]), time_dim=0)
    assert stack_frames(x, episodes, 4, circular=circular).shape == (*shape[:2], 4, shape[2])
    assert stack_frames(x, episodes, 4, dim=-1, at=([], []), circular=circular).shape == (0, 4 * shape[2])


@pytest.mark.parametrize("options", [{}, {"at": ([3, 0, 3], 1)}, {"padding": "constant", "value": 2}])
@pytest.mark.parametrize("dim", [None, -1])
def test_derivatives(backend, options, dim):
    episodes = Episodes.from_dones([[0, 0], [1, 0], [0, 0], [0, 1]], time_dim=0, first=[1, 0])
    shapes = [(4, 2, 2, 1), (2, 3, 2, 1) if dim is None else (2, 2, 3), (4, 2, 2, 1)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def both(x, history, next_frames):
        shared = {"dim": dim, "history": history, **options}
        after = stack_frames(x, episodes, 3, next_frames=next_frames, **shared)
        return stack_frames(x, episodes, 3, **shared) * after

    assert torch.autograd.gradcheck(
        both, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(both, inputs, fast_mode=True)


@pytest.mark.contract
@pytest.mark.parametrize("dim", [None, -1])
@pytest.mark.parametrize("options", [{"circular": True}, {"padding": "constant"}])
def test_gradients_of_a_large_rollout_and_their_batched_form(backend, threads, dim, options):
    threads(2)
    x, starts = torch.randn(40, 9, 5, 35, requires_grad=True), torch.rand(40, 9) < 0.1
    result = stack_frames(x, Episodes.from_starts(starts, time_dim=0), 3, dim=dim, **options)
    expected = stacks(
        x, starts, 0, 3, dim=dim, circular="circular" in options, fill=0 if "padding" in options else None
    )
    weights = torch.randn(2, *result.shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, weights, is_grads_batched=True) for y in (result, expected))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.cfloat], ids=str)
def test_a_gradient_counts_the_slots_of_each_frame(every_backend, device, dtype):
    x = torch.zeros(5, dtype=dtype, device=device, requires_grad=True)
    result = stack_frames(x, Episodes.from_lengths([3, 2]), 2)
    result.backward(torch.ones_like(result))
    assert x.grad.tolist() == [3, 2, 1, 3, 1]


def test_inputs_and_a_large_gradient_stay_resizable():
    x, dones = torch.zeros(2048, 1024, requires_grad=True), torch.zeros(2048, dtype=torch.bool)
    result = stack_frames(x, Episodes.from_dones(dones, time_dim=0), 2)
    upstream = torch.ones(result.shape)
    result.backward(upstream)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, dones, upstream, x.grad))


def test_vmap_over_frames_flags_and_indices(backend):
    def stack(x, dones, at):
        return stack_frames(x, Episodes.from_dones(dones, time_dim=0), 3, at=(at,))

    inputs = torch.randn(4, 6, 2, requires_grad=True), torch.rand(4, 6) < 0.3, torch.randint(6, (4, 5))
    mapped, looped = torch.vmap(stack)(*inputs), torch.stack(list(map(stack, *inputs)))
    assert torch.equal(mapped, looped)
    assert torch.equal(*(torch.autograd.grad(result.sum(), inputs[0])[0] for result in (mapped, looped)))


@pytest.mark.slow
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiles_whole(requires_grad):
    def stack(x, dones, first, at, out):
        episodes = Episodes.from_dones(dones, time_dim=0, first=first)
        stack_frames(x.detach(), episodes, 3, dim=-1, history=out[-1], out=out)
        return stack_frames(x, episodes, 3, padding="constant", value=0.5, at=(at, at % 2), circular=True)

    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    for steps in (5, 7):
        x = torch.randn(steps, 2, 4, requires_grad=requires_grad)
        inputs = x, torch.rand(steps, 2) < 0.3, torch.tensor([1, 0]), torch.tensor([4, 0, 1])
        outs = [torch.ones(steps, 2, 12) for _ in range(2)]
        assert torch.equal(compiled(*inputs, outs[0]), stack(*inputs, outs[1]))
        assert torch.equal(*outs)


@pytest.mark.slow
def test_a_compiled_call_checks_at(backend):
    episodes = Episodes.from_lengths([3])
    compiled = torch.compile(lambda x, at: stack_frames(x, episodes, 2, at=(at,)), backend="aot_eager")
    for requires_grad in (False, True):
        with pytest.raises(ValueError, match=r"at\[0\] must be from -3 to 2, got 3"):
            compiled(torch.zeros(3, requires_grad=requires_grad), torch.tensor([0, 3]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 3, 4)}, ValueError, r"x must have the episodes' shape \[3, 2\]"),
        ({"x": [[0.0]]}, TypeError, "x must be a tensor"),
        ({"episodes": torch.zeros(3, 2)}, TypeError, "episodes must be an Episodes"),
        ({"n": 0}, ValueError, "n must be at least 1"),
        ({"n": 2.0}, TypeError, "n must be an integer"),
        ({"n": 2**30, "x": torch.zeros(3, 2, 10**4)}, ValueError, "GB"),
        ({"dim": 2}, ValueError, "dim must be None .* or negative"),
        ({"dim": -2}, ValueError, r"whose shape is \[4\]"),
        ({"padding": "zeros"}, ValueError, "padding must be one of"),
        ({"padding": "constant", "value": "0"}, TypeError, "value must be a number"),
        ({"circular": "yes"}, TypeError, "circular must be True or False"),
        ({"history": torch.zeros(2, 4)}, ValueError, r"history must have shape \[2, 2, 4\]"),
        ({"history": torch.zeros(2, 2, 4).long()}, TypeError, "history must be torch.float32"),
        ({"history": torch.zeros(2, 2, 4), "circular": True}, ValueError, "circular"),
        (
            {"history": torch.zeros(2, 2, 4), "episodes": Episodes.from_dones(torch.zeros(3, 2), time_dim=0)},
            ValueError,
            "`first`",
        ),
        ({"next_frames": torch.zeros(3, 2, 1)}, ValueError, "next_frames must have shape"),
        ({"next_frames": torch.zeros(3, 2, 4, device="meta")}, ValueError, "next_frames must be on cpu"),
        ({"at": torch.zeros(2, 1).long()}, TypeError, "at must be a tuple"),
        ({"at": ([0],)}, ValueError, "one index for each axis"),
        ({"at": ([True], [0])}, TypeError, "at must hold integers"),
        ({"at": ([0, 1], [0, 1, 0])}, ValueError, "broadcast"),
        ({"at": ([0, 3], [0, 0])}, ValueError, r"at\[0\] must be from -3 to 2, got 3"),
        ({"at": ([0, 0], [0, -3])}, ValueError, r"at\[1\] must be from -2 to 1, got -3"),
        ({"out": torch.zeros(3, 2, 8)}, ValueError, "out must have shape"),
        ({"out": torch.zeros(3, 2, 2, 4).double()}, TypeError, "out must be torch.float32"),
    ],
)
def test_bad_input(backend, change, error, message):
    good = {
        "x": torch.zeros(3, 2, 4),
        "episodes": Episodes.from_starts(torch.zeros(3, 2), time_dim=0),
        "n": 2,
    }
    with pytest.raises(error, match=message):
        stack_frames(**good | change)


def test_a_bad_index_leaves_out_unchanged(backend):
    out = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="got 5"):
        stack_frames(torch.ones(2), Episodes.from_lengths([2]), 2, at=([0, 5],), out=out)
    assert not out.any()


def test_a_bad_index_stays_in_bounds_where_it_cannot_be_checked():
    pytest.importorskip("triton")
    x = torch.arange(3, device="cuda" if torch.cuda.is_available() else "cpu")
    with use_backend("triton"):
        result = stack_frames(x, Episodes.from_lengths([3]), 2, at=([2**62, -4],))
    assert result.tolist() == [[0, 1], [1, 2]]
