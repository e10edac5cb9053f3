"""Run jobs in subprocesses, because recording installs process-wide hooks."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from dldoctor import report
from dldoctor.results import Verdict

ROOT = Path(__file__).parents[2]
JOBS_DIRECTORY = ROOT / "tests" / "jobs"
DLDOCTOR = [sys.executable, "-m", "dldoctor"]
COMMAND_TIMEOUT_S = 540


def create_environment(directory, **variables):
    """Return the environment of a job that records into `directory`/runs, with `variables` added."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DLDOCTOR")}
    # Job scripts in subdirectories of tests/jobs import `common` too.
    search_path = filter(None, [environment.get("PYTHONPATH"), str(JOBS_DIRECTORY)])
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    environment["DLDOCTOR_DIR"] = str(directory / "runs")
    environment["GLOO_SOCKET_IFNAME"] = "lo"
    environment["OMP_NUM_THREADS"] = "1"
    return environment | variables


def run_command(directory, *command, check=True, stdin=None, **variables):
    """Run `command` in `directory` with the environment `variables`. If `check` is true, require exit code 0."""
    result = subprocess.run(
        list(map(str, command)),
        cwd=directory,
        env=create_environment(directory, **variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_S,
    )
    if check:
        assert result.returncode == 0, result.stderr
    return result


def run_job(directory, script, *args, **options):
    """Run tests/jobs/`script` with `args` in `directory`. `options` are passed to `run_command`."""
    return run_command(directory, sys.executable, JOBS_DIRECTORY / script, *args, **options)


def record_job(directory, script, *args, flags=(), **options):
    """Run tests/jobs/`script` with `args` under `dldoctor run FLAGS`. `options` are passed to `run_command`."""
    return run_command(directory, *DLDOCTOR, "run", *flags, JOBS_DIRECTORY / script, *args, **options)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def get_torchrun_command():
    """Return the command prefix that runs a script on two ranks over the loopback interface."""
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *rendezvous]


def read_diagnosis(directory):
    """Return the diagnosis of the newest run in `directory`/runs."""
    return report(directory / "runs").diagnosis


def parse_stdout_json(result):
    """Parse the last line of `result.stdout` as JSON."""
    return json.loads(result.stdout.splitlines()[-1])


def find_warnings(result):
    """Return dldoctor's warnings and errors in `result.stderr`."""
    return [line for line in result.stderr.splitlines() if line.startswith("dldoctor:")]


def find_report_verdicts(text):
    """Return the verdict of each terminal report in `text`."""
    headlines = re.findall(r"^(?:PARTLY.DATA-BOUND|DATA-BOUND|COMPUTE-BOUND|INCONCLUSIVE)", text, re.MULTILINE)
    return [Verdict(headline.lower().replace(" ", "-")) for headline in headlines]
