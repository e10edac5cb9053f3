"""The types and regular expression builders that describe a log format."""

import math
import re
from enum import Enum, auto
from functools import cache

from msgspec import Struct

NUMBER = r"\d{1,12}(?:\.\d+)?(?:e[-+]?\d{1,3})?"
VALUE = f"(?P<value>{NUMBER})"
SEPARATOR = r"""[ \t:="']{1,16}"""
"""The characters between a field's name and its value, in text and in JSON."""


@cache
def compile_pattern(pattern: str) -> re.Pattern[bytes]:
    """Compile `pattern` for matching against bytes."""
    return re.compile(pattern.encode(errors="surrogateescape"))


def build_word_pattern(name: str) -> str:
    """Return a pattern that matches `name`, but not as the suffix of a longer name.

    The lookbehind comes last so that the pattern starts with a literal, which keeps the search fast.
    """
    return rf"{re.escape(name)}(?<![\w/.-]{re.escape(name)})"


def build_field_pattern(name: str) -> str:
    """Return a pattern that captures the number after `name` as the group `value`."""
    return build_word_pattern(name) + SEPARATOR + VALUE


def build_mean_pattern(name: str) -> str:
    """Return a pattern that captures `mean` in `name last (mean)` as the group `value`."""
    return rf"{build_word_pattern(name)}{SEPARATOR}{NUMBER}s? {{0,4}}\( {{0,8}}{VALUE}s?\)"


def build_counter_pattern(name: str, group: str = "step") -> str:
    """Return a pattern that captures the integer after `name` as `group`."""
    return rf"{build_word_pattern(name)}{SEPARATOR}(?P<{group}>\d{{1,12}})"


NAMED_EPOCH = build_word_pattern("epoch") + r"""[ \t:="'\[]{1,16}(?P<epoch>\d{1,9})"""

SINCE_PREVIOUS_LINE = 0
"""The `window_steps` of a statistic that covers the steps since the previous timing line."""


class Statistic(Struct, frozen=True):
    """How a logger aggregates step times before it prints them."""

    description: str
    window_steps: float
    """The number of most recent steps that a value covers, `SINCE_PREVIOUS_LINE`, or infinity."""
    resets_each_epoch: bool = True

    @property
    def is_cumulative(self) -> bool:
        return self.window_steps == math.inf


INTERVAL_MEAN = Statistic("means since the previous line", SINCE_PREVIOUS_LINE)
LAST_STEP = Statistic("one step per line", 1)
EPOCH_MEAN = Statistic("running means since the start of the epoch", math.inf)
RUN_MEAN = Statistic("running means since the start of the process", math.inf, resets_each_epoch=False)
MEDIAN = Statistic("medians of the last 20 steps", SINCE_PREVIOUS_LINE, resets_each_epoch=False)
ASSUMED_INTERVAL_MEAN = Statistic("assumed to be means since the previous line", SINCE_PREVIOUS_LINE)


class TimeFields(Enum):
    """What `Format.step_time` and `Format.data_time` capture. Step time includes data time; compute time does not."""

    STEP_AND_DATA = auto()
    COMPUTE_AND_DATA = auto()
    STEP_AND_COMPUTE = auto()
    UNKNOWN = auto()
    """Inferred from the values, by `field_inference`."""


class CounterKind(Enum):
    """What the group `step` of `Format.step_number` counts."""

    STEPS = auto()
    """One-based, unless a line has step 0."""
    ZERO_BASED_STEPS = auto()
    STEPS_OR_EPOCHS = auto()
    SAMPLES = auto()
    APPROXIMATE_STEPS = auto()
    """A repeated value does not indicate another rank."""


class HeaderCheck(Struct, frozen=True):
    """A setting that changes the meaning of the data time. `pattern` is searched in the log's first block."""

    pattern: str
    reason: str


class Format(Struct, frozen=True, kw_only=True):
    """The output format of one logger.

    Patterns are regular expressions for lowercase text, and start with a literal. A match must not consume a
    newline, because line indices are computed from the text between matches.
    """

    name: str
    statistic: Statistic
    step_statistic: Statistic | None = None
    """The statistic of the step time, if it differs from that of the data time."""
    step_time: str = ""
    """A pattern with a group `value` and an optional group `unit`."""
    data_time: str = ""
    """A pattern with the same groups as `step_time`."""
    step_unit: str = "s"
    """The unit of `step_time` on lines that have none."""
    data_unit: str = "s"
    time_fields: TimeFields = TimeFields.STEP_AND_DATA
    step_scale: float = 1
    is_step_field_explicit: bool = False
    """The user passed --step-field."""
    data_may_be_loss: bool = False
    """Neither the data field's name, nor a unit, nor --data-field identifies it as a time."""
    may_be_cumulative: bool = False
    """Some releases print running means instead of `statistic`."""
    is_data_on_later_line: bool = False
    step_number: str | None = None
    """A pattern with a group `step`, and optional groups `epoch` and `total` (the epoch length)."""
    counter_kind: CounterKind = CounterKind.STEPS
    epoch: str | None = NAMED_EPOCH
    timestamp: str | None = None
    """A pattern with the groups `hour`, `minute` and `second`."""
    signature: str | None = None
    """A pattern that distinguishes this logger from later entries with the same fields."""
    training_markers: tuple[str, ...] = ()
    """Patterns of a training line, most reliable first. The first to match any timing line is required on all."""
    validation_end_marker: str | None = None
    """A pattern printed after a validation pass whose duration the next line includes in its data time."""
    restart_marker: str | None = None
    """A pattern printed once, when the process starts training."""
    warm_up_steps: int = 0
    """Lines up to this step include the first step, regardless of `statistic`."""
    epoch_sleep_s: float = 0
    """The trainer's sleep at each epoch start, which it logs as data time."""
    divides_by_interval: bool = False
    """The logger divides sums by the logging interval even if fewer steps ran."""
    covers_all_ranks: bool = False
    """The logger prints the maximum data time over all ranks."""
    upper_bound_check: HeaderCheck | None = None
    """If it matches, the data time includes other work."""
    unusable_check: HeaderCheck | None = None
    """If it matches, the data time does not measure the wait."""
    caveat: str | None = None
