"""Mark every test outside tests/unit as slow, and define the fixtures that several directories use."""

from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers.fork_server import ForkServer

UNIT_TEST_DIRECTORY = Path(__file__).parent / "unit"


@pytest.hookimpl(tryfirst=True)  # The marker must be set before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.path.is_relative_to(UNIT_TEST_DIRECTORY):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    """Return a ForkServer, for jobs that need neither `dldoctor run` nor a fresh interpreter."""
    with closing(ForkServer(tmp_path_factory.mktemp("fork-server"))) as server:
        yield server
