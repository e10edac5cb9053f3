"""What a running job prints: a hang as it happens and, under wrap(), one data-bound warning and a final report."""

import functools
import shlex
import sys
import time
from contextlib import suppress
from typing import NamedTuple

from dldoctor.analysis.thresholds import count_warm_up_steps
from dldoctor.capture.config import get_run_config
from dldoctor.capture.guard import warning_log
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.session import FLUSH_INTERVAL_S, Session, process_state
from dldoctor.diagnosis.hang_messages import format_live_warning
from dldoctor.diagnosis.verdict import compute_verdict
from dldoctor.formatting import format_percent
from dldoctor.records.events import HangDetected, LoaderInfo
from dldoctor.results import Verdict

_MIN_STEPS = 20
_MIN_DURATION_S = 5
_WARNING_MARKER_FILE = ".warned"


def enable_hang_warnings() -> None:
    process_state.add_session_listener(_add_hang_warning)


def enable_all() -> None:
    enable_hang_warnings()
    process_state.add_session_listener(_add_reports)


def _add_hang_warning(session: Session) -> None:
    session.supervisor.hang_listeners.append(_warn_of_hang)


def _warn_of_hang(hang: HangDetected, loader: LoaderInfo) -> None:
    warning_log.warn(f"hang at {hang.request_time}", format_live_warning(hang, loader))


def _add_reports(session: Session) -> None:
    session.periodic_tasks["the data-bound warning"] = DataBoundWarning(session).check
    if not get_run_config():  # `dldoctor run` prints the report itself.
        session.exit_tasks.append(functools.partial(_print_report, session))


def _print_report(session: Session) -> None:
    probes = session.registry.probes
    if not probes or probes[-1].info.rank != 0 or not session.writer.directory.exists():
        return
    from dldoctor.reporting import create_report

    if probes[-1].info.world_size > 1:
        time.sleep(FLUSH_INTERVAL_S)  # Wait for the other ranks' last records.
    create_report([session.run_directory]).show(sys.stderr)


class _LoopTotals(NamedTuple):
    step_count: int
    lost_s: float
    elapsed_s: float


class DataBoundWarning:
    """Warns once per job when a wrapped training loader has been data-bound for a while."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._totals_after_warm_up: dict[StepProbe, _LoopTotals] = {}
        self._has_warned = False

    def check(self) -> None:
        probes = [probe for probe in self._session.registry.probes if probe.info.wrapped and not probe.is_background]
        training_probes = [probe for probe in probes if probe.is_training]
        for probe in training_probes or [probe for probe in probes if probe.is_grad_enabled]:
            lost_share = self._compute_lost_share(probe)
            if lost_share and compute_verdict(lost_share) == Verdict.DATA_BOUND and not self._has_warned:
                self._has_warned = True
                self._session.writer.submit(functools.partial(self._warn, lost_share))

    def _compute_lost_share(self, probe: StepProbe) -> float | None:
        """Return the share of time lost to data since the warm-up, or None if too little time has passed."""
        if probe.step_count <= count_warm_up_steps(probe.info.num_workers, probe.info.prefetch_factor):
            return None
        idle_s = probe.device_timer.idle_s
        end = _LoopTotals(probe.step_count, probe.wait_s if idle_s is None else idle_s, probe.wait_s + probe.compute_s)
        start = self._totals_after_warm_up.setdefault(probe, end)
        elapsed_s = end.elapsed_s - start.elapsed_s
        if end.step_count - start.step_count < _MIN_STEPS or elapsed_s < _MIN_DURATION_S:
            return None
        return (end.lost_s - start.lost_s) / elapsed_s

    def _warn(self, lost_share: float) -> None:
        run_directory = self._session.run_directory
        with suppress(OSError):
            (run_directory / _WARNING_MARKER_FILE).touch(exist_ok=False)  # Only the first rank to create it warns.
            warning_log.warn(
                "data-bound",
                f"this job is data-bound: it waits for data {format_percent(lost_share)} of the time. "
                f"For the cause, run: dldoctor report {shlex.quote(str(run_directory))}",
            )
