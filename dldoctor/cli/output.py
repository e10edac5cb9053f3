"""Validate and write the output files of --html and --trace."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dldoctor.errors import InputError
from dldoctor.formatting import escape_control_characters

_HTML_SIGNATURE = b'<meta name="generator" content="dldoctor'
_HTML_SUFFIXES = (".html", ".htm")
_MAX_HEADER_BYTES = 200


class OutputFile:
    """A validated output path. Create it before the command's work, so that an invalid path fails early.

    An existing file is replaced only if it is empty, has one of `suffixes`, or contains `signature` in its header.
    This also protects the first log in `--html *.log`, and inputs that are missing from `input_paths` because they
    were read through a directory, a list file or stdin.
    """

    def __init__(self, name: str, input_paths: Iterable[str], signature: bytes, suffixes: tuple[str, ...] = ()) -> None:
        path = Path(os.path.expanduser(name))
        self.path = path
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                path.stat()  # is_dir() suppresses errors such as ENAMETOOLONG.
            if path.is_dir() or name.endswith(os.sep):
                raise InputError(f"cannot write {path}: it is a directory; specify a file name")
            if not path.parent.is_dir():
                raise InputError(f"cannot write {path}: there is no directory {path.parent}; create it first")
            if not _is_writable(path):
                raise InputError(f"cannot write {path}: permission denied; specify another path")
            if any(_is_same_file(path, input_path) for input_path in input_paths):
                raise InputError(f"{path} is one of the inputs; specify another output path")
            if path.is_file() and path.suffix.lower() not in suffixes and not _is_replaceable(path, signature):
                raise InputError(f"{path} exists and is not a previous output of this type; specify another path")
        except OSError as error:
            raise self._create_write_error(error) from error

    def write(self, text: str, message_suffix: str = "") -> None:
        """Write `text`, then print a confirmation that ends with `message_suffix` on stderr."""
        try:
            if _is_stream(self.path):
                self.path.write_text(text, "utf-8")
            else:
                _write_atomically(Path(os.path.realpath(self.path)), text)
        except OSError as error:
            raise self._create_write_error(error) from error
        print(f"Wrote {escape_control_characters(str(self.path))}{message_suffix}", file=sys.stderr)

    def _create_write_error(self, error: OSError) -> InputError:
        return InputError(f"cannot write {self.path}: {error.strerror}; specify another path")


def add_html_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="also write a self-contained HTML page with charts")


def create_html_output(args: argparse.Namespace, input_paths: Iterable[str] = ()) -> OutputFile | None:
    """Return the validated output file for `args.html`, or None if the option is absent."""
    if args.html is None:
        return None
    return OutputFile(args.html, input_paths, _HTML_SIGNATURE, _HTML_SUFFIXES)


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/stdout or a shell's process substitution."""
    return path.exists() and not path.is_file()


def _is_writable(path: Path) -> bool:
    if path.exists() and not os.access(path, os.W_OK):
        return False
    # An atomic write creates a temporary directory beside the target.
    return _is_stream(path) or os.access(Path(os.path.realpath(path)).parent, os.W_OK)


def _is_same_file(path: Path, other_path: str) -> bool:
    try:
        return path.samefile(other_path)
    except OSError:
        return False


def _is_replaceable(path: Path, signature: bytes) -> bool:
    """Return whether `path` is empty or has `signature` in its header."""
    with path.open("rb") as file:
        header = file.read(_MAX_HEADER_BYTES)
    return not header or signature in header


def _write_atomically(path: Path, text: str) -> None:
    """Replace `path` with `text` by a rename, so that a full disk or Ctrl-C leaves the previous file intact."""
    with tempfile.TemporaryDirectory(prefix=".dldoctor-", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        temporary_path.write_text(text, "utf-8")
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
