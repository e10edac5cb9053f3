"""Jobs with known copy, kernel and wait times. They need a CUDA device."""

import statistics
import time

import torch
from common import SlowDataset, run_scenario
from torch.utils.data import DataLoader, Dataset

import dldoctor

CALIBRATION_CYCLES = 10**8


class RepeatedBatch(Dataset):
    """Returns the whole `batch` after `delay_s` seconds, so that loading takes no other time."""

    def __init__(self, batch, delay_s, length):
        self.batch = batch
        self.delay_s = delay_s
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.batch


class Workload:
    """Queues kernels of a known duration on the current device."""

    def __init__(self):
        self._weight = torch.ones(2, device="cuda", requires_grad=True)
        fastest_ms = min(measure_gpu_ms(lambda: torch.cuda._sleep(CALIBRATION_CYCLES)) for _ in range(8))
        self._cycles_per_ms = CALIBRATION_CYCLES / fastest_ms
        self.run_backward()
        torch.cuda.synchronize()

    def launch_kernel(self, duration_ms):
        torch.cuda._sleep(int(duration_ms * self._cycles_per_ms))

    def run_backward(self):
        self._weight.sum().backward()


class TimedModel(torch.nn.Module):
    """Runs for `duration_ms` on the GPU, after copying each of `offloaded_weights`."""

    def __init__(self, workload, duration_ms, offloaded_weights=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
        self._workload = workload
        self._duration_ms = duration_ms
        self._offloaded_weights = offloaded_weights

    def forward(self, batch):
        for weight in self._offloaded_weights:
            weight.cuda()
        self._workload.launch_kernel(self._duration_ms)
        return (self.weight * batch).sum()


def create_loader(batch=None, delay_s=0, length=60):
    return DataLoader(RepeatedBatch(torch.ones(2) if batch is None else batch, delay_s, length), batch_size=None)


def measure_gpu_ms(function):
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def preprocess_on_host(batch, duration_ms):
    deadline = time.perf_counter() + duration_ms / 1e3
    while time.perf_counter() < deadline:
        batch = batch.flip(0)
    return batch


def augment_on_device(workload, batch, duration_ms):
    preprocess_on_host(torch.ones(2), 2)  # Launching real kernels also takes host time.
    workload.launch_kernel(duration_ms)
    return batch


def train_with_phases(case):
    """Train a 50 ms model for 120 steps, with the input work that `case` names."""
    workload = Workload()
    model = TimedModel(workload, 50, [torch.ones(2**25)] if case == "offload" else ())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    source = torch.ones(2, pin_memory=case == "healthy")
    host_ms = {"hidden_preprocessing": 30, "host_preprocessing": 100, "no_loader": 100}.get(case, 0)
    for batch in [source] * 120 if case == "no_loader" else create_loader(source, length=120):
        batch = preprocess_on_host(batch, host_ms)
        batch = batch.to("cuda", non_blocking=case == "healthy")
        if case == "device_preprocessing":
            batch = augment_on_device(workload, batch, 50)
        model(batch).backward()
        optimizer.step()
        if case == "healthy":
            optimizer.zero_grad()
            torch.cuda.synchronize()


def replay_graph():
    """Wait 100 ms for each batch of a captured 50 ms model. Return the number of replays that ran."""
    model = TimedModel(Workload(), 50)
    static_batch = torch.ones(2, device="cuda")
    replay_count = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    for step, batch in enumerate(create_loader(torch.ones(2).pin_memory(), 0.1)):
        static_batch.copy_(batch)
        if step < 3:
            model(static_batch).backward()
        elif step == 3:
            with torch.cuda.graph(graph), torch.no_grad():
                static_batch.copy_(batch, non_blocking=True)
                model(static_batch)
                replay_count += 1
        else:
            graph.replay()
    return replay_count.item()


def reset_peak_memory():
    workload = Workload()
    for step, _ in enumerate(create_loader()):
        if step == 30:
            torch.empty(2**30, dtype=torch.uint8, device="cuda")
        workload.run_backward()
        torch.cuda.reset_peak_memory_stats()


def copy_large_batches(memory):
    """Copy 256 MiB per step from "pinned" or "pageable" `memory`. Return the median milliseconds of such a copy."""
    workload = Workload()
    source = torch.ones(64, 1024, 1024, pin_memory=memory == "pinned")
    for batch in create_loader(source):
        batch.cuda()
        workload.launch_kernel(20)
        workload.run_backward()
    torch.cuda.synchronize()
    return statistics.median(measure_gpu_ms(source.cuda) for _ in range(9))


def wait_behind_kernels(wait_s):
    workload = Workload()
    for batch in create_loader(delay_s=float(wait_s)):
        batch.cuda()
        workload.run_backward()
        workload.launch_kernel(50)


def copy_after_long_kernel():
    workload = Workload()
    for batch in create_loader():
        workload.launch_kernel(50)
        with dldoctor.stage("transfer"):
            batch.cuda()
        workload.run_backward()


def copy_on_side_stream():
    workload = Workload()
    side_stream = torch.cuda.Stream()
    for batch in create_loader(torch.ones(32, 1024, 1024, pin_memory=True)):
        torch.cuda.current_stream().wait_stream(side_stream)
        workload.launch_kernel(50)
        with torch.cuda.stream(side_stream):
            batch.cuda(non_blocking=True)
        workload.run_backward()
        torch.cuda.synchronize()


def iterate_during_long_kernel():
    """Return whether a 10 s kernel completed during an epoch, which means that a call synchronized."""
    workload = Workload()
    loader = dldoctor.wrap(create_loader(torch.ones(2).pin_memory(), length=30), device="cuda")
    # Fill the allocators' caches, because a new allocation can synchronize.
    torch.ones(2).pin_memory().to("cuda", non_blocking=True).clone()
    pinned_tensors = [torch.ones(2).pin_memory() for _ in range(64)]
    del pinned_tensors
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    workload.launch_kernel(10_000)
    kernel_end = torch.cuda.Event()
    kernel_end.record()
    assert all(batch.is_cuda for batch in loader)
    return kernel_end.query()


def profile_and_capture(profile_step, capture_step):
    workload = Workload()
    iterator = iter(create_loader())
    counter = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    for step in range(30):
        next(iterator)
        workload.launch_kernel(5)
        workload.run_backward()
        if step == int(profile_step):
            with torch.profiler.profile() as profiler:
                counter.cos()
        if step == int(capture_step):
            with torch.cuda.graph(graph):
                next(iterator)
                counter += 1
    graph.replay()
    has_cuda_events = any(event.device_type.name == "CUDA" for event in profiler.events())
    return {"replay_count": counter.item(), "has_cuda_events": has_cuda_events}


def train_on_second_device():
    """Return whether device 0 has a context before and after the loop."""
    weight = torch.ones(2, device="cuda:1", requires_grad=True)
    had_context = torch._C._cuda_hasPrimaryContext(0)
    for batch in DataLoader(SlowDataset(40), batch_size=None):
        (batch.to("cuda:1") * weight).sum().item()
    return [had_context, torch._C._cuda_hasPrimaryContext(0)]


def measure_launch_bound_slowdown():
    """Alternate plain and wrapped epochs in one process, because two processes differ by more than the overhead."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(40))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    plain_loader = [torch.ones(8)] * 50
    wrapped_loader = dldoctor.wrap(list(plain_loader))

    def measure_epoch_s(loader):
        start_time = time.perf_counter()
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
        return time.perf_counter() - start_time

    return statistics.median(measure_epoch_s(wrapped_loader) / measure_epoch_s(plain_loader) for _ in range(60))


if __name__ == "__main__":
    run_scenario(globals())
