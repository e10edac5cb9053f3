import json

import pytest

from dldoctor import report
from dldoctor.cli import main
from dldoctor.records.events import HangContext, WorkerFailed, WorkerState
from dldoctor.results import Verdict
from tests.helpers.factories import (
    AUGMENT,
    DECODE,
    START_TIME,
    make_calls,
    make_loader,
    make_loop,
    make_process,
    make_run,
    make_stack,
    save_run,
)


@pytest.fixture
def runs_directory(tmp_path):
    """Return a directory with three runs that do not wait for data: "healthy", "short" and "dead-worker"."""
    failure = WorkerFailed(
        timestamp=START_TIME + 1, loader_id=0, state=WorkerState(pid=9, worker=0), exit_code=-9, context=HangContext()
    )
    for name, step_count, events in [("healthy", 60, []), ("short", 4, []), ("dead-worker", 60, [failure])]:
        loop = make_loop(make_calls([0.0001] * step_count, 0.05))
        save_run(make_run(make_process(loop, events=events)), tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "expected_verdict", "expected_exit_code"),
    [
        ("healthy", Verdict.COMPUTE_BOUND, 0),
        ("short", Verdict.INCONCLUSIVE, 3),
        ("dead-worker", Verdict.INCONCLUSIVE, 1),
    ],
)
def test_fail_over_without_data_wait(runs_directory, capsys, name, expected_verdict, expected_exit_code):
    argv = ["report", str(runs_directory / name), "--json"]

    assert main([*argv, "--fail-over", "0.2"]) == expected_exit_code
    assert json.loads(capsys.readouterr().out)["verdict"] == expected_verdict
    assert main(argv) == 0


@pytest.mark.parametrize(
    ("before", "after", "expected_exit_code"),
    [("healthy", "healthy", 0), ("healthy", "dead-worker", 1), ("dead-worker", "healthy", 3)],
)
def test_compare_fail_over(runs_directory, before, after, expected_exit_code):
    argv = ["compare", str(runs_directory / before), str(runs_directory / after), "--fail-over", "0.2"]

    assert main(argv) == expected_exit_code


@pytest.mark.parametrize(("limit", "expected_exit_code"), [("0.99", 0), ("0.2", 1)])
def test_fail_over_exit_code(tmp_path, capsys, limit, expected_exit_code):
    save_run(make_run(make_process(make_loader({DECODE: 0.3, AUGMENT: 0.1}))), tmp_path)

    exit_code = main(["report", str(tmp_path), "--json", "--fail-over", limit])

    assert exit_code == expected_exit_code
    assert json.loads(capsys.readouterr().out)["data_wait_share"] == pytest.approx(0.95)


def test_source_line_escaped(tmp_path):
    stack = make_stack("gc.collect", source="x = text[bold] + '\x1b]0;title\x07'" + " + y" * 50)
    save_run(make_run(make_process(make_loader({stack: 0.4}))), tmp_path)

    text = str(report(tmp_path))

    assert "\x1b" not in text
    assert "\x07" not in text
    assert "text[bold]" in text
