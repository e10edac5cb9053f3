"""Test the --html, --trace and --markdown options."""

import errno
import json
import os
import re
import sys

import pytest

from dldoctor.cli import main
from tests.helpers.factories import make_process, make_run, save_run
from tests.helpers.html_runs import generate_processes
from tests.helpers.processes import ROOT, parse_stdout_json, run_job

LONG_FILE_NAME = "x" * 300


@pytest.fixture(autouse=True)
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_run(generate_processes(90), tmp_path / "run")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_output_files_with_json_stdout(tmp_path, capsys):
    for _ in range(2):  # The second call overwrites the files of the first.
        exit_code = main(["report", "run", "--json", "--html", "page", "--trace", "t.json", "--fail-over", "0.2"])

        assert exit_code == 1
        assert json.loads(capsys.readouterr().out)["verdict"] == "data-bound"
    assert (tmp_path / "page").read_text("utf-8").startswith("<!doctype html>")
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_markdown_replaces_terminal_report(capsys):
    assert main(["report", "run", "--markdown"]) == 0

    assert capsys.readouterr().out.startswith("**DATA-BOUND**")


@pytest.mark.parametrize(
    ("arguments", "expected_name"),
    [
        pytest.param(["--html", "run"], "run", id="directory"),
        pytest.param(["--html", ""], ".", id="empty-path"),
        pytest.param(["--html", "nowhere/page.html"], "nowhere", id="missing-parent"),
        pytest.param(["--html", "pages/"], "pages", id="trailing-slash"),
        pytest.param(["--html", "~no-such-user/page.html"], "~no-such-user", id="unknown-user"),
        pytest.param(["--html", LONG_FILE_NAME], LONG_FILE_NAME, id="name-too-long"),
        pytest.param(["--html", "run/run.json"], "run.json", id="existing-run-file"),
        pytest.param(["--html", "train.log"], "train.log", id="existing-log"),
        pytest.param(["--trace", "profile.json"], "profile.json", id="existing-json"),
        pytest.param(["log.html", "--html", "link.html"], "link.html", id="symlink-to-input"),
        pytest.param(["--html", "both", "--trace", "./both"], "--trace", id="same-output-twice"),
        pytest.param(["--json", "--markdown"], "--markdown", id="conflicting-formats"),
    ],
)
def test_invalid_output_modifies_no_file(tmp_path, capsys, arguments, expected_name):
    for name in ("train.log", "profile.json", "log.html"):
        (tmp_path / name).write_text("user data")
    (tmp_path / "link.html").symlink_to("log.html")
    original_files = read_all_files(tmp_path)

    assert main(["report", "run", *arguments]) == 2

    output = capsys.readouterr()
    assert output.out == ""
    [error_line] = output.err.splitlines()
    assert expected_name in error_line
    assert read_all_files(tmp_path) == original_files


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_error(capsys):
    assert main(["report", "run", "--html", "/dev/full"]) == 2

    [error_line] = capsys.readouterr().err.splitlines()
    assert "/dev/full" in error_line
    assert os.strerror(errno.ENOSPC) in error_line


def test_partial_write_preserves_existing_page(tmp_path, capsys, monkeypatch):
    resource = pytest.importorskip("resource")
    (tmp_path / "page.html").write_text("original")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The file size limit would truncate a .pyc file.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))
    try:
        exit_code = main(["report", "run", "--html", "page.html"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    assert exit_code == 2
    [error_line] = capsys.readouterr().err.splitlines()
    assert "page.html" in error_line
    assert (tmp_path / "page.html").read_text() == "original"
    assert sorted(os.listdir()) == ["page.html", "run"]


def test_overwrite_preserves_mode_and_symlink(tmp_path):
    page_path = tmp_path / "page.html"
    page_path.touch(0o600)
    (tmp_path / "latest.html").symlink_to(page_path)

    assert main(["report", "run", "--html", "latest.html"]) == 0

    assert page_path.read_text("utf-8").startswith("<!doctype html>")
    assert page_path.stat().st_mode & 0o777 == 0o600


def test_empty_run_has_page_but_no_trace(tmp_path, capsys):
    save_run(make_run(make_process()), tmp_path / "empty")

    assert main(["report", "empty", "--html", "page.html", "--trace", "t.json"]) == 2

    assert "--trace" in capsys.readouterr().err
    assert not (tmp_path / "t.json").exists()
    assert re.findall('<section id="([^"]+)"', (tmp_path / "page.html").read_text("utf-8")) == ["verdict"]


@pytest.mark.parametrize(("arguments", "expect_import"), [([], False), (["--html", "page.html"], True)])
def test_html_modules_are_imported_on_demand(tmp_path, arguments, expect_import):
    module_names = parse_stdout_json(run_job(tmp_path, "list_report_imports.py", "run", *arguments))

    assert ("jinja2" in module_names) == expect_import
    assert ("dldoctor.render.charts" in module_names) == expect_import


def test_logs_command_writes_page(tmp_path):
    assert main(["logs", str(ROOT / "sample_data" / "kinetics-slow.log"), "--html", "log.html"]) == 0

    assert re.search("<h1>[^<]*69%", (tmp_path / "log.html").read_text("utf-8"))


def test_compare_command_writes_page(tmp_path):
    assert main(["compare", "run", "run", "--html", "compare.html"]) == 0

    assert 'class="verdict same"' in (tmp_path / "compare.html").read_text("utf-8")
