"""One process's recording from start to end. Imports neither torch nor NumPy until the program has."""

import contextlib
import datetime
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from samebits.capture.handovers import Handovers
from samebits.capture.options import Options
from samebits.capture.packages import imported_packages
from samebits.capture.printed import PrintedOutput
from samebits.capture.written import WrittenFiles
from samebits.errors import say
from samebits.intercept.imports import once_torch_is_imported
from samebits.recording.container import FINGERPRINT_NAME
from samebits.recording.destination import Destination
from samebits.recording.records import (
    AFTER_THE_LIMIT,
    End,
    Facts,
    Header,
    Packages,
    Record,
    Settings,
    Shown,
    Site,
    Unseen,
    Write,
    encodable,
)
from samebits.recording.writer import RecordingWriter
from samebits.version import __version__

_RECORDS_PER_BLOCK = 512
_SECONDS_PER_BLOCK = 0.5
_SECONDS_BEFORE_PROGRESS = 3
_MOST_KINDS_UNSEEN = 100
_SECONDS_OF_PATIENCE = 5  # with another thread that holds the lock, when the process wants to end

sessions: list["Session"] = []


class RecorderLike(Protocol):
    """See `capture/recorder.py`."""

    def watch(self, name: str, tensor: Any) -> None: ...

    def collect(self) -> None: ...

    def can_collect_at_once(self) -> bool: ...

    def save_provisionally(self) -> None: ...


class DigestsLike(Protocol):
    """See `capture/light/digests.py`."""

    def show(self, name: str | None, tensor: Any, site: Site) -> None: ...

    def settle(self) -> None: ...


