"""The processes of one job as a single recording, in an order in which every value comes before its readers.

A collective's output reads what all its ranks sent, and data that one process hands to another reads the value that it
was made as. So the ranks of a data-parallel step look like the micro-batches of one process.
"""

import collections
import itertools
from array import array
from collections.abc import Hashable, Iterator

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from samebits.operators import RECEIVED, kind_of
from samebits.recording.container import MOST_RECORDS_IN_BLOCK
from samebits.recording.reader import Recording
from samebits.recording.records import INPUT, SITE_DETAILS, Facts, Operation, Read

_SMALLEST_HANDED_OVER = 9  # elements; smaller tensors are equal by chance
_THREADS_PER_PROCESS = 1 << 12

Place = tuple[int, int]  # a process, and one of its operations


class Merged(Recording):
    def __init__(self, processes: list[Recording], folds_replicas: bool) -> None:
        """`folds_replicas` keeps one copy of what ranks compute alike, for a job with another number of ranks."""
        main = next((each for each in processes if each.header.rank == 0), None) or max(processes, key=len)
        super().__init__(processes[0].path)
        self.header, self.facts = processes[0].header, main.facts
        self.cut_short = next((each.cut_short for each in processes if each.cut_short), None)
        self.unseen = dict(sum((collections.Counter(each.unseen) for each in processes), collections.Counter()))
        self.packages = {name: version for each in processes for name, version in each.packages.items()}
        self._processes, self._main = processes, main
        self._owners, self._own_indices = array("i"), array("q")
        self._values = [array("q") for _ in processes]  # by each process's own numbers
        self._starts: list[tuple[int, int]] = []  # of each process's sites and layouts
        for process in processes:
            self._starts.append((len(self.sites), len(self.layouts)))
            self.sites += process.sites
            for layout in process.layouts:
                self._note(layout)
        self._senders = _senders(processes)
        self._value_count = 0
        operations = self._merged(folds_replicas)
        while block := list(itertools.islice(operations, MOST_RECORDS_IN_BLOCK)):
            self._index(block)
        self.grades = [processes[number].grades[index] for number, index in zip(self._owners, self._own_indices)]
        for process, values in reversed(list(zip(processes, self._values))):
            self.parameters |= {values[v]: name for v, name in process.parameters.items() if v < len(values)}

    def __iter__(self) -> Iterator[Operation]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Operation:
        return self._renumbered(self._owners[index], self._own_indices[index])

    def operations_at(self, indices: NDArray[np.int64]) -> list[Operation]:
        return [self[index] for index in indices.tolist()]

    def facts_at(self, index: int) -> Facts:
        return self._processes[self._owners[index]].facts_at(self._own_indices[index])

    def is_main_at(self, index: int) -> bool:
        return self._processes[self._owners[index]] is self._main

    def rank_at(self, index: int) -> int | None:
        return self._processes[self._owners[index]].header.rank

    def _merged(self, folds_replicas: bool) -> Iterator[Operation]:
        done = [0] * len(self._processes)
        kept: dict[Hashable, int] = {}
        repeats: collections.Counter[Hashable] = collections.Counter()

        def is_ready(number: int) -> bool:
            senders = self._senders.get((number, done[number]), ())
            return all(done[other] > index for other, index in senders if other != number)

        while waiting := [number for number, process in enumerate(self._processes) if done[number] < len(process)]:
            number = next(filter(is_ready, waiting), None)
            if number is None:  # each waits for another, so one of the links is a coincidence
                del self._senders[waiting[0], done[waiting[0]]]
                continue
            process = self._processes[number]
            while done[number] < len(process) and is_ready(number):
                if operation := self._add((number, done[number]), kept if folds_replicas else None, repeats):
                    yield operation
                done[number] += 1
                if kind_of(process.name_at(done[number] - 1)).is_collective:
                    break  # a lower rank may go on now, and goes first, as its samples do

    def _add(
        self, place: Place, kept: dict[Hashable, int] | None, repeats: collections.Counter[Hashable]
    ) -> Operation | None:
        """None if it repeats another rank's work."""
        number, index = place
        process, operation = self._processes[number], self._renumbered(*place)
        first = self._value_count
        if kept is not None and operation.writes and process.header.rank is not None:
            reads = () if kind_of(operation.name).is_collective else [(r.value, r.offset) for r in operation.reads]
            hashes = [process.value_hashes[value] for value in process.values_at(index)]
            work = hash((operation.name, process.site_at(index), *hashes, *reads))
            repeats[number, work] += 1
            first = kept.setdefault((work, repeats[number, work]), first)
        self._values[number].extend(range(first, first + len(operation.writes)))
        if first == self._value_count:
            self._owners.append(number)
            self._own_indices.append(index)
            self._value_count += len(operation.writes)
            return operation
        return None

    def _renumbered(self, number: int, index: int) -> Operation:
        process, values = self._processes[number], self._values[number]
        operation, (sites, layouts) = process[index], self._starts[number]
        name, reads = operation.name, self._reads(number, index)
        for other, sender in self._senders.get((number, index), ()):
            if operation.name == INPUT:
                value = self._processes[other].first_values[sender]
                layout = self._processes[other].value_layouts[value] + self._starts[other][1]
                name, reads = RECEIVED, (Read(self._values[other][value], layout),)
            elif other != number:
                reads += self._reads(other, sender)
        writes = tuple(
            replace(
                write,
                layout=write.layout + layouts,
                rest=values[write.rest] if write.rest >= 0 else -1,
                discards=values[write.discards] if 0 <= write.discards < len(values) else -1,
            )
            for write in operation.writes
        )
        details = operation.details and {
            key: value + sites if key in SITE_DETAILS and isinstance(value, int) else value
            for key, value in operation.details.items()
        }
        # Workers share their tasks by chance, as threads do.
        thread = operation.thread + _THREADS_PER_PROCESS * number * (process.header.rank is None)
        site = operation.site + sites
        return Operation(name, site, operation.arguments, reads, writes, thread, operation.grade, details)

    def _reads(self, number: int, index: int) -> tuple[Read, ...]:
        values, layouts = self._values[number], self._starts[number][1]
        return tuple(
            Read(values[read.value] if read.value >= 0 else -1, read.layout + layouts, read.offset)
            for read in self._processes[number][index].reads
        )


