"""The layout of a run directory. docs/formats.md describes the format."""

import json
import os
from pathlib import Path

FORMAT_NAME = "dldoctor-run"
FORMAT_VERSION = 2
MARKER_FILE = "run.json"
EVENTS_FILE = "events.jsonl"


def get_runs_directory() -> Path:
    """Return the absolute parent directory of new runs: $DLDOCTOR_DIR, or ./dldoctor-runs."""
    return Path(os.environ.get("DLDOCTOR_DIR") or "dldoctor-runs").expanduser().absolute()


def create_run_directory(directory: Path) -> None:
    """Create `directory` and its marker file. Several ranks can call this concurrently."""
    directory.mkdir(parents=True, exist_ok=True)
    marker_path = directory / MARKER_FILE
    if not marker_path.exists():
        temporary_path = directory / f".{os.urandom(4).hex()}"
        temporary_path.write_text(json.dumps({"format": FORMAT_NAME, "version": FORMAT_VERSION}) + "\n")
        temporary_path.replace(marker_path)


def get_file_name(base_name: str, loader_id: int | None = None, worker_id: int | None = None) -> str:
    """Return a file name such as "loader0.worker3.batches". `base_name` is EVENTS_FILE or a table's name."""
    parts = []
    if loader_id is not None:
        parts.append(f"loader{loader_id}")
    if worker_id is not None:
        parts.append(f"worker{worker_id}")
    parts.append(base_name)
    return ".".join(parts)


def parse_file_name(file_name: str) -> tuple[str, int | None]:
    """Return the base name and the loader id that get_file_name() combined into `file_name`."""
    base_name = EVENTS_FILE if file_name.endswith(EVENTS_FILE) else file_name.rpartition(".")[2]
    if not file_name.startswith("loader"):
        return base_name, None
    return base_name, int(file_name.partition(".")[0].removeprefix("loader"))
