"""Compare `whatif --workers` for one recorded run with the median of three unrecorded reruns.

python -m tests.benchmarks.predictions [JOB...]
"""

import json
import statistics
import sys

from tests.benchmarks.findings import SCRIPT_NAME, create_job_directory, record_run
from tests.helpers.processes import DLDOCTOR, run_command

WORKER_COUNTS = {"slow_storage": [1, 4], "too_few_workers": [1, 2], "wasted_decode": [1, 4], "healthy_images": [0]}
RERUN_COUNT = 3


def predict_step_s(job_directory, run_directory, num_workers):
    result = run_command(job_directory, *DLDOCTOR, "whatif", run_directory, "--workers", num_workers, "--json")
    return json.loads(result.stdout)["step_s"]


def measure_step_s(job_directory, job_name, num_workers):
    step_times_s = []
    for _ in range(RERUN_COUNT):
        result = run_command(job_directory, sys.executable, SCRIPT_NAME, job_name, WORKERS=str(num_workers))
        step_times_s.append(float(result.stdout))
    return statistics.median(step_times_s)


def main():
    errors = []
    with create_job_directory() as job_directory:
        for job_name in sys.argv[1:] or WORKER_COUNTS:
            run_directory = record_run(job_directory, job_name)
            for num_workers in WORKER_COUNTS[job_name]:
                predicted_s = predict_step_s(job_directory, run_directory, num_workers)
                measured_s = measure_step_s(job_directory, job_name, num_workers)
                errors.append(abs(predicted_s / measured_s - 1))
                print(
                    f"{job_name:<17}{num_workers} workers: "
                    f"predicted {predicted_s * 1e3:6.1f} ms, measured {measured_s * 1e3:6.1f} ms",
                    flush=True,
                )
    print(f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%} (targets: 2% and 10%)")


if __name__ == "__main__":
    main()
