"""Recording a program of several processes. Each child writes a file of its own, and the first process gathers them."""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from samebits.arithmetic.inheritance import described
from samebits.capture import members
from samebits.capture.foreign_output import StreamTap
from samebits.capture.members import Member
from samebits.capture.options import Options
from samebits.capture.relay import Relay, can_relay, flush_streams
from samebits.capture.session import Session, sessions
from samebits.child.startup import UNFOLLOWED, VARIABLE, report
from samebits.errors import SamebitsError, say
from samebits.intercept.children import Bequest, ChildPlan, Step, bequeathing, watching_steps
from samebits.intercept.family import Family, end_openmp_threads, start_order
from samebits.intercept.imports import once_imported
from samebits.intercept.patches import Shared, wrapped
from samebits.recording.records import ARITHMETIC, NO_STEPS, UNFOLLOWED_CHILD, End, Facts, Record

# By the module whose function the process runs.
_WORKERS = {
    "torch.utils.data._utils.worker": members.DATALOADER_WORKER,
    "multiprocessing.pool": members.POOL_WORKER,
    "multiprocess.pool": members.POOL_WORKER,
    "concurrent.futures.process": members.POOL_WORKER,
    "joblib.externals.loky.process_executor": members.POOL_WORKER,
}
_FIRST = "first"  # the first process's name among the members
_REPLACED = "the program replaced itself with another. To follow that, use `samebits record -- python PROGRAM`"
_PROCESS_LIBRARIES = ("multiprocessing", "multiprocess")  # the second is a fork of the first, which `datasets` uses


class _Relative(Session):
    """What the first process and its children have in common."""

    _plan: ChildPlan  # for its own children. Its `parent` is this process
    _heir: "ChildSession | None" = None  # in a forked child, the session that took over
    _may_record_forks = True
    _tap: StreamTap | None = None
    _arithmetics: tuple[Step, ...] = ()  # all that were entered so far

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        if self._plan.is_relayed:
            self._tap = StreamTap(self._plan.folder, self._plan.parent)  # it stays, for Python's last flush
        with (
            _SUDDEN_ENDS,
            super()._listening(),
            once_imported("onnxruntime", self._recording_sessions),
            watching_steps(self._note_arithmetic),
        ):
            yield

    def _note_arithmetic(self, steps: Sequence[Step]) -> None:
        """The header has only what the command line asked for, and not the blocks that the program enters."""
        if self.is_open and not set(steps) <= set(self._arithmetics):
            self._arithmetics = tuple(dict.fromkeys((*self._arithmetics, *steps)))
            if (words := described(self._arithmetics)) and words != self.arithmetic:
                self.update_facts({ARITHMETIC: words})

    def _recording_sessions(self) -> contextlib.AbstractContextManager[None]:
        from samebits.capture.onnx.hooks import recording_sessions

        return recording_sessions(self)

    def _observing(self) -> contextlib.AbstractContextManager[None]:
        from samebits.capture.observers import observing

        return observing(self)

    def close(self, cut_short: str | None = None) -> None:
        if self._heir is not None:
            self._heir.close(cut_short)
        super().close(cut_short)

    def before_fork(self) -> None:
        if self.recorder is not None and not end_openmp_threads():
            self._may_record_forks = False
            self.note_unseen("forked child processes")

    def leave_to_the_parent(self) -> None:
        super().leave_to_the_parent()
        if self._tap is not None:
            self._tap.close()
        if self._may_record_forks:
            self._heir = join(self._plan, self.arithmetic, self.facts)


