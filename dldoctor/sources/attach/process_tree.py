"""Find the training processes and the DataLoader workers under a PID."""

import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from dldoctor.errors import InputError
from dldoctor.sources.attach.py_spy import StackTrace, ThreadDump, create_permission_error, dump_main_thread
from dldoctor.sources.attach.worker_state import get_worker_id
from dldoctor.stacks.builder import find_last_frame_in_file, find_worker_loop_frame, is_waiting_for_indices

_LAUNCHER_FILE = "torch/distributed/launcher/api.py"
_PROCESS_BOOTSTRAP_FILE = "multiprocessing/process.py"
# Entry points of the processes that multiprocessing, torch.compile and experiment trackers start.
_SERVICE_PROCESS_FILE = re.compile(
    r"multiprocessing/(resource_tracker|forkserver|managers|pool)\.py|concurrent/futures/process\.py"
    r"|_inductor/compile_worker/|wandb/"
)
_PYTHON_EXECUTABLE = re.compile(r"python|pypy", re.IGNORECASE)
_THREAD_GROUP_ID = re.compile(rb"\nTgid:\s+(\d+)")
# Rejects a PID such as 1 quickly. A host with 16 ranks of 32 workers has about 550 Python processes.
_MAX_PYTHON_PROCESSES = 1000
_CORES_PER_CONCURRENT_DUMP = 4


@dataclass(eq=False)
class TargetProcess:
    """A Python process of the job."""

    process: psutil.Process
    initial_dump: ThreadDump | None
    """None if py-spy could not read the process, or if it started during sampling."""
    trainer_pid: int | None = None
    """For a worker, the PID of its training process."""

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def initial_frames(self) -> StackTrace:
        return self.initial_dump.frames if self.initial_dump else ()

    @property
    def was_idle(self) -> bool:
        """Whether this is a worker that was waiting for indices in `initial_dump`."""
        return is_waiting_for_indices(self.initial_frames)


@dataclass
class ProcessTree:
    root: psutil.Process
    trainers: list[TargetProcess]
    """Processes that may run a training loop. Those with workers come first."""
    workers: list[TargetProcess]

    def group_workers_by_loader(self) -> list[list[TargetProcess]]:
        """Return the workers of each loader. torch starts a loader's workers in increasing order of worker ID."""
        workers_by_trainer = defaultdict(list)
        for worker in sorted(self.workers, key=lambda worker: (worker.process.create_time(), worker.pid)):
            if worker.trainer_pid:
                workers_by_trainer[worker.trainer_pid].append(worker)
        groups: list[list[TargetProcess]] = []
        for trainer_pid in sorted(workers_by_trainer):
            previous_id = None
            for worker in workers_by_trainer[trainer_pid]:
                worker_id = 0
                if worker.initial_dump:
                    worker_id = get_worker_id(worker.initial_dump) or 0
                if previous_id is None or worker_id <= previous_id:
                    groups.append([])
                groups[-1].append(worker)
                previous_id = worker_id
        return groups


def find_process_tree(pid: int, retry_command: str) -> ProcessTree:
    """Return the job under process or thread `pid`. `retry_command` is quoted in a permission error."""
    root = _resolve_process(pid)
    try:
        targets = _dump_processes(_find_python_processes(root))
        return _build_process_tree(root, targets)
    except PermissionError, psutil.AccessDenied:
        raise create_permission_error(root, retry_command) from None
    except psutil.NoSuchProcess:
        raise InputError(f"process {pid} has exited; give the PID of a running job") from None


def is_python_process(process: psutil.Process) -> bool:
    """Return whether `process` runs Python, by its executable, since a job can change its process title.

    Raise psutil.AccessDenied for another user's process.
    """
    try:
        executable = os.path.basename(process.exe())
    except psutil.NoSuchProcess:
        return False
    return bool(_PYTHON_EXECUTABLE.search(executable)) or "libpython" in read_memory_maps(process.pid)


def get_process_status(process: psutil.Process) -> str | None:
    """Return the psutil status of `process`, or None if it has exited."""
    with suppress(psutil.Error):
        if process.is_running():
            status = process.status()
            return None if status == psutil.STATUS_ZOMBIE else status
    return None


