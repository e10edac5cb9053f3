"""Parsers for the logs that training frameworks write. `read_log` is the entry point."""

from dldoctor.sources.logs.field_names import FieldNames
from dldoctor.sources.logs.reader import STDIN_PATH, find_log_files, read_log

__all__ = ["STDIN_PATH", "FieldNames", "find_log_files", "read_log"]
