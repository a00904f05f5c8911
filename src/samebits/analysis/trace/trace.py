"""One run, with what the analysis derives from it alone."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from samebits.analysis.trace.jobs import Job
from samebits.analysis.trace.processes import Merged
from samebits.operators import PRODUCTS, Kind, kind_of
from samebits.recording.dtypes import element_type
from samebits.recording.records import (
    AFTER_THE_LIMIT,
    HANDOVER,
    LIBRARY_FOLDER,
    OUTSIDE_WRITE,
    WATCH,
    Frame,
    Grade,
    Site,
)

DEAD, LIVE, FEEDS_RESULTS = range(3)
_OPERATIONS_AT_ONCE = 1 << 16  # where whole columns of a long run would take too much memory
Name = TypeVar("Name")
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]


def column(values: "Sequence[int] | array[int] | NDArray[np.integer]") -> Indices:
    return np.asarray(values, np.int64)


def starts_of(counts: Indices | Sequence[int]) -> Indices:
    """Of pieces that are laid end to end, and one past the end: 2, 3 give 0, 2, 5."""
    return np.concatenate([[0], np.cumsum(column(counts))])


def ranges(starts: Indices, counts: Indices) -> Indices:
    """Laid end to end: starts 10, 20 and counts 2, 3 give 10, 11, 20, 21, 22."""
    places = starts_of(counts)
    return np.repeat(starts - places[:-1], counts) + np.arange(places[-1])


def places_by_number(numbers: Indices) -> list[Indices]:
    """Where each stands, from the smallest up: 7, 5, 7 give [1] and [0, 2]."""
    order = np.argsort(numbers, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []


class Trace:
    """Operations are known by their index, and the tensors that they wrote by their number as a value."""

    def __init__(self, job: Job, folds_replicas: bool = False) -> None:
        working = [each for each in job.processes if len(each) or each is job.recording]
        self.job = job
        self.label = job.label
        self.recording = recording = Merged(working, folds_replicas) if len(working) > 1 else job.recording
        self.kinds = [kind_of(name) for name in recording.names]
        self.sizes = [layout.size for layout in recording.layouts]
        self._size_column = column(self.sizes)
        self.elements = [element_type(layout.dtype) for layout in recording.layouts]
        self.are_backward = np.array([site.backward for site in recording.sites], bool)[recording.site_numbers]
        self.first_backward = int(self.are_backward.argmax()) if self.are_backward.any() else None
        self.has_hit_its_limit = any(what.startswith(AFTER_THE_LIMIT) for what in recording.unseen)
        self.is_partial = bool(recording.cut_short) or self.has_hit_its_limit
        # A hash does not tell how many zeros a tensor ends with.
        hashes = column(recording.value_hashes) ^ self._size_column[column(recording.value_layouts)]
        self.hashes = array("q", hashes.tobytes())
        self.collectives = self.indices_where(lambda kind: kind.is_collective)
        self.recomputed_sites = self._recomputed_sites()
        self.origins = self._origins()
        self.parameters = self._parameters()
        self.watched = recording.indices_named(WATCH)
        self.exits = self._exits()
        self.has_batch_norms = any(kind.family == "batch_norm" for kind in self.kinds)
        self.has_graphs = any(kind.is_of_a_graph for kind in self.kinds)
        self.leaves = self._leaves()
        # These depend on what it is compared with. See `results.py`.
        self.results: list[int] = []
        self.levels = bytearray()
        self.replicated: dict[int, str] | None = None  # when a job's ranks are compared with each other, the results

    def kind_at(self, index: int) -> Kind:
        return self.kinds[self.recording.name_numbers[index]]

    def kind_of_value(self, value: int) -> Kind:
        return self.kind_at(self.recording.producers[value])

    def rank_at(self, index: int) -> int | None:
        return self.recording.rank_at(index) if isinstance(self.recording, Merged) else None

    def is_in_main_process(self, index: int) -> bool:
        """In the one that did most of the work, unless the job has ranks."""
        recording = self.recording
        return len(self.job.ranks) < 2 and (not isinstance(recording, Merged) or recording.is_main_at(index))

    def indices_where(self, is_wanted: Callable[[Kind], bool]) -> list[int]:
        return self.recording.indices_named(*itertools.compress(self.recording.names, map(is_wanted, self.kinds)))

    def size_of(self, value: int) -> int:
        return self.sizes[self.recording.value_layouts[value]]

    def sizes_of(self, values: Indices) -> Indices:
        return self._size_column[column(np.take(self.recording.value_layouts, values))]

    def unit_of(self, value: int) -> float:
        return self.elements[self.recording.value_layouts[value]].unit

    def first_size(self, index: int) -> int:
        """Of an operation's first output; 0 if it has none."""
        value = self.recording.first_values[index]
        return self.sizes[self.recording.value_layouts[value]] if value < self.recording.first_values[index + 1] else 0

    def is_discrete(self, value: int) -> bool:
        return not self.unit_of(value)

    @cached_property
    def are_real(self) -> Flags:
        """By value: whether it is not discrete."""
        return np.array([element.unit > 0 for element in self.elements], bool)[self.recording.value_layouts]

    def is_live(self, value: int) -> bool:
        return bool(self.levels[self.recording.producers[value]])

    def is_backward(self, value: int) -> bool:
        return self.recording.site_at(self.recording.producers[value]).backward

    def is_recomputed(self, index: int) -> bool:
        return self.recording.site_numbers[index] in self.recomputed_sites

    def is_condition(self, index: int) -> bool:
        """A single truth value that left PyTorch. Libraries test many, and they are no sign of what the user wants."""
        values = self.recording.values_at(index)
        return all(self.size_of(v) == 1 and self.recording.layout_of(v).dtype == "bool" for v in values)

    def is_in_library(self, index: int) -> bool:
        frames = self.recording.site_at(index).frames
        return bool(frames) and LIBRARY_FOLDER.search(frames[0].file) is not None

    def is_computation(self, index: int) -> bool:
        """Not data that comes in, a copy of it, or a look at it."""
        kind = self.kind_at(index)
        return not (kind.is_source or kind.is_result or kind.family == "copy") and bool(self.recording.reads_at(index))

    def changes_nothing(self, index: int) -> bool:
        """Whether it gives back one of its operands."""
        operands = {self.hashes[value] for value in self.recording.reads_at(index) if value >= 0}
        return any(self.hashes[value] in operands for value in self.recording.values_at(index)[:1])

    def is_stored(self, value: int) -> bool:
        """Data or a weight, as opposed to what the program computes from them."""
        origin = self.origins[value]
        return origin in self.parameters or not self.recording.reads_at(self.recording.producers[origin])

    def matrices_at(self, index: int) -> list[int]:
        """The stored values that it reads as matrices. A weight from a checkpoint file may itself be flat."""
        reads = (read for read in self.recording[index].reads if read.value >= 0 and self.is_stored(read.value))
        shapes = ((read.value, self.recording.layouts[read.layout].shape) for read in reads)
        return [value for value, shape in shapes if sum(n > 1 for n in shape) > 1 and not self.is_discrete(value)]

    def dataflow(self, step: Literal[1, -1] = 1) -> Iterator[tuple[int, int]]:
        """For each use of a value, in order or in reverse: the operation that made it, and the one that uses it."""
        pieces = map(self._uses_from, range(0, len(self.recording), _OPERATIONS_AT_ONCE)[::step])
        return itertools.chain.from_iterable(zip(makers.data[::step], users.data[::step]) for makers, users in pieces)

    def _uses_from(self, start: int) -> tuple[Indices, Indices]:
        """An operation uses what it reads, and what it writes into."""
        recording, piece = self.recording, slice(start, start + _OPERATIONS_AT_ONCE + 1)
        values, users = [], []
        for used, firsts in (
            (recording.read_values, recording.first_reads[piece]),
            (recording.value_rests, recording.first_values[piece]),
        ):
            own = column(used[firsts[0] : firsts[-1]])
            values.append(own[own >= 0])
            users.append(np.repeat(start + np.arange(len(firsts) - 1), np.diff(firsts))[own >= 0])
        order = np.argsort(np.concatenate(users), kind="stable")
        return column(recording.producers)[np.concatenate(values)[order]], np.concatenate(users)[order]

    def is_activation(self, value: int) -> bool:
        """Computed by a layer, or from a layer's output. Positions, masks and rearranged weights are not."""
        return bool(self._after_a_layer[self.recording.producers[value]])

    @cached_property
    def _after_a_layer(self) -> bytearray:
        flags = bytearray(len(self.recording))
        for index in self.indices_where(lambda kind: kind.is_weighted):
            flags[index] = not self._gives_only_indices(index)
        for maker, user in self.dataflow():
            if flags[maker]:
                flags[user] = True
        return flags

    def _gives_only_indices(self, index: int) -> bool:
        """The integers of a quantised product or embedding stand for real numbers."""
        layouts = map(self.recording.layout_of, values := self.recording.values_at(index))
        is_quantised = self.kind_at(index).family in PRODUCTS or any(each.dtype.endswith("int8") for each in layouts)
        return all(map(self.is_discrete, values)) and not is_quantised

    @cached_property
    def returned(self) -> list[int]:
        """The exits that are outputs of an exported model."""
        return [i for i in self.exits if self.has_graphs and self.recording.exit_arguments[i].get("how") == "run"]

    def calls_like(self, index: int) -> list[int]:
        """All calls of this operator from this site."""
        sites, names = column(self.recording.site_numbers), column(self.recording.name_numbers)
        return np.flatnonzero((sites == sites[index]) & (names == names[index])).tolist()

    def draws_among(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if "generator" in (self.recording[index].details or ())]

    @cached_property
    def draws(self) -> list[int]:
        return [index for index, operation in enumerate(self.recording) if "generator" in (operation.details or ())]

    def readers_of(self, value: int) -> list[int]:
        """The operations that read this value or a copy of it, in order."""
        origins, readers = self._readers
        start, end = np.searchsorted(origins, [self.origins[value], self.origins[value] + 1])
        return list(dict.fromkeys(readers[start:end].tolist()))

    def are_read_by(self, is_wanted: Callable[[Kind], bool]) -> Flags:
        """By value: whether such an operation is among `readers_of` it."""
        recording, origins = self.recording, column(self.origins)
        are_wanted = np.array(list(map(is_wanted, self.kinds)), bool)[recording.name_numbers]
        reads = column(recording.read_values)[np.repeat(are_wanted, np.diff(recording.first_reads))]
        is_read = np.zeros(len(origins), bool)
        is_read[origins[reads[reads >= 0]]] = True
        return is_read[origins]

    @cached_property
    def _readers(self) -> tuple[Indices, Indices]:
        origins = np.append(column(self.origins), -1)[column(self.recording.read_values)]
        readers = np.repeat(np.arange(len(self.recording)), np.diff(column(self.recording.first_reads)))
        order = np.argsort(origins, kind="stable")
        return origins[order], readers[order]

    def with_updates(self, parameters: dict[int, Name]) -> dict[int, Name]:
        """Adds the values that parameters take later. Batch statistics drop out: no in-place operator writes them."""
        recording, names = self.recording, dict(parameters)
        in_place = (n for n in recording.names if kind_of(n).is_in_place or n == OUTSIDE_WRITE)
        for index in recording.indices_named(*in_place):
            reads, values = recording.reads_at(index), recording.values_at(index)
            if reads and values and reads[0] in names:
                names[values[0]] = names[reads[0]]
        return names

    @cached_property
    def weights(self) -> dict[int, int]:
        """Every value of the stored tensors that layers apply, updates included, with the first value of each."""
        recording = self.recording
        applied = (
            i
            for i in range(len(recording) if self.first_backward is None else self.first_backward)
            if self.kind_at(i).is_weighted
        )
        roots = {self.origins[v] for i in applied for v in recording.reads_at(i) if v >= 0 and self.is_stored(v)}
        roots |= set(self.parameters)
        return self.with_updates({root: root for root in roots})

    @cached_property
    def forward_grades(self) -> dict[tuple[Site, str], Grade]:
        recording = self.recording
        graded = ((index, grade) for index, grade in enumerate(recording.grades) if grade is not None)
        return {(recording.site_at(index), self.kind_at(index).family): grade for index, grade in graded}

    def _recomputed_sites(self) -> frozenset[int]:
        """Activation checkpointing reruns forward code in the backward pass, where the stack lacks its outer end."""
        if self.first_backward is None:
            return frozenset()
        sites = self.recording.sites
        inner_ends = {(s.module, s.frames[:n]) for s in sites if not s.backward for n in range(1, len(s.frames))}
        earlier = set(self.recording.site_numbers[: self.first_backward])
        return frozenset(
            number
            for number, site in enumerate(sites)
            if not site.backward and number not in earlier and (site.module, _within_backward(site)) in inner_ends
        )

    def _origins(self) -> "array[int]":
        """For each value, the one that it is a copy or a cast of, or itself."""
        recording = self.recording
        origins = array("q", np.arange(len(recording.producers), dtype=np.int64).tobytes())
        for index in self.indices_where(lambda kind: kind.family == "copy"):
            reads, values = recording.reads_at(index), recording.values_at(index)
            if len(reads) == len(values) == 1 and reads[0] >= 0:
                origins[values[0]] = origins[reads[0]]
        return origins

    def _exits(self) -> list[int]:
        """Without PyTorch's own reads, and arrays that are only on their way to another library that is recorded."""
        recording = self.recording
        handed_over = {value for index in recording.indices_named(HANDOVER) for value in recording.reads_at(index)}
        return [
            index
            for index, arguments in recording.exit_arguments.items()
            if not arguments.get("internal")
            and (arguments.get("how") not in ("numpy", "run") or handed_over.isdisjoint(recording.reads_at(index)))
        ]

    def _parameters(self) -> dict[int, str]:
        """The values that parameters began with, and those that they were filled from."""
        recording = self.recording
        names: dict[int, str] = {}
        for value, name in recording.parameters.items():
            while 0 <= value < len(recording.producers) and value not in names:
                producer = recording.producers[value]
                if self.first_backward is not None and producer > self.first_backward:
                    break
                names[value] = name
                earlier = [read for read in (*recording.reads_at(producer), recording.value_rests[value]) if read >= 0]
                is_copy = self.origins[value] != value  # perhaps into a buffer that other parameters share
                value = earlier[0] if is_copy or len(set(earlier)) == 1 else -1
        return names

    def _leaves(self) -> list[int]:
        """Operations with a first output, none of whose outputs is read again or overwritten."""
        recording = self.recording
        is_used = np.zeros(len(recording.producers) + 1, bool)  # the extra place takes the -1s
        discarded = [value for value in recording.discarded if value < len(is_used)]
        for values in (recording.read_values, recording.value_rests, discarded):
            is_used[column(values)] = True
        is_leaf = np.diff(recording.first_values) > 0
        is_leaf[column(recording.producers)[is_used[:-1]]] = False
        return [index for index in np.flatnonzero(is_leaf).tolist() if not self.kind_at(index).is_result]


def _within_backward(site: Site) -> tuple[Frame, ...]:
    """Without the `backward` of a program's own autograd function, and its callers."""
    return tuple(itertools.takewhile(lambda frame: frame.function.rpartition(".")[2] != "backward", site.frames))
