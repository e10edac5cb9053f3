import dis
import types
import zlib

import cv2
import numpy as np
import pytest
import torch

from dldoctor.capture.sampling.bytecode_resolver import get_line_values, resolve_referenced_names
from dldoctor.capture.sampling.frames import FrameSnapshot


class Reader:
    @property
    def handle(self):
        raise AssertionError("the resolver ran a property")

    def __getattr__(self, name):
        raise AssertionError("the resolver ran __getattr__")


VARIABLES = {
    "cv2": cv2,
    "zlib": zlib,
    "array": np.zeros(2),
    "tensor": torch.zeros(2),
    "path": "/data/1.jpg",
    "reader": Reader(),
    "self": types.SimpleNamespace(decompress=zlib.decompress, root="/data"),
}


def create_snapshot(expression):
    """Return a frame that executes the outermost operation of `expression`."""
    code = compile(expression, "<test>", "eval")
    *_, instruction, _return = dis.get_instructions(code)
    return FrameSnapshot(code, instruction.offset, 1, "job", (VARIABLES, {}, {}))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("cv2.imread(path)", ["cv2.imread"]),
        ("zlib.decompress(array.tobytes())", ["zlib.decompress"]),
        ("self.decompress(path)", ["zlib.decompress"]),
        ("tensor.float()", ["torch.Tensor.float"]),
        ("cv2.imread(path).astype(float)", ["numpy.ndarray.astype"]),
        ("cv2.imread(path) / 255", ["numpy.ndarray"]),
        ("array * tensor", ["numpy.ndarray", "torch.Tensor"]),
        ("undefined()", []),
    ],
)
def test_callee_or_operands_resolved(expression, expected):
    assert resolve_referenced_names(create_snapshot(expression)) == expected


@pytest.mark.parametrize("attributes", ["handle.read", "missing.read"])
def test_resolution_runs_no_job_code(attributes):
    (name,) = resolve_referenced_names(create_snapshot(f"reader.{attributes}()"))

    assert name.endswith(f"Reader.{attributes}")


def test_line_values_include_attributes():
    values = get_line_values(create_snapshot("open(self.root + path)"))

    assert values == [VARIABLES["self"], "/data", "/data/1.jpg"]
