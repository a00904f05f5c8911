"""Wrapping attributes of other people's objects so that they can be unwrapped in any order."""

import contextlib
import functools
import math
import os
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

_Listener = TypeVar("_Listener")
_INHERITED = object()
# Wrappers whose block has ended under a later wrapper, and what each replaced. They go when that one does.
_spent: dict[int, tuple[Callable[..., Any], Any]] = {}
_lock = threading.RLock()


class _Method:
    """A method's wrapper that equals the method, for `__torch_function__` tables that were filled before it came."""

    __wrapped__: Any
    __qualname__: str

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, wrapper)
        self.__code__ = wrapper.__code__

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self.__wrapped__, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return bool(unwrapped(self) == unwrapped(other))

    def __hash__(self) -> int:
        return hash(unwrapped(self))

    def __reduce__(self) -> str:
        return self.__qualname__


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Makes `owner.name(...)` call `around(original, ...)` within the block."""
    is_open = True

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_open else original(*args, **kwargs)

    with _lock:
        original = getattr(owner, name)
        stored = vars(owner).get(name, _INHERITED)  # for a static method, not the same as `original`
        functools.update_wrapper(wrapper, original)
        # Pickle stores a function by its name, and checks that the name leads back to it.
        if isinstance(owner, types.ModuleType):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        elif isinstance(owner, type):
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        placed = _Method(wrapper) if isinstance(owner, type) and hasattr(owner, "__torch_function__") else wrapper
        setattr(owner, name, placed)
    try:
        yield
    finally:
        with _lock:
            is_open = False
            _spent[id(placed)] = placed, stored
            while (top := id(vars(owner).get(name))) in _spent:
                _, replaced = _spent.pop(top)
                if replaced is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, replaced)


def unwrapped(function: Any) -> Any:
    """Without the wrappers that `wrapped` made."""
    while isinstance(function, types.FunctionType | _Method) and function.__code__.co_filename == __file__:
        function = vars(function)["__wrapped__"]
    return function


def is_math_wrapped() -> bool:
    """As it is while torch.fx traces. Numba, if it compiles then, never again knows the real functions."""
    return hasattr(math.isfinite, "__wrapped__")


class Shared:
    """A process-wide change that is made for its first user and undone after its last."""

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change = change
        self._undo = contextlib.ExitStack()
        self._users = 0
        self._lock = threading.RLock()
        _shared.add(self)

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextlib.contextmanager
def subscribed(listener: _Listener, listeners: list[_Listener], hooks: Shared) -> Iterator[None]:
    """Within the block the hooks are in place, and this is among the listeners that they call."""
    listeners.append(listener)
    try:
        with hooks:
            yield
    finally:
        listeners.remove(listener)


_shared: weakref.WeakSet[Shared] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()
    for shared in _shared:
        shared._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
