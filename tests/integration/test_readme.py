"""The README's commands work as written, and the documentation's links resolve."""

import json
import re
import shlex
import shutil
import sys

import pytest

from dldoctor.results import FindingId, Verdict
from tests.helpers.processes import DLDOCTOR, ROOT, find_report_verdicts, run_command

README_PATH = ROOT / "README.md"
PAGES = [README_PATH, *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {"python": [sys.executable], "dldoctor": DLDOCTOR}
RELATIVE_LINK = re.compile(r"\]\((?!http)(?P<path>[^)#]*)#?(?P<anchor>[^)]*)\)")


def read_example_commands():
    """Return the argv of each line in the README's shell block that uses the sample data."""
    blocks = re.findall(r"```sh\n(.*?)```", README_PATH.read_text("utf-8"), re.DOTALL)
    (block,) = [block for block in blocks if "sample_data/train.py" in block]
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def run_example(directory, argv):
    # An empty DLDOCTOR_DIR selects the default directory, which the examples name.
    return run_command(directory, *PROGRAMS[argv[0]], *argv[1:], DLDOCTOR_DIR="")


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_demo(tmp_path):
    diagnosis = json.loads(run_command(tmp_path, *DLDOCTOR, "demo", "--json", "--html", "demo.html").stdout)

    assert diagnosis["verdict"] in (Verdict.DATA_BOUND, Verdict.PARTLY_DATA_BOUND)
    assert diagnosis["stages"]["augment"]["share"] > 0.5
    assert diagnosis["fix_tried"]["id"] == FindingId.SLOW_AUGMENT
    assert diagnosis["fix_tried"]["measured_speedup"] > 1
    assert [path.name for path in tmp_path.iterdir()] == ["demo.html"]


def test_example_commands(tmp_path):
    shutil.copytree(ROOT / "sample_data", tmp_path / "sample_data")
    train_argv, report_argv, whatif_argv, logs_argv = read_example_commands()

    (verdict,) = find_report_verdicts(run_example(tmp_path, train_argv).stderr)
    assert verdict != Verdict.INCONCLUSIVE

    assert find_report_verdicts(run_example(tmp_path, report_argv).stdout) == [verdict]
    assert (tmp_path / "report.html").exists()

    assert run_example(tmp_path, whatif_argv).stdout.startswith("PREDICTED")

    assert "69%" in run_example(tmp_path, logs_argv).stdout
    log_diagnosis = json.loads(run_example(tmp_path, [*logs_argv, "--json"]).stdout)
    assert log_diagnosis["findings"][0]["id"] == FindingId.UNSHARDED_DATA
    assert log_diagnosis["findings"][0]["speedup"] == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in RELATIVE_LINK.finditer(page.read_text("utf-8")):
        target = page.parent / link["path"] if link["path"] else page
        assert target.exists()
        if link["anchor"]:
            assert link["anchor"] in read_anchors(target)
