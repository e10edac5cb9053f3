"""Transform detection over frame descriptions."""

import pytest

from dldoctor.stacks.transforms import FrameDescription, find_transform

GETITEM = FrameDescription("__getitem__", is_user_code=True)
COMPOSE = FrameDescription("__call__", "Compose", "torchvision.transforms.transforms", is_container=True)
LIBRARY_FUNCTION = FrameDescription("_call_impl")
USER_FUNCTION = FrameDescription("shuffle_words", is_user_code=True)
USER_TRANSFORM = FrameDescription("forward", "Blur", "train")


@pytest.mark.parametrize(
    "module",
    [
        "timm.data.auto_augment",
        "pytorchvideo.transforms.transforms",
        "torchvision.transforms.v2._geometry",
        "torchaudio.transforms._transforms",
        "albumentations.augmentations.blur",
        "kornia.augmentation.base",
        "monai.transforms.spatial.array",
    ],
)
def test_library_transform(module):
    assert find_transform([GETITEM, FrameDescription("__call__", "Rotate", module)]) == ("Rotate", 1)


def test_library_transform_outermost():
    outer = FrameDescription("__call__", "RandAugment", "timm.data.auto_augment")
    inner = FrameDescription("__call__", "AugmentOp", "timm.data.auto_augment")
    assert find_transform([outer, inner]) == ("RandAugment", 0)


@pytest.mark.parametrize("module", ["timm.data.dataset", "monai.data.dataset"])
def test_library_dataset_ignored(module):
    assert find_transform([FrameDescription("__getitem__", "Dataset", module)]) is None


def test_user_class_without_container():
    assert find_transform([GETITEM, USER_TRANSFORM]) is None


def test_container_child_class():
    assert find_transform([COMPOSE, LIBRARY_FUNCTION, USER_TRANSFORM, USER_FUNCTION]) == ("Blur", 0)


def test_container_child_function():
    assert find_transform([GETITEM, COMPOSE, USER_FUNCTION]) == ("shuffle_words", 1)


def test_container_indirect_function():
    assert find_transform([COMPOSE, LIBRARY_FUNCTION, USER_FUNCTION]) is None


def test_container_nested():
    assert find_transform([COMPOSE, USER_TRANSFORM, COMPOSE, USER_FUNCTION]) == ("shuffle_words", 2)