class FirstSession(_Relative):
    def __init__(
        self,
        path: str,
        options: Options,
        program: Sequence[str],
        arithmetic: str | None = None,
        rank: int | None = None,
        *,
        relays_output: bool = False,
        is_launcher: bool = False,
        when_closed: Callable[["FirstSession"], None] = lambda _: None,
    ) -> None:
        """`is_launcher` says that this process only starts a command."""
        super().__init__(path, options, program, arithmetic, rank)
        self.children: list[Member] = []  # those that worked, once it has closed
        self._family = Family()
        self._relay = Relay(self._family.folder) if relays_output and not options.private and can_relay() else None
        self._is_launcher = is_launcher
        self._when_closed = when_closed
        self._plan = ChildPlan(
            self._family.folder, _FIRST, msgspec.json.encode(options).decode(), self._relay is not None
        )

    @property
    def has_work(self) -> bool:
        return super().has_work or bool(self.children)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with self._relay.running() if self._relay else contextlib.nullcontext():
            self._start_background()
            self._family.watch(os.getpid())
            with bequeathing(Bequest(plan=self._plan, family=self._family)), super()._listening():
                yield

    def leave_to_the_parent(self) -> None:
        if self._relay is not None:
            self._relay.abandon()
        super().leave_to_the_parent()

    def close_in_haste(self, cut_short: str | None = None) -> None:
        if self._relay is not None:
            self._relay.is_sudden_end = True
        super().close_in_haste(cut_short)

    def _write_end(self, cut_short: str | None) -> None:
        if self._tap is not None:
            self._tap.close()
        with contextlib.closing(self._family):
            try:
                for child in self._family.unfollowed():
                    say(f"could not follow a child process: {child}")
                    self.note_unseen(UNFOLLOWED_CHILD)
                cut_short = self._gather() or cut_short
            except (OSError, SamebitsError) as error:
                cut_short = f"the recordings of its child processes could not be gathered ({error})"
        super()._write_end(cut_short)
        if self.options.light and self.is_kept and self.cut_short is None:
            self._warn_of_missing_steps()
        self._when_closed(self)

    @property
    def steps(self) -> int:
        return max([self.writer.steps, *(child.steps for child in self.children)])

    def _warn_of_missing_steps(self) -> None:
        if not self.steps:
            say(f"{self.destination.name} holds no steps: {NO_STEPS}")
        elif self.options.window is not None and self.steps <= self.options.window[0]:
            say(f"the last step was {self.steps - 1:,}, so step {self.options.window[0]:,} was never reached")

    def _gather(self) -> str | None:
        """Returns why the recording is cut short, if it has become that of a child which was."""
        folder = self._family.folder
        known = members.read_members(folder)
        self.children = [member for member in known if member.has_work]
        name, rank = _FIRST, None if self._is_launcher else members.environment_rank()
        position, cut_short = self.writer.operations, None
        eldest = members.working_below(known, _FIRST)
        if self._is_launcher and len(eldest) == 1 and self.destination.is_file:
            # A command that leaves the work to one process is recorded as if that one had been the program.
            name, rank, position, cut_short = eldest[0].name, eldest[0].rank, eldest[0].operations, eldest[0].cut_short
            self.writer.replace_with(os.path.join(folder, name + members.RECORDING))
            self._unseen_written = {}
        elif self.recorder is None and eldest:  # it has not imported PyTorch, and so knows nothing of the machine
            self.update_facts(eldest[0].facts)
        if self._relay is not None:
            names = [_FIRST, *(member.name for member in self.children)]
            self.writer.waiting += self._relay.foreign_records(names, position, self.note_unseen)
        self._flush()
        for child in members.placed(known, name, rank):
            path = os.path.join(folder, child.member.name + members.RECORDING)
            self.writer.add_process(path, process=child.label, rank=child.rank)
        return cut_short


