"""Record the demo job with and without its fix."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from dldoctor import launcher
from dldoctor.capture.config import RunConfig
from dldoctor.demo.clips import write_clips
from dldoctor.errors import InputError
from dldoctor.records.paths import create_run_directory
from dldoctor.results import Diagnosis, FindingId

STEP_COUNT = 40
_FIXED_FINDING_ID = FindingId.SLOW_AUGMENT
_SCRIPT_NAME = "train.py"


class FixResult(Struct, kw_only=True):
    """The predicted and measured speedup from fixing finding `id`. `step_s` is the step time after the fix."""

    id: str
    predicted_speedup: float
    measured_speedup: float
    step_s: float


def prepare_job(job_directory: Path) -> None:
    """Write the training script and its clips to `job_directory`.

    The script is copied out of the package, so that its frames are classified as user code.
    """
    shutil.copyfile(Path(__file__).with_name(_SCRIPT_NAME), job_directory / _SCRIPT_NAME)
    write_clips(job_directory / "clips")


def record_job(job_directory: Path, *, apply_fix: bool, on_step: Callable[[], None]) -> Path:
    """Record the job in `job_directory`, call `on_step` after every step, and return the run directory."""
    run_directory = job_directory / ("after" if apply_fix else "before")
    create_run_directory(run_directory)
    command = [sys.executable, str(job_directory / _SCRIPT_NAME)]
    if apply_fix:
        command.append("--crop-first")
    environment = launcher.build_environment(RunConfig(str(run_directory), STEP_COUNT))
    environment["DLDOCTOR_DISABLE"] = ""
    with (job_directory / "errors.txt").open("w+", errors="replace") as stderr_file:
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr_file) as process:
            for _ in process.stdout or []:  # The script prints one line per step.
                on_step()
        if process.returncode:
            stderr_file.seek(0)
            stderr_lines = stderr_file.read().splitlines()
            message = stderr_lines[-1] if stderr_lines else "no message"
            raise InputError(f"the demo's job failed ({message}); check that torch and av import")
    return run_directory


def evaluate_fix(before: Diagnosis, after: Diagnosis) -> FixResult | None:
    """Compare the speedup that `before` predicts with the one measured in `after`; return None if one is missing."""
    predicted_speedup = next((finding.speedup for finding in before.findings if finding.id == _FIXED_FINDING_ID), None)
    if not (predicted_speedup and before.step_s and after.step_s):
        return None
    return FixResult(
        id=_FIXED_FINDING_ID,
        predicted_speedup=predicted_speedup,
        measured_speedup=before.step_s / after.step_s,
        step_s=after.step_s,
    )
