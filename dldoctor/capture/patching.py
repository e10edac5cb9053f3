"""Replace a library's function or method, even on an extension type that rejects `setattr`."""

import ctypes
import gc
from typing import Any

_IMMUTABLE_TYPE_FLAG = 1 << 8
_HEAP_TYPE_FLAG = 1 << 9


class Patch:
    """A replacement for the attribute `name` of `owner`, initially disabled."""

    def __init__(self, owner: Any, name: str, replacement: object) -> None:
        self._owner = owner
        self._name = name
        self._original = getattr(owner, name)
        self._replacement = replacement
        self._is_enabled = False

    def set_enabled(self, is_enabled: bool) -> None:
        """Install or remove the replacement. Do nothing if other code has replaced the attribute since."""
        if is_enabled == self._is_enabled:
            return
        expected = self._replacement if self._is_enabled else self._original
        if getattr(self._owner, self._name) is expected:
            _set_attribute(self._owner, self._name, self._replacement if is_enabled else self._original)
            self._is_enabled = is_enabled


def is_static_type(cls: type) -> bool:
    """Return whether `cls` is a static type. Cython calls the methods of such a type directly, bypassing a patch."""
    return not cls.__flags__ & _HEAP_TYPE_FLAG


def _set_attribute(owner: Any, name: str, function: object) -> None:
    # A special method is also stored in a C slot, which only setattr updates.
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE_FLAG and not name.startswith("__"):
        (namespace,) = gc.get_referents(vars(owner))
        namespace[name] = function
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))  # Invalidate the interpreter's attribute cache.
    else:
        setattr(owner, name, function)
