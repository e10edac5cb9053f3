"""`dldoctor run`: record an unmodified job, then print its report."""

import argparse
import errno
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec import structs

from dldoctor import launcher
from dldoctor.capture.config import RunConfig, is_disabled
from dldoctor.capture.metadata.ranks import get_run_name
from dldoctor.cli import options, print_error
from dldoctor.errors import InputError
from dldoctor.records.paths import create_run_directory, get_runs_directory

_IO_TIMEOUT_S = 3
_MIN_PROGRESS_CPU_S = 0.01
_INTEGER_SETTING_MINIMUMS = {"num_workers": 0, "prefetch_factor": 1}
_BOOLEAN_SETTINGS = ("pin_memory", "persistent_workers")
_BOOLEAN_VALUES = {"true": True, "false": False, "1": True, "0": False}


class _LoaderOverride(NamedTuple):
    name: str
    value: int | bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dldoctor run [options] train.py ARGS\n       dldoctor run [options] -- ANY COMMAND"
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="a new or empty directory for the run")
    parser.add_argument("--steps", type=options.parse_positive_int, metavar="N", help="stop after N training steps")
    parser.add_argument(
        "--set",
        type=_parse_loader_override,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help=f"change the training loaders: {', '.join([*_INTEGER_SETTING_MINIMUMS, *_BOOLEAN_SETTINGS])}",
    )
    parser.add_argument("job", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    command = _build_command(args.job)
    run_directory = None
    config = None
    if not is_disabled():
        run_directory = _prepare_run_directory(args.output)
        config = RunConfig(str(run_directory), args.steps, dict(args.set))

    return_code = launcher.run_job(command, config)
    if run_directory:
        try:
            _print_report(run_directory, has_overrides=bool(args.set))
        except (Exception, KeyboardInterrupt) as error:  # A failed report must not change the job's exit code.
            print_error(InputError(f"no report ({str(error) or type(error).__name__})"))
    return launcher.propagate_exit_status(return_code)


def _parse_loader_override(text: str) -> _LoaderOverride:
    """Parse the NAME=VALUE argument of --set."""
    name, _, value = text.partition("=")
    if name in _INTEGER_SETTING_MINIMUMS and value.isdecimal() and int(value) >= _INTEGER_SETTING_MINIMUMS[name]:
        return _LoaderOverride(name, int(value))
    if name in _BOOLEAN_SETTINGS and value.lower() in _BOOLEAN_VALUES:
        return _LoaderOverride(name, _BOOLEAN_VALUES[value.lower()])
    raise argparse.ArgumentTypeError(
        f"cannot set {text!r}; use num_workers=N, prefetch_factor=N, pin_memory=true or persistent_workers=true"
    )


def _build_command(argv: list[str]) -> list[str]:
    """Return the job's command line for `argv`. A .py file runs under the current interpreter."""
    if argv[:1] == ["--"]:
        argv = argv[1:]
    if not argv:
        raise InputError("nothing to run; specify a script, as in 'dldoctor run train.py', or '--' and a command")
    program = argv[0]
    if program.endswith(".py"):
        if not os.path.isfile(program):
            raise InputError(f"{program} does not exist; specify the path of your training script")
        return [sys.executable, *argv]
    if not shutil.which(program):
        raise InputError(f"{program} is neither a .py file nor a program on PATH")
    return argv


def _prepare_run_directory(output_directory: Path | None) -> Path:
    """Create and return `output_directory` or the default run directory, or a temporary one if that fails."""
    if output_directory is None:
        output_directory = get_runs_directory() / get_run_name(psutil.Process())
    directory = output_directory.absolute()
    try:
        _call_with_io_timeout(partial(_create_empty_run_directory, directory))
    except OSError as error:
        fallback_directory = Path(tempfile.gettempdir()) / f"dldoctor-{os.urandom(4).hex()}"
        print_error(InputError(f"cannot write to {directory} ({error.strerror}); trying {fallback_directory} instead"))
        with suppress(OSError):
            _call_with_io_timeout(partial(create_run_directory, fallback_directory))
        return fallback_directory
    return directory


def _create_empty_run_directory(directory: Path) -> None:
    if directory.is_file() or (directory.exists() and any(directory.iterdir())):
        raise InputError(f"{directory} is not empty; pass a new directory to -o, so that nothing is overwritten")
    create_run_directory(directory)


def _print_report(run_directory: Path, *, has_overrides: bool) -> None:
    """Print the report of `run_directory` on stderr, with the notes that apply only to `dldoctor run`."""
    from dldoctor.reporting import create_report  # Imported here, so that it does not delay the job's start.

    report = _call_with_io_timeout(lambda: create_report([run_directory]))
    notes = list(report.diagnosis.notes)
    if not _call_with_io_timeout(lambda: any(path.is_dir() for path in run_directory.iterdir())):
        notes.append("No DataLoader was detected. If the job has one, start Python without -I, -E or -S.")
        if has_overrides:
            print_error(InputError("--set changed no loader, because no DataLoader was detected."))
    notes.append(f"To see this again: dldoctor report {shlex.quote(str(run_directory))}")
    report.diagnosis = structs.replace(report.diagnosis, notes=notes)
    print(file=sys.stderr)
    report.show(sys.stderr)


def _call_with_io_timeout[T](function: Callable[[], T]) -> T:
    """Return `function()`, or raise TimeoutError once it has used almost no CPU time for `_IO_TIMEOUT_S` seconds.

    It runs on a daemon thread, because the interpreter would join an executor's blocked thread at exit.
    """
    future: Future[T] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    while True:
        start_cpu_s = time.process_time()
        if wait([future], _IO_TIMEOUT_S).done:
            return future.result()
        if time.process_time() - start_cpu_s < _MIN_PROGRESS_CPU_S:
            raise TimeoutError(errno.ETIMEDOUT, f"the directory did not respond within {_IO_TIMEOUT_S} s")
