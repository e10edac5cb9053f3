"""Attach state to the job's objects without storing anything on them."""

import functools
import weakref


class IdentityMap[Value]:
    """A weak mapping keyed by identity, because a loader or a dataset need not be hashable."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def set(self, key: object, value: Value) -> None:
        """Map `key` to `value` until `key` is freed. Raise TypeError if `key` has no weak reference support."""
        # The callback is native: Python would discard what a signal handler raises inside a Python callback.
        remove_entry = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = (weakref.ref(key, remove_entry), value)
