"""`trajops check`: every op on every backend against the portable path, through the public API alone."""

from trajops.check._cases import CASES
from trajops.check.compare import error_of, run, targets_of, triton_launches, verdicts

__all__ = ["CASES", "error_of", "run", "targets_of", "triton_launches", "verdicts"]
