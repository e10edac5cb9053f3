"""Argument types, options and stdout handling that several commands share."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING

import msgspec

from dldoctor.errors import InputError
from dldoctor.results import Diagnosis, Verdict

if TYPE_CHECKING:
    from rich.text import Text


class ExitCode(IntEnum):
    """The exit codes of the commands that have --fail-over."""

    SUCCESS = 0
    CHECK_FAILED = 1
    INPUT_ERROR = 2
    INCONCLUSIVE = 3


def parse_positive_int(text: str) -> int:
    """Parse `text` as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_positive_float(text: str) -> float:
    """Parse `text` as a finite number greater than 0."""
    value = _parse_float_or_nan(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def parse_share(text: str) -> float:
    """Parse `text` as a number from 0 to 1."""
    value = _parse_float_or_nan(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.2")
    return value


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON on stdout")


def add_fail_over_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fail-over",
        type=parse_share,
        metavar="SHARE",
        help="exit 1 if data takes more than this share of a step or the job hung, and 3 if inconclusive",
    )


def get_exit_code(diagnoses: Sequence[Diagnosis], fail_over: float | None) -> ExitCode:
    """Return the exit code of `diagnoses` for the `lost_share` limit `fail_over`, which is None without the option."""
    if fail_over is None:
        return ExitCode.SUCCESS
    if any(diagnosis.has_hang or (diagnosis.lost_share or 0) > fail_over for diagnosis in diagnoses):
        return ExitCode.CHECK_FAILED
    if any(diagnosis.verdict == Verdict.INCONCLUSIVE for diagnosis in diagnoses):
        return ExitCode.INCONCLUSIVE
    return ExitCode.SUCCESS


def print_result(result: object, as_json: bool, render_text: Callable[[], Text]) -> None:
    """Print `result` as JSON if `as_json` is true, otherwise print the text that `render_text` returns."""
    with handle_stdout_errors():
        if as_json:
            # Unlike msgspec, the json module escapes surrogates, which occur in file names but are invalid UTF-8.
            print(json.dumps(msgspec.to_builtins(result), indent=2))
        else:
            from dldoctor.render.screen import print_text  # JSON output does not need Rich.

            print_text(render_text())


@contextmanager
def handle_stdout_errors() -> Iterator[None]:
    """Flush stdout after the block, ignore a broken pipe, and convert any other OSError to InputError.

    A command piped to `head` therefore still writes its output files and returns its exit code.
    """
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # Redirect stdout, or the interpreter's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"cannot write to standard output: {error.strerror}") from error


def _parse_float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
