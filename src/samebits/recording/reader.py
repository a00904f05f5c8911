"""Reads and validates a recording. Operations stay compressed, and are decoded a block at a time."""

import bisect
import contextlib
import functools
import itertools
import operator
import os
import typing
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from samebits.recording import container, records
from samebits.recording.container import RecordingError, damaged, is_recording
from samebits.recording.embedded import Extent, opened_within
from samebits.recording.fingerprint import fingerprint_size, private_fingerprint
from samebits.recording.privacy import private_header, private_record, private_step
from samebits.recording.records import Argument, Facts, Grade, Header, Layout, Operation, Record, Site, Step, Write
from samebits.recording.rows import ROW_BYTES
from samebits.recording.steps import check_optimizer, check_step

__all__ = ["Recording", "is_recording", "read_recording"]

_FREE_EXPANSION = 256 << 20
_MOST_EXPANSION = 1000
_MOST_HELD_BYTES = 16 << 20  # later blocks are read from the file again when they are needed
_BLOCK_LIMIT = msgspec.Meta(max_length=container.MOST_RECORDS_IN_BLOCK)
_RECORDS = msgspec.msgpack.Decoder(Annotated[list[Record], _BLOCK_LIMIT])
_RAW_RECORDS = msgspec.msgpack.Decoder(Annotated[list[msgspec.Raw], _BLOCK_LIMIT])
_RECORD = msgspec.msgpack.Decoder(Record)
_STEPS = msgspec.msgpack.Decoder(Annotated[list[Step], _BLOCK_LIMIT])
_LAST_KNOWN_TAG = max(kind.__struct_config__.tag for kind in typing.get_args(Record))
_NO_END = "the program was killed, the disk was full, or the file was copied in part"


class _Tagged(msgspec.Struct, array_like=True):
    tag: int


