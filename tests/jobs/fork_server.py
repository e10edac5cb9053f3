"""Import torch once, then run each requested job script in a forked child process.

A request is one line of JSON on stdin, with the keys "argv", "directory", "environment", "stdout" and "stderr". The
server replies with two lines: the child's pid and, when the child has exited, its exit code. It never imports
dldoctor, so each job starts without hooks.
"""

import json
import os
import runpy
import sys

import torch._dynamo  # noqa: F401  Creating an optimizer imports it, which takes as long as importing torch.


def serve_requests():
    """Fork once per request. Return the request in the child, and exit in the server at the end of stdin."""
    for line in sys.stdin:
        pid = os.fork()
        if pid == 0:
            return json.loads(line)
        os.setpgid(pid, pid)
        print(pid, flush=True)
        _, status = os.waitpid(pid, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    sys.exit()


def redirect_stream(stream, path, mode):
    with open(path, mode) as file:
        os.dup2(file.fileno(), stream.fileno())


def run_script(request):
    """Run the script of `request` as __main__. The interpreter then exits normally and calls the atexit handlers."""
    os.setpgid(0, 0)
    redirect_stream(sys.stdin, os.devnull, "r")
    redirect_stream(sys.stdout, request["stdout"], "w")
    redirect_stream(sys.stderr, request["stderr"], "w")
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run_script(serve_requests())
