import weakref

import pytest

from dldoctor.capture.identity_map import IdentityMap


class Unhashable:
    __hash__ = None

    def __eq__(self, other):
        return True


def test_keys_compared_by_identity_and_unmodified():
    mapping = IdentityMap()
    key = Unhashable()

    mapping.set(key, "first")
    mapping.set(key, "second")

    assert mapping.get(key) == "second"
    assert mapping.get(Unhashable()) is None
    assert vars(key) == {}


def test_value_freed_with_key():
    mapping = IdentityMap()
    key = Unhashable()
    mapping.set(key, Unhashable())
    value_reference = weakref.ref(mapping.get(key))

    del key

    assert value_reference() is None


def test_key_without_weak_reference_support_rejected():
    with pytest.raises(TypeError):
        IdentityMap().set([], "value")
