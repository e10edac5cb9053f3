"""Diagnose synthetic runs, directly or through the command line."""

import contextlib
import io
import json

from dldoctor.cli import main
from dldoctor.diagnosis.run import diagnose_run
from tests.helpers.factories import make_loader, make_process, make_run, save_run

_TERMINAL_WIDTH = 80


def diagnose_loaders(*loaders):
    """Diagnose a run of one process with `loaders`."""
    return diagnose_run(make_run(make_process(*loaders)))


def save_steady_run(directory, costs, *, cores=8, ranks=1, steps=400, epoch_steps=1000, **options):
    """Write a run of `ranks` identical ranks to `directory`. `costs` and `options` are as for make_loader()."""
    processes = []
    for rank in range(ranks):
        loader = make_loader(costs, rank=rank, world_size=ranks, steps=steps, epoch_steps=epoch_steps, **options)
        processes.append(make_process(loader, cores=cores))
    return save_run(make_run(*processes), directory)


def run_text_command(*arguments, exit_code=0):
    """Run dldoctor with `arguments`, check the exit code and the line width, and return stdout."""
    text = _run_command(arguments, exit_code)
    assert max(map(len, text.splitlines())) <= _TERMINAL_WIDTH
    return text


def run_json_command(*arguments, exit_code=0):
    """Run dldoctor with `arguments` and return its parsed --json output. The text output is checked as well."""
    run_text_command(*arguments, exit_code=exit_code)
    return json.loads(_run_command([*arguments, "--json"], exit_code))


def _run_command(arguments, exit_code):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main([str(argument) for argument in arguments]) == exit_code
    return stdout.getvalue()
