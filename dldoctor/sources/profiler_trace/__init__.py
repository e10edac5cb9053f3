"""Read the Chrome traces that torch.profiler exports, from torch 1.8 onwards."""

from dldoctor.sources.profiler_trace.reader import find_trace_files, read_trace

__all__ = ["find_trace_files", "read_trace"]
