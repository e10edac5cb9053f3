"""Read the results of tests/jobs/concurrent_scenarios.py."""

from subprocess import CompletedProcess

from dldoctor.records.reader import read_run
from tests.helpers.processes import find_warnings, parse_stdout_json


class ScenarioResults:
    """Runs `scenarios` of `script` concurrently. A failed scenario fails only the tests that read it."""

    def __init__(self, fork_server, directory, script, scenarios):
        self._directory = directory
        self._scenarios = list(scenarios)
        fork_server.run_job(directory, script, *self._scenarios)

    def get_directory(self, scenario):
        """Return the working directory of `scenario`, after asserting that it exited with code 0."""
        directory = self._directory / str(self._scenarios.index(scenario))
        assert (directory / "exit_code").read_text() == "0", (directory / "stderr").read_text()
        return directory

    def read_return_value(self, scenario):
        return parse_stdout_json(self._read_output(scenario))

    def read_warnings(self, scenario):
        """Return the warnings of `scenario` except the data-bound warning, which depends on the machine's load."""
        return [warning for warning in find_warnings(self._read_output(scenario)) if "data-bound" not in warning]

    def read_records(self, scenario):
        """Return the ProcessRecords of `scenario`."""
        (process,) = read_run([self.get_directory(scenario) / "runs"]).processes
        return process

    def _read_output(self, scenario):
        directory = self.get_directory(scenario)
        return CompletedProcess(scenario, 0, (directory / "stdout").read_text(), (directory / "stderr").read_text())
