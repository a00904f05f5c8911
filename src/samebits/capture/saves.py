"""Sees tensors and arrays go into files by the ways that do not pickle them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from samebits.capture.session import sessions
from samebits.capture.written import pickling
from samebits.intercept import internals
from samebits.intercept.imports import once_imported
from samebits.intercept.mode import active_layers
from samebits.intercept.patches import Shared, subscribed, wrapped
from samebits.intercept.sites import current_site
from samebits.recording.dtypes import element_type
from samebits.recording.fingerprint import fingerprint_of_array
from samebits.recording.records import EXIT, Layout, Operation, Write

Saved = Callable[[tuple[Any, ...]], Iterable[Any]]  # from a writer's arguments, in the order that they were given


def _values(arguments: tuple[Any, ...]) -> Iterable[Any]:
    tensors = next((each for each in arguments if isinstance(each, Mapping)), {})
    return tensors.values()


def _arrays(arguments: tuple[Any, ...]) -> Iterable[Any]:
    return [each for each in arguments if isinstance(each, np.ndarray)]


def _table(arguments: tuple[Any, ...]) -> Iterable[Any]:
    return [np.asarray(each) for each in arguments if isinstance(each, np.ndarray | list | tuple | torch.Tensor)][:1]


def _weights(arguments: tuple[Any, ...]) -> Iterable[Any]:
    for model in arguments:
        if isinstance(model, torch.export.ExportedProgram):
            return [*model.state_dict.values(), *model.constants.values()]
        if isinstance(model, torch.nn.Module):
            return [*model.parameters(), *model.buffers()]
    return ()


def _scripted(arguments: tuple[Any, ...]) -> Iterable[Any]:
    return internals.tensors_of_script(arguments[0])


# By module: what is saved, and groups of functions, of which the first that this version has is wrapped.
# Helpers come before the public functions that call them, since a program may have imported those by name.
_WRITERS: dict[str, tuple[Saved, list[tuple[str, ...]]]] = {
    "safetensors.torch": (_values, [("_flatten_as_ptr",), ("_flatten",), ("save", "save_file")]),
    "safetensors.numpy": (_values, [("_flatten",), ("save", "save_file")]),
    "numpy.lib.format": (_arrays, [("write_array",)]),
    "numpy": (_table, [("savetxt",)]),
    "torch.export": (_weights, [("save",)]),
    "torch.onnx": (_weights, [("export",)]),
}


_listeners: list[Callable[[torch.Tensor, str], None]] = []


def _saving(saved: Saved, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)  # first, so that wrong arguments get the library's own error
    for value in saved((*args, *kwargs.values())):
        if isinstance(value, np.ndarray):
            _add_array(value)
        elif isinstance(value, torch.Tensor):
            for listener in list(_listeners):
                listener(value, "save")
    return result


def _add_array(array: np.ndarray[Any, Any]) -> None:
    """Its exit reads nothing, since no operation wrote it."""
    array, site = np.asarray(array), current_site()
    layers: list[Any] = active_layers()
    for session in sessions:
        is_in_detail = (
            any(session.recorder is each for each in layers)
            and session.is_recording
            and session.options.chooses(site.module)
        )
        if is_in_detail or session.options.light:
            for part in _numbers_in(array):
                if part.dtype.kind not in "biuf":
                    session.note_unseen(f"saved arrays of the type {part.dtype.name}")
                    continue
                dtype = part.dtype.name if part.itemsize <= 8 else "float64"
                layout = Layout(dtype, part.shape, (0,) * part.ndim, "cpu")
                values = part.astype(element_type(dtype).carrier, copy=False).ravel()
                fingerprint = fingerprint_of_array(values, layout, session.options.private)
                with session.lock:
                    writer = session.writer
                    write = Write(writer.number_of(layout), fingerprint)
                    session.add_shown(None, site, write)
                    if is_in_detail:
                        writer.add_operation(Operation(EXIT, writer.number_of(site), {"how": "save"}, (), (write,)))
                    session.flush_if_due()


def _numbers_in(array: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
    """Records as their fields, complex numbers as pairs, texts as their bytes, and objects as the arrays they hold."""
    if array.dtype.names:
        return [part for name in array.dtype.names for part in _numbers_in(array[name])]
    if array.dtype.kind == "c":
        return [np.stack([array.real, array.imag], -1)]
    if array.dtype.kind in "SU":
        return [np.frombuffer(array.tobytes(), np.uint8)]
    if array.dtype.kind == "O":
        items = list(array.item().values() if array.size == 1 and isinstance(array.item(), Mapping) else array.flat)
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            held = [np.asarray(item) for item in items if not isinstance(item, torch.Tensor)]  # those are pickled
            return [part for each in held for part in ([each] if each.dtype.kind == "O" else _numbers_in(each))]
    return [array]


@contextlib.contextmanager
def _hooked(owner: Any, saved: Saved, names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name in names:
            hooks.enter_context(wrapped(owner, name, functools.partial(_saving, saved)))
        yield


def _hooked_in(name: str) -> contextlib.AbstractContextManager[None]:
    module, (saved, groups) = sys.modules[name], _WRITERS[name]
    return _hooked(module, saved, next((group for group in groups if hasattr(module, group[0])), ()))


@contextlib.contextmanager
def _all_hooked() -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(wrapped(torch, "save", pickling))
        for name in _WRITERS:
            hooks.enter_context(once_imported(name, functools.partial(_hooked_in, name)))
        for owner, names in internals.SCRIPT_WRITERS:
            hooks.enter_context(_hooked(owner, _scripted, names))
        yield


_HOOKS = Shared(_all_hooked)


def watching_saves(listener: Callable[[torch.Tensor, str], None]) -> contextlib.AbstractContextManager[None]:
    return subscribed(listener, _listeners, _HOOKS)
