import copy
import io
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.oracles.stack import stacks
from trajops import Episodes, FrameStack, stack_frames


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.contract
@given(st.integers(1, 5), st.sampled_from([None, -1, -2]), st.sampled_from([None, 3]), st.integers(0, 8))
def test_online_equals_offline_across_a_checkpoint(backend, n, dim, fill, saved_at):
    options = {"dim": dim} if fill is None else {"dim": dim, "padding": "constant", "value": fill}
    x, starts = torch.randn(9, 3, 2, 2), torch.rand(9, 3) < 0.25
    stack, pushed = FrameStack(n, **options), []
    for t in range(9):
        if t == saved_at:
            state, stack = through_a_file(stack.state_dict()), FrameStack(n, **options)
            stack.load_state_dict(state)
        pushed.append(stack.push(x[t], starts[t]))
    assert torch.equal(torch.stack(pushed), stacks(x, starts, 0, n, dim=dim, fill=fill))
    assert torch.equal(
        torch.stack(pushed), stack_frames(x, Episodes.from_starts(starts, time_dim=0), n, **options)
    )


def test_stacks_and_history_share_no_memory(every_backend, device):
    stack, frame = FrameStack(2, dim=-1), torch.tensor([[1, 2]], device=device)
    kept = stack.push(frame)
    stack.peek().zero_()
    assert stack.peek().tolist() == [[1, 2, 1, 2]]
    stack.push(frame.add_(2)).zero_()
    assert stack.push(frame.add_(2)).tolist() == [[3, 4, 5, 6]]
    assert kept.tolist() == [[1, 2, 1, 2]]


def test_restart_leaves_the_other_rows_where_they_are(backend):
    stack = FrameStack(3, padding="constant", value=-1)
    assert stack.restart(torch.tensor([1, 1]), [1, 0]).tolist() == [[-1, -1, 1]] * 2
    stack.push(torch.tensor([2, 2]))
    assert stack.restart(torch.tensor([7, 7]), [0, 2]).tolist() == [[-1, 1, 2], [-1, -1, 7]]
    assert stack.push(torch.tensor([3, 8])).tolist() == [[1, 2, 3], [-1, 7, 8]]
    assert stack.restart(torch.tensor([4, 5])).tolist() == [[-1, -1, 4], [-1, -1, 5]]


@pytest.mark.contract
def test_many_strided_rows_on_several_threads(backend, threads):
    threads(2)
    x, starts = torch.randn(700, 130, 6).permute(2, 0, 1), (torch.rand(700, 6) < 0.3).T
    stack = FrameStack(4)
    pushed = torch.stack([stack.push(*step) for step in zip(x, starts, strict=True)])
    assert torch.equal(pushed, stack_frames(x, Episodes.from_starts(starts, time_dim=0), 4))


def test_lazily_conjugated_frames(backend):
    assert FrameStack(2).push(torch.tensor([1j]).conj()).tolist() == [[-1j, -1j]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "dim"),
    [
        ("aot_eager", None),
        ("aot_eager", -1),
        pytest.param("inductor", None, marks=pytest.mark.unix),
    ],
)
def test_push_inside_compiled_code(compiler, dim):
    """The ring has more slots than torch.compile allows recompiles."""
    torch.compiler.reset()
    x, starts = torch.randn(25, 2, 3, 2), torch.rand(25, 2) < 0.1
    stack = FrameStack(11, dim=dim)
    pushed = [stack.push(x[0]) * 2]
    step = torch.compile(lambda *step: stack.push(*step) * 2, fullgraph=True, backend=compiler)
    pushed += map(step, x[1:], starts[1:])
    assert torch.equal(torch.stack(pushed), 2 * stacks(x, starts, 0, 11, dim=dim))
    assert torch.equal(2 * stack.peek(), pushed[-1])


