"""`trajops demo`: its options, and its errors."""

import argparse
from pathlib import Path
from typing import Any

from trajops.cli._options import USER_ERRORS, add_reading, fail, load, positive


def add(commands: Any) -> None:
    summary = "train a policy to track motion clips, and score it before and after"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "clips", nargs="*", metavar="CLIPS", help="files, folders or globs (default: built-in clips)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out"),
        metavar="DIR",
        help="for report.json and demo.png (default: out)",
    )
    parser.add_argument(
        "--updates", type=positive, default=200, metavar="N", help="of the policy (default: 200)"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="(default: 0)")
    add_reading(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from trajops import demo
    from trajops._runtime.optional import require

    # All that can go wrong on the user's side does so before the training.
    try:
        require("matplotlib", "matplotlib", "the demo")
        poses = demo.as_poses(load(options, demo.FPS) if options.clips else demo.generated_clips())
        demo.prepare_folder(options.out)
    except USER_ERRORS as error:
        return fail(error)
    if not options.clips:
        print("No CLIPS given: using built-in generated clips.")
    print("Scoring the untrained policy. A first run also compiles the kernels.", flush=True)
    outcome = demo.run(poses, options.updates, options.seed % 2**64)
    try:
        demo.report(outcome, options.out)
    except OSError as error:
        return fail(error)
    return 0
