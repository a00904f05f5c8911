"""Turns matched values into a plan: which tensors each side keeps, and where b takes a's."""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from samebits.analysis.explain.differences import Difference
from samebits.analysis.explain.graph import Graph
from samebits.analysis.match.matching import Match
from samebits.analysis.measure import State
from samebits.analysis.trace.trace import Trace
from samebits.experiments.compare.plan import Address, Swap, Tap, site_key
from samebits.recording.dtypes import element_bytes

_LEAST_KEPT_BYTES = 4  # for each element, since narrow types are kept as float32


class Pair(NamedTuple):
    """Values of each run that are taken to stand for the same thing."""

    values_a: tuple[int, ...]
    values_b: tuple[int, ...]
    match: Match | None = None  # of the analysis
    is_in_order: bool = False  # they are outputs of the same code


def pair_of(difference: Difference) -> Pair:
    match = difference.match
    values = ((difference.value_a,), (difference.value_b,)) if match is None else (match.values_a, match.values_b)
    return Pair(*values, match, is_in_order=match is None)


def line_in_b(graph: Graph, pair: Pair) -> Hashable:
    """The same for the same operation in another layer."""
    value = graph.b.origins[pair.values_b[0]]
    site = graph.b.recording.site_at(graph.b.recording.producers[value])
    return site.frames[:1], site.backward, graph.b.kind_of_value(value).family


class Route(NamedTuple):
    """How a rerun gets at a pair."""

    theirs: dict[str, Tap]  # by the name that a keeps it under
    targets: list[list[Tap]]  # for each of b's values

    def own(self, pair: Pair) -> dict[str, Tap]:
        return {f"b-{value}": taps[0] for value, taps in zip(pair.values_b, self.targets) if taps}


@dataclass
class Exchange:
    routes: dict[Pair, Route] = field(default_factory=dict)
    operands: dict[str, tuple[Tap, Tap]] = field(default_factory=dict)  # as one operator reads them on each side

    def __or__(self, other: "Exchange") -> "Exchange":
        routes = self.routes | other.routes
        for pair in self.routes.keys() & other.routes.keys():
            both = zip(self.routes[pair].targets, other.routes[pair].targets)
            routes[pair] = routes[pair]._replace(targets=[list(dict.fromkeys(x + y)) for x, y in both])
        return Exchange(routes, self.operands | other.operands)

    def __len__(self) -> int:
        return len(self.routes) + len(self.operands)

    @property
    def keep(self) -> dict[str, Tap]:
        kept = {name: tap for route in self.routes.values() for name, tap in route.theirs.items()}
        return kept | {name: source for name, (source, _) in self.operands.items()}

    @property
    def operand_swaps(self) -> list[Swap]:
        return [Swap([name], target) for name, (_, target) in self.operands.items()]

    @property
    def bytes(self) -> int:
        layouts = (tap.layout for tap in self.keep.values())
        return sum(layout.size * max(_LEAST_KEPT_BYTES, element_bytes(layout.dtype)) for layout in layouts)


class _Taps:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._recording = trace, trace.recording
        self._calls = functools.cache(self._numbered_calls)

    def _numbered_calls(self, name: str) -> dict[int, Address]:
        counts: dict[str, int] = {}
        addresses = {}
        key_of = functools.cache(site_key)
        for index in self._recording.indices_named(name):
            if self._trace.is_in_main_process(index):
                key = key_of(self._recording.site_at(index))
                counts[key] = counts.get(key, -1) + 1
                addresses[index] = Address(name, key, counts[key])
        return addresses

    def _address(self, index: int) -> Address | None:
        """None for what no dispatched operator did, such as data that came in."""
        name = self._recording.name_at(index)
        return self._calls(name).get(index) if name.startswith("aten.") else None

    def at_output(self, value: int) -> Tap | None:
        producer = self._recording.producers[value]
        address, position = self._address(producer), value - self._recording.first_values[producer]
        return None if address is None else Tap(address, self._recording.layout_of(value), position)

    def at_read(self, index: int, position: int) -> Tap | None:
        address, operation = self._address(index), self._recording[index]
        for name, given in operation.arguments.items():
            items = given if isinstance(given, list) else [given]
            if address is not None and {"tensor": position} in items:
                layout = self._recording.layouts[operation.reads[position].layout]
                return Tap(address, layout, argument=name, item=items.index({"tensor": position}))
        return None

    def at_readers(self, value: int, among: Iterable[int]) -> list[Tap]:
        recording = self._recording
        reads = ((index, n) for index in among for n, each in enumerate(recording.reads_at(index)) if each == value)
        taps = filter(None, (self.at_read(*read) for read in reads))
        return [replace(tap, layout=recording.layout_of(value), offset=recording.value_offsets[value]) for tap in taps]

    def anywhere(self, value: int) -> list[Tap]:
        """A result is got at in the value that it is a view of."""
        recording, seen = self._recording, looked_at(self._trace, value)
        output = self.at_output(seen)
        if seen != value:
            (read,) = recording[recording.producers[value]].reads
            layout = recording.layouts[read.layout]
            if output and layout.dtype == output.layout.dtype and layout.size == self._trace.size_of(value):
                return [replace(output, layout=layout, offset=read.offset)]
            if self._trace.size_of(seen) != self._trace.size_of(value):
                return []
        value = seen
        return [output] if output else self.at_readers(value, self._trace.readers_of(value))