class ChildSession(_Relative):
    _shows_progress = False

    def __init__(self, plan: ChildPlan, arithmetic: str | None, parents_facts: Facts) -> None:
        descriptor, path = tempfile.mkstemp(members.RECORDING, dir=plan.folder)
        os.close(descriptor)
        super().__init__(path, msgspec.json.decode(plan.options, type=Options), sys.argv, arithmetic)
        name = os.path.basename(path).removesuffix(members.RECORDING)
        self._plan = replace(plan, parent=name)
        self._parents_facts = parents_facts
        self._group_rank: int | None = None
        self._member = Member(name, plan.parent, start_order())
        members.announce(plan.folder, self._member)
        if plan.is_relayed and not parents_facts:
            flush_streams()  # what it has printed so far is in no recording, and must count as foreign

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(bequeathing(Bequest(plan=self._plan)))
            for library in _PROCESS_LIBRARIES:
                module = f"{library}.connection"
                stack.enter_context(once_imported(module, functools.partial(self._flushing_before_sending, module)))
            stack.enter_context(super()._listening())
            yield

    @contextlib.contextmanager
    def _flushing_before_sending(self, module: str) -> Iterator[None]:
        """A worker is killed as soon as its results have arrived, so they are on disk before they leave."""

        def send(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self.is_open and _is_daemon():
                with self.lock:
                    self._flush()
            original(*args, **kwargs)

        kinds = [getattr(sys.modules[module], name, None) for name in ("Connection", "PipeConnection")]
        with contextlib.ExitStack() as stack:
            for kind, method in itertools.product(filter(None, kinds), ("send", "send_bytes")):
                stack.enter_context(wrapped(kind, method, send))
            yield

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        import torch.distributed as distributed

        def join_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._group_rank = distributed.get_rank()

        with contextlib.ExitStack() as stack:
            if distributed.is_available():
                stack.enter_context(wrapped(distributed, "init_process_group", join_group))
            stack.enter_context(super()._attached())
            yield

    def _describe_machine(self, is_early: bool) -> None:
        if not self._parents_facts:
            super()._describe_machine(is_early)
        elif is_early:  # a fork must not ask about the parent's GPU, and there may be thousands of forks
            self.update_facts(self._parents_facts)

    def _closing_records(self, at_end: bool) -> list[Record]:
        """To be killed is the ordinary end of a worker, so its recording is whole at every moment."""
        if at_end:
            return [] if self._parents_facts else super()._closing_records(at_end)
        return [End()] if (self.writer.waiting or self.writer.waiting_steps) and _is_daemon() else []

    def _flush(self, at_end: bool = False) -> None:
        super()._flush(at_end)
        self._announce()

    def accepts_operation(self) -> bool:
        if self._background is None and self.is_open:
            if self.options.light and _kind() == members.DATALOADER_WORKER:
                self.is_recording = self.is_in_window = False  # it takes no steps, so it would never leave step 0
                return False
            self._start_background()  # no sooner: a fork that is about to execute a program needs no thread
        return super().accepts_operation()

    def accepts_step(self) -> bool:
        if self.is_open:
            self._start_background()
        return super().accepts_step()

    def _write_end(self, cut_short: str | None) -> None:
        super()._write_end(cut_short)
        self._announce(cut_short=self.cut_short, unseen=self.unseen, facts=self.facts)

    def _announce(self, **ending: Any) -> None:
        kind = _kind()
        rank = members.environment_rank() if self._group_rank is None else self._group_rank
        rank = None if kind == members.DATALOADER_WORKER else rank
        progress = {"has_work": self.has_work, "operations": self.writer.operations, "steps": self.writer.steps}
        member = replace(self._member, kind=kind, rank=rank, **progress, **ending)
        if member != self._member:
            self._member = member
            members.announce(self._plan.folder, member)


def join(plan: ChildPlan, arithmetic: str | None, parents_facts: Facts) -> ChildSession | None:
    """Starts this process's part in a recording, unless that has ended."""
    try:
        session = ChildSession(plan, arithmetic, parents_facts)
    except (OSError, SamebitsError) as error:
        report(plan.folder, UNFOLLOWED, f"it could not write its recording ({error})")
        return None
    session.open()
    return session


def _current_process() -> Any:
    processes = (sys.modules[library].current_process() for library in _PROCESS_LIBRARIES if library in sys.modules)
    return next((process for process in processes if process.name != "MainProcess"), None)


def _kind() -> str:
    target = getattr(_current_process(), "_target", None)
    return _WORKERS.get(getattr(target, "__module__", ""), members.PROCESS)


def _is_daemon() -> bool:
    return bool(getattr(_current_process(), "daemon", False))


def _exit(original: Callable[[int], None], status: int) -> None:
    try:
        for session in reversed(list(sessions)):
            session.status = status
            session.close_in_haste()
    finally:
        original(status)


def _execute(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    """A child's next program is followed like any other. The first process leaves nobody to gather that."""
    if isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK)):  # `execvp` tries many
        passed_on = {name: os.environ[name] for name in (VARIABLE, "PYTHONPATH") if name in os.environ}
        for session in reversed(list(sessions)):
            session.close_in_haste(_REPLACED if isinstance(session, FirstSession) else None)
        os.environ.update(passed_on)
    original(path, *args, **kwargs)


@contextlib.contextmanager
def _sudden_ends() -> Iterator[None]:
    with wrapped(os, "_exit", _exit), wrapped(os, "execv", _execute), wrapped(os, "execve", _execute):
        yield


_SUDDEN_ENDS = Shared(_sudden_ends)


def _before_fork() -> None:
    for session in sessions:
        if isinstance(session, _Relative):
            session.before_fork()


def _after_fork() -> None:
    for session in list(sessions):
        session.leave_to_the_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
