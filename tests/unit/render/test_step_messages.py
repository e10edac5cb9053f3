"""Test how the reports show the phases of a step."""

import pytest
from msgspec.structs import replace

from dldoctor.render import messages, step_messages
from dldoctor.reporting import Report
from dldoctor.results import (
    NO_LOADER_NAME,
    Diagnosis,
    Hotspot,
    LoaderSummary,
    Location,
    Phases,
    Segment,
    StageCost,
    Verdict,
)

PREPARING = Diagnosis(
    source="run",
    name="run",
    verdict=Verdict.DATA_BOUND,
    step_s=0.1,
    wait_s=0.012,
    compute_s=0.033,
    phases=Phases(wait_s=0.012, prepare_s=0.055, model_s=0.026, other_s=0.007),
    data_wait_share=0.12,
    lost_share=0.67,
    max_speedup=3,
    stages={"augment": StageCost(ms_per_sample=None, share=1)},
    loader=LoaderSummary(name="Images", workers=2, ms_per_sample=4.75),
)
LOGGING = replace(
    PREPARING,
    verdict=Verdict.COMPUTE_BOUND,
    phases=Phases(wait_s=0, prepare_s=0, model_s=0.036, other_s=0.064),
    lost_share=0,
    other_lines=[
        Hotspot(name="upload(x)", stage="other", share=0.61, ms_per_sample=None, location=Location("a.py", 7))
    ],
)
each_renderer = pytest.mark.parametrize("render", [str, Report.to_markdown, Report.to_html])


@pytest.mark.parametrize(
    ("diagnosis", "expected_names"),
    [
        (PREPARING, ["wait", "prepare", "model", "other"]),
        (replace(PREPARING, compute_s=0.088, phases=Phases(wait_s=0.012, other_s=0.088)), ["wait", "compute"]),
        (replace(LOGGING, loader=LoaderSummary(name=NO_LOADER_NAME)), ["prepare", "model", "other"]),
    ],
)
def test_phases_sum_to_step(diagnosis, expected_names):
    phases = step_messages.get_step_phases(diagnosis)

    assert [phase.name for phase in phases] == expected_names
    assert sum(phase.seconds for phase in phases) == pytest.approx(diagnosis.step_s)


@pytest.mark.parametrize("diagnosis", [PREPARING, replace(PREPARING, source="attach", step_s=None, phases=None)])
def test_headline_splits_lost_share(diagnosis):
    percentages = [word for word in step_messages.format_headline(diagnosis).split() if word.endswith("%")]

    assert percentages == ["67%", "12%", "55%"]


@each_renderer
def test_every_phase_is_rendered(render):
    output = render(Report(PREPARING))

    assert all(duration in output for duration in ("12.0 ms", "55.0 ms", "26.0 ms", "7.00 ms"))


@each_renderer
def test_compute_bound_report_lists_other_lines(render):
    output = render(Report(LOGGING))

    assert all(text in output for text in ("64%", "61%", "a.py:7", "upload(x)"))


@each_renderer
def test_segments_shown_only_if_several(render):
    segments = [
        Segment(first_step=3, last_step=1234, step_s=0.0817, lost_share=None),
        Segment(first_step=1235, last_step=2000, step_s=0.163, lost_share=0.83),
    ]

    output = render(Report(replace(PREPARING, segments=segments)))

    assert all(text in output for text in ("1,234", "81.7 ms", "1,235", "163 ms", "83%"))
    assert "1,234" not in render(Report(replace(PREPARING, segments=segments[:1])))


def test_headline_reports_other_time_without_lines():
    assert "64%" in step_messages.format_headline(replace(LOGGING, other_lines=[]))


def test_loop_stages_omit_worker_cost():
    assert "4.75" not in messages.format_stages_heading(PREPARING)


def test_scalars_include_measured_phases():
    names = [name for name in Report(PREPARING).scalars(prefix="") if name.startswith("phases/")]

    assert names == ["phases/wait_s", "phases/prepare_s", "phases/model_s", "phases/other_s"]
