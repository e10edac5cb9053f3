"""Jobs that move batches or use a simulated GPU. The latter need the repository root on PYTHONPATH."""

import json
import os

import torch
from common import SlowDataset, run_scenario
from torch.utils.data import DataLoader

import dldoctor
from dldoctor.capture.torch_internals import is_profiler_enabled


def move_batches():
    loader = dldoctor.wrap(DataLoader(SlowDataset(12, 0), num_workers=1), device="meta")
    devices = [batch.device.type for batch in loader]
    devices += [batch["x"].device.type for batch in dldoctor.wrap([{"x": torch.ones(2)}] * 2, device="meta")]
    return {"devices": devices, "is_cuda_initialized": torch.cuda.is_initialized()}


def train_compiled():
    from torch._dynamo.testing import CompileCounter

    from tests.helpers.simulated_device import install_simulated_cuda

    gpu = install_simulated_cuda()
    counter = CompileCounter()

    @torch.compile(backend=counter, fullgraph=True)
    def run_full_graph(batch):
        with dldoctor.stage("transfer"):
            return batch.to("cpu").sin()

    @torch.compile(backend=counter)
    @dldoctor.stage("transfer")
    def run_with_graph_break(batch):
        batch = batch + 1
        torch._dynamo.graph_break()
        return batch * 2

    weight = torch.ones(2, requires_grad=True)
    try:
        for batch in DataLoader(SlowDataset(100, 0), num_workers=1):
            gpu.copy_to_device(0.02)
            gpu.launch_kernel(0.02)
            (run_with_graph_break(run_full_graph(batch)) * weight).sum().backward()
    finally:  # The step limit ends the loop with an exception.
        counts = {"frame_count": counter.frame_count, "window_count": gpu.window_count}
        print(json.dumps({**counts, "violations": gpu.violations}))


def copy_around_compiled_code():
    """Copy a batch before a compiled model, and between two graphs of a compiled function."""
    from torch._dynamo.testing import CompileCounter

    from tests.helpers.simulated_device import install_simulated_cuda

    gpu = install_simulated_cuda()
    counter = CompileCounter()
    model = torch.compile(torch.nn.Linear(2, 2), backend=counter, fullgraph=True)

    @torch.compiler.disable(recursive=False)
    def move_uncompiled(batch):
        return batch.to("meta")

    @torch.compile(backend=counter)
    def run_with_graph_break(batch):
        move_uncompiled(batch + 1)
        return (batch * 2).to("meta")

    for batch in DataLoader(SlowDataset(40, 0)):
        batch.to("meta")
        run_with_graph_break(batch)
        model(batch.float()).sum().backward()
    return {"frame_count": counter.frame_count, "violations": gpu.violations}


def copy_through_frameworks():
    """Move each batch with Accelerate's function and with Lightning's."""
    from accelerate.utils import send_to_device
    from lightning.fabric.utilities import move_data_to_device

    from tests.helpers.simulated_device import SimulatedModel, install_simulated_cuda

    gpu = install_simulated_cuda()
    batch = {"images": [gpu.create_tensor(0.005)]}
    model = SimulatedModel(gpu, 0.005)
    for _ in DataLoader(SlowDataset(30, 0)):
        send_to_device(batch, "cuda")
        move_data_to_device(batch, torch.device("cuda"))
        model().backward()
    return gpu.violations


def fork_while_tracing():
    """Start a second loader inside the profiler window. Return the profiler's state before that and at the fork."""
    from tests.helpers.simulated_device import install_simulated_cuda

    install_simulated_cuda()
    states = {}
    os.register_at_fork(before=lambda: states.update(at_fork=is_profiler_enabled()))
    for _ in dldoctor.wrap(DataLoader(SlowDataset(40, 0.005))):
        if is_profiler_enabled():
            states["before_iter"] = True
            list(DataLoader(SlowDataset(2, 0), num_workers=1))
            break
    return states


if __name__ == "__main__":
    run_scenario(globals())
