"""Check the first finding of each fault-injection job, and compare its predicted speedup with the measured one.

python -m tests.benchmarks.findings [JOB...]
"""

import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dldoctor
from dldoctor.diagnose import diagnose_measured_run
from dldoctor.diagnosis.comparison import compare_runs
from dldoctor.results import FindingId, GainKind
from tests.benchmarks import fault_injection
from tests.helpers.processes import DLDOCTOR, get_torchrun_command, run_command

SCRIPT_NAME = Path(fault_injection.__file__).name
# Job name -> the ids that may be ranked first. The first id is the injected cause.
EXPECTED_FINDINGS = {
    "healthy_images": [],
    "healthy_video": [],
    "healthy_oversubscribed": [],
    "unsharded_data": [FindingId.UNSHARDED_DATA],
    "straggler_rank": [FindingId.STRAGGLER_RANK],
    "too_few_workers": [FindingId.TOO_FEW_WORKERS],
    "torch_threads": [FindingId.CPU_OVERSUBSCRIBED],
    "cores_hidden": [FindingId.CORES_HIDDEN],
    "slow_storage": [FindingId.SLOW_STORAGE, FindingId.TOO_FEW_WORKERS],
    "wasted_decode": [FindingId.WASTED_DECODE],
    "oversized_source": [FindingId.OVERSIZED_SOURCE],
    "slow_decode": [FindingId.SLOW_DECODE],
    "slow_augment": [FindingId.SLOW_AUGMENT],
    "slow_collate": [FindingId.SLOW_COLLATE],
    "slow_line": [FindingId.SLOW_LINE],
    "slow_handoff": [FindingId.SLOW_HANDOFF],
    "slow_samples": [FindingId.SLOW_SAMPLES],
    "epoch_startup": [FindingId.EPOCH_STARTUP],
    "memory_growth": [FindingId.MEMORY_GROWTH],
    "hang": [FindingId.HANG],
}
TWO_RANK_JOBS = ("unsharded_data", "straggler_rank")
HANG_DURATION_S = 35


@contextmanager
def create_job_directory():
    """Yield a temporary directory that contains the job script and its media files."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        shutil.copy(fault_injection.__file__, temporary_directory)
        fault_injection.write_media(Path(temporary_directory))
        yield Path(temporary_directory)


def record_run(job_directory, job_name, *job_arguments):
    """Record job `job_name` and return its run directory."""
    run_directory = job_directory / "-".join([job_name, *job_arguments])
    interpreter = get_torchrun_command() if job_name in TWO_RANK_JOBS else [sys.executable]
    command = [*DLDOCTOR, "run", "-o", run_directory, "--", *interpreter, SCRIPT_NAME, job_name, *job_arguments]
    run_command(job_directory, *command, HANG_S=str(HANG_DURATION_S))
    return run_directory


def measure_job(job_directory, job_name):
    """Record `job_name` without and with its fix, and return its row of the result table."""
    expected_ids = EXPECTED_FINDINGS[job_name]
    faulty_run = record_run(job_directory, job_name)
    findings = dldoctor.report(faulty_run).diagnosis.findings
    first_id = findings[0].id if findings else "none"
    status = "ok" if first_id in (expected_ids or ["none"]) else "MISS"
    row = f"{status:<5}{job_name:<23}{first_id:<19}"
    injected_finding = next((finding for finding in findings if finding.id in expected_ids[:1]), None)
    if injected_finding is None:
        return row

    fixed_run = record_run(job_directory, job_name, "fixed")
    comparison = compare_runs(diagnose_measured_run([faulty_run]), diagnose_measured_run([fixed_run]))
    if injected_finding.speedup is None:
        outcome = "resolved" if first_id in comparison.findings_gone else "NOT RESOLVED"
        return f"{row}warning, {outcome} by the fix"
    if injected_finding.gain == GainKind.PER_EPOCH:
        measured_speedup = comparison.epoch_s.before / comparison.epoch_s.after
    else:
        measured_speedup = comparison.speedup
    return f"{row}{injected_finding.gain:<10}{injected_finding.speedup:5.2f}x  measured {measured_speedup:5.2f}x"


def main():
    with create_job_directory() as job_directory:
        for job_name in sys.argv[1:] or EXPECTED_FINDINGS:
            print(measure_job(job_directory, job_name), flush=True)


if __name__ == "__main__":
    main()
