"""Parses CSV files, as written by a trainer or exported by a spreadsheet, into rows."""

import csv
import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from dldoctor.errors import InputError
from dldoctor.sources.logs.field_names import (
    AUTO_DETECT,
    FieldNames,
    find_step_number_name,
    get_unit,
    may_be_loss,
    normalize_name,
    select_time_fields,
)
from dldoctor.sources.logs.format_spec import ASSUMED_INTERVAL_MEAN, Format
from dldoctor.sources.logs.known_formats import CSV_FORMATS
from dldoctor.sources.logs.rows import (
    SECONDS_PER_UNIT,
    BoolArray,
    FloatArray,
    ParsedBlock,
    create_empty_rows,
    mask_invalid_values,
    parse_json_numbers,
)

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_MAX_HEADER_BYTES = 100_000
_EPOCH_COLUMNS = ("epoch", "train_epoch")
_PHASE_COLUMNS = ("mode", "phase", "split", "stage")
_LEARNING_RATE_COLUMNS = ("lr", "base_lr")
_VALIDATION_PHASE = re.compile("val|test")
_NUMERIC_CELL = re.compile(r"'?(?P<number>\+?[\d.,][\d.,']{0,40}(?:e[-+]?\d{1,3})?)(?P<unit>ms|us|s)?")
_THOUSANDS_GROUPING = {
    separator: re.compile(rf"[1-9]\d{{0,2}}(?:{re.escape(separator)}\d{{3}})+") for separator in ",."
}


class CsvParser:
    """Parses consecutive blocks of a CSV file. The field patterns of `log_format` are names in `header`."""

    def __init__(self, log_format: Format, header: list[str], delimiter: str, log_name: str) -> None:
        self.format = log_format
        self._header = header
        self._delimiter = delimiter
        self._log_name = log_name
        self._epoch_column = _find_column(header, _EPOCH_COLUMNS)
        self._phase_column = _find_column(header, _PHASE_COLUMNS)
        self._learning_rate_column = _find_column(header, _LEARNING_RATE_COLUMNS)

    def parse_block(self, block: bytes) -> ParsedBlock:
        """Parse the records of `block` that have a step time and a data time."""
        columns = self._split_columns(block.decode(errors="ignore"))
        step_cells = columns[self.format.step_time]
        rows = create_empty_rows(len(step_cells))
        rows["step_s"] = self._parse_seconds(step_cells, self.format.step_time)
        rows["data_s"] = self._parse_seconds(columns[self.format.data_time], self.format.data_time)
        total_s = rows["step_s"] + rows["data_s"]
        is_valid = np.isfinite(total_s)
        if self.format.step_number:
            rows["step"] = self._parse_numbers(columns[self.format.step_number], self.format.step_number)
            is_valid &= np.isfinite(rows["step"])  # Excludes a row of totals.
        if self._epoch_column:
            rows["epoch"] = np.floor(self._parse_numbers(columns[self._epoch_column], self._epoch_column))
        # A restarted trainer appends the header again.
        for index in np.flatnonzero(~is_valid[:-1]):
            rows["is_restart"][index + 1] = _strip_header_cell(step_cells[index]) == self.format.step_time
        is_training = self._get_training_mask(columns, len(rows))
        return ParsedBlock(rows[is_valid & is_training], validation_line_count=int((is_valid & ~is_training).sum()))

    def _get_training_mask(self, columns: dict[str, list[str]], row_count: int) -> BoolArray:
        """Return which rows are training rows, by the phase column or else by a non-empty learning rate."""
        if self._phase_column:
            phases = columns[self._phase_column]
            is_training_phase = {phase: not _VALIDATION_PHASE.search(phase) for phase in set(phases)}
            return np.fromiter(map(is_training_phase.__getitem__, phases), bool, row_count)
        if self._learning_rate_column and any(columns[self._learning_rate_column]):
            return np.fromiter(map(bool, columns[self._learning_rate_column]), bool, row_count)
        return np.ones(row_count, bool)

    def _split_columns(self, text: str) -> dict[str, list[str]]:
        """Return the cells of each used column in `text`, by column name."""
        column_names = (
            self.format.step_time,
            self.format.data_time,
            self.format.step_number,
            self._epoch_column,
            self._phase_column,
            self._learning_rate_column,
        )
        column_indices = {name: self._header.index(name) for name in column_names if name}
        delimiter = self._delimiter
        if '"' not in text:
            # One split is several times faster than `csv`, and equivalent if every record has all columns.
            cells = text.replace("\n", f"{delimiter}\n{delimiter}").split(delimiter)[:-1]
            column_count = len(self._header)
            stride = column_count + 1
            if text.endswith("\n") and cells[column_count::stride] == ["\n"] * text.count("\n"):
                return {name: cells[index::stride] for name, index in column_indices.items()}
        records = _parse_records(text.split("\n"), delimiter, self._log_name)
        columns = {}
        for name, index in column_indices.items():
            columns[name] = [record[index] if index < len(record) else "" for record in records]
        return columns

    def _parse_seconds(self, cells: list[str], column_name: str) -> FloatArray:
        unit = get_unit(column_name) or "s"
        return self._parse_numbers(cells, column_name, unit) * SECONDS_PER_UNIT[unit]

    def _parse_numbers(self, cells: list[str], column_name: str, unit: str | None = None) -> FloatArray:
        """Return `cells` as numbers in `unit`, which is None for a counter. A non-numeric cell is NaN."""
        json_array = f"[{','.join(cells)}]"
        may_have_thousands_period = self._delimiter != "," and unit != "s" and "." in json_array
        if not may_have_thousands_period:
            if "" in cells:
                # Negative values are masked below.
                json_array = f"[{','.join([cell or '-1' for cell in cells])}]"
            numbers = parse_json_numbers(json_array, len(cells))
            if numbers is not None:
                return mask_invalid_values(numbers)
        return mask_invalid_values(self._parse_localized_numbers(cells, column_name, unit))

    def _parse_localized_numbers(self, cells: list[str], column_name: str, unit: str | None) -> FloatArray:
        """Parse `cells` that may have decimal commas, thousands separators or their own unit."""
        values = dict.fromkeys(cells, math.nan)
        matches = {}
        for cell in values:
            if match := _NUMERIC_CELL.fullmatch("".join(cell.split())):
                matches[cell] = match
        number_texts = [match["number"] for match in matches.values()]
        decimal_separator = self._detect_decimal_separator(number_texts, column_name, unit)
        translation = str.maketrans({",": None, ".": None, "'": None} | {decimal_separator: "."})
        for cell, match in matches.items():
            scale = SECONDS_PER_UNIT[match["unit"]] / SECONDS_PER_UNIT[unit] if unit and match["unit"] else 1
            with suppress(ValueError):
                values[cell] = float(match["number"].translate(translation)) * scale
        return np.fromiter(map(values.__getitem__, cells), float, len(cells))

    def _detect_decimal_separator(self, number_texts: list[str], column_name: str, unit: str | None) -> str:
        """Return the decimal separator of `number_texts`. Raise `InputError` if it is ambiguous."""
        separated_texts = [text for text in number_texts if "," in text or "." in text]
        if not separated_texts:
            return "'"
        for text in separated_texts:
            separator = _get_last_separator(text)
            if not _THOUSANDS_GROUPING[separator].fullmatch(text):
                return separator

        # Every separator is followed by three digits. Those are thousands in a counter, and decimals in seconds.
        example = separated_texts[0]
        separator = _get_last_separator(example)
        if unit is None:
            return "." if separator == "," else ","
        if unit == "s" or (separator == "." and self._delimiter == ","):
            return separator
        raise InputError(
            f"{self._log_name}: '{example}' in column '{column_name}' may have a decimal or a thousands separator; "
            "save the file without thousands separators, or with decimal points and comma delimiters"
        )


