"""Run py-spy, always with --nonblocking, so that the job is never paused."""

import ast
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from dldoctor.errors import InputError
from dldoctor.stacks.builder import FrameLocation

StackTrace = tuple[FrameLocation, ...]
"""One thread's frames at one instant, outermost first."""
ThreadSamples = list[StackTrace]
"""One thread's stack samples in chronological order."""

_PERMISSION_DENIED = re.compile(r"permission denied|not permitted|requires root|access is denied", re.IGNORECASE)
_PTRACE_SCOPE_PATH = Path("/proc/sys/kernel/yama/ptrace_scope")
_CONTAINER_MARKER_PATHS = ("/.dockerenv", "/run/.containerenv", "/var/run/secrets/kubernetes.io")
_MAX_DUMP_ATTEMPTS = 3
_TIMEOUT_S = 20
_DURATION_MARGIN_S = 2


@dataclass
class ThreadDump:
    """The stack and the local variables of a process's main thread at one instant."""

    frames: StackTrace
    variables: list[dict[str, str]]
    """For each frame, the repr of each local variable as py-spy prints it."""
    holds_gil: bool = False


class PySpyRecording:
    """A `py-spy record` subprocess that samples process `pid` at `rate_hz` for up to `duration_s`."""

    def __init__(self, pid: int, rate_hz: int, duration_s: float, output_directory: Path) -> None:
        self.rate_hz = rate_hz
        self._output_path = output_directory / f"{pid}.json"
        command = _build_command(
            "record",
            pid,
            "--idle",
            f"--rate={rate_hz}",
            # With a duration, py-spy exits even if this process is killed.
            f"--duration={math.ceil(duration_s) + _DURATION_MARGIN_S}",
            "--format=speedscope",
            f"--output={self._output_path}",
        )
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def read_threads(self) -> list[ThreadSamples]:
        """Return the stack samples of each thread, main thread first. Call it after `stop`."""
        try:
            self._process.wait(_TIMEOUT_S)
            profile = json.loads(self._output_path.read_bytes())
        except subprocess.TimeoutExpired, OSError, ValueError:  # The target exited before the first stack sample.
            self._process.kill()
            self._process.wait()
            return []
        return _parse_speedscope(profile)


def dump_main_thread(pid: int) -> ThreadDump | None:
    """Return a dump of process `pid`, or None if it has exited or py-spy does not support its interpreter.

    Raise PermissionError if tracing the process is not permitted.
    """
    # Each --locals increases the length at which py-spy truncates a value.
    command = _build_command("dump", pid, "--json", "--locals", "--locals", "--locals")
    for _ in range(_MAX_DUMP_ATTEMPTS):  # A non-blocking read can fail if the stack changes during it.
        with suppress(subprocess.TimeoutExpired):
            result = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S)
            threads = json.loads(result.stdout) if result.returncode == 0 else []
            if threads:
                main_thread = next((thread for thread in threads if thread["os_thread_id"] == pid), threads[-1])
                return _parse_thread_dump(main_thread)
            if _PERMISSION_DENIED.search(result.stderr.decode(errors="replace")):
                raise PermissionError(pid)
    return None


def parse_literal(text: str | None) -> object:
    """Return the value of the repr `text`, or None if it is truncated or is not a literal."""
    try:
        return ast.literal_eval(text or "")
    except ValueError, SyntaxError:
        return None


def create_permission_error(process: psutil.Process, retry_command: str) -> InputError:
    """Return an error that names the restriction on tracing `process`, and how to run `retry_command` under it."""
    ptrace_scope = _PTRACE_SCOPE_PATH.read_text().strip() if _PTRACE_SCOPE_PATH.exists() else "0"
    in_container = any(map(os.path.exists, _CONTAINER_MARKER_PATHS))
    remedy = f'run: sudo env "PATH=$PATH" {retry_command}'
    if ptrace_scope == "3":
        cause = "Yama forbids all tracing until reboot (ptrace_scope=3)"
        remedy = "start the next job with 'dldoctor run'"
    elif os.geteuid() == 0 or in_container:
        environment = "container" if in_container else "shell"
        cause = f"this {environment} lacks the SYS_PTRACE capability"
        remedy = (
            "run dldoctor on the host with sudo and the job's host PID, or start the container with "
            "--cap-add SYS_PTRACE (Kubernetes: securityContext.capabilities.add)"
        )
    elif process.uids().real != os.geteuid():
        cause = f"it belongs to user {process.username()}"
    elif ptrace_scope != "0":
        cause = f"Yama restricts tracing to root (ptrace_scope={ptrace_scope})"
    else:
        cause = "the system restricts tracing to root"
    return InputError(f"no permission to read process {process.pid}: {cause}; {remedy}")


def _parse_thread_dump(thread: dict[str, Any]) -> ThreadDump:
    frames = []
    variables = []
    for frame in reversed(thread["frames"]):
        frames.append(FrameLocation(frame["name"], frame["filename"], frame["line"]))
        variables.append({variable["name"]: variable["repr"] or "" for variable in frame["locals"] or []})
    return ThreadDump(tuple(frames), variables, thread["owns_gil"])


def _parse_speedscope(profile: dict[str, Any]) -> list[ThreadSamples]:
    frames = [
        FrameLocation(frame["name"], frame["file"] or "", frame["line"] or 0) for frame in profile["shared"]["frames"]
    ]
    threads = []
    for thread in profile["profiles"]:
        samples = []
        for frame_indices in filter(None, thread["samples"]):
            samples.append(tuple(frames[index] for index in frame_indices))
        if samples:
            threads.append(samples)
    return sorted(threads, key=lambda samples: (_is_background_thread(samples), -len(samples)))


def _is_background_thread(samples: ThreadSamples) -> bool:
    """Return whether `samples` start in the threading module. Thread names are not always readable."""
    trace = samples[len(samples) // 2]
    # The main thread of a worker that a background thread forked also starts there.
    is_forked = any(frame.file.endswith("multiprocessing/process.py") for frame in trace)
    return trace[0].file.endswith("threading.py") and not is_forked


def _build_command(subcommand: str, pid: int, *options: str) -> list[str]:
    executable = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if executable is None:
        raise InputError("py-spy is not installed; run: pip install py-spy")
    return [executable, subcommand, f"--pid={pid}", "--nonblocking", "--full-filenames", *options]
