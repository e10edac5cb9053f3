"""Decode the JSON format of Kineto, the tracing library behind torch.profiler."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from dldoctor.errors import InputError
from dldoctor.formatting import format_bytes
from dldoctor.records.run import Rows
from dldoctor.records.tables import Table

MAX_TRACE_BYTES = 4_000_000_000
_CHUNK_BYTES = 1 << 24
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_ARGUMENT_MAGNITUDE = 1e30
_EXPORT_HINT = "save one with the profiler's export_chrome_trace()"


class KinetoThread(Struct, frozen=True, gc=False):
    """A thread's identity. The ids are strings, because traces contain both integers and strings."""

    pid: str
    tid: str


class KinetoArgs(Struct, gc=False):
    correlation: Any = None
    device: Any = None
    stream: Any = None
    bytes: Any = None
    device_type: Any = field(default=None, name="Device Type")
    allocated_bytes: Any = field(default=None, name="Total Allocated")


_EMPTY_ARGS = KinetoArgs()


class KinetoEvent(Struct, gc=False):
    phase: str = field(default="", name="ph")
    category: str | None = field(default=None, name="cat")
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    start_us: float = field(default=math.nan, name="ts")
    duration_us: float = field(default=0, name="dur")
    optional_args: KinetoArgs | None = field(default=None, name="args")

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us

    @property
    def thread(self) -> KinetoThread:
        return KinetoThread(str(self.pid), str(self.tid))

    @property
    def args(self) -> KinetoArgs:
        return self.optional_args or _EMPTY_ARGS

    @property
    def correlation_id(self) -> float:
        """The id that links a CUDA API call to the GPU operation that it queued, or NaN."""
        return coerce_float(self.args.correlation)


class KinetoDevice(Struct):
    id: int = 0
    name: str | None = None
    total_memory: int | None = field(default=None, name="totalGlobalMem")


class KinetoDistributedInfo(Struct):
    rank: int = 0
    world_size: int = 1


class KinetoFile(Struct):
    events: list[KinetoEvent] = field(name="traceEvents")
    devices: list[KinetoDevice] = field(default_factory=list, name="deviceProperties")
    distributed: KinetoDistributedInfo = field(default_factory=KinetoDistributedInfo, name="distributedInfo")
    base_time_ns: int = field(default=0, name="baseTimeNanoseconds")
    host_name: str = ""


def decode_file(path: Path) -> KinetoFile:
    """Decode the trace in `path`: a JSON object or an array of events, optionally gzip-compressed."""
    try:
        document: KinetoFile | list[KinetoEvent] = msgspec.json.decode(
            _read_text(path), type=KinetoFile | list[KinetoEvent], strict=False
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a torch.profiler trace ({error}); {_EXPORT_HINT}") from error
    except (msgspec.DecodeError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError) as error:
        raise InputError(f"{path} is truncated, damaged or not a trace ({error}); {_EXPORT_HINT}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return KinetoFile(document) if isinstance(document, list) else document


def build_rows(table: Table, events: list[KinetoEvent], origin_us: float, **columns: Any) -> Rows:
    """Return one `table` row per event, sorted by its `timestamp` in seconds after `origin_us`.

    `columns` gives the values of the columns other than `timestamp` and `seconds`, in the order of `events`.
    """
    rows = np.zeros(len(events), table.dtype)
    rows["timestamp"] = [(event.start_us - origin_us) / 1e6 for event in events]
    rows["seconds"] = [event.duration_us / 1e6 for event in events]
    for name, values in columns.items():
        rows[name] = values
    return rows[np.argsort(rows["timestamp"], kind="stable")]


def coerce_float(value: object) -> float:
    """Return `value` as a float, or NaN if it is out of range or not a number. Some exporters write "N/A"."""
    if isinstance(value, int | float) and abs(value) < _MAX_ARGUMENT_MAGNITUDE:
        return float(value)
    return float("nan")  # A new object per call, so that two missing ids never match as dict keys.


def _read_text(path: Path) -> str:
    data = bytearray()
    with path.open("rb") as file:
        # Detect gzip by content, because browsers decompress a download without renaming it.
        is_compressed = file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC)
        stream = gzip.GzipFile(fileobj=file) if is_compressed else file
        while chunk := stream.read(_CHUNK_BYTES):
            data += chunk
            if max(len(data), path.stat().st_size) > MAX_TRACE_BYTES:
                raise InputError(f"{path} is larger than {format_bytes(MAX_TRACE_BYTES)}; profile fewer steps")
    return data.decode("utf-8-sig", errors="replace")