def create_csv_parser(block: bytes, overrides: FieldNames, log_name: str) -> CsvParser | None:
    """Return a parser if one of the first lines of `block` is a header with step time and data time columns."""
    for line in block.lstrip().split(b"\n", _HEADER_SEARCH_LINES)[:_HEADER_SEARCH_LINES]:
        for delimiter in _DELIMITERS:
            header = _parse_header(line, delimiter, log_name)
            log_format = _infer_format(header, overrides) if header else None
            if log_format is None:
                continue
            parser = CsvParser(log_format, header, delimiter, log_name)
            rows, validation_line_count = parser.parse_block(block[:_MAX_HEADER_BYTES])
            if not len(rows) and not validation_line_count:
                continue  # A list of names in a text log's configuration is not followed by numeric records.
            is_batch_size = log_format.step_number == "batch" and len(set(rows["step"])) == 1
            if is_batch_size:
                parser.format = replace(log_format, step_number=None)
            return parser
    return None


def _parse_header(line: bytes, delimiter: str, log_name: str) -> list[str]:
    """Return the column names in `line`, or an empty list if it is not a header that uses `delimiter`."""
    if delimiter.encode() not in line or len(line) >= _MAX_HEADER_BYTES:
        return []
    (cells,) = _parse_records([line.decode(errors="ignore")], delimiter, log_name)
    header = [_strip_header_cell(cell) for cell in cells]
    if any(_NUMERIC_CELL.fullmatch(name) for name in header):
        return []
    return header


def _infer_format(header: Sequence[str], overrides: FieldNames) -> Format | None:
    """Return a known or inferred format for `header`, or None unless it has both time columns."""
    step_number_column = find_step_number_name(header)
    if overrides == AUTO_DETECT:
        for known_format in CSV_FORMATS:
            step_column = _find_column(header, [known_format.step_time])
            data_column = _find_column(header, [known_format.data_time])
            if step_column and data_column:
                return replace(
                    known_format, step_time=step_column, data_time=data_column, step_number=step_number_column
                )
    selection = select_time_fields(header, overrides)
    if selection is None:
        return None
    return Format(
        name=f"CSV columns ({selection.step_name}, {selection.data_name})",
        statistic=ASSUMED_INTERVAL_MEAN,
        step_time=selection.step_name,
        data_time=selection.data_name,
        time_fields=selection.time_fields,
        step_scale=selection.step_scale,
        is_step_field_explicit=bool(overrides.step),
        data_may_be_loss=may_be_loss(selection.data_name, overrides),
        step_number=step_number_column,
    )


def _find_column(header: Sequence[str], candidates: Sequence[str]) -> str | None:
    """Return the first of `candidates` that is in `header` after normalization, as `header` spells it."""
    columns_by_name = {normalize_name(column): column for column in header}
    for candidate in candidates:
        if column := columns_by_name.get(normalize_name(candidate)):
            return column
    return None


def _get_last_separator(number_text: str) -> str:
    return max(",.", key=number_text.rfind)


def _strip_header_cell(cell: str) -> str:
    return cell.strip().strip('\ufeff"')


def _parse_records(lines: list[str], delimiter: str, log_name: str) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{log_name} is not valid CSV ({error}); check for an unclosed quote") from None
