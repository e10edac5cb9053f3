import pytest

from dldoctor.diagnosis.log import JobParameters, diagnose_log
from dldoctor.sources.logs import FieldNames, read_log
from dldoctor.sources.logs.field_names import AUTO_DETECT


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes `content` to a file and reads it as a log."""

    def read_content(content: str | bytes, overrides: FieldNames = AUTO_DETECT):
        path = tmp_path / "train.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(path), overrides)

    return read_content


@pytest.fixture
def diagnose_content(read_content):
    """Return a function that diagnoses the log `content`."""

    def diagnose_content(content: str | bytes, overrides: FieldNames = AUTO_DETECT):
        return diagnose_log(read_content(content, overrides), JobParameters())

    return diagnose_content
