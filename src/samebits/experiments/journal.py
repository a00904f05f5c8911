"""What a search has measured so far, kept on disk so that an interrupted one can resume."""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from samebits.errors import SamebitsError, say
from samebits.intercept.launch import Program
from samebits.intercept.notebook import notebook_of
from samebits.locking import open_exclusively
from samebits.machine.settings import VARIABLES
from samebits.version import __version__


class _State(msgspec.Struct):
    question: str = ""
    files: dict[str, str] = {}  # what the program consisted of, with a digest of each
    samples: dict[str, list[str]] = {}  # as text, since JSON has no NaN


class Journal:
    def __init__(self, folder: Path, program: Program, metric: str, profile: str | None) -> None:
        """The tolerance and the reference may change between attempts, since the measurements still hold."""
        self.folder = folder
        self._path = folder / "journal.json"
        variables = {name: os.environ.get(name) for name in (*VARIABLES, "CUDA_VISIBLE_DEVICES", "PYTHONPATH")}
        machine = platform.node(), sys.executable, __version__, variables
        self._state = _State(digest_of((program, os.getcwd(), metric, profile, machine)))
        named_files = [word.rpartition("=")[2] for word in program.words]
        self._state.files = {file: _digest_of_file(file) for file in named_files if os.path.isfile(file)}
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            earlier = msgspec.json.decode(self._path.read_bytes(), type=_State)
            is_same = all(_digest_of_file(file) == digest for file, digest in earlier.files.items())
            if earlier.question == self._state.question and is_same:
                self._state = _State(earlier.question, earlier.files, _checked(earlier.samples))
            elif earlier.samples:
                say("the program or the options have changed since the interrupted search, so this one starts afresh")

    @property
    def samples(self) -> dict[str, list[float]]:
        return {key: list(map(float, values)) for key, values in self._state.samples.items()}

    def add(self, key: str, value: float) -> None:
        self._state.samples.setdefault(key, []).append(repr(float(value)))
        self._save()

    def forget(self, key: str) -> None:
        self._state.samples.pop(key, None)

    def depends_on(self, files: Iterable[str]) -> None:
        """Saved with the next value."""
        self._state.files.update({file: _digest_of_file(file) for file in files if file not in self._state.files})

    def _save(self) -> None:
        draft = self._path.with_suffix(".part")
        try:
            draft.write_bytes(msgspec.json.encode(self._state))
            draft.replace(self._path)
        except OSError as error:
            raise SamebitsError(f"cannot save the search's progress in {self.folder}: {error.strerror}") from None


def _checked(samples: dict[str, list[str]]) -> dict[str, list[str]]:
    return {key: [repr(float(value)) for value in values] for key, values in samples.items() if values}


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _digest_of_file(file: str) -> str:
    """Source is hashed. A large file, such as a checkpoint named in the arguments, goes by its size and time."""
    file = notebook_of(file)
    try:
        status = os.stat(file)
        if status.st_size > 4 << 20 or not os.path.isfile(file):
            return f"{status.st_size} {status.st_mtime_ns}" if os.path.isfile(file) else ""
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:32]
    except OSError:
        return ""


@contextlib.contextmanager
def search_folder(output: str) -> Iterator[Path]:
    """A folder beside the pins file. It is removed when the search ends, unless there is something to resume."""
    folder = Path(output + ".samebits-search").absolute()
    try:
        if os.path.isdir(output):
            raise SamebitsError(f"{output} is a folder. Name a file with -o, such as pins.toml.")
        folder.mkdir(exist_ok=True)
        lock = open_exclusively(str(folder / "lock"))
    except BlockingIOError:
        raise SamebitsError(f"another search is writing {output}. Wait, or choose another file with -o.") from None
    except OSError as error:
        raise SamebitsError(f"cannot write beside {output}: {error.strerror}. Choose another place with -o.") from None
    try:
        with lock:
            yield folder
    except (KeyboardInterrupt, SamebitsError):
        if (folder / "journal.json").exists():
            say(f"the runs so far are kept in {folder.name}, and the same command will resume from them")
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