def read_memory_maps(pid: int) -> str:
    """Return the text of /proc/`pid`/maps, or "". psutil's version walks the page tables, which stalls the job."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/maps").read_text(errors="replace")
    return ""


def find_trainer_pid(worker: psutil.Process, trainer_pids: set[int]) -> int | None:
    """Return the parent of `worker`, or its grandparent under a fork server, if it is in `trainer_pids`."""
    with suppress(psutil.Error):
        for ancestor in worker.parents()[:2]:
            if ancestor.pid in trainer_pids:
                return ancestor.pid
    return None


def _resolve_process(pid: int) -> psutil.Process:
    """Return the process that `pid` identifies. It may be a thread ID, since htop lists threads as processes."""
    with suppress(psutil.NoSuchProcess, OverflowError, OSError):
        if get_process_status(psutil.Process(pid)):
            status = Path(f"/proc/{pid}/status").read_bytes()
            return psutil.Process(int(_THREAD_GROUP_ID.findall(status)[0]))
    raise InputError(f"no process {pid} is running on this host; 'pgrep -af python' lists the candidates")


def _find_python_processes(root: psutil.Process) -> list[psutil.Process]:
    """Return the Python processes among `root` and its descendants, other than this process."""
    processes = []
    access_denied = False
    for process in [root, *root.children(recursive=True)]:
        try:
            if process.pid != os.getpid() and is_python_process(process):
                processes.append(process)
        except psutil.AccessDenied:
            access_denied = True
    if not processes and access_denied:
        raise PermissionError(root.pid)
    if not processes:
        raise InputError(
            f"process {root.pid} ({root.name()}) is not Python and has no Python descendants; "
            "give the PID of the training script or of its launcher"
        )
    if len(processes) > _MAX_PYTHON_PROCESSES:
        raise InputError(f"over {_MAX_PYTHON_PROCESSES} Python processes run under {root.pid}; give one rank's PID")
    return processes


def _dump_processes(processes: list[psutil.Process]) -> list[TargetProcess]:
    thread_count = max((os.cpu_count() or 1) // _CORES_PER_CONCURRENT_DUMP, 1)
    with ThreadPoolExecutor(thread_count) as pool:
        dumps = list(pool.map(dump_main_thread, [process.pid for process in processes]))
    if not any(dumps):
        raise InputError(
            f"py-spy cannot read the interpreter of process {processes[0].pid}; if it is a new Python release, "
            "run: pip install --upgrade py-spy"
        )
    return [TargetProcess(process, dump) for process, dump in zip(processes, dumps, strict=True)]


def _build_process_tree(root: psutil.Process, targets: list[TargetProcess]) -> ProcessTree:
    workers = [target for target in targets if find_worker_loop_frame(target.initial_frames) is not None]
    if workers and workers[0].process == root:
        raise InputError(f"process {root.pid} is a DataLoader worker; attach to its parent, {_infer_trainer_pid(root)}")
    trainers = [target for target in targets if target not in workers and _is_trainer_candidate(target)]
    trainer_pids = {trainer.pid for trainer in trainers}
    for worker in workers:
        worker.trainer_pid = find_trainer_pid(worker.process, trainer_pids)
    pids_with_workers = {worker.trainer_pid for worker in workers}
    trainers.sort(key=lambda trainer: trainer.pid not in pids_with_workers)
    for target in trainers[:1] + workers:
        if get_process_status(target.process) == psutil.STATUS_STOPPED:  # It would be reported as a hang.
            raise InputError(
                f"process {target.pid} is stopped, as by Ctrl-Z or SIGSTOP; resume the job with fg or kill -CONT"
            )
    return ProcessTree(root, trainers, workers)


def _infer_trainer_pid(worker: psutil.Process) -> int:
    """Return the parent of `worker`, or its grandparent if it inherited a fork server's command line."""
    uses_fork_server = any("multiprocessing.forkserver" in argument for argument in worker.cmdline())
    ancestors = worker.parents()
    return ancestors[1].pid if uses_fork_server else ancestors[0].pid


def _is_trainer_candidate(target: TargetProcess) -> bool:
    """Return whether `target` is neither a launcher nor a service process."""
    frames = target.initial_frames
    # A forked child's stack starts with its parent's frames.
    bootstrap_index = find_last_frame_in_file(frames, _PROCESS_BOOTSTRAP_FILE)
    if bootstrap_index is not None:
        frames = frames[bootstrap_index + 1 :]
    files = [frame.file for frame in frames if not frame.file.startswith("<")]
    if any(file.endswith(_LAUNCHER_FILE) for file in files):
        return False
    # Only the entry point is matched, because a rank may call into a process pool.
    return not (files and _SERVICE_PROCESS_FILE.search(files[0]))
