"""Record whether ranks hold replicas of one model or parts of it. Parts must share a batch; replicas must not."""

import sys
from time import perf_counter

import torch

from dldoctor.capture import torch_internals
from dldoctor.capture.guard import isolate_errors
from dldoctor.capture.metadata.checksums import compute_checksum
from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.step import StepProbe
from dldoctor.capture.record_buffer import RecordSink
from dldoctor.records.events import ModelInfo

_INSPECTION_STEP = 2


class ModelProbe:
    def __init__(self, sink: RecordSink, optimizer: OptimizerProbe) -> None:
        self._sink = sink
        self._optimizer = optimizer

    def inspect_once(self, probe: StepProbe) -> None:
        """Describe the model after the first steps of `probe`. This is a step listener that removes itself."""
        if probe.step_count < _INSPECTION_STEP:
            return
        probe.step_listeners = [listener for listener in probe.step_listeners if listener != self.inspect_once]
        if torch.distributed.is_available() and torch.distributed.is_initialized() and torch.is_grad_enabled():
            with isolate_errors("the check for unsharded data"):
                self._sink.write_event(_describe_model(self._optimizer.get_parameters()))


def _describe_model(parameters: list[torch.Tensor]) -> ModelInfo:
    wrappers = torch_internals.find_instances("torch.nn.parallel", "DistributedDataParallel")
    wrappers += torch_internals.find_instances("torch.distributed.fsdp", "FullyShardedDataParallel")
    replica_count = max((wrapper.process_group.size() for wrapper in wrappers), default=None)
    meshes = [parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh")]
    if meshes and _uses_fsdp2() and all(mesh.ndim == 1 for mesh in meshes):
        replica_count = meshes[0].size()
        meshes = []
    is_tensor_parallel = any(getattr(parameter, "tensor_model_parallel", False) for parameter in parameters)
    return ModelInfo(
        timestamp=perf_counter(),
        replica_count=replica_count,
        is_model_parallel=bool(meshes) or is_tensor_parallel,
        process_group_count=torch_internals.count_process_groups(),
        parameters_digest=compute_checksum(parameters) if parameters else None,
    )


def _uses_fsdp2() -> bool:
    module_class = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return bool(module_class and module_class.__subclasses__())