def _senders(processes: list[Recording]) -> dict[Place, list[Place]]:
    """For each operation that takes data from other processes, the operations there that it comes from."""
    senders: dict[Place, list[Place]] = {}
    calls: dict[object, list[Place]] = {}
    for number, process in enumerate(processes):
        for index in process.indices_named(*(name for name in process.names if kind_of(name).is_collective)):
            exchange = calls.setdefault(str((process[index].details or {}).get("collective")), [])
            if process.values_at(index):
                senders[number, index] = exchange
            else:
                exchange.append((number, index))
    entered: dict[tuple[int, int], list[Place]] = {}
    for number, process in enumerate(processes):
        for index in process.indices_named(INPUT):
            if (content := _content(process, index)) and not process.reads_at(index):
                entered.setdefault(content, []).append((number, index))
    for number, process in enumerate(processes):
        for index in reversed(range(len(process))):
            content = _content(process, index)
            if content in entered and not kind_of(process.name_at(index)).is_source and process.reads_at(index):
                # Ranks hand each other data only through collectives.
                takers = (p for p in entered[content] if None in (process.header.rank, processes[p[0]].header.rank))
                senders.update((place, [(number, index)]) for place in takers if place[0] != number)
    return senders


def _content(process: Recording, index: int) -> tuple[int, int] | None:
    values = process.values_at(index)
    size = process.layout_of(values[0]).size if values else 0
    return (process.value_hashes[values[0]], size) if size >= _SMALLEST_HANDED_OVER else None
