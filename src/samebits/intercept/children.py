"""What child processes inherit, and how it reaches them. Imports neither torch nor NumPy.

It travels in one environment variable, which `samebits.child` reads in each Python that starts below this one.
"""

import contextlib
import inspect
import json
import multiprocessing.process
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from samebits.child.startup import BORROWED, SITE_FOLDER, UNFOLLOWED, VARIABLE, adopt, report
from samebits.intercept.family import Family, is_out_of_reach
from samebits.intercept.patches import Shared, wrapped

Step = tuple[str, str]  # one arithmetic: its kind, and that kind's argument
_POPEN = inspect.signature(subprocess.Popen.__init__)


class ChildPlan(msgspec.Struct, frozen=True):
    """A recording that a child joins."""

    folder: str
    parent: str  # the name there of the nearest recorded ancestor
    options: str  # as JSON
    is_relayed: bool  # whether the first process keeps a copy of all output


class Inheritance(msgspec.Struct):
    steps: list[Step] = []  # outermost first
    plans: dict[str, ChildPlan] = {}  # by folder
    families: list[str] = []  # folders in which a child reports that it is followed
    path: list[str] = []  # where another Python can find samebits


@dataclass(eq=False)
class Bequest:
    """One block's part in the inheritance."""

    steps: tuple[Step, ...] = ()
    plan: ChildPlan | None = None
    family: Family | None = None
    applies: Callable[[], bool] | None = None  # whether the calling code is in the block; None for the whole process


def decoded(encoded: str) -> Inheritance:
    return msgspec.convert(json.loads(encoded or "{}"), Inheritance)  # the standard library's JSON keeps any file name


inherited = decoded(os.environ.get(VARIABLE, ""))
_bequests: list[Bequest] = []
_step_listeners: list[Callable[[Sequence[Step]], None]] = []
_environment_lock = threading.RLock()


@contextlib.contextmanager
def bequeathing(bequest: Bequest) -> Iterator[None]:
    with _HOOKS:
        _bequests.append(bequest)
        try:
            if bequest.applies is None:
                _export()
            for listener in list(_step_listeners):
                listener(bequest.steps)
            yield
        finally:
            _bequests.remove(bequest)
            if bequest.applies is None:
                _export()


@contextlib.contextmanager
def watching_steps(listener: Callable[[Sequence[Step]], None]) -> Iterator[None]:
    """Tells of the arithmetic of the calling code, and of each that is entered during the block."""
    _step_listeners.append(listener)
    try:
        listener(current_steps())
        yield
    finally:
        _step_listeners.remove(listener)


def current_steps() -> list[Step]:
    """The arithmetic of the calling code."""
    return list(dict.fromkeys([*inherited.steps, *(step for bequest in _applying() for step in bequest.steps)]))


def _applying() -> list[Bequest]:
    return [bequest for bequest in list(_bequests) if bequest.applies is None or bequest.applies()]


def _inheritance(bequests: list[Bequest]) -> Inheritance | None:
    steps, plans, families = list(inherited.steps), dict(inherited.plans), list(inherited.families)
    for bequest in bequests:
        steps += bequest.steps
        plans |= {bequest.plan.folder: bequest.plan} if bequest.plan else {}
        families += [bequest.family.folder] if bequest.family else []
    if not steps and not plans:
        return None
    files = [getattr(sys.modules.get(name), "__file__", None) for name in BORROWED]
    path = [os.path.dirname(os.path.dirname(file)) for file in files if file and file.endswith("__init__.py")]
    return Inheritance(list(dict.fromkeys(steps)), plans, families, inherited.path or list(dict.fromkeys(path)))


def _encoded(inheritance: Inheritance | None) -> str | None:
    return None if inheritance is None else json.dumps(msgspec.to_builtins(inheritance))


def _put(environment: MutableMapping[str, str], encoded: str | None) -> None:
    """None takes it out again, and leaves what the program has added to PYTHONPATH since."""
    folders = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    folders = [SITE_FOLDER] * bool(encoded) + [folder for folder in folders if folder != SITE_FOLDER]
    for name, value in ((VARIABLE, encoded), ("PYTHONPATH", os.pathsep.join(folders) if folders else None)):
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value


def _export() -> None:
    """What holds for the whole process stays in its environment, for children that are started in ways unknown."""
    with _environment_lock:
        _put(os.environ, _encoded(_inheritance([bequest for bequest in _bequests if bequest.applies is None])))


@contextlib.contextmanager
def _exported(encoded: str | None) -> Iterator[None]:
    _put(os.environ, encoded)
    try:
        yield
    finally:
        _export()


def _for_command(command: Any) -> str | None:
    words = command if isinstance(command, list | tuple) else [command]
    text = " ".join(os.fsdecode(word) for word in words if isinstance(word, str | bytes | os.PathLike))
    inheritance = _inheritance(_applying())
    if inheritance is not None and is_out_of_reach(text):
        for folder in inheritance.families:
            report(folder, UNFOLLOWED, f"`{' '.join(text.split())}`")
    return _encoded(inheritance)


def _is_compiler_calling() -> bool:
    """Inductor starts Pythons of its own, to compile and to try out instruction sets."""
    return any(
        frame.f_globals.get("__name__", "").startswith("torch._inductor") for frame, _ in traceback.walk_stack(None)
    )


def _popen(original: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
    call = _POPEN.bind(process, *args, **kwargs)
    given = call.arguments.get("env")
    is_excused = _is_compiler_calling() or (given is not None and given.get(VARIABLE) == "")
    encoded = "" if is_excused else _for_command(call.arguments["args"])
    if encoded is not None:
        usual = dict(os.environ)
        environment = usual.copy() if given is None else {os.fsdecode(k): os.fsdecode(v) for k, v in given.items()}
        _put(environment, encoded)
        if given is not None or environment != usual:  # `os.environ` lacks what native code has set
            call.arguments["env"] = environment
    original(*call.args, **call.kwargs)
    for bequest in _applying():
        if bequest.family is not None and encoded:
            bequest.family.watch(process.pid)


def _system(original: Callable[[Any], int], command: Any) -> int:
    with _exported(_for_command(command)):  # without the lock, which other threads would wait for until it ends
        return original(command)


class _Handover:
    """Goes with a pickled process. A fork server's children have the environment from when the server started."""

    def __init__(self, encoded: str | None) -> None:
        self._encoded = encoded

    def __reduce__(self) -> tuple[Any, ...]:
        return adopt, (self._encoded or "",)


def _start(original: Callable[[Any], None], process: Any) -> None:
    encoded = _encoded(_inheritance(_applying()))
    process._samebits_handover = _Handover(encoded)
    try:
        with _environment_lock, _exported(encoded):
            original(process)
    finally:
        del process._samebits_handover


@contextlib.contextmanager
def _hooks() -> Iterator[None]:
    with (
        wrapped(multiprocessing.process.BaseProcess, "start", _start),
        wrapped(subprocess.Popen, "__init__", _popen),
        wrapped(os, "system", _system),
    ):
        yield


_HOOKS = Shared(_hooks)


def _after_fork() -> None:
    global _environment_lock
    _environment_lock = threading.RLock()  # this thread may hold it, and never return to release it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
