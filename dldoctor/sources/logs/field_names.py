"""Selects the step time and data time among the field names of a custom log or the columns of a CSV file."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from dldoctor.sources.logs.format_spec import TimeFields

# Each tuple lists patterns in descending priority.
_TIME = "(?:time|t|cost|duration|latency)"
_DATA_TIME_PATTERNS = (
    f"(?:data|dataload|dataloader|dataloading|data_(?:load|loader|loading|wait|fetch))(?:_?{_TIME})?",
    f"{_TIME}_(?:data|data_?load(?:ing)?|load(?:ing)?|io)",
    f"(?:load|loader|loading|reader|read|fetch|wait|io)_?{_TIME}|dt_data|load|wait|fetch",
)
_STEP_TIME_PATTERNS = (
    f"(?:step|iter|iteration|batch)_?{_TIME}|{_TIME}_(?:per_)?(?:step|iter|iteration|batch)|end_to_end",
    "s(?:ec)?_(?:per_)?(?:it|iter|step|batch)|time|bt|dt|(?:step|iter|iteration|batch)_with_unit",
    "total_time|time_total|total",
)
_COMPUTE_TIME_PATTERNS = (
    f"(?:compute|gpu|model|net|update|updt|train|fwd_bwd)(?:_?{_TIME})?|{_TIME}_(?:compute|gpu|model)",
)
_STEP_NUMBER_PATTERNS = ("global_step|step|steps|iter|itr|iteration|it", "batch|batch_idx")

_EXCLUDED_QUALIFIER = re.compile("(?:^|_)(?:val|valid|validation|eval|test|elapsed|epoch|max|min|last|remaining)_")
_IGNORED_PREFIX = re.compile("^(?:train|training|time_metrics|timing|timer|perf|avg|mean)_")
_UNIT_SUFFIX = re.compile("_(?:in_)?(?:(?P<ms>ms|msec|millis|milliseconds)|(?P<us>us)|s|sec|secs|seconds)$")
_STEP_EXPRESSION = re.compile(
    r"(?P<name>.*?)(?:\*(?P<multiplier>[1-9]\d{0,5})|/(?P<divisor>[1-9]\d{0,5}))?(?P<addition>\+data)?", re.DOTALL
)


class StepExpression(Struct, frozen=True):
    """A parsed --step-field value: the step time is the field `name` times `scale`, optionally plus the data time."""

    name: str
    scale: float
    adds_data_time: bool


class FieldNames(Struct, frozen=True):
    """The values of --step-field and --data-field. None selects the field automatically."""

    step: str | None = None
    data: str | None = None

    def parse_step_expression(self) -> StepExpression:
        """Parse `step`, such as `time`, `time/10` or `time*8+data`."""
        match = _STEP_EXPRESSION.fullmatch(self.step or "")
        assert match  # The group `name` accepts any string.
        scale = int(match["multiplier"] or 1) / int(match["divisor"] or 1)
        return StepExpression(match["name"], scale, adds_data_time=bool(match["addition"]))


AUTO_DETECT = FieldNames()


class FieldSelection(Struct, frozen=True):
    """The names of the two time fields, and what they contain."""

    step_name: str
    data_name: str
    time_fields: TimeFields
    step_scale: float


def select_time_fields(names: Sequence[str], overrides: FieldNames) -> FieldSelection | None:
    """Select the step time and data time from `names`, preferring `overrides`. Return None if either is missing."""
    data_name = _find_data_name(names, overrides.data)
    remaining_names = [name for name in names if name != data_name]
    expression = overrides.parse_step_expression()
    if overrides.step:
        step_name = _find_requested_name(remaining_names, expression.name)
    else:
        step_name = _find_best_match(remaining_names, _STEP_TIME_PATTERNS + _COMPUTE_TIME_PATTERNS)
    if data_name is None or step_name is None:
        return None
    is_compute_time = expression.adds_data_time or _find_best_match([step_name], _COMPUTE_TIME_PATTERNS)
    time_fields = TimeFields.COMPUTE_AND_DATA if is_compute_time else TimeFields.UNKNOWN
    return FieldSelection(step_name, data_name, time_fields, expression.scale)


def may_be_loss(data_name: str, overrides: FieldNames) -> bool:
    """Return whether `data_name` could be a loss term, as `data` is next to `pde` and `reg`."""
    return not overrides.data and not get_unit(data_name) and _get_base_name(data_name) == "data"


def find_step_number_name(names: Sequence[str]) -> str | None:
    """Return the item of `names` that is most likely the step number, or None."""
    return _find_best_match(names, _STEP_NUMBER_PATTERNS)


def get_unit(name: str) -> str | None:
    """Return "s", "ms" or "us" if `name` ends in a time unit, otherwise None."""
    match = _UNIT_SUFFIX.search(normalize_name(name))
    if match is None:
        return None
    return match.lastgroup or "s"


def normalize_name(name: str) -> str:
    """Convert `name` to snake case, so that `Data Time (ms)` equals `data-time_ms`."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def _find_data_name(names: Sequence[str], requested_name: str | None) -> str | None:
    if requested_name:
        return _find_requested_name(names, requested_name)
    data_name = _find_best_match(names, _DATA_TIME_PATTERNS)
    # `dt` is the step time, except next to `bt` (batch time).
    if data_name is None and _find_best_match(names, ["bt"]):
        return _find_best_match(names, ["dt"])
    return data_name


def _find_requested_name(names: Iterable[str], requested_name: str) -> str | None:
    """Return the first of `names` that equals `requested_name` after normalization, with or without its unit."""
    target = normalize_name(requested_name)
    for name in names:
        normalized_name = normalize_name(name)
        if name and target in (normalized_name, _UNIT_SUFFIX.sub("", normalized_name)):
            return name
    return None


def _find_best_match(names: Sequence[str], patterns: Iterable[str]) -> str | None:
    """Return the first per-step name in `names` that matches the earliest of `patterns`, or None."""
    base_names = {name: _get_base_name(name) for name in names}
    for pattern in patterns:
        for name, base_name in base_names.items():
            if re.fullmatch(pattern, base_name) and not _EXCLUDED_QUALIFIER.search(base_name):
                return name
    return None


def _get_base_name(name: str) -> str:
    """Normalize `name` and remove its unit and its prefix, such as `train_`."""
    name = name.rpartition(" - ")[2]  # Weights & Biases prefixes each column name with the run name.
    base_name = _IGNORED_PREFIX.sub("", _UNIT_SUFFIX.sub("", normalize_name(name)))
    # `step` is a step number, but `step_ms` is a time.
    if get_unit(name) and re.fullmatch("|".join(_STEP_NUMBER_PATTERNS), base_name):
        return f"{base_name}_with_unit"
    return base_name