class Policy(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.stack, self.call = FrameStack(3), call

    def forward(self, frame):
        return self.call(self.stack, frame)


TRACERS = {
    "export": lambda policy, frame: torch.export.export(policy, (frame,)),
    "strict export": lambda policy, frame: torch.export.export(policy, (frame,), strict=True),
    "make_fx": lambda policy, frame: make_fx(policy)(frame),
    "jit.trace": torch.jit.trace,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("call", [FrameStack.push, FrameStack.restart, lambda stack, _: stack.peek()])
@pytest.mark.parametrize("pushed_before", [0, 3])
def test_a_trace_is_refused_and_leaves_the_stack_as_it_was(tracer, call, pushed_before):
    policy, frames = Policy(call), torch.arange(5.0)[:, None]
    for frame in frames[:pushed_before]:
        policy.stack.push(frame)
    with pytest.raises(RuntimeError, match="FrameStack decides on the host"):
        TRACERS[tracer](policy, torch.tensor([9.0]))
    for frame in frames[pushed_before:]:
        result = policy.stack.push(frame)
    assert type(result) is torch.Tensor
    assert result.tolist() == [[2, 3, 4]]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_may_not_push_again(use_reentrant):
    stack, frame = FrameStack(2), torch.tensor([1.0], requires_grad=True)
    stack.push(torch.tensor([0.0]))
    loss = checkpoint(lambda frame: stack.push(frame).square().sum(), frame, use_reentrant=use_reentrant)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        loss.backward()
    assert stack.peek().tolist() == [[0, 1]]


def test_a_checkpoint_is_seen_through_no_grad():
    def block(frame):
        with torch.no_grad():
            stacks = stack.push(frame)
        return (stacks * frame).exp().sum()

    stack = FrameStack(2)
    with pytest.raises(RuntimeError, match="outside the checkpointed function"):
        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False).backward()


def test_a_hook_may_push_and_a_checkpoint_may_peek():
    stack, weight = FrameStack(2), torch.ones(1, requires_grad=True)
    stack.push(torch.tensor([3.0]))
    weight.register_hook(lambda gradient: stack.push(gradient)[:, -1])
    checkpoint(lambda: (stack.peek() * weight).sum(), use_reentrant=False).backward()
    assert stack.peek().tolist() == [[3, 6]]


def test_a_fake_push_is_refused():
    stack = FrameStack(2)
    stack.push(torch.zeros(1))
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="FakeTensorMode"):
        stack.push(torch.ones(1))
    assert stack.push(torch.tensor([2.0])).tolist() == [[0, 2]]


def test_a_push_that_fails_can_be_tried_again():
    stack = FrameStack(3)
    for t in range(2):
        stack.push(torch.tensor([t]))
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(stack.push)(torch.tensor([[7], [8]]))
    assert stack.push(torch.tensor([2])).tolist() == [[0, 1, 2]]


def test_mixed_floats_promote(backend):
    stack = FrameStack(4, padding="constant", value=0.1)
    stack.push(torch.tensor([1.0], dtype=torch.bfloat16))
    assert stack.push(torch.tensor([0.3], dtype=torch.float64)).tolist() == [[0.1, 0.1, 1, 0.3]]
    assert stack.push(torch.tensor([2.0])).tolist() == [[0.1, 1, 0.3, 2]]


def test_copies_go_their_own_way():
    stack = FrameStack(2, padding="constant", value=torch.nan)
    stack.push(torch.tensor([1.0]))
    loaded = FrameStack(2, padding="constant", value=torch.nan)
    loaded.load_state_dict(stack.state_dict())
    for other in (copy.deepcopy(stack), pickle.loads(pickle.dumps(stack)), loaded, stack):
        assert other.push(torch.tensor([2.0]), [0]).tolist() == [[1, 2]]


def test_pushes_in_and_out_of_inference_mode(backend):
    stack = FrameStack(2)
    for t in range(4):
        with torch.inference_mode(t % 2 == 0):
            assert stack.push(torch.tensor([t])).tolist() == [[max(t - 1, 0), t]]


def test_gradients_reach_the_frames_in_the_stack():
    x = torch.randn(3, 1, requires_grad=True)
    stack = FrameStack(2)
    total = sum(stack.push(frame).square().sum() for frame in x)
    assert torch.allclose(
        torch.autograd.grad(total, x, retain_graph=True)[0], x * torch.tensor([[6], [4], [2]])
    )
    with torch.no_grad():
        stack.push(torch.zeros(1))
    assert torch.autograd.grad(stack.push(x[0]).sum(), x)[0].tolist() == [[1], [0], [0]]


