"""Lay out terminal text in at most 80 columns. The layout is the same with and without ANSI styles."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import IO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from dldoctor.formatting import escape_control_characters

WIDTH = 80
_ELLIPSIS = "..."
_PARTIAL_BLOCKS = " ▏▎▍▌▋▊▉"  # Indexed by eighths of a column.
_BLOCKS_TO_ASCII = str.maketrans("█▏▎▍▌▋▊▉", "#|||||||")


def create_line(text: str, style: str = "") -> Text:
    """Return `text` as one line in the Rich style `style`, truncated to `WIDTH` columns."""
    text = escape_control_characters(text).rstrip()
    if cell_len(text) > WIDTH:
        text = set_cell_size(text, WIDTH - len(_ELLIPSIS)) + _ELLIPSIS
    return Text(text, style)


def create_paragraph(
    text: str, style: str = "", initial_indent: str = "", subsequent_indent: str = "", width: int = WIDTH
) -> list[Text]:
    """Wrap `text` to `width` columns. `initial_indent` prefixes the first line and `subsequent_indent` the others.

    A token longer than `width`, such as a path, is not split, so that it can be copied.
    """
    wrapper = textwrap.TextWrapper(
        width, initial_indent, subsequent_indent, break_long_words=False, break_on_hyphens=False
    )
    # textwrap counts characters, not columns, so each double-width character is padded with a NUL.
    padded_text = "".join(character.ljust(cell_len(character), "\0") for character in escape_control_characters(text))
    return [Text(line.replace("\0", ""), style) for line in wrapper.wrap(padded_text)]


def create_paragraphs(texts: Iterable[str], style: str = "") -> list[Text]:
    """Wrap each of `texts` with a hanging indent, and return all the lines."""
    lines = []
    for text in texts:
        lines += create_paragraph(text, style, subsequent_indent="  ")
    return lines


def format_bar(share: float, width: int) -> str:
    """Return a bar that fills `share` of `width` columns. A positive `share` fills at least an eighth of one."""
    eighths = 0
    if share > 0:
        eighths = max(round(min(share, 1) * width * 8), 1)
    full_block_count, remainder = divmod(eighths, 8)
    return ("█" * full_block_count + _PARTIAL_BLOCKS[remainder]).rstrip().ljust(width)


def create_table(header: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> list[Text]:
    """Return the lines of a table with columns as wide as their cells. `alignments` holds "<" or ">" per column."""
    escaped_rows = [list(map(escape_control_characters, row)) for row in (header, *rows)]
    column_widths = [max(map(cell_len, column)) for column in zip(*escaped_rows, strict=True)]
    lines = ["  ".join(map(_pad_cell, row, alignments, column_widths, strict=True)) for row in escaped_rows]
    return [create_line(lines[0], "bold"), *map(create_line, lines[1:])]


def join_sections(sections: Iterable[list[Text]]) -> Text:
    """Join the non-empty `sections`, each a list of lines, with a blank line between them."""
    return Text("\n\n").join(Text("\n").join(section) for section in sections if section)


def make_printable(text: Text, file: IO[str] | None = None) -> Text:
    """Return a copy of `text` with only characters that `file` (default: stdout) can encode."""
    console = _Console(file=file)
    printable = text.copy()
    if console.options.ascii_only:
        encoded = printable.plain.translate(_BLOCKS_TO_ASCII).encode(console.encoding, "replace")
        printable.plain = encoded.decode(console.encoding)
    return printable


def print_text(text: Text, file: IO[str] | None = None) -> None:
    """Print `text` to `file` (default: stdout). Raise BrokenPipeError if the reader has closed the pipe."""
    console = _Console(file=file, highlight=False, force_jupyter=False)
    console.print(make_printable(text, file), soft_wrap=True)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise BrokenPipeError. Rich's default redirects stdout and exits with 1, even inside a training job."""
        raise BrokenPipeError


def _pad_cell(cell: str, alignment: str, width: int) -> str:
    padding = " " * (width - cell_len(cell))
    return cell + padding if alignment == "<" else padding + cell
