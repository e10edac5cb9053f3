import pytest

from dldoctor.records.stack import Frame, Stack
from dldoctor.stacks.loop_roles import LoopPosition, LoopRole, classify_loop_stack, locate_in_loop


def make_user_frame(function, line):
    return Frame("train", function, "/project/train.py", line)


def make_library_frame(module, function):
    return Frame(module, function, f"/venv/site-packages/{module}.py", 1)


MAIN = make_user_frame("<module>", 90)
LOOP = make_user_frame("train", 20)
MODEL_CALL = (MAIN, make_user_frame("train", 30))


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ((MAIN, LOOP, make_user_frame("get_batch", 70)), LoopPosition(1, precedes_model=True)),
        ((MAIN, make_user_frame("train", 40)), LoopPosition(1, precedes_model=False)),
        ((*MODEL_CALL, make_user_frame("normalize", 70)), LoopPosition(1, precedes_model=True)),
    ],
    ids=["earlier line", "later line", "argument of the model call"],
)
def test_locate_in_loop(frames, expected):
    assert locate_in_loop(Stack(frames=frames), MODEL_CALL) == expected


@pytest.mark.parametrize(
    ("name", "callees", "expected_role"),
    [
        ("torch.Tensor.float", [], LoopRole.INPUT),
        ("tokenizers.Tokenizer.encode_batch", [], LoopRole.INPUT),
        ("time.sleep", [make_user_frame("download", 5)], LoopRole.INPUT),
        ("torch.Tensor.to", [], LoopRole.COPY),
        ("torch.Tensor.item", [], LoopRole.DEVICE_WAIT),
        ("torch.cuda.synchronize", [], LoopRole.DEVICE_WAIT),
        ("posix.read", [make_library_frame("multiprocessing.connection", "_recv")], LoopRole.FEEDER_WAIT),
        ("time.sleep", [], LoopRole.OTHER),
        ("builtins.print", [], LoopRole.OTHER),
        ("torch.Tensor.mul_", [make_user_frame("update_ema", 5)], LoopRole.OTHER),
        ("torch._C.PyTorchFileWriter", [make_library_frame("torch.serialization", "save")], LoopRole.OTHER),
        ("torch.Tensor.detach_", [make_library_frame("torch.optim.optimizer", "zero_grad")], LoopRole.OTHER),
        ("builtins.getattr", [make_library_frame("lightning.pytorch.trainer.call", "_call_hook")], LoopRole.OTHER),
    ],
)
def test_role_before_model(name, callees, expected_role):
    stack = Stack(frames=(MAIN, LOOP, *callees), referenced_names=(name,))

    assert classify_loop_stack(stack, 1, is_input_expected=True, is_helper=False) == expected_role


@pytest.mark.parametrize(
    ("name", "callees", "expected_role"),
    [
        ("torch.Tensor.mul_", [], LoopRole.OTHER),
        ("torch.stack", [make_user_frame("get_batch", 5)], LoopRole.INPUT),
        ("cv2.imread", [], LoopRole.INPUT),
    ],
)
def test_role_after_model_needs_evidence(name, callees, expected_role):
    stack = Stack(frames=(MAIN, LOOP, *callees), referenced_names=(name,))

    assert classify_loop_stack(stack, 1, is_input_expected=False, is_helper=False) == expected_role
