import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn.utils import rnn

from tests.episodes.strategies import boundaries
from tests.oracles.episodes import segments_of
from trajops import Episodes, FrameStack, gae, stack_frames


def pieces_of(x, truth):
    return [torch.stack([x[step] for step in steps]) for steps in segments_of(truth.dones, truth.time_dim)]


@given(boundaries())
def test_members_follow_the_definition(truth):
    episodes = truth.episodes
    segments = segments_of(truth.dones, truth.time_dim)
    assert (episodes.shape, episodes.time_dim) == (truth.dones.shape, truth.time_dim)
    assert torch.equal(episodes.starts, truth.starts)
    assert torch.equal(episodes.dones, truth.dones)
    assert torch.equal(episodes.first, truth.starts.select(truth.time_dim, 0))
    assert torch.equal(episodes.last, truth.dones.select(truth.time_dim, -1))
    assert episodes.lengths.tolist() == [len(steps) for steps in segments]
    assert episodes.offsets.tolist() == [0, *np.cumsum([len(steps) for steps in segments])]
    ids, position = episodes.segment_ids, episodes.position
    assert ids.dtype == position.dtype == torch.int64
    for number, steps in enumerate(segments):
        assert [(ids[step], position[step]) for step in steps] == [(number, t) for t in range(len(steps))]


@given(boundaries())
def test_conversions_hold_one_sequence_a_segment(truth):
    episodes = truth.episodes
    x = torch.randn(*episodes.shape, 2, 3).transpose(-1, -2)
    pieces = pieces_of(x, truth)
    packed, padded = episodes.pack(x), episodes.pad(x, -1)
    torch.testing.assert_close(rnn.unpack_sequence(packed), pieces, rtol=0, atol=0)
    torch.testing.assert_close(list(episodes.nested(x).unbind()), pieces, rtol=0, atol=0)
    assert torch.equal(padded, rnn.pad_sequence(pieces, batch_first=True, padding_value=-1))
    assert torch.equal(episodes.unpad(padded), x)
    assert torch.equal(episodes.unpack(packed), x)
    assert torch.equal(episodes.unpack(rnn.pack_sequence(pieces, enforce_sorted=False)), x)


def test_unpack_takes_sequences_that_were_sorted_already():
    packed = rnn.pack_sequence([torch.tensor([1, 2, 3]), torch.tensor([4])])
    assert Episodes.from_lengths([3, 1]).unpack(packed).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("made_for_inference", [False, True])
def test_conversions_are_differentiable(made_for_inference):
    with torch.inference_mode(made_for_inference):
        episodes = Episodes.from_dones(torch.rand(5, 2) < 0.4, time_dim=0)
        episodes.pack(torch.zeros(5, 2))
    x = torch.randn(5, 2, 2, dtype=torch.float64, requires_grad=True)

    def convert(x):
        packed, padded = episodes.pack(x), episodes.pad(x)
        masked = torch.where(episodes.dones[..., None], 0, x)
        return packed.data, padded, episodes.unpack(packed), episodes.unpad(padded), masked

    assert torch.autograd.gradcheck(convert, x, check_forward_ad=True)
    (gradient,) = torch.autograd.grad(episodes.nested(x).values().square().sum(), x)
    assert torch.equal(gradient, 2 * x)


def test_pad_and_pack_under_vmap():
    episodes = Episodes.from_lengths([1, 3])
    x = torch.randn(2, 4)
    assert torch.equal(torch.vmap(episodes.pad)(x)[1], episodes.pad(x[1]))
    assert torch.equal(torch.vmap(lambda row: episodes.unpack(episodes.pack(row)))(x), x)


@pytest.mark.parametrize("dones", [[0], [1], [0, 0], [0, 1]])
def test_one_short_row(dones):
    episodes = Episodes.from_dones([dones], time_dim=1)
    x = torch.randn(1, len(dones), 3)
    assert episodes.lengths.tolist() == [len(dones)]
    assert torch.equal(episodes.pad(x), x)
    assert torch.equal(episodes.unpack(episodes.pack(x)), x)


