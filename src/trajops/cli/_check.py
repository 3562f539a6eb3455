"""`trajops check`: its options."""

import argparse
from typing import Any

from trajops.cli._options import fail, positive


def add(commands: Any) -> None:
    summary = "run every op on every backend against the portable path, which also warms the compile cache"
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.add_argument("ops", nargs="*", metavar="OP", help="such as soft_dtw (default: all)")
    parser.add_argument(
        "--dtype", choices=["float32", "float64"], default="float32", help="(default: float32)"
    )
    parser.add_argument(
        "--repeats", type=positive, default=20, metavar="N", help="runs of each GPU kernel (default: 20)"
    )
    parser.add_argument(
        "--backend", choices=["torch", "numba", "triton"], help="(default: all that are present)"
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trajops import check

    if unknown := [name for name in options.ops if name not in check.CASES]:
        return fail(f"OP must be one of {', '.join(check.CASES)}, got {unknown[0]!r}")
    if not check.targets_of(options.dtype, options.backend):
        needs = ", and a CUDA device or TRITON_INTERPRET=1" if options.backend == "triton" else ""
        return fail(f"--backend {options.backend} needs the {options.backend} package{needs}")
    names = [
        name for name in check.CASES if not options.ops or {name, name.partition(".")[0]} & {*options.ops}
    ]
    failures = check.run(names, options.dtype, options.repeats, options.backend)
    return 1 if failures else 0
