"""Render results as self-contained HTML documents."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

from dldoctor.render.charts.page import Charts
from dldoctor.render.html.environment import render_template
from dldoctor.results import Diagnosis

if TYPE_CHECKING:
    from dldoctor.diagnosis.comparison import RunComparison
    from dldoctor.video.benchmark.ranking import BackendComparison


def render_diagnosis_page(
    diagnosis: Diagnosis, charts: Charts, measured_speedups: Mapping[str, float] | None = None
) -> str:
    """Return the page of a diagnosis from any source. `measured_speedups` maps the ids of applied fixes to speedups."""
    return render_template(
        "diagnosis.html", diagnosis=diagnosis, charts=charts, measured_speedups=measured_speedups or {}
    )


def render_logs_page(diagnoses: Sequence[Diagnosis], charts: Sequence[Charts]) -> str:
    """Return the page of one log, or an overview of several. `diagnoses` is sorted by descending lost share."""
    if len(diagnoses) == 1:
        return render_diagnosis_page(diagnoses[0], charts[0])
    return render_template("logs.html", logs=list(zip(diagnoses, charts, strict=True)))


def render_backends_page(comparison: BackendComparison) -> str:
    """Return the page of a video backend benchmark."""
    from dldoctor.render import backends  # Other pages do not need the video package.

    return render_template("backends.html", comparison=comparison, messages=backends)


def render_compare_page(comparison: RunComparison, before_charts: Charts, after_charts: Charts) -> str:
    """Return the page that compares two runs."""
    from dldoctor.render import compare  # Other pages do not need the comparison and planning modules.

    runs = [("Before", comparison.before, before_charts), ("After", comparison.after, after_charts)]
    return render_template("compare.html", comparison=comparison, runs=runs, compare=compare)


def wrap_in_iframe(document: str) -> str:
    """Embed `document` in a sandboxed iframe, which isolates its styles and scripts from a notebook's."""
    return (
        f'<iframe title="dldoctor report" sandbox="allow-scripts" srcdoc="{escape(document)}" '
        'style="width:100%;height:760px;border:0"></iframe>'
    )
