"""The `trajops` command. A subcommand adds its parser, and sets `run`, which returns the exit code."""

import argparse
from collections.abc import Sequence

from trajops import __version__
from trajops._runtime.memory import is_out_of_memory
from trajops.cli import _check, _convert, _demo, _info
from trajops.cli._options import fail


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "trajops", description="Fast, exact PyTorch ops on batches of trajectories."
    )
    parser.add_argument("--version", action="version", version=f"trajops {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in _demo, _info, _convert, _check:
        command.add(commands)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return fail(
            f"{' '.join(getattr(options, 'clips', [])[:1]) or 'the command'}: the process ran out of memory"
        )
