"""Mask the string literals and remove the comment of a source line, unless they are plainly harmless.

The line is scanned instead of tokenized, because it may be a fragment of a statement or cut at the length limit.
"""

import keyword
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dldoctor.records.path_redaction import DATA_EXTENSION_PATTERN, MASK, TOKEN_PATTERN

MAX_SOURCE_LENGTH = 200
# Room for the mask and the quotes that close a literal that was cut.
_TRUNCATION_MARGIN = 10
_MAX_SCANNED_LENGTH = 1000
_MAX_CONTEXT_LINES = 12
_CONTINUATION_SUFFIXES = ("(", "[", "{", ",", "\\", "=", "+")

_LITERAL_START = re.compile(r"""\#|(?P<prefix>\b(?i:[bftru]|r[bft]|[bft]r))?(?P<quote>"{3}|'{3}|"|')""")
_LITERAL_SYNTAX = re.compile(r"""\\[^{}]|\{\{|[{}"'\n]""")
_TEMPLATE_FIELD = re.compile(r"\{[\w.\[\]():+*/% -]*\}")
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(?:passw(?:or)?ds?|passphrase|passcode|secrets?|token|credentials?|(?:api|access|private)keys?)"
    r"|pass|pwd?|key|creds?|o?auth|authenticate|authorization|bearer|login|cookies?|sig|signature|sas|jwt|connect|ftp"
)
_SECRET_OPTION = re.compile(r"""["'](?:-[pu]|--user)["']""")
_ADJACENT_NAMES = re.compile(r"\b(\w+)(?=\s+(\w+))")
_NON_CODE = re.compile(r"://|[?$`]")
_BEFORE_MULTILINE_LITERAL = re.compile(r"(?:\A|[=(\[{,+]|\breturn)\s*\Z")

# These are harmless even on a line that names a secret.
_MODE = re.compile(
    r"\*{3}|[\W_]{0,2}|\\[nrt]|[rwa][bt]?\+?|RGBA?|BGR|L|GET|POST|HEAD|pt|np|cpu|cuda(?::\d)?|utf-?8|latin-?1"
    r"|(?:rgba?|bgra?|gray|yuvj?|nv|u?int|b?float|fp|bf)\d{1,3}p?|h26[45]|mp[34]|[<>]?[fiu][1248]"
)
_WORD = re.compile(r"(?=.{1,12}\Z)-{0,2}(?:[A-Z]?[a-z]+(?:[_-][a-z]+)*|[A-Z]+(?:_[A-Z]+)*)")
_KEY = re.compile(r"(?=.{1,32}\Z)[A-Za-z][a-z]{0,15}(?:[_./-]?[A-Z][a-z]{2,15}|[_./-][a-z]{1,15})*\d{0,2}|[A-Z_]{1,32}")
_FILE_NAME = re.compile(r"[\w./*-]{1,48}")
_AXIS_PATTERN = re.compile(r"(?:\b[a-z]{1,4}\d?\b|[ (),.])+->(?:\b[a-z]{1,4}\d?\b|[ (),.1])+")
_BEFORE_LOOKUP_KEY = re.compile(r"(?:[\w\])]\[|\.(?:get|pop|getenv)\()\Z")
_BEFORE_DICTIONARY_KEY = re.compile(r"(?:\A|[{,])\s*\Z")


class _Literal(NamedTuple):
    """A string literal or a comment, at the offsets `start` to `end` of the scanned text."""

    start: int
    end: int
    prefix: str
    quote: str
    """Empty for a comment."""
    content: str
    is_closed: bool


