"""Infers a `Format` from the field names of a log that matches no known format."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from dldoctor.sources.logs.field_names import (
    FieldNames,
    find_step_number_name,
    get_unit,
    may_be_loss,
    select_time_fields,
)
from dldoctor.sources.logs.format_spec import (
    ASSUMED_INTERVAL_MEAN,
    EPOCH_MEAN,
    LAST_STEP,
    NAMED_EPOCH,
    NUMBER,
    SEPARATOR,
    VALUE,
    CounterKind,
    Format,
    Statistic,
    build_word_pattern,
    compile_pattern,
)

_DATA_KEYWORDS = ("data", "load", "read", "fetch", "wait", "io_t", "io t", "dt")
_MAX_MATCHES_PER_KEYWORD = 400
_MAX_LINES_PER_KEYWORD = 8
_MAX_CONTEXT_BYTES = 1000

_UNIT = r"(?: ?(?P<unit>ms|us|s)(?:ecs?|econds)?\b)?"
_WORD = r"[a-z_][\w/.-]{0,40}"
_NON_TIME_UNIT = r" ?(?:%|[kmgt]i?b\b|[a-z]{0,9}/s\b)"
_FIELD_VALUE = rf"{SEPARATOR}(?:\[ {{0,9}})?{VALUE}(?!\d|[.:-]\d|{_NON_TIME_UNIT}){_UNIT}"
_FIELD = re.compile(rf"(?<![\w/.-])(?P<name>(?:{_WORD} )?{_WORD}(?: ?[(\[](?:ms|us|s|sec)[)\]])?){_FIELD_VALUE}")
_QUALIFIER = re.compile(
    r"(?:data|load\w*|io|wait|total|elapsed|epoch|remaining|val|eval|test|\w+ward|max|min|last|"
    r"compute|cpu|gpu|model|net|update) (?!step|iter|batch$)"
)
_VALUE_BEFORE_MEAN = rf"{NUMBER} ?m?s? {{0,4}}\((?:avg[:= ]{{0,2}})? {{0,8}}"

_STEP = r"(?P<step>\d{1,12})"
_TOTAL = r" ?/ {0,9}(?P<total>\d{1,12})"
_PROGRESS_BAR = rf"\| {{1,9}}{_STEP}{_TOTAL} \["
_UNNAMED_STEP_PATTERNS = (
    # [40/500], if no other bracketed counter follows
    rf"\[(?<!epoch\[)(?<!epoch \[)(?<!epoch: \[) {{0,9}}{_STEP}{_TOTAL}(?:\]| \()(?! ?\[ {{0,9}}\d{{1,12}}/)",
    # | 40/500 [
    _PROGRESS_BAR,
    # [3][40]
    rf"\](?<=\d\])\[ {{0,9}}{_STEP}\]",
    # (40/500)
    rf"\((?<!epoch\()(?<!epoch \()(?<!epoch: \() {{0,9}}{_STEP}{_TOTAL}\)",
    # 40/500
    rf" (?<!epoch )(?<!epoch: ){_STEP}{_TOTAL}(?![\d/.])(?=[ ,:|])",
)
_UNNAMED_EPOCH = r"\[ {0,9}(?P<epoch>\d{1,9})(?:/\d{1,9})?\] ?\[(?= {0,9}\d)"
_TIMESTAMP = r":(?<=(?P<hour>\d\d):)(?P<minute>\d\d):(?P<second>\d\d)"


class _LineFields(NamedTuple):
    time_names: dict[str, str]
    """Maps a label that ends in a unit to the name of a field that may be a time."""
    counter_names: list[str]


def infer_formats(block: bytes, overrides: FieldNames) -> list[Format]:
    """Return the distinct formats that lines of `block` suggest. `overrides` takes priority over known names."""
    formats: list[Format] = []
    for line in _iter_candidate_lines(block, overrides):
        log_format = _infer_format(line, overrides)
        if log_format and log_format not in formats:
            formats.append(log_format)
    return formats


def _iter_candidate_lines(block: bytes, overrides: FieldNames) -> Iterator[str]:
    """Yield a few structurally distinct lines of `block` in which a data keyword closely precedes a number."""
    keywords = [re.escape(overrides.data.lower())] if overrides.data else _DATA_KEYWORDS
    for keyword in keywords:
        regex = compile_pattern(rf"{keyword}[a-z_ ()\[\]/-]{{0,16}}{SEPARATOR}\d")
        lines_by_template = {}
        for match in islice(regex.finditer(block), _MAX_MATCHES_PER_KEYWORD):
            offset = match.start()
            prefix = block[max(offset - _MAX_CONTEXT_BYTES, 0) : offset].rpartition(b"\n")[2]
            suffix = block[offset : offset + _MAX_CONTEXT_BYTES].partition(b"\n")[0]
            line = prefix + suffix
            lines_by_template[line.translate(None, b"0123456789 ")] = line
        # Use the last templates, because a log prints its configuration before its timings.
        for line in list(lines_by_template.values())[-_MAX_LINES_PER_KEYWORD:]:
            yield line.decode(errors="replace")


def _infer_format(line: str, overrides: FieldNames) -> Format | None:
    """Return the format of `line`, or None unless it has a step time and a data time."""
    time_names, counter_names = _extract_fields(line, overrides)
    selection = select_time_fields(list(time_names), overrides)
    if selection is None:
        return None
    step_name = time_names[selection.step_name]
    data_name = time_names[selection.data_name]
    all_names = [*time_names.values(), *counter_names]
    step_prefix = _build_name_pattern(step_name, all_names)
    data_prefix = _build_name_pattern(data_name, all_names)

    statistic = _infer_line_statistic(line, [step_prefix, data_prefix])
    value_pattern = VALUE + _UNIT
    if statistic == EPOCH_MEAN:
        value_pattern = _VALUE_BEFORE_MEAN + value_pattern

    step_number = _find_step_number_pattern(line, counter_names)
    data_has_unit = re.search(rf"{data_prefix}{NUMBER} ?[mu]?s", line)
    uses_timestamp = step_number and statistic != LAST_STEP and re.search(_TIMESTAMP, line)
    has_unnamed_epoch = "epoch" not in line and re.search(_UNNAMED_EPOCH, line)
    return Format(
        name=f"home-grown lines ({step_name}, {data_name})",  # Public: the `format` value in JSON output.
        statistic=statistic,
        step_time=step_prefix + value_pattern,
        data_time=data_prefix + value_pattern,
        step_unit=get_unit(selection.step_name) or "s",
        data_unit=get_unit(selection.data_name) or "s",
        time_fields=selection.time_fields,
        step_scale=selection.step_scale,
        is_step_field_explicit=bool(overrides.step),
        data_may_be_loss=may_be_loss(data_name, overrides) and not data_has_unit,
        step_number=step_number,
        counter_kind=_get_counter_kind(step_number),
        timestamp=_TIMESTAMP if uses_timestamp else None,
        epoch=_UNNAMED_EPOCH if has_unnamed_epoch else NAMED_EPOCH,
    )


def _extract_fields(line: str, overrides: FieldNames) -> _LineFields:
    """Classify the numeric fields of `line` as possible times or as counters."""
    requested_names = [name.lower() for name in (overrides.parse_step_expression().name, overrides.data) if name]
    matches = [(name, re.search(build_word_pattern(name) + _FIELD_VALUE, line)) for name in requested_names]
    for field_match in _FIELD.finditer(line):
        full_name = field_match["name"]
        matches.append((full_name, field_match))
        if not _QUALIFIER.match(full_name):  # The first of two words may not belong to the name.
            matches.append((full_name.partition(" ")[2], field_match))

    fields = _LineFields(time_names={}, counter_names=[])
    for name, match in matches:
        if not name or not match:
            continue
        value = match["value"]
        if find_step_number_name([name]):
            value = value.removesuffix(".0")
        if get_unit(name):
            fields.time_names[name] = name
        elif match["unit"] or not value.isdigit() or "time" in name or name in requested_names:
            fields.time_names[f"{name} ({match['unit'] or 's'})"] = name
        else:
            fields.counter_names.append(name)
    return fields


def _build_name_pattern(name: str, all_names: list[str]) -> str:
    """Return a pattern for `name` and its separator that matches no other field in `all_names`.

    For example, it matches `time` but not `data time`, and `step 40ms` but not `step 40`.
    """
    pattern = build_word_pattern(name)
    for other_name in sorted(set(all_names)):
        if other_name.endswith(f" {name}") and _QUALIFIER.match(other_name):
            pattern += f"(?<!{re.escape(other_name)})"
    pattern += SEPARATOR
    if all_names.count(name) > 1:
        pattern += r"(?=\d{1,12}(?:\.\d| ?m?s\b))"
    return pattern


def _infer_line_statistic(line: str, name_patterns: Sequence[str]) -> Statistic:
    """Infer the statistic from how many of `name_patterns` are followed by `last (mean)` in `line`."""
    mean_matches = [re.search(rf"{pattern}{_VALUE_BEFORE_MEAN}{NUMBER} ?m?s?\)", line) for pattern in name_patterns]
    if all(mean_matches):
        return EPOCH_MEAN
    if any(mean_matches):
        return LAST_STEP
    return ASSUMED_INTERVAL_MEAN


def _find_step_number_pattern(line: str, counter_names: Sequence[str]) -> str | None:
    """Return a pattern for the step number in `line`, preferring one of `counter_names`, or None."""
    patterns = []
    if name := find_step_number_name(counter_names):
        named_pattern = rf"{build_word_pattern(name)}{SEPARATOR}(?:\[ {{0,9}})?{_STEP}(?:\.0)?(?![\d.]| ?m?s\b)"
        patterns.append(named_pattern + _TOTAL)
        if name != "batch":  # Without a total, `batch 32` may be a batch size.
            patterns.append(named_pattern)
    patterns.extend(_UNNAMED_STEP_PATTERNS)
    return next((pattern for pattern in patterns if re.search(pattern, line)), None)


def _get_counter_kind(step_number_pattern: str | None) -> CounterKind:
    if step_number_pattern == _PROGRESS_BAR:
        return CounterKind.APPROXIMATE_STEPS
    if step_number_pattern in _UNNAMED_STEP_PATTERNS:
        return CounterKind.STEPS_OR_EPOCHS
    return CounterKind.STEPS
