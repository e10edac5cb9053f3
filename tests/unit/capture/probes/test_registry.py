from unittest.mock import Mock

import pytest
import torch

from dldoctor.capture.probes.optimizer import OptimizerProbe
from dldoctor.capture.probes.registry import ProbeRegistry
from dldoctor.capture.probes.step import StepProbe, end_next_call
from dldoctor.capture.record_buffer import RecordBuffer
from dldoctor.records.events import LoaderInfo


class Loader:
    def __init__(self, **fields):
        defaults = {"timestamp": 0, "loader_id": 0, "name": "Data", "num_workers": 0, "dataset_length": 10}
        self.describe = Mock(return_value=LoaderInfo(**defaults | fields))


@pytest.fixture
def registry():
    return ProbeRegistry(lambda info: StepProbe(info, RecordBuffer(), OptimizerProbe(), Mock()))


def get_probe(registry, loader):
    return registry.get_or_create_probe(loader, loader.describe)


def exhaust_loader(registry, loader):
    probe = get_probe(registry, loader)
    end_next_call(probe.begin_call(), None, StopIteration())
    return probe


def test_loader_described_once(registry):
    loader = Loader()

    assert get_probe(registry, loader) is get_probe(registry, loader) is registry.find_probe(loader)
    loader.describe.assert_called_once()


def test_rebuilt_loader_shares_probe(registry):
    probe = get_probe(registry, Loader())

    assert get_probe(registry, Loader(dataset_length=7)) is probe
    assert get_probe(registry, Loader(batch_size=2)) is not probe


@pytest.mark.parametrize(
    ("dataset_length", "is_training", "expected"), [(10, False, True), (7, True, True), (7, False, False)]
)
def test_next_shard_shares_probe(registry, dataset_length, is_training, expected):
    first = Loader()
    probe = exhaust_loader(registry, first)
    probe.is_training = is_training

    assert (get_probe(registry, Loader(dataset_length=dataset_length)) is probe) == expected


def test_rebuilt_training_and_validation_loaders_stay_separate(registry):
    loader_ids = []
    for _ in range(3):
        loader_ids.append(exhaust_loader(registry, Loader()).info.loader_id)
        with torch.no_grad():
            loader_ids.append(exhaust_loader(registry, Loader(dataset_length=3)).info.loader_id)

    assert loader_ids == [0, 1] * 3


def test_concurrent_loaders_separate_up_to_limit(registry):
    loaders = [Loader() for _ in range(6)]

    assert [get_probe(registry, loader).info.loader_id for loader in loaders] == [0, 1, 2, 3, 3, 3]


def test_many_configurations_share_by_worker_settings(registry):
    loaders = [Loader(batch_size=batch_size) for batch_size in range(200)]
    for loader in loaders:
        get_probe(registry, loader)

    assert len(registry.probes) == 32
    assert get_probe(registry, Loader(num_workers=2)).info.loader_id == 32


def test_probe_count_bounded(registry, warning_topics):
    probes = [get_probe(registry, Loader(num_workers=num_workers)) for num_workers in range(258)]

    assert probes[256:] == [None, None]
    assert len(registry.probes) == 256
    assert warning_topics == {"loaders"}
