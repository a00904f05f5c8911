"""Lets `patches.wrapped` reach a method of a type that is written in C, which Python refuses to set attributes on."""

import ctypes
import gc
from typing import Any


class Writable:
    """Stands for the type. Only for ordinary methods: special ones such as `__add__` are called through C slots."""

    __slots__ = ("_type",)

    def __init__(self, native_type: type) -> None:
        object.__setattr__(self, "_type", native_type)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return vars(self._type)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._type, name)

    def __setattr__(self, name: str, value: Any) -> None:
        (attributes,) = gc.get_referents(vars(self._type))  # the dictionary behind the read-only view
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._type))  # or the interpreter's caches keep the old one
