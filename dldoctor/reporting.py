"""The object that dldoctor.report() returns."""

import os
import sys
from collections.abc import Sequence
from typing import IO, Any

import msgspec

from dldoctor.analysis.run import RunAnalysis
from dldoctor.diagnose import diagnose_paths
from dldoctor.diagnosis.run import diagnose_run
from dldoctor.records.run import Run
from dldoctor.render import markdown, screen, terminal
from dldoctor.render.scalars import extract_scalars
from dldoctor.results import Diagnosis


class Report:
    """A diagnosis. Print it, end a notebook cell with it, or read its figures with `to_dict` or `scalars`."""

    def __init__(self, diagnosis: Diagnosis, analysis: RunAnalysis | None = None) -> None:
        self.diagnosis = diagnosis
        self.analysis = analysis

    def to_dict(self) -> dict[str, Any]:
        """Return what `dldoctor report --json` prints."""
        return dict(msgspec.to_builtins(self.diagnosis))

    def scalars(self, prefix: str = "dldoctor/") -> dict[str, float]:
        """Return the measured numbers under flat names that start with `prefix`, for W&B or TensorBoard."""
        return extract_scalars(self.diagnosis, prefix)

    def to_markdown(self) -> str:
        return markdown.render_markdown(self.diagnosis)

    def to_html(self) -> str:
        """Return a self-contained page with charts."""
        from dldoctor.render.charts.page import build_run_charts
        from dldoctor.render.html import render_diagnosis_page

        return render_diagnosis_page(self.diagnosis, build_run_charts(self.diagnosis, self.analysis))

    def show(self, file: IO[str] | None = None) -> None:
        """Print the report to `file` or stdout, in color on a terminal."""
        screen.print_text(terminal.render_diagnosis(self.diagnosis), file)

    def __repr__(self) -> str:
        return screen.make_printable(terminal.render_diagnosis(self.diagnosis)).plain

    def _repr_html_(self) -> str:
        from dldoctor.render.html import wrap_in_iframe

        return wrap_in_iframe(self.to_html())


def create_report(paths: Sequence[str | os.PathLike[str]]) -> Report:
    """Diagnose the run directories or profiler traces at `paths`."""
    return Report(*diagnose_paths(paths))


def create_live_report() -> Report:
    """Diagnose what this process has recorded so far."""
    if "torch" in sys.modules:  # Otherwise nothing was recorded, and importing the session would import torch.
        from dldoctor.capture.session import process_state

        session = process_state.session
        if session and session.flush() and session.run_directory.exists():
            return create_report([session.run_directory])
    return Report(diagnose_run(Run(name="this job", processes=[])))