@pytest.mark.parametrize(
    "flags",
    [
        [0, 2, 0],
        np.array([0, 256, 0])[::-1],
        torch.tensor([0, 2.0, 0], requires_grad=True),
        torch.tensor([0, -1, 0], dtype=torch.int8),
    ],
)
def test_any_flag_but_zero_is_true(flags):
    assert Episodes.from_dones(flags, time_dim=0, first=2).starts.tolist() == [True, False, True]
    assert Episodes.from_starts(flags, time_dim=-1).starts.tolist() == [False, True, False]


def test_unknown_edges_read_as_false():
    by_dones, by_starts = Episodes.from_dones([1, 1], time_dim=0), Episodes.from_starts([1, 1], time_dim=0)
    assert (by_dones.first, by_dones.starts.tolist()) == (None, [False, True])
    assert (by_starts.last, by_starts.dones.tolist()) == (None, [True, False])


def test_empty_episodes_keep_their_numbers():
    episodes = Episodes.from_lengths([0, 2, 0, 1, 0])
    x = torch.tensor([1, 2, 3])
    assert episodes.lengths.tolist() == [0, 2, 0, 1, 0]
    assert episodes.segment_ids.tolist() == [1, 1, 3]
    assert episodes.starts.tolist() == [True, False, True]
    assert episodes.dones.tolist() == [False, True, True]
    assert episodes.pad(x).tolist() == [[0, 0], [1, 2], [0, 0], [3, 0], [0, 0]]
    assert [piece.tolist() for piece in episodes.nested(x).unbind()] == [[], [1, 2], [], [3], []]
    with pytest.raises(ValueError, match="segment 0 is empty"):
        episodes.pack(x)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_no_steps(shape):
    episodes = Episodes.from_dones(torch.zeros(shape), time_dim=0)
    x = torch.zeros(*shape, 2)
    assert episodes.starts.shape == episodes.position.shape == episodes.segment_ids.shape == shape
    assert episodes.offsets.tolist() == [0]
    assert episodes.unpad(episodes.pad(x)).shape == x.shape
    assert Episodes.from_lengths([]).shape == (0,)


def test_changing_a_result_changes_nothing_else():
    flags, lengths = torch.tensor([True, False]), torch.tensor([1, 1])
    episodes, whole = Episodes.from_starts(flags, time_dim=0), Episodes.from_lengths(lengths)
    episodes.starts.zero_()
    lengths.zero_()
    whole.lengths.zero_()
    assert flags.tolist() == [True, False]
    assert whole.lengths.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("edge", [False, True])
def test_jit_trace_follows_new_flags(edge):
    def members(x, flags, lengths):
        by_dones = Episodes.from_dones(flags, time_dim=0, first=edge)
        by_starts = Episodes.from_starts(flags, time_dim=0, last=edge)
        padded, packed = by_dones.pad(x), by_dones.pack(x)
        return (
            *(by_dones.starts, by_starts.dones, by_dones.position, by_dones.lengths),
            *(padded, by_dones.unpad(padded), packed.data, by_dones.unpack(packed)),
            Episodes.from_lengths(lengths).starts,
            stack_frames(x, by_dones, 2, history=x[:2]),
            gae(x, x, by_starts, last_value=1.0)[0],
        )

    traced = torch.jit.trace(members, (torch.randn(5), torch.tensor([0, 1, 0, 1, 0]), torch.tensor([1, 2])))
    inputs = torch.randn(5), torch.tensor([1, 0, 0, 0, 0]), torch.tensor([3, 0, 2])
    torch.testing.assert_close(traced(*inputs), members(*inputs), rtol=0, atol=0)


