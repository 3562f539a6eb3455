"""The watcher must see each fault that it is there for."""

import pytest
import torch

from tests.gpu_watch import watched

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it watches the interpreter")


@triton.jit
def move(cells, source, source_step, target, target_step, again):
    program = tl.program_id(0)
    tl.store(cells + target + program * target_step, tl.load(cells + source + program * source_step))
    tl.load(cells + again)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ((0, 1, 1, 1, 7), "reads what another wrote"),
        ((1, 1, 0, 1, 7), "writes what another read"),
        ((0, 1, 4, 0, 7), "two programs write"),
        ((0, 1, 4, 1, 4), "no barrier"),
        ((0, 1, 7, 1, 6), "out of bounds"),
    ],
)
def test_a_planted_fault_is_found(arguments, fault):
    def run(*numbers):
        move[(2,)](cells=torch.zeros(8), **dict(zip(move.arg_names[1:], numbers, strict=True)))

    with watched():
        run(0, 1, 4, 1, 7)
        with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
            run(*arguments)


@triton.jit
def read_word(cells, start):
    tl.load((cells + start).to(tl.pointer_type(tl.int64)))


@pytest.mark.parametrize(("start", "fault"), [(1, "misaligned"), (4, "out of bounds")])
def test_a_word_must_be_aligned_and_end_in_bounds(start, fault):
    with watched():
        read_word[(1,)](cells=torch.zeros(5), start=2)
        with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
            read_word[(1,)](cells=torch.zeros(5), start=start)
