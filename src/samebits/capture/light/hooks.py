"""Sees a training loop by its landmarks: outermost module calls, `backward`, and the optimizer's step."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samebits.intercept import internals
from samebits.intercept.patches import Shared, subscribed, wrapped


class Listener(Protocol):
    wants_inner_calls: bool

    def on_module(self, module: torch.nn.Module, inputs: tuple[Any, ...]) -> None: ...

    def on_inner_module(self) -> None: ...

    def before_backward(self, roots: Any) -> None: ...

    def after_backward(self) -> None: ...

    def on_loss_scale(self, scale: torch.Tensor) -> None: ...

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...

    def after_step(self, optimizer: Optimizer, is_skipped: bool) -> None: ...


class _ThreadState(threading.local):
    is_in_module = False
    stepping: FrameType | None = None  # of the outermost `step` under way: one optimizer may wrap another
    steps = 0


_thread = _ThreadState()
_listeners: list[Listener] = []
_is_compiling = torch.compiler.is_dynamo_compiling


def listening(listener: Listener) -> contextlib.AbstractContextManager[None]:
    return subscribed(listener, _listeners, _HOOKS)


@contextlib.contextmanager
def _hooked() -> Iterator[None]:
    scaler = torch.amp.grad_scaler.GradScaler
    with (
        _module_calls_seen(),
        wrapped(torch.autograd, "backward", _backward),
        wrapped(scaler, "scale", _scale),
        wrapped(scaler, "step", _scaled_step),
        register_optimizer_step_pre_hook(_before_step),
        register_optimizer_step_post_hook(_after_step),
    ):
        internals.never_compile(torch.autograd.backward.__code__)  # every wrapper has this one's code
        yield


_HOOKS = Shared(_hooked)


@contextlib.contextmanager
def _module_calls_seen() -> Iterator[None]:
    """A global forward hook would slow every module down, and make torch.compile warn and trace it."""
    original: Any = torch.nn.Module.__call__

    def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(self, *args, **kwargs)
        if _thread.is_in_module:
            for listener in _listeners:
                if listener.wants_inner_calls:
                    listener.on_inner_module()
            return original(self, *args, **kwargs)
        _outermost_call(self, (args, kwargs))
        _thread.is_in_module = True
        try:
            return original(self, *args, **kwargs)
        finally:
            _thread.is_in_module = False

    internals.compile_only_callees(call.__code__)
    torch.nn.Module.__call__ = functools.update_wrapper(call, original)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if torch.nn.Module.__call__ is call:
            torch.nn.Module.__call__ = original  # type: ignore[method-assign]


def _outermost_call(module: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """Validation is no part of a step, and checkpointing's second forward pass brings no new data."""
    if _listeners and torch.is_grad_enabled() and internals.current_backward_node() is None:
        for listener in _listeners:
            listener.on_module(module, inputs)


def _backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _is_compiling() or internals.current_backward_node() is not None:
        return original(*args, **kwargs)
    for listener in _listeners:
        listener.before_backward(args[0] if args else kwargs.get("tensors"))
    result = original(*args, **kwargs)
    for listener in _listeners:
        listener.after_backward()
    return result


def _scale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(scaler, *args, **kwargs)
    if not _is_compiling() and scaler.is_enabled() and (scale := internals.loss_scale(scaler)) is not None:
        for listener in _listeners:
            listener.on_loss_scale(scale)
    return result


def _scaled_step(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """A step that is skipped for overflow counts, so that the steps of two runs stay the turns of their loops."""
    if _is_compiling():
        return original(scaler, optimizer, *args, **kwargs)
    before = _thread.steps
    result = original(scaler, optimizer, *args, **kwargs)
    if _thread.steps == before and scaler.is_enabled():
        inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it
        for listener in _listeners:
            listener.before_step(inner, False)
            listener.after_step(inner, True)
    return result


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _thread.stepping is not None:  # it is stale if that step raised
        if frame is _thread.stepping:
            return
        frame = frame.f_back
    _thread.stepping = sys._getframe(1)
    _thread.steps += 1
    has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
    for listener in _listeners:
        listener.before_step(optimizer, has_closure)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if sys._getframe(1) is _thread.stepping:
        _thread.stepping = None
        for listener in _listeners:
            listener.after_step(optimizer, False)


internals.never_compile(_outermost_call.__code__)
internals.break_graph_at(_before_step)
internals.break_graph_at(_after_step)