def test_lists_keep_their_values_under_a_meta_default_device(backend):
    x, stack = torch.tensor([1.0, 2.0, 3.0]), FrameStack(2, padding="constant")
    with torch.device("meta"):
        episodes = Episodes.from_dones([0, 1, 0], time_dim=0, first=True)
        results = [
            episodes.starts,
            episodes.unpack(episodes.pack(x)),
            Episodes.from_lengths([2, 1]).pad(x),
            stack_frames(x, episodes, 2, at=([1, 2],), padding="constant"),
            gae(x, x, episodes, last_value=4, gamma=1, lam=0, terminated=[0, 0, 0], final_values=x)[0],
            stack.push(x),
            stack.push(x, [0, 1, 0]),
        ]
    assert [result.tolist() for result in results] == [
        [True, False, True],
        [1, 2, 3],
        [[1, 2], [3, 0]],
        [[1, 2], [0, 3]],
        [2, 2, 4],
        [[0, 1], [0, 2], [0, 3]],
        [[1, 1], [0, 2], [3, 3]],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("as_given", [list, torch.tensor])
def test_flags_on_the_host_compile_beside_data_on_another_device(as_given):
    def both(x, dones, at):
        episodes = Episodes.from_dones(dones, time_dim=0, first=True)
        advantages, _ = gae(x, x, episodes, last_value=0.5, terminated=dones, final_values=x)
        return stack_frames(advantages, episodes, 4, at=(at,))

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    result = compiled(torch.zeros(3, device="meta"), as_given([0, 1, 0]), as_given([2, 0]))
    assert (result.shape, result.device.type) == ((2, 4), "meta")


def test_copies_and_moves():
    episodes = Episodes.from_lengths([2, 0, 1])
    for other in (copy.deepcopy(episodes), pickle.loads(pickle.dumps(episodes)), episodes.to("cpu")):
        assert other.lengths.tolist() == [2, 0, 1]
    assert episodes.to("meta").dones.device.type == "meta"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: Episodes([0, 1], 0), TypeError, "from_dones"),
        (lambda e: Episodes.from_dones(True, time_dim=0), ValueError, "dones must have a time axis"),
        (lambda e: Episodes.from_dones("01", time_dim=0), TypeError, "dones must be a tensor"),
        (lambda e: Episodes.from_dones([0], time_dim=1), ValueError, "time_dim must be at most 0"),
        (lambda e: Episodes.from_dones([[0, 0]], time_dim=0, first=[1]), ValueError, r"first .* \[2\]"),
        (lambda e: Episodes.from_lengths([1, -1]), ValueError, "at least 0, got -1"),
        (lambda e: Episodes.from_lengths([1.5]), TypeError, "integers"),
        (lambda e: Episodes.from_lengths([[1]]), ValueError, "one axis"),
        (lambda e: Episodes.from_lengths([2**62] * 4), ValueError, "GB"),
        (lambda e: e.pad(torch.zeros(3, 2, 4)), ValueError, r"squeeze\(-1\)"),
        (lambda e: e.pack(torch.zeros(2, 3, 1)), ValueError, r"\[3, 2, 1\] in front"),
        (lambda e: e.pad(torch.zeros(3, 2, 1, dtype=torch.uint8), -1), ValueError, "uint8 can hold"),
        (lambda e: e.pad(torch.zeros(3, 2, 1, dtype=torch.int64), 0.5), ValueError, "int64 can hold"),
        (lambda e: e.pad(torch.zeros(3, 2, 1).half(), 1e9), ValueError, "float16 can hold"),
        (lambda e: e.unpad(torch.zeros(2, 4)), ValueError, r"\[2, 3\] in front"),
        (lambda e: e.unpack(torch.zeros(6)), TypeError, "PackedSequence"),
        (lambda e: e.unpack(rnn.pack_sequence([torch.ones(4), torch.ones(2)])), ValueError, r"\[4, 2\]"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(Episodes.from_dones(torch.zeros(3, 2, 1), time_dim=0))