def looked_at(trace: Trace, value: int) -> int:
    """A result is only a look at another value."""
    reads = trace.recording.reads_at(trace.recording.producers[value])
    is_a_look = trace.kind_of_value(value).is_result and len(reads) == 1 and reads[0] >= 0
    return reads[0] if is_a_look else value


class Planner:
    """Values go from run a to run b."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._taps_a, self._taps_b = _Taps(graph.a), _Taps(graph.b)

    def outputs(self, difference: Difference) -> Exchange | None:
        """None if these values cannot be swapped."""
        return self.of_pair(pair_of(difference)) if _fits(difference) else None

    def of_pair(self, pair: Pair) -> Exchange | None:
        a, b, matching = self._graph.a, self._graph.b, self._graph.matching
        if pair.match is None or pair.match.link == pair.values_a[0]:
            return self._exchange(pair, [self._taps_b.anywhere(value) for value in pair.values_b])
        # The value has another counterpart too, so only the readers that make it this one's get the other run's.
        readers = {matching.side_a.partners[index] for value in pair.values_a for index in a.readers_of(value)}
        readers &= {index for value in pair.values_b for index in b.readers_of(value)}
        return self._exchange(pair, [self._taps_b.at_readers(value, readers) for value in pair.values_b])

    def inputs(self, difference: Difference) -> Exchange | None:
        """What its operations read from before, for them alone."""
        clue, found = self._graph.clue_of(difference), Exchange()
        if difference.is_guessed or difference.reads_other_values:
            return None
        if difference.span is None:
            return self._operands(clue.a.index, clue.b.index)
        readers = clue.b.indices or self._graph.b.readers_of(difference.value_b)
        for source in clue.inputs:
            pair = pair_of(source)
            taps = [self._taps_b.at_readers(value, readers) for value in pair.values_b]
            if not _fits(source) or (exchange := self._exchange(pair, taps)) is None:
                return None
            found |= exchange
        return found

    def _operands(self, index: int, partner: int) -> Exchange | None:
        """Just as one operator reads them on both sides, which also serves for a buffer that was filled in parts."""
        a, b, found = self._graph.a, self._graph.b, Exchange()
        for position, (value, other) in enumerate(zip(a.recording.reads_at(index), b.recording.reads_at(partner))):
            if min(value, other) < 0 or (a.hashes[value] == b.hashes[other] and a.recording.value_rests[value] < 0):
                continue
            source, target = self._taps_a.at_read(index, position), self._taps_b.at_read(partner, position)
            if source is None or target is None or source.layout.size != target.layout.size:
                return None
            found.operands[f"a-{index}-{position}"] = source, target
        return found

    def _exchange(self, pair: Pair, targets: list[list[Tap]]) -> Exchange | None:
        a, b = self._graph.a, self._graph.b
        sources = [self._taps_a.anywhere(value)[:1] for value in pair.values_a]
        is_as_large = sum(map(a.size_of, pair.values_a)) == sum(map(b.size_of, pair.values_b))
        may_have_spare_rows = pair.match.measure.rows if pair.match else not pair.is_in_order
        if not all(sources) or not any(targets) or not (is_as_large or may_have_spare_rows):
            return None
        return Exchange({pair: Route({f"a-{value}": tap for value, (tap,) in zip(pair.values_a, sources)}, targets)})


def _fits(difference: Difference) -> bool:
    return difference.state is not State.RESHAPED and difference.factor == 1
