"""The rank of a process that has no process group."""

import sys
from types import ModuleType

import pytest

from dldoctor.capture.metadata.ranks import get_rank_and_world_size

SRUN_VARIABLES = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
MPIRUN_VARIABLES = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "module", "expected"),
    [
        ({"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}, None, (3, 4)),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, None, (1, 2)),
        (SRUN_VARIABLES, None, (0, 1)),
        (MPIRUN_VARIABLES, None, (0, 1)),
        (SRUN_VARIABLES, "mpi4py.MPI", (1, 2)),
        (MPIRUN_VARIABLES, "horovod.torch", (1, 2)),
    ],
)
def test_rank_from_environment(monkeypatch, variables, module, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if module:
        monkeypatch.setitem(sys.modules, module, ModuleType(module))

    assert get_rank_and_world_size() == expected
