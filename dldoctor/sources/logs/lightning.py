"""Parses the table that Lightning's SimpleProfiler prints, which has totals for a whole fit."""

import re
from collections import Counter

from dldoctor.records.log import LogRecord, LogWindow
from dldoctor.sources.logs import messages
from dldoctor.sources.logs.format_spec import NUMBER, compile_pattern
from dldoctor.sources.logs.rows import MAX_VALID_VALUE

_WAIT_ACTIONS = ("train_dataloader_next", "get_train_batch")
_COMPUTE_ACTION = "run_training_batch"
_LEGACY_COMPUTE_ACTIONS = ("model_forward", "model_backward", "optimizer_step")  # Before Lightning 1.0.
_TRANSFER_ACTIONS = (".batch_to_device", "training_batch_to_device")
_EPOCH_ACTION = "run_training_epoch"
_VALIDATION_ACTION = "validation_step"
_ACTIONS = (
    *_WAIT_ACTIONS,
    _COMPUTE_ACTION,
    *_LEGACY_COMPUTE_ACTIONS,
    *_TRANSFER_ACTIONS,
    _EPOCH_ACTION,
    _VALIDATION_ACTION,
)

_DELIMITER = r"[ \t]{0,400}\|[ \t]{0,9}"
_ROW_VALUES = rf"{_DELIMITER}({NUMBER})(?:{_DELIMITER}(\d{{1,12}})(?={_DELIMITER}\d))?{_DELIMITER}({NUMBER})"
"""Captures the mean duration, the call count (absent in older releases) and the total duration."""

_MIN_MEAN_S = 1e-9
_UNATTRIBUTED_SHARE_THRESHOLD = 0.25


class SimpleProfilerParser:
    """Sums the rows of every SimpleProfiler table in a log."""

    def __init__(self) -> None:
        self._totals_s: dict[str, float] = {}
        self._call_counts: Counter[str] = Counter()

    def parse_block(self, block: bytes) -> None:
        """Add the table rows in `block` to the totals."""
        if not self._totals_s and not any(action.encode() in block for action in (*_WAIT_ACTIONS, _EPOCH_ACTION)):
            return
        for action in _ACTIONS:
            for mean_cell, count_cell, total_cell in compile_pattern(re.escape(action) + _ROW_VALUES).findall(block):
                total_s = float(total_cell)
                if total_s >= MAX_VALID_VALUE:
                    continue
                self._totals_s[action] = self._totals_s.get(action, 0) + total_s
                if count_cell:
                    self._call_counts[action] += int(count_cell)
                else:
                    self._call_counts[action] += round(total_s / max(float(mean_cell), _MIN_MEAN_S))

    def build_record(self, log_name: str) -> LogRecord | None:
        """Return a record named `log_name` with one window, or None if the wait or compute rows are missing."""
        totals_s = self._totals_s
        wait_action = next((action for action in _WAIT_ACTIONS if action in totals_s), None)
        if wait_action is None:
            return None
        compute_s = totals_s.get(_COMPUTE_ACTION) or sum(totals_s.get(action, 0) for action in _LEGACY_COMPUTE_ACTIONS)
        step_count = self._call_counts[_COMPUTE_ACTION] or self._call_counts[wait_action]
        if not compute_s or not step_count:
            return None

        wait_s = totals_s[wait_action]
        transfer_s = self._get_mean_transfer_s()
        step_s = (wait_s + compute_s) / step_count + (transfer_s or 0)
        notes = []
        if epoch_s := totals_s.get(_EPOCH_ACTION):
            unattributed_share = 1 - (step_s * step_count + totals_s.get(_VALIDATION_ACTION, 0)) / epoch_s
            if unattributed_share > _UNATTRIBUTED_SHARE_THRESHOLD:
                notes.append(messages.describe_unattributed_time(unattributed_share, _EPOCH_ACTION))
        return LogRecord(
            name=log_name,
            format="Lightning SimpleProfiler",
            value_description="totals for the whole fit, including warm-up",
            windows=[LogWindow(end_step=step_count, step_count=step_count, step_s=step_s, data_s=wait_s / step_count)],
            transfer_s=transfer_s,
            notes=notes,
        )

    def _get_mean_transfer_s(self) -> float | None:
        """Return the mean host-to-device copy time. The total is unusable because it includes validation batches."""
        for action in _TRANSFER_ACTIONS:
            if self._call_counts[action]:
                return self._totals_s[action] / self._call_counts[action]
        return None
