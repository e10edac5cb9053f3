"""The command line. Each command is a module with `add_arguments(parser)` and `run(args) -> exit code`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from dldoctor._version import __version__
from dldoctor.errors import InputError
from dldoctor.formatting import escape_control_characters

COMMANDS = {
    "demo": "run a slow Kinetics-style job and diagnose it",
    "run": "record an unmodified job, then print its report",
    "report": "diagnose a recorded run or a torch.profiler trace",
    "logs": "diagnose jobs from their training logs",
    "backends": "compare PyAV, decord and others on your own videos",
    "whatif": "predict a recorded job with other workers, cores, GPUs or batch size",
    "compare": "show what changed between two recorded runs",
    "attach": "sample a job that is already running",
}
_EXIT_INPUT_ERROR = 2
_EXIT_INTERRUPTED = 130  # 128 + SIGINT


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that raises InputError instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see '{self.prog} --help'")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    try:
        return _run_command(list(argv))
    except InputError as error:
        print_error(error)
        return _EXIT_INPUT_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED


def print_error(error: InputError) -> None:
    """Print `error` as one line on stderr, ignoring a failed write."""
    with suppress(OSError):
        print(f"dldoctor: {escape_control_characters(str(error))}", file=sys.stderr)


def _run_command(argv: list[str]) -> int:
    parser = _ArgumentParser(prog="dldoctor", description="Diagnose why a PyTorch job waits for data.")
    parser.add_argument("--version", action="version", version=f"dldoctor {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv[:1] == [name]:  # Importing only the selected command keeps start-up short.
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    return int(args.run(args))