class Recording:
    header: Header

    def __init__(self, path: str) -> None:
        self.path = path
        self.sites: list[Site] = []
        self.layouts: list[Layout] = []
        self.names: list[str] = []
        self.facts: Facts = {}  # as they last stood
        self.settings: list[tuple[int, Facts]] = []  # each change, with the first operation that it holds for
        self.printed: dict[str, float] = {}
        self.lines: list[records.Line] = []
        self.written: list[records.Written] = []
        self.packages: dict[str, str] = {}
        self.status: int | None = None
        self.children: list[Recording] = []  # the processes that it started, and theirs
        self.unseen: dict[str, int] = {}
        self.parameters: dict[int, str] = {}  # by value
        self.optimizers: list[records.Optimizer] = []
        self.shown: list[records.Shown] = []
        self.step_count = 0
        self.cut_short: str | None = _NO_END
        # One entry per operation.
        self.name_numbers = array("i")
        self.site_numbers = array("i")
        self.threads = array("i")
        self.grades: list[Grade | None] = []  # its own, or else the latest of the same operator and type at its site
        self.first_values = array("q", [0])  # and one past the end
        self.first_reads = array("q", [0])  # likewise, into `read_values`
        self.read_values = array("q")
        # One entry per value.
        self.producers = array("q")
        self.value_layouts = array("i")
        self.value_offsets = array("q")
        self.value_rests = array("q")
        self.value_hashes = array("q")  # equal for equal bits, within this process

        self.discarded: set[int] = set()
        # By the index of each exit. A training run has some in every block, which need not be decoded again for them.
        self.exit_arguments: dict[int, dict[str, Argument]] = {}

        self._is_made_private = False
        self._open: Callable[[], BinaryIO] = functools.partial(_opened, os.path.abspath(path))
        self._step_blocks: list[Extent] = []
        self._latest_grades: dict[tuple[int, str, str], Grade] = {}
        self._name_numbers: dict[str, int] = {}
        self._distinct_arguments: dict[str, dict[str, Argument]] = {}
        self._fingerprint_sizes: list[int] = []  # by layout
        self._hashed_sizes: list[int] = []
        self._blocks: list[bytes | Extent] = []
        self._block_starts = array("q")
        self._tensors: dict[str, list[tuple[int, int]]] = {}
        self._operations_in = functools.lru_cache(maxsize=64)(self._decode_operations)
        self._latest: tuple[int, list[Operation]] = 0, []

    def __len__(self) -> int:
        return len(self.name_numbers)

    def __iter__(self) -> Iterator[Operation]:
        for number in range(len(self._blocks)):
            yield from self._operations_in(number)

    def __getitem__(self, index: int) -> Operation:
        start, operations = self._latest
        if not start <= index < start + len(operations):
            number = bisect.bisect_right(self._block_starts, index) - 1
            start, operations = self._latest = self._block_starts[number], self._operations_in(number)
        return operations[index - start]

    def operations_at(self, indices: NDArray[np.int64]) -> list[Operation]:
        starts = np.asarray(self._block_starts)
        numbers = np.searchsorted(starts, indices, "right") - 1
        blocks = map(self._operations_in, numbers.tolist())
        return list(map(operator.getitem, blocks, (indices - starts[numbers]).tolist()))

    def name_at(self, index: int) -> str:
        return self.names[self.name_numbers[index]]

    def site_at(self, index: int) -> Site:
        return self.sites[self.site_numbers[index]]

    def reads_at(self, index: int) -> "array[int]":
        return self.read_values[self.first_reads[index] : self.first_reads[index + 1]]

    def values_at(self, index: int) -> range:
        return range(self.first_values[index], self.first_values[index + 1])

    def indices_named(self, *names: str) -> list[int]:
        wanted = {self._name_numbers[name] for name in names if name in self._name_numbers}
        return np.flatnonzero(np.isin(self.name_numbers, list(wanted))).tolist() if wanted else []

    def layout_of(self, value: int) -> Layout:
        return self.layouts[self.value_layouts[value]]

    def write_of(self, value: int) -> Write:
        producer = self.producers[value]
        return self[producer].writes[value - self.first_values[producer]]

    def facts_at(self, index: int) -> Facts:
        """The machine as it stood at an operation. What was only learnt later, such as the GPU, is included."""
        facts = dict(self.facts)
        for start, changes in self.settings:
            if start > index:
                break
            facts.update(changes)
        return facts

    def kept_bytes(self, key: str, expected_size: int) -> bytes:
        """The data of a tensor in a full recording."""
        data = bytearray()
        with self._open() as file:
            for position, size in self._tensors.get(key, []):
                file.seek(position)
                data += self._expanded(file.read(size))
                if len(data) > expected_size:
                    break
        if len(data) != expected_size:
            raise damaged(self.path, f"a kept tensor does not have the {expected_size} bytes that its shape needs")
        return bytes(data)

    def steps(self, first: int = 0) -> Iterator[Step]:
        """The digests from that step on. They stay on disk, and are read a block at a time."""
        with _reading(self.path), self._open() as file:
            read = functools.partial(self._steps_in, file)
            start = bisect.bisect_left(self._step_blocks, first, key=lambda at: read(at)[-1].number) if first else 0
            for extent in self._step_blocks[start:]:
                yield from (step for step in read(extent) if step.number >= first)

    def _steps_in(self, file: BinaryIO, extent: Extent) -> list[Step]:
        file.seek(extent.position)
        steps: list[Step] = _STEPS.decode(self._expanded(file.read(extent.size)))
        if not steps:
            raise ValueError("a block of steps is empty")
        if self._is_made_private:
            steps = [private_step(step) for step in steps]
        for step in steps:
            check_step(step, self.optimizers, self.header.private)
        return steps

    def _expanded(self, payload: bytes) -> bytes:
        try:
            if not 0 <= zstandard.frame_content_size(payload) <= container.LARGEST_BLOCK:
                raise damaged(self.path, f"a block expands to over the limit of {container.LARGEST_BLOCK >> 20} MiB")
            return zstandard.ZstdDecompressor().decompress(payload)
        except zstandard.ZstdError as error:
            raise damaged(self.path, f"a block cannot be expanded ({error})") from None

    def _decode_operations(self, number: int) -> list[Operation]:
        block = self._blocks[number]
        if isinstance(block, bytes):
            return [record for record in self._records(self._expanded(block)) if type(record) is Operation]
        with _reading(self.path), self._open() as file:
            file.seek(block.position)
            data = self._expanded(file.read(block.size))
            return [record for record in self._records(data) if type(record) is Operation]

    def _records(self, data: bytes) -> Iterable[Record]:
        return map(self._made_private, _decoded(data)) if self._is_made_private else _decoded(data)

    def _made_private(self, record: Record) -> Record:
        shown = (record.write,) if isinstance(record, records.Shown) else ()
        for write in record.writes if isinstance(record, Operation) else shown:
            if write.layout < len(self.layouts):
                write.fingerprint = private_fingerprint(write.fingerprint, self.layouts[write.layout])
                write.rows = b""
        return private_record(record)

    def _load(self, file: BinaryIO, allowance: int, as_private: bool) -> None:
        embedded: dict[bytes, list[Extent]] = {}
        blocks = container.read_blocks(file, self.path)
        first = next(blocks, None)
        if first is None or first.kind != container.HEADER:
            raise damaged(self.path, "it has no header")
        self.header = msgspec.msgpack.decode(self._expanded(first.payload), type=Header)
        if self.header.fingerprint not in (container.FINGERPRINT_NAME, container.FINGERPRINT_WITHOUT_MOMENTS):
            raise RecordingError(f"{self.path} has fingerprints from a newer samebits. Upgrade samebits.")
        if as_private and not self.header.private:
            self.header, self._is_made_private = private_header(self.header), True
        for block in blocks:
            if block.kind == container.TENSOR:
                skip = container.TENSOR_KEY_BYTES
                piece = block.position + skip, max(0, len(block.payload) - skip)
                self._tensors.setdefault(block.payload[:skip].hex(), []).append(piece)
            elif block.kind == container.PROCESS:
                skip = container.PROCESS_KEY_BYTES
                embedded.setdefault(block.payload[:skip], []).append(
                    Extent(block.position + skip, max(0, len(block.payload) - skip))
                )
            elif block.kind == container.STEPS:
                self._step_blocks.append(Extent(block.position, len(block.payload)))
                self.cut_short = _NO_END
            elif block.kind == container.RECORDS:
                data = self._expanded(block.payload)
                allowance -= len(data)
                if allowance < 0:
                    raise damaged(self.path, f"it expands to over {_MOST_EXPANSION} times its size")
                is_held = block.position < _MOST_HELD_BYTES
                self._blocks.append(block.payload if is_held else Extent(block.position, len(block.payload)))
                self._block_starts.append(len(self))
                self._take_in(self._records(data))
        self._check_dataflow()
        if self._step_blocks:
            self.step_count = self._steps_in(file, self._step_blocks[-1])[-1].number + 1
        for extents in embedded.values():
            child = Recording(self.path)
            child._open = functools.partial(opened_within, self._open, extents)
            with child._open() as own_file:
                child._load(own_file, _MOST_EXPANSION * sum(extent.size for extent in extents), as_private)
            self.children += [child, *child.children]
            child.children = []

    @property
    def is_format_1(self) -> bool:
        return self.header.fingerprint == container.FINGERPRINT_WITHOUT_MOMENTS

    def _take_in(self, block: Iterable[Record]) -> None:
        operations: list[Operation] = []
        for record in block:
            if type(record) is Operation:
                operations.append(record)
                self.cut_short = _NO_END
            elif type(record) is records.Settings:
                self.settings.append((len(self) + len(operations), record.facts))
                self.facts.update(record.facts)
            else:
                self._note(record)
        self._index(operations)

    def _index(self, operations: list[Operation]) -> None:
        """A column at a time, which takes half as long as an operation at a time."""
        reads = [read for operation in operations for read in operation.reads]
        writes = [write for operation in operations for write in operation.writes]
        sites, layouts = [operation.site for operation in operations], [write.layout for write in writes]
        if max(sites, default=-1) >= len(self.sites):
            raise ValueError("an operation names a site that is not there")
        if max({read.layout for read in reads}.union(layouts), default=-1) >= len(self.layouts):
            raise ValueError("an operation names a layout that is not there")
        for layout, size, row_bytes in {(write.layout, len(write.fingerprint), len(write.rows)) for write in writes}:
            if size not in (0, self._fingerprint_sizes[layout]) or row_bytes % ROW_BYTES:
                raise ValueError("a fingerprint does not fit its tensor")
        names = [operation.name for operation in operations]
        for name in dict.fromkeys(names):
            if self._name_numbers.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        for index, each in enumerate(operations, len(self)) if records.EXIT in names else ():
            if each.name == records.EXIT:
                self.exit_arguments[index] = self._distinct_arguments.setdefault(repr(each.arguments), each.arguments)
        self.producers.fromlist([index for index, each in enumerate(operations, len(self)) for _ in each.writes])
        self.name_numbers.fromlist([self._name_numbers[name] for name in names])
        self.site_numbers.fromlist(sites)
        self.threads.fromlist([operation.thread for operation in operations])
        self.grades += self._grades_of(operations)
        _extend_starts(self.first_values, [len(operation.writes) for operation in operations])
        _extend_starts(self.first_reads, [len(operation.reads) for operation in operations])
        self.read_values.fromlist([read.value for read in reads])
        self.value_layouts.fromlist(layouts)
        self.value_offsets.fromlist([write.offset for write in writes])
        self.value_rests.fromlist([write.rest for write in writes])
        self.value_hashes.fromlist([hash(write.fingerprint[: self._hashed_sizes[write.layout]]) for write in writes])
        self.discarded.update([write.discards for write in writes if write.discards >= 0])

    def _grades_of(self, operations: list[Operation]) -> list[Grade | None]:
        grades, latest, layouts = [], self._latest_grades, self.layouts
        for operation in operations:
            key = operation.site, operation.name, layouts[operation.writes[0].layout].dtype if operation.writes else ""
            if operation.grade is not None:
                latest[key] = operation.grade
            grades.append(latest.get(key))
        return grades

    def _check_dataflow(self) -> None:
        """Every value is written before it is used."""
        if (self.read_values >= np.repeat(np.asarray(self.first_values)[:-1], np.diff(self.first_reads))).any():
            raise ValueError("an operation reads a value that is not there")
        if (self.value_rests >= np.arange(len(self.value_rests))).any():
            raise ValueError("an operation's output refers to something that is not there")

    def _note(self, record: Record) -> None:
        if isinstance(record, Site):
            self.sites.append(record)
        elif isinstance(record, Layout):
            if len(record.shape) != len(record.strides) or record.size >= 2**63:
                raise ValueError("a tensor has an impossible shape")
            self.layouts.append(record)
            size, hashed = fingerprint_size(record, self.header.private, not self.is_format_1)
            self._fingerprint_sizes.append(size)
            self._hashed_sizes.append(hashed)
        elif isinstance(record, records.Parameter):
            self.parameters[record.value] = record.name
        elif isinstance(record, records.Printed):
            self.printed = record.numbers
        elif isinstance(record, records.Lines):
            self.lines += record.lines
        elif isinstance(record, records.Written):
            self.written.append(record)
        elif isinstance(record, records.Packages):
            self.packages = record.versions
        elif isinstance(record, records.Unseen):
            self.unseen[record.what] = record.count
        elif isinstance(record, records.Optimizer):
            check_optimizer(record, len(self.sites))
            self.optimizers.append(record)
        elif isinstance(record, records.Shown):
            if record.site >= len(self.sites) or record.write.layout >= len(self.layouts):
                raise ValueError("a result refers to something that is not there")
            if len(record.write.fingerprint) not in (0, self._fingerprint_sizes[record.write.layout]):
                raise ValueError("a fingerprint does not fit its tensor")
            self.shown.append(record)
        elif isinstance(record, records.End):
            self.cut_short, self.status = record.cut_short, record.status