class Session:
    """On its own it knows nothing of PyTorch or of other processes: see `capture/processes.py`."""

    _shows_progress = True

    def __init__(
        self,
        path: str,
        options: Options,
        program: Sequence[str],
        arithmetic: str | None = None,
        rank: int | None = None,
    ) -> None:
        self.options = options
        self.arithmetic = arithmetic
        self.lock = threading.RLock()
        self.is_open = True
        self.is_recording = True  # false once there is no point in looking at operations
        self.is_kept = False  # whether the file holds this run, once it has ended
        self.cut_short: str | None = None
        self.status: int | None = None  # the program's exit status, if the caller knows it
        self.recorder: RecorderLike | None = None
        self.digests: DigestsLike | None = None
        self.is_in_window = not options.light or (options.window is not None and not options.window[0])
        self.is_past_the_limit = False  # of `options.first`
        self.unseen: dict[str, int] = {}
        self.facts: Facts = {}
        self.left_pytorch, self.left_onnx = Handovers(), Handovers()
        self.destination = Destination(path)
        header = Header(__version__, FINGERPRINT_NAME, full=options.full, private=options.private, rank=rank)
        header.light, header.window = options.light, options.window
        header.program = [encodable(word) for word in program]
        header.folder = encodable(os.getcwd())
        header.started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        header.arithmetic = arithmetic and encodable(arithmetic)
        self.writer = RecordingWriter(self.destination, header)
        self._written = WrittenFiles(self.note_unseen)
        self._printed = PrintedOutput(lambda: self.writer.operations, self.note_unseen, self._written.holds)
        self._unseen_written: dict[str, int] = {}
        self._has_shown = False
        self._flushed_at = -math.inf  # the first operation is written at once
        self._ended = threading.Event()
        self._background: threading.Thread | None = None
        self._hooks = contextlib.ExitStack()

    @property
    def has_work(self) -> bool:
        return bool(self.writer.operations or self.writer.steps or self.is_past_the_limit or self._has_shown)

    @contextlib.contextmanager
    def running(self) -> Iterator["Session"]:
        """An exception that passes through marks the recording as cut short."""
        try:
            self.open()
            yield self
        except BaseException as error:
            if isinstance(error, SystemExit) and error.code and self.status is None:
                self.status = error.code if isinstance(error.code, int) else 1
            self.close(None if isinstance(error, SystemExit) else f"the program ended with {type(error).__name__}")
            raise
        self.close()

    def open(self) -> None:
        sessions.append(self)
        self._hooks.enter_context(self._listening())

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self.options.private:
                stack.enter_context(self._printed.listening(self.lock))
                stack.enter_context(self._written.watching())
            stack.enter_context(once_torch_is_imported(self._attached))
            yield

    def close(self, cut_short: str | None = None) -> None:
        try:
            self._hooks.close()
        finally:
            if self.is_open:
                sessions.remove(self)
                self._ended.set()
                if self._background is not None:
                    self._background.join(_SECONDS_OF_PATIENCE)
                with self.lock:
                    self.writer.waiting += self._written.records()
                    self._flush(at_end=True)
                    self.is_open = self.is_recording = False
                    self._write_end(cut_short)

    def close_in_haste(self, cut_short: str | None = None) -> None:
        """From any thread, when the process is about to vanish. It may be doing so because another thread hangs."""
        if self.lock.acquire(timeout=_SECONDS_OF_PATIENCE):
            self.lock.release()
            self._written.may_flush = False
            self.close(cut_short)

    def leave_to_the_parent(self) -> None:
        """In a forked child."""
        self.is_open = self.is_recording = False
        self.lock = threading.RLock()  # another thread may have held it
        self.destination.abandon()
        sessions.remove(self)

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        self._describe_machine(is_early=True)
        try:
            with self._observing():
                yield
        finally:
            if self.is_open:
                self._describe_machine(is_early=False)

    def _observing(self) -> contextlib.AbstractContextManager[None]:
        """Sets `recorder` and `digests`, and hooks them into PyTorch."""
        raise NotImplementedError

    def _describe_machine(self, is_early: bool) -> None:
        from samebits.machine.describe import describe_machine
        from samebits.machine.extensions import extension_problems, loaded_extensions
        from samebits.machine.flags import current_flags

        self.update_facts(describe_machine(is_early) | current_flags() | ({} if is_early else loaded_extensions()))
        for problem in () if is_early else extension_problems(self.facts):
            say(f"warning: {problem}")

    def accepts_operation(self) -> bool:
        first = self.options.first
        if first is not None and self.writer.operations >= first and not self.is_past_the_limit:
            self.is_recording, self.is_past_the_limit = False, True
            self.note_unseen(f"{AFTER_THE_LIMIT} {first:,}")  # once: they then run unobserved, and uncounted
        return self.is_recording

    def accepts_step(self) -> bool:
        return self.is_open and self.writer.failure is None

    def add_shown(self, name: str | None, site: Site, write: Write) -> None:
        """With the lock held. A recording of steps lists its results apart from any operations."""
        if self.options.light:
            self._has_shown = True
            self.writer.waiting.append(Shown(self.writer.steps, name, self.writer.number_of(site), write))

    def update_facts(self, facts: Facts) -> bool:
        changed = {key: encodable(value) for key, value in facts.items() if self.facts.get(key) != value}
        if changed:
            with self.lock:
                self.facts.update(facts)
                self.writer.waiting.append(Settings(changed))
        return bool(changed)

    def note_unseen(self, what: str) -> None:
        with self.lock:
            if what not in self.unseen and len(self.unseen) >= _MOST_KINDS_UNSEEN:
                what = "other things that could not be recorded"
            self.unseen[what] = self.unseen.get(what, 0) + 1

    def note_failure(self, name: str, error: Exception) -> None:
        if os.environ.get("SAMEBITS_DEBUG"):
            raise error
        self.note_unseen(f"failures to measure {name} ({type(error).__name__})")

    def flush_if_due(self) -> None:
        if (
            len(self.writer.waiting) + len(self.writer.waiting_steps) >= _RECORDS_PER_BLOCK
            or time.monotonic() - self._flushed_at > 4 * _SECONDS_PER_BLOCK
        ):
            self._flush()

    def _flush(self, at_end: bool = False) -> None:
        if self.recorder is not None:
            if not self.recorder.can_collect_at_once():
                self.recorder.save_provisionally()  # the wait may never end
            try:
                self.recorder.collect()
            except Exception as error:  # such as a device in an error state, which the program will hear of itself
                self.note_failure("results on the device", error)
        if self.digests is not None:
            self.digests.settle()
        self.writer.waiting += self._printed.new_records(at_end)
        for what, count in self.unseen.items() - self._unseen_written.items():
            self.writer.waiting.append(Unseen(encodable(what), count))
        self._unseen_written = dict(self.unseen)
        self.writer.waiting += self._closing_records(at_end)
        self.writer.flush()
        self._flushed_at = time.monotonic() if self.has_work else -math.inf
        if self.writer.failure is not None:
            self.is_recording = False

    def _closing_records(self, at_end: bool) -> list[Record]:
        """What ends a block."""
        return [Packages(imported_packages())] if at_end else []

    def _start_background(self) -> None:
        if self._background is None:
            self._background = threading.Thread(target=self._keep_up, name="samebits", daemon=True)
            self._background.start()

    def _keep_up(self) -> None:
        """Flushes while the program sleeps or hangs, so that a kill loses little, and shows progress."""
        started = time.monotonic()
        progress = _Progress()
        while not self._ended.wait(_SECONDS_PER_BLOCK):
            with self.lock:
                if self.is_open and (self.recorder is None or self.recorder.can_collect_at_once()):
                    self._flush()
                elif self.is_open and self.recorder is not None:
                    self.recorder.save_provisionally()
            count, unit = (self.writer.steps, "steps") if self.options.light else (self.writer.operations, "operations")
            if self._shows_progress and time.monotonic() - started > _SECONDS_BEFORE_PROGRESS and count:
                progress.show(f"{count:,} {unit}, {self.writer.bytes_written / 1e6:.1f} MB")
        progress.show("")

    def _write_end(self, cut_short: str | None) -> None:
        self.writer.waiting.append(End(cut_short, self.status))
        self.writer.flush()
        self.cut_short = self.writer.failure or cut_short
        self.is_kept = self.destination.close(self.cut_short is None and not self.status, not self.has_work)


class _Progress:
    """A note at the right edge of the terminal's current line. The cursor stays where the program left it."""

    def __init__(self) -> None:
        self._width = 0

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            if not os.isatty(2) or os.environ.get("TERM") == "dumb" or sys.platform == "win32":
                return
            text = text and f"samebits: {text}"
            self._width = max(self._width, len(text))
            if self._width:
                column = max(1, (os.get_terminal_size(2).columns or 80) - self._width)
                os.write(2, f"\x1b7\x1b[{column}G{text:>{self._width}}\x1b8".encode())
