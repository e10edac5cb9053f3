"""`dldoctor report --step-range` on constructed runs."""

import json
from pathlib import Path

import numpy as np
import pytest

from dldoctor.analysis.step_range import StepRange, get_measured_range
from dldoctor.cli import main
from dldoctor.diagnose import diagnose_paths
from dldoctor.records.events import HangContext, HangDetected, SlowSampleDetected, WorkerState
from dldoctor.records.tables import CallFlags, Phase
from tests.helpers.factories import (
    DECODE,
    READ,
    START_TIME,
    make_calls,
    make_loop,
    make_process,
    make_run,
    save_run,
)
from tests.helpers.synthetic_runs import run_json_command
from tests.helpers.varying_runs import make_levels, make_phase_process, make_varying_loader

RUNS_DIRECTORY = Path(__file__).parents[2] / "runs"
RECORDED_RUNS = sorted(path.parent for path in RUNS_DIRECTORY.rglob("run.json"))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run that is compute-bound for 300 steps and then limited by reads for 100."""
    costs = {DECODE: 0.002, READ: make_levels((300, 0), (100, 0.2))}
    event = SlowSampleDetected(timestamp=START_TIME + 1, seconds=5, baseline_s=0.002, index="7")
    loader = make_varying_loader(costs, compute_s=0.1, events=[event])
    return save_run(make_run(make_process(loader)), tmp_path_factory.mktemp("runs") / "run")


def report_range(directory, step_range):
    return run_json_command("report", directory, "--step-range", step_range)


def test_fast_range(run_directory):
    report = report_range(run_directory, ":300")
    assert (report["verdict"], report["steps"], report["findings"]) == ("compute-bound", 298, [])
    assert report["stages"]["read"]["share"] == 0
    assert [sample["index"] for sample in report["slow_samples"]] == ["7"]


def test_slow_range(run_directory):
    report = report_range(run_directory, "301:")
    assert (report["verdict"], report["steps"], report["slow_samples"]) == ("data-bound", 100, [])
    assert [(segment["first_step"], segment["last_step"]) for segment in report["segments"]] == [(301, 400)]
    assert report["stages"]["read"]["ms_per_sample"] == pytest.approx(200)
    assert report["lines"][0]["location"]["line"] == READ.frames[0].line
    finding_ids = {finding["id"] for finding in report["findings"]}
    assert "slow-storage" in finding_ids
    assert "slowdown" not in finding_ids


def test_range_across_the_change_has_true_step_numbers(run_directory):
    report = report_range(run_directory, "201:380")
    assert [(segment["first_step"], segment["last_step"]) for segment in report["segments"]] == [(201, 300), (301, 380)]
    assert any(finding["id"] == "slowdown" and "301" in finding["evidence"] for finding in report["findings"])


def test_unbounded_range_equals_the_whole_run(run_directory):
    whole = run_json_command("report", run_directory)
    assert report_range(run_directory, ":") | {"notes": whole["notes"]} == whole


@pytest.mark.parametrize("seed", range(10))
def test_random_range_has_exactly_its_own_steps_and_batches(seed, tmp_path):
    rng = np.random.default_rng(seed)
    decode_s = rng.lognormal(-4, 1.5, 200)
    directory = save_run(make_run(make_process(make_varying_loader({DECODE: decode_s}))), tmp_path / "run")
    first = int(rng.integers(4, 150))
    last = int(rng.integers(first + 4, 201))
    diagnosis, _ = diagnose_paths([directory], StepRange(first, last))
    assert diagnosis.steps == last - first + 1
    assert diagnosis.wait_s == pytest.approx(decode_s[first - 1 : last].mean(), rel=1e-4)
    assert diagnosis.stages["decode"].ms_per_sample == pytest.approx(diagnosis.wait_s * 1e3, rel=1e-4)


def test_phases_are_those_of_the_range(tmp_path):
    steady_s = make_levels((200, 0.01))
    seconds = {Phase.PREPARE: make_levels((100, 0.001), (100, 0.05)), Phase.MODEL: steady_s, Phase.OTHER: steady_s}
    directory = save_run(make_run(make_phase_process(seconds)), tmp_path / "run")
    prepare_seconds = [report_range(directory, text)["phases"]["prepare_s"] for text in (":100", "101:")]
    assert prepare_seconds == pytest.approx([0.001, 0.05], rel=0.01)


def test_validation_outside_the_range_is_omitted(tmp_path):
    training = make_loop(make_calls(np.full(50, 0.01), 0.01, epochs=2, gap_s=2))
    validation_calls = make_calls(np.full(10, 0.05), 0.01, flags=CallFlags.GRAD_OFF, start=START_TIME + 1.5)
    directory = save_run(make_run(make_process(training, make_loop(validation_calls, loader_id=1))), tmp_path / "run")
    assert [len(report_range(directory, text)["other_loaders"]) for text in ("10:40", "40:60", "60:")] == [0, 1, 0]


def test_hang_is_reported_only_in_its_range(tmp_path):
    calls = make_calls(make_levels((20, 0.1), (1, 95), (40, 0.1)), 0.01)
    request_time = float(calls["timestamp"][21])
    hang = HangDetected(
        timestamp=request_time + 10,
        request_time=request_time,
        loader_id=0,
        max_previous_wait_s=0.1,
        blocked_processes=[WorkerState(pid=9, worker=0, index="7", stack=READ)],
        context=HangContext(),
    )
    directory = save_run(make_run(make_process(make_loop(calls), events=[hang])), tmp_path / "run")
    step_ranges = [(5, 20), (5, 21), (21, 40), (22, 40)]
    diagnoses = [diagnose_paths([directory], StepRange(*ends))[0] for ends in step_ranges]
    assert [diagnosis.has_hang for diagnosis in diagnoses] == [False, True, True, False]
    assert [diagnosis.wait_s for diagnosis in diagnoses] == pytest.approx([0.1] * 4, rel=1e-3)


def test_compacted_run(tmp_path, monkeypatch):
    monkeypatch.setattr("dldoctor.records.table_reader.MAX_UNCOMPACTED_CALLS", 0)
    loader = make_varying_loader({DECODE: 0.01, READ: make_levels((20_000, 0.001), (10_000, 0.04))})
    directory = save_run(make_run(make_process(loader)), tmp_path / "run")
    report = report_range(directory, "22222:27777")
    assert (report["steps"], report["step_s"]) == (5556, pytest.approx(0.06))
    assert report["stages"]["read"]["ms_per_sample"] == pytest.approx(40, rel=0.01)
    inside_summary = report_range(directory, "25000:25020")
    assert (inside_summary["steps"], inside_summary["step_s"]) == (21, pytest.approx(0.06))
    assert inside_summary["stages"] is None


@pytest.mark.parametrize("directory", RECORDED_RUNS, ids=lambda directory: directory.name)
def test_halves_of_a_recorded_run_sum_to_the_whole(directory):
    whole, analysis = diagnose_paths([directory])
    if whole.step_s is None or whole.steps < 4 * analysis.job.required_step_count:
        pytest.skip("too few steps for two verdicts")
    first, last = get_measured_range(analysis.job)
    middle = (first + last) // 2
    halves = [diagnose_paths([directory], StepRange(*ends))[0] for ends in ((first, middle), (middle + 1, last))]
    assert sum(half.steps for half in halves) == whole.steps
    assert sum(half.steps * half.step_s for half in halves) == pytest.approx(whole.steps * whole.step_s, rel=0.02)


def test_html_and_trace(run_directory, tmp_path):
    arguments = ["--html", str(tmp_path / "page.html"), "--trace", str(tmp_path / "trace.json")]
    assert main(["report", str(run_directory), "--step-range", "320:360", *arguments]) == 0
    assert (tmp_path / "page.html").stat().st_size
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    "text", ["", "5", "a:b", "1:2:3", "-5:9", "1.5:9", "9:5", ":0", "1:2", "10:12", "401:", "9" * 30 + ":"]
)
def test_bad_or_empty_range_is_one_line(text, run_directory, capsys):
    assert main(["report", str(run_directory), f"--step-range={text}"]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert "--step-range" in output.err
