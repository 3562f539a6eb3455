"""Finds in the interpreter the memory faults that it would otherwise hide."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves


class _Launch:
    """Who touched which element. The interpreter runs the programs one after another."""

    def __init__(self, arguments):
        storages = [a.untyped_storage() for a in tree_leaves(list(arguments)) if isinstance(a, torch.Tensor)]
        self.spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        self.earlier_reads, self.earlier_writes = set(), set()
        self.reads, self.writes, self.since_barrier = set(), set(), set()

    def next_program(self):
        self.earlier_reads |= self.reads
        self.earlier_writes |= self.writes
        self.reads, self.writes, self.since_barrier = set(), set(), set()

    def addresses(self, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            low, high = int(used.min()), int(used.max()) + size
            assert any(start <= low and high <= end for start, end in self.spans), "access out of bounds"
            assert not (used % size).any(), "misaligned access"  # A CPU allows it. On a GPU it is fatal.
        return set(used.tolist())

    def load(self, pointers, mask):
        used = self.addresses(pointers, mask)
        assert used.isdisjoint(self.earlier_writes), "a program reads what another wrote"
        assert used.isdisjoint(self.since_barrier), "a program reads what it wrote, with no barrier between"
        self.reads |= used

    def store(self, pointers, mask):
        used = self.addresses(pointers, mask)
        assert used.isdisjoint(self.earlier_reads), "a program writes what another read"
        assert used.isdisjoint(self.earlier_writes), "two programs write one element"
        self.writes |= used
        self.since_barrier |= used


@contextmanager
def watched():
    """Fail on a race or an access that is out of bounds or misaligned, and fill `torch.empty` with NaN.

    Off the interpreter it does the last alone.
    """
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launches = []
    deterministic = torch.are_deterministic_algorithms_enabled()
    with pytest.MonkeyPatch.context() as patch:

        def before(owner, name, hook):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda self, *a, **k: (hook(*a, **k), original(self, *a, **k))[1])

        before(GridExecutor, "__call__", lambda **arguments: launches.append(_Launch(arguments.values())))
        before(InterpreterBuilder, "set_grid_idx", lambda *_: launches[-1].next_program())
        before(InterpreterBuilder, "create_barrier", lambda: launches[-1].since_barrier.clear())
        before(InterpreterBuilder, "create_masked_load", lambda at, mask, *_: launches[-1].load(at, mask))
        before(
            InterpreterBuilder, "create_masked_store", lambda at, _, mask, *__: launches[-1].store(at, mask)
        )
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(deterministic)
