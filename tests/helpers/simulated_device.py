"""A fake torch.cuda whose streams queue work as a GPU's do, and a training loop that is recorded on it.

Calls that would harm a real job are listed in `violations`, because dldoctor suppresses its probes' exceptions.
"""

import contextlib
import functools
import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.profiler import ProfilerActivity

from dldoctor import report
from dldoctor.analysis.gpu_summary import summarize_gpu_usage
from dldoctor.analysis.ranks import align_ranks
from dldoctor.capture import session, torch_internals
from dldoctor.capture.gpu import (
    copy_probe,
    cuda,
    event_timer,
    idle_probe,
    interval_timer,
    profiler_plan,
    profiler_window,
    transfer_probe,
)
from dldoctor.capture.guard import warning_log
from dldoctor.capture.probes import loop_stack, phases, registry, step
from dldoctor.capture.sampling.frames import get_frame_offsets
from dldoctor.records.events import LoaderInfo
from dldoctor.records.reader import read_run

JOB_DEVICE_INDEX = 3
TIMED_MODULES = (
    session,
    registry,
    step,
    phases,
    loop_stack,
    event_timer,
    idle_probe,
    copy_probe,
    transfer_probe,
    profiler_plan,
    profiler_window,
)
CAPTURE_QUERY = "is_current_stream_capturing"


class FakeClock:
    """Advances only in `sleep`, so that every figure is exact."""

    def __init__(self):
        self.now = 1000.0
        self.on_sleep = None

    def perf_counter(self):
        return self.now

    def time(self):
        return self.now + 1.7e9

    def sleep(self, seconds):
        self.now += seconds
        if self.on_sleep and seconds:
            self.on_sleep(seconds)


class Stream:
    def __init__(self):
        self.end_time = 0.0


class Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self.timestamp = None

    def record(self, stream):
        self._gpu.record_call("record", selects_device=True)
        self.timestamp = max(self._gpu.get_time(), stream.end_time)

    def wait(self, stream=None):
        stream = stream or self._gpu.stream
        stream.end_time = max(stream.end_time, self.timestamp)

    def query(self):
        self._gpu.record_call("query")
        return self.timestamp <= self._gpu.get_time()

    def elapsed_time(self, end):
        self._gpu.record_call("elapsed_time", selects_device=True)
        if max(self.timestamp, end.timestamp) > self._gpu.get_time():
            self._gpu.violations.append("elapsed_time of an incomplete event")
        return (end.timestamp - self.timestamp) * 1e3


