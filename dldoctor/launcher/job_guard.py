"""Apply to the job the two signals that the launcher cannot catch: SIGKILL and SIGSTOP.

This script runs in its own session, so a signal to the job's process group does not reach it. It does not import
dldoctor. Its arguments are the launcher's pid, the job's pid, the job's value of JOB_ID_VARIABLE, and the
descriptor of a pipe that closes when the launcher ends.
"""

import select
import sys
from contextlib import suppress

import psutil

JOB_ID_VARIABLE = "DLDOCTOR_JOB_ID"
_POLL_INTERVAL_S = 0.1


def mirror_stops(launcher: psutil.Process, job: psutil.Process, keepalive_descriptor: int) -> None:
    """Stop `job` when `launcher` is stopped, and continue `launcher` with `job`, until the pipe closes."""
    were_both_stopped = False
    while not select.select([keepalive_descriptor], [], [], _POLL_INTERVAL_S)[0]:
        with suppress(psutil.Error):
            if launcher.status() != psutil.STATUS_STOPPED:
                were_both_stopped = False
            elif job.status() == psutil.STATUS_STOPPED:
                were_both_stopped = True
            elif were_both_stopped:
                launcher.resume()
            else:
                job.suspend()


def kill_job(job: psutil.Process | None, job_id: str) -> None:
    """Kill `job`, its descendants, and the processes that inherited `job_id`.

    The id identifies torchrun's ranks after torchrun has died: they have their own sessions and a new parent.
    """
    processes = []
    if job:
        with suppress(psutil.Error):
            processes = [job, *job.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(JOB_ID_VARIABLE) == job_id:
                process.kill()


def main() -> None:
    launcher_pid, job_pid, job_id, keepalive_descriptor = sys.argv[1:]
    job = None
    try:
        job = psutil.Process(int(job_pid))
        mirror_stops(psutil.Process(int(launcher_pid)), job, int(keepalive_descriptor))
    except psutil.NoSuchProcess:
        select.select([int(keepalive_descriptor)], [], [])
    kill_job(job, job_id)


if __name__ == "__main__":
    main()
