"""Run job scripts without paying for the import of torch each time. See the `fork_server` fixture."""

import json
import os
import signal
import subprocess
import sys

from tests.helpers.processes import JOBS_DIRECTORY, create_environment


class ForkServer:
    """A client of tests/jobs/fork_server.py, which keeps each job's output in `output_directory`."""

    def __init__(self, output_directory):
        self._stdout_path = output_directory / "stdout"
        self._stderr_path = output_directory / "stderr"
        self._process = subprocess.Popen(
            [sys.executable, JOBS_DIRECTORY / "fork_server.py"],
            env=create_environment(output_directory),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run_job(self, directory, script, *args, check=True, **variables):
        """Run tests/jobs/`script` like `processes.run_job`, in a process that has already imported torch.

        `variables` that Python or torch read at start-up have no effect, and stdout and stderr are regular files.
        """
        argv = [str(JOBS_DIRECTORY / script), *map(str, args)]
        request = {
            "argv": argv,
            "directory": str(directory),
            "environment": create_environment(directory, **variables),
            "stdout": str(self._stdout_path),
            "stderr": str(self._stderr_path),
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        pid = self._read_reply()
        try:
            exit_code = self._read_reply()
        except BaseException:  # After a test timeout, the server must be ready for the next request.
            os.killpg(pid, signal.SIGKILL)
            self._read_reply()
            raise
        result = subprocess.CompletedProcess(
            argv, exit_code, self._stdout_path.read_text(), self._stderr_path.read_text()
        )
        if check:
            assert exit_code == 0, result.stderr
        return result

    def close(self):
        self._process.communicate()

    def _read_reply(self):
        return int(self._process.stdout.readline())
