"""Run a job with dldoctor's sitecustomize on PYTHONPATH, and relay its signals and exit status.

The launcher stays the job's parent instead of calling exec, so that it can print the report before the command returns.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from dldoctor.capture.config import RUN_CONFIG_VARIABLE, RunConfig
from dldoctor.errors import InputError
from dldoctor.launcher import job_guard
from dldoctor.launcher.signal_relay import SignalRelay, capture_signals, run_sentinel

_BOOTSTRAP_DIRECTORY = Path(__file__).parents[1] / "bootstrap"
# Shells report termination by signal N as exit code 128 + N.
_SIGNAL_EXIT_CODE_BASE = 128


def build_environment(config: RunConfig | None) -> dict[str, str]:
    """Return a copy of `os.environ` that enables recording with `config`, or an unchanged copy if it is None."""
    environment = dict(os.environ)
    if config is None:
        return environment
    python_path = [str(_BOOTSTRAP_DIRECTORY)]
    if environment.get("PYTHONPATH"):
        python_path.append(environment["PYTHONPATH"])
    environment["PYTHONPATH"] = os.pathsep.join(python_path)
    environment[RUN_CONFIG_VARIABLE] = config.to_json()
    return environment


def run_job(command: list[str], config: RunConfig | None) -> int:
    """Run `command` with this process's descriptors and return its return code. `config` enables recording."""
    job_id = os.urandom(8).hex()
    environment = build_environment(config) | {job_guard.JOB_ID_VARIABLE: job_id}
    if sys.platform == "win32":  # Ctrl-C reaches every process of the console, and no other signal is sent.
        job = _start_job(command, environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return job.wait()

    with ExitStack() as stack:
        # Signals stay pending until they can be relayed. The job inherits the original mask and dispositions.
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, original_mask)
        job = _start_job(
            command, environment, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        )
        stack.enter_context(_run_guard(job.pid, job_id))
        sentinel_descriptor = stack.enter_context(run_sentinel(command))
        launcher_descriptor = stack.enter_context(capture_signals())
        return SignalRelay(job, launcher_descriptor, sentinel_descriptor).wait_for_job()


def propagate_exit_status(return_code: int) -> int:
    """Return the exit code for the job's `return_code`, or terminate with the signal that terminated the job.

    A shell or scheduler then observes the same status as without dldoctor.
    """
    if return_code >= 0:
        return return_code
    import resource  # Unavailable on Windows, where no return code is negative.

    signal_number = -return_code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump of the launcher would overwrite the job's.
    with suppress(OSError):
        sys.stderr.flush()
    with suppress(OSError):  # The SIGKILL handler cannot be set.
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    return _SIGNAL_EXIT_CODE_BASE + signal_number


def _start_job(command: list[str], environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, **options)
    except OSError as error:
        raise InputError(f"cannot start {command[0]}: {error.strerror}") from error


@contextmanager
def _run_guard(job_pid: int, job_id: str) -> Iterator[None]:
    """Run job_guard.py, which kills the job if this process dies inside the block."""
    read_descriptor, write_descriptor = os.pipe()
    arguments = [str(os.getpid()), str(job_pid), job_id, str(read_descriptor)]
    # The script is read from stdin, so that `pkill -f dldoctor` does not match its path.
    with open(job_guard.__file__, "rb") as script:
        guard = subprocess.Popen(
            [sys.executable, "-P", "-", *arguments],
            stdin=script,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[read_descriptor],
            start_new_session=True,
        )
    os.close(read_descriptor)
    try:
        yield
    finally:
        guard.kill()
        guard.wait()
        os.close(write_descriptor)
