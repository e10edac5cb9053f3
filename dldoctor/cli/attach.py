"""dldoctor attach PID"""

import argparse
import sys

from dldoctor.cli import options
from dldoctor.errors import InputError

_DEFAULT_DURATION_S = 20
_MAX_DURATION_S = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid", type=options.parse_positive_int, metavar="PID", help="the training script, one rank, or the launcher"
    )
    parser.add_argument(
        "--seconds",
        type=options.parse_positive_float,
        default=_DEFAULT_DURATION_S,
        metavar="S",
        help=f"how long to sample (default: {_DEFAULT_DURATION_S})",
    )
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    """Sample process `args.pid` for `args.seconds`, print the diagnosis and return the exit code."""
    if args.seconds > _MAX_DURATION_S:
        raise InputError(f"--seconds is at most {_MAX_DURATION_S}; to record a whole job, use 'dldoctor run'")
    if sys.platform != "linux":
        raise InputError("attach works only on Linux; start the job with 'dldoctor run' instead")
    # Imported here so that --help and argument errors do not load NumPy and Rich.
    from dldoctor.diagnosis.attach import diagnose_observation
    from dldoctor.formatting import format_duration
    from dldoctor.render import terminal
    from dldoctor.sources.attach.observation import observe_job
    from dldoctor.sources.attach.process_tree import find_process_tree

    tree = find_process_tree(args.pid, retry_command=f"dldoctor attach {args.pid}")
    if sys.stderr.isatty():
        print(f"Sampling for {format_duration(args.seconds)}; Ctrl-C stops early.", file=sys.stderr)
    diagnosis = diagnose_observation(observe_job(tree, args.seconds))
    options.print_result(diagnosis, args.json, lambda: terminal.render_diagnosis(diagnosis))
    return 0