class SimulatedTensor(torch.Tensor):
    """A tensor whose copies to "cuda" are queued on `gpu`. A tensor on that device is a meta tensor."""

    gpu = None
    copy_s = 0.0
    pinned = False

    @classmethod
    def __torch_function__(cls, function, classes, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.copy_:
            source, result = args[1], args[0]
        elif function is torch.Tensor.cuda or (function is torch.Tensor.to and str(args[1]).startswith("cuda")):
            source, result = args[0], torch.empty(args[0].shape, device="meta")
        else:
            return super().__torch_function__(function, classes, args, kwargs)
        is_non_blocking = kwargs.get("non_blocking") or args[-1] is True
        source.gpu.copy_to_device(source.copy_s, source.nbytes, source.pinned, not (is_non_blocking and source.pinned))
        return result


class SimulatedModel(torch.nn.Module):
    """Launches a kernel of `kernel_s` seconds, after copying each of `offloaded_weights`."""

    def __init__(self, gpu, kernel_s, offloaded_weights=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.launch_kernel = functools.partial(gpu.launch_kernel, kernel_s)
        self.offloaded_weights = offloaded_weights

    def forward(self, batch=None):
        for weight in self.offloaded_weights:
            weight.to("cuda")
        self.launch_kernel()
        return self.weight.sum()


class SimulatedCuda:
    """Four devices, of which the job uses the last while the first is current. It has no synchronize()."""

    def __init__(self, clock):
        self.clock = clock
        self.get_time = clock.perf_counter
        self.CUDAGraph = type("CUDAGraph", (), {"capture_begin": lambda self: None})
        self.is_started = True
        self.is_capturing = False
        self.peak_memory = 2 * 10**9
        self.reserved_memory = 0
        self.call_cost_s = 0.0
        self.stream = self.main_stream = Stream()
        self.event_count = 0
        self.call_count = 0
        self.window_count = 0
        self.violations = []
        self._current_index = 0
        self._operations = []

    def record_call(self, name, selects_device=False):
        self.call_count += 1
        if self.call_cost_s:
            self.clock.sleep(self.call_cost_s)
        if self.is_capturing and name != CAPTURE_QUERY:
            self.violations.append(f"{name} during graph capture")
        self._check_context(JOB_DEVICE_INDEX if selects_device else self._current_index)

    def _check_context(self, index):
        if not self.is_started or index != JOB_DEVICE_INDEX:
            self.violations.append(f"created a context on device {index}")

    # The torch.cuda interface.

    def is_initialized(self):
        return self.is_started

    def device_count(self):
        return JOB_DEVICE_INDEX + 1

    def get_device_properties(self, index):
        self._check_context(index)
        return SimpleNamespace(name="Simulated GPU", total_memory=16 * 10**9)

    def memory_stats_as_nested_dict(self, index):
        self._check_context(index)
        return {
            "allocated_bytes": {"all": {"peak": self.peak_memory}},
            "reserved_bytes": {"all": {"peak": self.reserved_memory}},
        }

    def default_stream(self, index):
        self._check_context(index)
        return self.main_stream

    def current_stream(self, index):
        self._check_context(index)
        return self.stream

    def is_current_stream_capturing(self):
        self.record_call(CAPTURE_QUERY)
        return self.is_capturing

    def Event(self, enable_timing):
        self.event_count += 1
        return Event(self)

    @contextlib.contextmanager
    def device(self, index):
        self._check_context(index)
        previous_index = self._current_index
        self._current_index = index
        yield
        self._current_index = previous_index

    # The job's operations.

    @contextlib.contextmanager
    def use_stream(self, stream):
        previous_stream = self.stream
        self.stream = stream
        yield
        self.stream = previous_stream

    def create_tensor(self, copy_s, pinned=False, shape=(8, 3, 64, 64)):
        """Return a float32 host tensor whose copy to the device takes `copy_s` seconds."""
        tensor = torch.zeros(1).expand(shape).as_subclass(SimulatedTensor)
        vars(tensor).update(gpu=self, copy_s=copy_s, pinned=pinned)
        return tensor

    def is_pinned(self, tensor):
        self.record_call("is_pinned", selects_device=True)
        return getattr(tensor, "pinned", False)

    def reset_peak_memory_stats(self):
        self.peak_memory = self.reserved_memory = 1

    def wait_for_side_stream(self, stream):
        """Make the current stream wait for `stream`, as Stream.wait_stream does."""
        event = Event(self)
        event.record(stream)
        event.wait(self.stream)

    def launch_kernel(self, seconds, name="gemm"):
        self._enqueue(seconds, name, "kernel", "cudaLaunchKernel")

    def copy_to_device(self, seconds, byte_count=10**8, pinned=False, blocking=True):
        name = f"Memcpy HtoD ({'Pinned' if pinned else 'Pageable'} -> Device)"
        self._enqueue(seconds, name, "gpu_memcpy", "cudaMemcpyAsync", bytes=byte_count)
        if blocking:
            self.wait_for_stream()

    def wait_for_stream(self):
        self._operations.append(("cuda_runtime", "cudaStreamSynchronize", self.get_time(), 0, {}))
        self.clock.sleep(max(self.stream.end_time - self.get_time(), 0))

    def _enqueue(self, seconds, name, category, api_name, **args):
        start_time = max(self.get_time(), self.stream.end_time)
        self.stream.end_time = start_time + seconds
        args["correlation"] = len(self._operations)
        self._operations.append(("cuda_runtime", api_name, self.get_time(), 0, args))
        self._operations.append((category, name, start_time, seconds, args))

    # CUPTI.

    def start_tracing(self):
        self.record_call("start_profiler")
        self.window_count += 1
        self._operations.clear()

    def get_trace_events(self):
        """Return the operations that were launched since `start_tracing` and have completed."""
        epoch_offset_s = self.clock.time() - self.get_time()
        events = []
        for category, name, start_time, seconds, args in self._operations:
            if start_time + seconds <= self.get_time():
                timing = {"ts": (start_time + epoch_offset_s) * 1e6, "dur": seconds * 1e6}
                events.append({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "args": args, **timing})
        return events


def install_simulated_cuda(clock=time, patch=setattr):
    """Install and return a SimulatedCuda. torch's profiler runs on the CPU, and saves the simulated trace."""
    gpu = SimulatedCuda(clock)
    start_real_profiler = torch_internals.start_profiler
    stop_real_profiler = torch_internals.stop_profiler

    def start_profiler(activity):
        gpu.start_tracing()
        start_real_profiler(activity)

    def stop_profiler():
        save_real_trace = stop_real_profiler()
        events = gpu.get_trace_events()

        def save_trace(path):
            save_real_trace(path)
            if events:
                Path(path).write_text(json.dumps({"traceEvents": events}))

        return save_trace

    for module in (cuda, step, interval_timer, transfer_probe, profiler_plan):
        patch(module, "cuda", gpu)
    patch(cuda, "is_pinned", gpu.is_pinned)
    patch(cuda, "get_peak_reset_functions", lambda: [SimulatedCuda.reset_peak_memory_stats])
    patch(cuda, "get_event_wait_function", lambda: Event.wait)
    patch(cuda.CudaDevice, "holds_tensor", lambda _device, tensor: tensor.is_meta)
    patch(profiler_window, "ACTIVITY", ProfilerActivity.CPU)
    patch(torch_internals, "has_cuda_context", lambda index: index == JOB_DEVICE_INDEX)
    patch(torch_internals, "start_profiler", start_profiler)
    patch(torch_internals, "stop_profiler", stop_profiler)
    return gpu


class SimulatedJob:
    """Calls the probes of an unstarted Session as the loader hooks would, on a FakeClock."""

    def __init__(self, run_directory, monkeypatch):
        self.run_directory = run_directory
        self.clock = FakeClock()
        self.gpu = install_simulated_cuda(self.clock, monkeypatch.setattr)
        for module in TIMED_MODULES:
            monkeypatch.setattr(module, "perf_counter", self.clock.perf_counter)
        monkeypatch.setattr(profiler_window, "time", self.clock)
        monkeypatch.setattr(warning_log, "topics", set())
        self.session = session.Session(run_directory, session.process_state)
        monkeypatch.setattr(session.process_state, "session", self.session)
        monkeypatch.setattr(self.session.sampler, "_can_start", False)
        self.session.training_loop.phases._random.seed(0)
        self.clock.on_sleep = self._sample_stack
        self._loaders = {}
        self._weight = torch.ones(1, requires_grad=True)

    def get_probe(self, name="Clips", **fields):
        """Return the probe of the loader `name`. `fields` are those of LoaderInfo."""
        loader = self._loaders.setdefault(name, type(name, (), {})())
        info = LoaderInfo(timestamp=0, loader_id=0, name=name, **fields)
        return self.session.registry.get_or_create_probe(loader, lambda: info)

    def iterate_steps(self, step_count, wait_s=0.0, load_batch=None, **fields):
        """Yield the step indices of one epoch. Each next() takes `wait_s` and calls `load_batch(step_index)`."""
        probe = self.get_probe(**fields)
        step.end_iter_call(probe.begin_call(is_next=False), None, None)
        for step_index in range(step_count):
            call = probe.begin_call()
            self.clock.sleep(wait_s)
            if load_batch:
                load_batch(step_index)
            step.end_next_call(call, None, None)
            self.build_graph()
            yield step_index
        step.end_next_call(probe.begin_call(), None, StopIteration())

    def run_model(self, model, batch=None):
        """Run the forward pass, the backward pass and the optimizer step of one training step."""
        model(batch).backward()
        self.session.training_loop.end_optimizer_step(model)

    def build_graph(self, node_count=1):
        for _ in range(node_count):
            self._weight.sum()

    def diagnose(self):
        self._flush_records()
        return report(self.run_directory).diagnosis

    def summarize_gpu(self):
        self._flush_records()
        return summarize_gpu_usage(align_ranks(read_run([self.run_directory])))

    def close(self):
        self.session.gpu_tracer.interrupt()
        self.session.copy_probe.monitor.uninstall()
        self.session.training_loop.phases.cancel_step()
        self.session.close()

    def _sample_stack(self, seconds):
        """Take the one stack sample that represents a sleep of `seconds`, in place of the sampler thread."""
        thread = self.session.sampler.get_current_thread()
        stack = [entry for entry in get_frame_offsets(sys._getframe()) if entry[0].f_code.co_filename != __file__]
        if thread.target and (write_sample := thread.target.inspect_stack(thread, stack, {})):
            write_sample(seconds, 0)

    def _flush_records(self):
        assert self.session.flush()
        assert self.gpu.violations == []
