"""The contents of a training log, after the logger's averaging has been inverted."""

from msgspec import Struct


class LogWindow(Struct, frozen=True, kw_only=True):
    """Consecutive training steps. Times are mean seconds per step, and `step_s` includes `data_s`."""

    end_step: float
    """The window's last step, counted across epochs and restarts."""
    step_count: float
    step_s: float
    data_s: float
    """The maximum data time over ranks."""
    min_data_s: float | None = None
    """The minimum data time over ranks, if the log contains several ranks."""
    epoch: int | None = None
    epoch_start_count: int = 0
    epoch_start_s: float = 0
    """The total extra wait of the window's epoch starts, which `data_s` includes."""


class LogRecord(Struct, kw_only=True):
    """The training steps of one log, and the properties of its logger that limit their accuracy."""

    name: str
    format: str | None = None
    value_description: str | None = None
    """The statistic that the logger prints, such as "means of the last 20 steps"."""
    windows: list[LogWindow] = []
    """The training steps in order, without warm-up. A long log is merged into at most 2,000 windows."""
    error: str | None = None
    """The reason that `windows` is empty."""
    has_step_numbers: bool = True
    """If False, `end_step` and `step_count` count lines instead of steps."""
    steps_per_epoch: int | None = None
    ranks_printed: int = 1
    world_size: int | None = None
    """The number of ranks, if the log states it."""
    covers_all_ranks: bool = False
    """The logger prints the maximum data time over all ranks."""
    has_medians: bool = False
    has_single_steps: bool = False
    """Each line measures one step, and the steps between lines are not measured."""
    timestamp_step_s: float | None = None
    """The mean step time according to the timestamps, for loggers that may print single steps."""
    upper_bound_reason: str | None = None
    """The reason that the data time includes other work, which makes it an upper bound."""
    has_data_time: bool = True
    """If False, `data_s` is the step time minus the compute time."""
    transfer_s: float | None = None
    """The mean host-to-device copy time per step."""
    validation_line_count: int = 0
    warm_up_line_count: int = 0
    restart_count: int = 0
    sleep_s: float = 0
    """The trainer's total sleep at epoch starts, which was subtracted from `windows`."""
    notes: list[str] = []
    """Report sentences on how the log was interpreted."""
    caveat: str | None = None
    """A report sentence on how this logger can show a data time that the loader did not cause."""
