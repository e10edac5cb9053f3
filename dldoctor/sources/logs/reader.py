"""Finds log files, and reads a log into a `LogRecord`: selects the format, then parses block by block."""

import re
from collections.abc import Iterable
from pathlib import Path

from dldoctor.errors import InputError
from dldoctor.records.log import LogRecord
from dldoctor.sources.logs import messages
from dldoctor.sources.logs.csv_parser import CsvParser, create_csv_parser
from dldoctor.sources.logs.field_names import AUTO_DETECT, FieldNames
from dldoctor.sources.logs.format_detection import infer_formats
from dldoctor.sources.logs.format_spec import SEPARATOR, Format, compile_pattern
from dldoctor.sources.logs.known_formats import LINE_FORMATS, LOGGERS_WITHOUT_DATA_TIME
from dldoctor.sources.logs.lightning import SimpleProfilerParser
from dldoctor.sources.logs.line_parser import LineParser, select_line_parser
from dldoctor.sources.logs.record_builder import LogRecordBuilder
from dldoctor.sources.logs.stream import is_binary, read_blocks

STDIN_PATH = "-"

_STDIN_DESCRIPTOR = 0
_LOG_FILE_NAME = re.compile(
    r"(?:\.(?:log|txt|out|err|jsonl?|csv|tsv|o\d+)|log|stdout|stderr)(?:\.rank\d+|\.\d+)?(?:\.gz)?$"
)
_MIN_LINES_TO_CONFIRM_FORMAT = 50
_WORLD_SIZE_PATTERNS = (
    rf"world[_ ]size{SEPARATOR}(\d{{1,6}})",
    rf"num_gpus{SEPARATOR}(\d{{1,6}})",
    r"gpu number: (\d{1,6})",
)


def find_log_files(directory: Path) -> list[str]:
    """Return the sorted paths of the non-hidden files with log-like names, at any depth under `directory`."""
    paths = []
    for path in directory.rglob("*"):
        if not _LOG_FILE_NAME.search(path.name.lower()):
            continue
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if not is_hidden and path.is_file():
            paths.append(str(path))
    return sorted(paths)


def read_log(path: str, overrides: FieldNames = AUTO_DETECT) -> LogRecord:
    """Read the log at `path`, or standard input if it is `STDIN_PATH`. `overrides` names the time fields.

    Raise `InputError` if the file is unreadable, empty, binary or malformed, or lacks a field in `overrides`.
    A readable log without usable timings yields a record whose `error` is set.
    """
    is_stdin = path == STDIN_PATH
    log_name = "standard input" if is_stdin else path
    try:
        with open(_STDIN_DESCRIPTOR if is_stdin else path, "rb", closefd=not is_stdin) as file:
            return _parse_blocks(read_blocks(file, log_name), log_name, overrides)
    except OSError as error:
        raise InputError(f"cannot read {log_name}: {error.strerror or error}; check the path") from None


def _parse_blocks(blocks: Iterable[bytes], log_name: str, overrides: FieldNames) -> LogRecord:
    builders: dict[Format, LogRecordBuilder] = {}
    profiler_parser = SimpleProfilerParser()
    parser: LineParser | CsvParser | None = None
    first_block = b""
    is_format_confirmed = False
    for block in blocks:
        if not first_block and block.strip():
            first_block = block
            parser = create_csv_parser(block, overrides, log_name)
            is_format_confirmed = parser is not None
        if not is_format_confirmed:
            # Select again for each block, so that one match in the configuration does not determine the format.
            parser = _select_parser(block, overrides)
            profiler_parser.parse_block(block)
        if parser:
            builder = builders.setdefault(parser.format, LogRecordBuilder(parser.format, log_name))
            builder.add_block(parser.parse_block(block))
            is_format_confirmed |= builder.line_count >= _MIN_LINES_TO_CONFIRM_FORMAT
        elif not builders and is_binary(block):
            raise InputError(f"{log_name} is not a text file; pass a training log, plain or gzipped")
    if not first_block:
        raise InputError(f"{log_name} is empty; pass a log that contains training steps")

    best_builder = max(builders.values(), key=lambda builder: builder.line_count, default=None)
    record = None if is_format_confirmed else profiler_parser.build_record(log_name)
    if record is None:
        if best_builder and _has_enough_lines(best_builder):
            record = best_builder.build_record()
        else:
            record = LogRecord(name=log_name, error=_explain_missing_timings(first_block, log_name, overrides))
        if best_builder:
            _apply_header_checks(record, best_builder.format, first_block)
    record.world_size = _find_world_size(first_block)
    return record


def _select_parser(block: bytes, overrides: FieldNames) -> LineParser | None:
    """Return a parser for a known format, or else for a format inferred from `block`."""
    if overrides == AUTO_DETECT and (parser := select_line_parser(LINE_FORMATS, block)):
        return parser
    return select_line_parser(infer_formats(block, overrides), block)


def _has_enough_lines(builder: LogRecordBuilder) -> bool:
    # A single line without a step number is more likely a startup message than a step.
    min_line_count = 2 if builder.format.step_number is None else 1
    return builder.line_count >= min_line_count


def _find_world_size(first_block: bytes) -> int | None:
    """Return the largest world size that `first_block` states, or None."""
    world_sizes: list[int] = []
    for pattern in _WORLD_SIZE_PATTERNS:
        world_sizes.extend(map(int, compile_pattern(pattern).findall(first_block)))
    return max(world_sizes, default=None)


def _apply_header_checks(record: LogRecord, log_format: Format, first_block: bytes) -> None:
    """Update `record` for the settings in `first_block` that change the meaning of the data time."""
    upper_bound_check = log_format.upper_bound_check
    if upper_bound_check and compile_pattern(upper_bound_check.pattern).search(first_block):
        record.upper_bound_reason = upper_bound_check.reason
    unusable_check = log_format.unusable_check
    if unusable_check and compile_pattern(unusable_check.pattern).search(first_block):
        record.windows = []
        record.error = messages.describe_missing_data_time(unusable_check.reason)


def _explain_missing_timings(first_block: bytes, log_name: str, overrides: FieldNames) -> str:
    """Return why the log has no timing lines. Raise `InputError` if the fields were named in `overrides`."""
    if overrides != AUTO_DETECT:
        step_field = f"'{overrides.step}'" if overrides.step else "a known name"
        data_field = f"'{overrides.data}'" if overrides.data else "a known name"
        raise InputError(
            f"{log_name} has no line with a step time under {step_field} and a data time under {data_field}; "
            "check --step-field and --data-field"
        )
    for signature, reason in LOGGERS_WITHOUT_DATA_TIME.items():
        if signature.encode() in first_block:
            return messages.describe_missing_data_time(reason)
    return messages.NO_TIMING_LINES