def _extend_starts(starts: "array[int]", counts: list[int]) -> None:
    starts.fromlist(list(itertools.accumulate(counts, initial=starts.pop())))


def _opened(path: str) -> BinaryIO:
    return open(path, "rb")


def _decoded(data: bytes) -> list[Any]:
    try:
        return _RECORDS.decode(data)
    except msgspec.ValidationError:
        # A later release may add kinds of record.
        raw_records = _RAW_RECORDS.decode(data)
        return [
            _RECORD.decode(raw)
            for raw in raw_records
            if msgspec.msgpack.decode(raw, type=_Tagged).tag <= _LAST_KNOWN_TAG
        ]


def read_recording(path: str | os.PathLike[str], as_private: bool = False) -> Recording:
    """`as_private` reads it as if it had been recorded privately, for comparing it with one that was."""
    name = os.fspath(path)
    recording = Recording(name)
    with _reading(name), open(name, "rb") as file:
        recording._load(file, _FREE_EXPANSION + _MOST_EXPANSION * os.fstat(file.fileno()).st_size, as_private)
    return recording


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordingError(f"cannot read {name}: {error.strerror}. Name a file from `samebits record`.") from None
    except RecursionError:
        raise damaged(name, "its records are nested too deeply") from None
    except (msgspec.DecodeError, ValueError, OverflowError) as error:
        raise damaged(name, str(error)[:200]) from None
