"""Test the flat names and values of `Report.scalars`."""

import re

import pytest

from tests.helpers.html_runs import generate_processes, make_report


@pytest.fixture(scope="module")
def report():
    return make_report(*generate_processes())


def test_names_follow_json_paths(report):
    diagnosis = report.diagnosis
    top_finding = diagnosis.findings[0]

    scalars = report.scalars()

    assert scalars["dldoctor/data_wait_share"] == diagnosis.data_wait_share
    assert scalars["dldoctor/stages/decode/share"] == diagnosis.stages["decode"].share
    assert scalars["dldoctor/ranks/1/wait_s"] == diagnosis.ranks[1].wait_s
    assert scalars[f"dldoctor/findings/{top_finding.id}/speedup"] == top_finding.speedup


def test_only_measured_numbers_are_included(report):
    scalars = report.scalars()

    assert {type(value) for value in scalars.values()} == {float}
    assert [name for name in scalars if re.search("gpu|location|lower_bound", name)] == []


def test_empty_prefix(report):
    assert "step_s" in report.scalars(prefix="")
