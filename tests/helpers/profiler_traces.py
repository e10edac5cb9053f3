"""Build torch.profiler traces with known figures."""

import json

BASE_TIME_US = 1.6e15
LOADER_ANNOTATION = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def make_event(category, name, start_ms, duration_ms, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": tid,
        "ts": BASE_TIME_US + start_ms * 1e3,
        "dur": duration_ms * 1e3,
        "args": args,
    }


def make_steps(step_numbers=range(5, 9), wait_ms=40, loader_annotation=LOADER_ANNOTATION):
    """Return the events of 100 ms steps.

    The previous step's all-reduce overlaps the first 10 ms of the wait. A blocking 10 ms copy of 50 MB starts at 40 ms,
    followed by 45 ms of kernels.
    """
    events = []
    for number in step_numbers:
        start_ms = number * 100
        copy_id = number * 100
        copy_name = "Memcpy HtoD (Pageable -> Device)"
        events += [
            make_event("user_annotation", f"ProfilerStep#{number}", start_ms, 100),
            make_event("gpu_user_annotation", f"ProfilerStep#{number}", start_ms + 50, 60, tid=7),
            make_event("user_annotation", loader_annotation, start_ms, wait_ms),
            make_event("kernel", "ncclKernel_AllReduce", start_ms, 10, device=2),
            make_event("cuda_runtime", "cudaMemcpyAsync", start_ms + 40, 10, correlation=copy_id),
            make_event("cuda_runtime", "cudaStreamSynchronize", start_ms + 50, 0, correlation=copy_id + 1),
            make_event("gpu_memcpy", copy_name, start_ms + 40, 10, correlation=copy_id, bytes=5e7, device=2),
            make_event("kernel", "gemm", start_ms + 50, 45, device=2),
            make_event("kernel", "overlapping", start_ms + 60, 10, device=2),
        ]
    return events


def encode_trace(events, **header):
    """Return the UTF-8 JSON of a trace with four GPUs, `events` and the top-level keys in `header`."""
    devices = [{"id": index, "name": f"GPU {index}", "totalGlobalMem": 16 * 10**9} for index in range(4)]
    return json.dumps({"deviceProperties": devices, "traceEvents": events, **header}).encode()


def save_trace(path, events, **header):
    path.write_bytes(encode_trace(events, **header))
    return path
