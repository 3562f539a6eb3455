"""Which warping paths count, and what their steps cost."""

from typing import NamedTuple

from trajops._runtime.checks import check_bool, check_choice, check_float

# How far back in x and in y a cell's predecessors lie, in the order in which they win ties.
MOVES = {
    "symmetric1": ((1, 1), (1, 0), (0, 1)),
    "symmetric2": ((1, 1), (1, 0), (0, 1)),
    "asymmetric": ((1, 1), (1, 0), (1, 2)),
    "monotonic": ((1, 1), (0, 1)),
}


class Steps(NamedTuple):
    pattern: str = "symmetric1"
    penalty: float = 0.0
    open_begin: bool = False
    open_end: bool = False

    def is_plain(self) -> bool:
        return self.pattern == "symmetric1" and self.penalty == 0 and not self.is_open()

    def is_open(self) -> bool:
        return self.open_begin or self.open_end

    def is_symmetric(self) -> bool:
        """Whether x and y may change places."""
        return self.pattern in ("symmetric1", "symmetric2") and not self.is_open()


PLAIN = Steps()


def check_steps(steps: str, penalty: float, open_begin: bool, open_end: bool) -> Steps:
    return Steps(
        check_choice("steps", steps, MOVES),
        check_float("penalty", penalty, minimum=0),
        check_bool("open_begin", open_begin),
        check_bool("open_end", open_end),
    )
