"""Reads a log as blocks of complete, normalized lines.

All patterns are ASCII, so blocks remain bytes and decoding cannot fail. Blocks are lowercased so that every
pattern can start with a literal, which is the only kind of pattern that `re` searches for quickly.
"""

import gzip
import io
import re
import string
import zlib
from collections.abc import Iterator

from dldoctor.errors import InputError

BLOCK_BYTES = 1 << 20

_GZIP_MAGIC = b"\x1f\x8b"
_NORMALIZATION_TABLE = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
_ANSI_ESCAPE = re.compile(rb"\x1b\[[0-9;?]{0,40}[a-z]")
_JSON_ARRAY_START = re.compile(rb'\W{0,9}\[\s{0,40}\{\s{0,40}"')
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_NUMERIC_BYTES = b"0123456789 +-e"
_BINARY_CHECK_BYTES = 65536
_MIN_TEXT_SHARE = 0.97
_TRUNCATION_CHECK_LINES = 50


def read_blocks(file: io.BufferedReader, log_name: str) -> Iterator[bytes]:
    """Yield `file` as lowercase blocks without NUL bytes or ANSI escapes. `log_name` is used in error messages.

    A line longer than `BLOCK_BYTES` is split, which bounds memory use. A JSON array becomes one line per object.
    """
    buffer = b""
    is_json_array = None
    for chunk in _read_chunks(file, log_name):
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n")
        chunk = chunk.translate(_NORMALIZATION_TABLE, b"\0")
        if is_json_array is None:
            is_json_array = _JSON_ARRAY_START.match(chunk) is not None
        if is_json_array:
            chunk = chunk.replace(b"\n", b"").replace(b"}", b"}\n")
        if buffer:
            block_end = buffer.rfind(b"\n") + 1 or len(buffer)
            yield _ANSI_ESCAPE.sub(b"", buffer[:block_end])
            buffer = buffer[block_end:]
        buffer += chunk
    yield _remove_truncated_line(_ANSI_ESCAPE.sub(b"", buffer))


def is_binary(block: bytes) -> bool:
    """Return whether the start of `block` has too many control bytes to be text."""
    prefix = block[:_BINARY_CHECK_BYTES]
    return len(prefix.translate(None, _CONTROL_BYTES)) < _MIN_TEXT_SHARE * len(prefix)


def _read_chunks(file: io.BufferedReader, log_name: str) -> Iterator[bytes]:
    """Yield `file` in chunks of about `BLOCK_BYTES`, decompressed if it is gzipped."""
    is_gzipped = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
    source = gzip.GzipFile(fileobj=file) if is_gzipped else file
    chunk = bytearray()
    try:
        while data := source.read1(BLOCK_BYTES):
            chunk += data
            if len(chunk) >= BLOCK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    except EOFError:
        pass  # A gzip file that is still being written is treated as a log with a truncated last line.
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{log_name} is a corrupt gzip file ({error}); copy it again") from None
    if chunk:
        yield bytes(chunk)


def _remove_truncated_line(block: bytes) -> bytes:
    """Remove the last line of `block` if it ends in a period or, ignoring numbers, is a prefix of a recent line."""
    *previous_lines, last_line = block.rsplit(b"\n", _TRUNCATION_CHECK_LINES)
    last_template = last_line.translate(None, _NUMERIC_BYTES)
    templates = [line.translate(None, _NUMERIC_BYTES) for line in previous_lines[1:]]
    is_prefix = last_template not in templates and any(template.startswith(last_template) for template in templates)
    if is_prefix or last_line.endswith(b"."):
        return block.removesuffix(last_line)
    return block