def test_follows_the_frames_to_another_device():
    stack = FrameStack(2)
    stack.push(torch.zeros(3))
    assert stack.push(torch.zeros(3, device="meta"), [0, 1, 0]).device.type == "meta"


def test_no_rows(backend):
    assert FrameStack(2).push(torch.zeros(0, 3), []).shape == (0, 2, 3)


def state_of(stack, frame):
    stack.push(frame)
    return stack.state_dict()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.push([[0.0]]), TypeError, "frame must be a tensor"),
        (lambda s: s.push(torch.zeros(())), ValueError, r"\[B, ...\]"),
        (lambda s: s.push(torch.zeros(1, 3)), ValueError, r"float32 tensor of shape \[2, 3\]"),
        (lambda s: s.push(torch.zeros(2, 3).long()), ValueError, "got a int64"),
        (lambda s: s.push(torch.zeros(2, 3), [1]), ValueError, r"starts must have shape \[2\]"),
        (lambda s: s.push(torch.zeros(2, 3), [0.001, 0]), ValueError, "starts must be true or false"),
        (lambda s: s.peek(torch.zeros(2, 4)), ValueError, r"shape \[2, 3\]"),
        (lambda s: s.peek(starts=[0, 1]), ValueError, "starts needs a frame"),
        (lambda s: s.restart(torch.zeros(2, 1), [1, 0]), ValueError, r"shape \[2, 3\]"),
        (lambda s: s.load_state_dict(FrameStack(3).state_dict()), ValueError, "n = 3"),
        (lambda s: s.load_state_dict(state_of(FrameStack(2), torch.zeros(4, 3))), ValueError, r"\[4, 3\]"),
        (lambda s: s.load_state_dict(s.state_dict() | {"stack": torch.zeros(2)}), ValueError, "2 frames"),
        (lambda s: s.load_state_dict(s.state_dict() | {"version": 2}), ValueError, "newer"),
        (lambda s: FrameStack(2).peek(), ValueError, "first push"),
        (lambda s: FrameStack(2, dim=-2).push(torch.zeros(2, 3)), ValueError, "axis of a frame"),
        (
            lambda s: FrameStack(2, padding="constant", value=-1).push(torch.zeros(2).byte()),
            ValueError,
            "uint8",
        ),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    stack = FrameStack(2)
    stack.push(torch.randn(2, 3))
    before = stack.push(torch.randn(2, 3))
    with pytest.raises(error, match=message):
        call(stack)
    assert torch.equal(stack.peek(), before)


@pytest.mark.parametrize("options", [{}, {"dim": -1, "padding": "constant", "value": 3}])
def test_a_peek_at_a_frame_gives_its_push_and_changes_nothing(every_backend, device, options):
    peeked, plain = FrameStack(3, **options), FrameStack(3, **options)
    for frame, other in torch.randn(6, 2, 4, 2, 3, device=device):
        starts = torch.rand(4) < 0.3
        peeked.peek(other.double(), ~starts)
        expected = plain.push(frame, starts)
        torch.testing.assert_close([peeked.peek(frame, starts), peeked.push(frame, starts)], [expected] * 2)


def test_it_keeps_the_graphs_of_n_frames(backend):
    class Saved:
        pass

    stack, weight, alive = FrameStack(4), torch.ones(3, requires_grad=True), weakref.WeakSet()
    for step in range(30):
        frame = torch.ones(2, 3) * weight
        frame.grad_fn.metadata["saved"] = saved = Saved()
        alive.add(saved)
        stacks = stack.push(frame, [False, step % 7 == 0])
    assert len(alive) == 4
    assert torch.autograd.grad(stacks.sum(), weight)[0].tolist() == [8] * 3


def test_gradients_through_restarts_and_peeks(backend):
    def stacks(frames):
        stack = FrameStack(3)
        early = stack.push(frames[0].detach() * 0), stack.push(frames[1]), stack.restart(frames[2], [1, 0])
        return *early[1:], stack.peek(frames[3], [0, 1]), stack.push(torch.ones(2).double()), stack.peek()

    frames = torch.randn(4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(stacks, frames, check_forward_ad=True)