class RedactedSource:
    """The redacted form of a file's `lines`. The file is scanned once, for literals that span several lines."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = [line.rstrip() for line in lines]
        self._openings = _find_multiline_literals(self._lines)
        self._redacted_lines: dict[int, str] = {}

    def get_line(self, line_number: int) -> str | None:
        """Return the redacted line `line_number` (1-based), or None if it is blank or missing."""
        if not 1 <= line_number <= len(self._lines):
            return None
        if line_number not in self._redacted_lines:
            self._redacted_lines[line_number] = self._redact_line(line_number - 1)
        return self._redacted_lines[line_number] or None

    def _redact_line(self, index: int) -> str:
        line = self._lines[index].strip()
        if index in self._openings:
            return redact_source(self._openings[index] + line, is_sensitive=True)
        statement_lines = []
        for previous in reversed(self._lines[max(index - _MAX_CONTEXT_LINES, 0) : index]):
            if not previous.partition("  #")[0].endswith(_CONTINUATION_SUFFIXES):
                break
            statement_lines.append(previous)
        return redact_source(line, is_sensitive=_names_secret(" ".join(statement_lines)))


def redact_source(line: str, *, is_sensitive: bool = False) -> str:
    """Return the source `line`, masked and at most MAX_SOURCE_LENGTH characters long.

    `is_sensitive` means that an earlier line of the statement names a secret, so that short words are masked too.
    """
    line = line[:_MAX_SCANNED_LENGTH]
    line = _mask_line(line, is_sensitive or _names_secret(line))
    if len(line) <= MAX_SOURCE_LENGTH:
        return line
    truncated = re.sub(r"\w+\Z", "", line[: MAX_SOURCE_LENGTH - _TRUNCATION_MARGIN])
    return _mask_line(truncated, _names_secret(truncated))


def _mask_line(line: str, is_sensitive: bool) -> str:
    masked = ""
    code_end = 0
    for literal in _scan_literals(line):
        code = line[code_end : literal.start]
        if _is_literal_text(code):
            return MASK
        masked += code
        code_end = literal.end
        text = line[literal.start : literal.end]
        if not literal.quote:
            masked += text if not is_sensitive and _WORD.fullmatch(literal.content.strip()) else ""
        elif not literal.is_closed and len(literal.quote) > 1 and not _BEFORE_MULTILINE_LITERAL.search(masked):
            return MASK  # The quote may close a literal that began on an earlier line.
        elif literal.is_closed and _is_harmless(literal, _is_key(masked, line[literal.end :]), is_sensitive):
            masked += text
        else:
            masked += f"{literal.prefix}{literal.quote}{MASK}{literal.quote}"
    code = line[code_end:]
    return MASK if _is_literal_text(code) else (masked + code).rstrip()


def _is_harmless(literal: _Literal, is_key: bool, is_sensitive: bool) -> bool:
    content = literal.content
    if _MODE.fullmatch(content) or DATA_EXTENSION_PATTERN.fullmatch(content):
        return True
    if len(content) > MAX_SOURCE_LENGTH or TOKEN_PATTERN.search(content):
        return False
    if is_key and _KEY.fullmatch(content):
        return True
    if is_sensitive:
        return False
    content = _TEMPLATE_FIELD.sub("x", content) if _is_template(literal.prefix) else content.replace("{}", "x")
    if _FILE_NAME.fullmatch(content) and (DATA_EXTENSION_PATTERN.search(content) or not content.strip("x/._-")):
        return True
    return bool(_WORD.fullmatch(content) or _AXIS_PATTERN.fullmatch(content))


def _is_key(before: str, after: str) -> bool:
    """Return whether the literal between `before` and `after` is a subscript or a dictionary key."""
    if _BEFORE_LOOKUP_KEY.search(before):
        return True
    return after.startswith(":") and bool(_BEFORE_DICTIONARY_KEY.search(before))


def _names_secret(text: str) -> bool:
    words = _NAME_WORD.findall(text)
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words) or bool(_SECRET_OPTION.search(text))


def _is_literal_text(code: str) -> bool:
    """Return whether `code` cannot be Python, and so is text inside a multi-line literal."""
    if _NON_CODE.search(code) or TOKEN_PATTERN.search(code):
        return True
    for first, second in _ADJACENT_NAMES.findall(code):
        if not (keyword.iskeyword(first) or keyword.issoftkeyword(first) or keyword.iskeyword(second)):
            return True
    return False


def _is_template(prefix: str) -> bool:
    return "f" in prefix.lower() or "t" in prefix.lower()


def _find_multiline_literals(lines: list[str]) -> dict[int, str]:
    """Return the prefix and the quote of the enclosing literal, by index, for each of `lines` that starts in one."""
    text = "\n".join(lines)
    openings = {}
    line_index = offset = 0
    for literal in _scan_literals(text):
        if newline_count := literal.content.count("\n"):
            line_index += text.count("\n", offset, literal.start)
            offset = literal.start
            for index in range(line_index + 1, line_index + 1 + newline_count):
                openings[index] = literal.prefix + literal.quote
    return openings


def _scan_literals(text: str) -> Iterator[_Literal]:
    offset = 0
    while opening := _LITERAL_START.search(text, offset):
        literal = _scan_literal(text, opening)
        yield literal
        offset = literal.end


def _scan_literal(text: str, opening: re.Match[str]) -> _Literal:
    """Return the literal or comment of `text` that begins with `opening`, including literals in its f-string fields."""
    prefix = opening["prefix"] or ""
    quote = opening["quote"] or ""
    content_start = offset = opening.end()
    if not quote:
        newline = text.find("\n", offset)
        end = len(text) if newline < 0 else newline
        return _Literal(opening.start(), end, "", "", text[content_start:end], is_closed=True)
    field_depth = 0
    end = len(text)
    while syntax := _LITERAL_SYNTAX.search(text, offset):
        offset = syntax.end()
        if field_depth and (nested := _LITERAL_START.match(text, syntax.start())):
            offset = _scan_literal(text, nested).end
        elif text.startswith(quote, syntax.start()):
            content = text[content_start : syntax.start()]
            return _Literal(opening.start(), syntax.start() + len(quote), prefix, quote, content, is_closed=True)
        elif syntax[0] == "\n" and len(quote) == 1 and not field_depth:
            end = syntax.start()
            break
        elif syntax[0] == "{" and _is_template(prefix):
            field_depth += 1
        elif syntax[0] == "}" and field_depth:
            field_depth -= 1
    return _Literal(opening.start(), end, prefix, quote, text[content_start:end], is_closed=False)
