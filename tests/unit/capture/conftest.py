import pytest

from dldoctor.capture.guard import warning_log


@pytest.fixture(autouse=True)
def warning_topics(monkeypatch):
    """Return the topics that the test logs warnings for, independently of earlier tests."""
    monkeypatch.setattr(warning_log, "topics", set())
    return warning_log.topics
