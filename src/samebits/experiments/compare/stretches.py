"""Where a run of b first parts from a, going by the whole tensors: from values that agree to a pair that does not."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from samebits.analysis.explain.differences import Span
from samebits.analysis.explain.graph import Graph
from samebits.analysis.measure import Way
from samebits.analysis.trace.trace import Trace
from samebits.experiments.compare.layers import is_a_layer, is_firm
from samebits.experiments.compare.specimens import Look, Specimens
from samebits.experiments.compare.suspects import is_slight
from samebits.experiments.compare.taps import Pair
from samebits.operators import LOOKUPS, MOVES_ONLY, PRODUCTS

_MOST_OPERATIONS = 20_000  # of a stretch
_MOST_LINES = 40
_MOST_LAYERS = 4  # one after another
_MOST_LAYERS_BACK = 1
_SHIFTS = frozenset({"roll", "flip"})
_MOVERS = MOVES_ONLY | LOOKUPS | _SHIFTS | {"gather"}


class _Walk(NamedTuple):
    operations: set[int]
    starts: set[int]  # values


class Stretch(NamedTuple):
    pair: Pair
    look: Look
    ends: tuple[int, int]  # the values of the pair that it leads to
    span: Span
    starts: frozenset[int]  # the links of the values that it starts from
    lines: frozenset[Hashable]  # b's, without those that it was widened by
    is_short: bool


class Stretches:
    def __init__(self, graph: Graph, specimens: Specimens) -> None:
        self._graph, self._specimens = graph, specimens
        self._pairs: tuple[dict[int, Pair], dict[int, Pair]] = {}, {}
        for pair in specimens.pairs:
            for own, values in zip(self._pairs, (pair.values_a, pair.values_b)):
                own.update((value, pair) for value in values if value not in own)

    def first(self, is_wanted: Callable[[Pair], bool], cured: Collection[Pair]) -> Stretch | None:
        """To the earliest wanted pair whose difference lasts, in a run that had the `cured` pairs swapped."""
        best, earliest = None, len(self._graph.b.origins)
        for pair in self._specimens.pairs:
            if pair.values_b[0] > earliest:
                break
            look = self._specimens.look(pair)  # wanted or not, it may show how the elements stand
            if look and pair not in cured and is_wanted(pair):
                lasting = (ends for ends in look.differing if ends[1] < earliest and self._lasts(ends[1]))
                if ends := next(lasting, None):
                    best, earliest = (pair, look, ends), ends[1]
        return best and self._stretch(*best, cured)

    def _lasts(self, start: int) -> bool:
        """Until the next cut. Two formulas may part and meet again, and a softmax does not mind a bias on the keys."""
        b, waiting, seen = self._graph.b, [start], {start}
        while waiting:
            value = heapq.heappop(waiting)
            pair = self._pairs[1].get(value) if value != start else None
            look = pair and self._specimens.look(pair)
            is_seen = look is not None and value not in look.lone[1]
            differs = look is not None and any(value == each for _, each in look.differing)
            if pair and is_seen and is_firm(self._graph, pair):
                return differs
            if b.kind_of_value(value).is_result:
                return True
            later = {each for index in b.readers_of(value) for each in b.recording.values_at(index)} - seen
            for each in later if differs or not is_seen else ():
                heapq.heappush(waiting, each)
                seen.add(each)
        return False

    def to(self, pair: Pair, cured: Collection[Pair]) -> Iterator[Stretch]:
        """One for each of the pair's values that differs."""
        if look := self._specimens.look(pair):
            yield from (self._stretch(pair, look, ends, cured) for ends in look.differing)

    def _stretch(self, pair: Pair, look: Look, ends: tuple[int, int], cured: Collection[Pair]) -> Stretch:
        graph = self._graph
        walks = [self._walk(side, look, ends, cured) for side in range(2)]
        here, there = (self._widened(side, walks, look) for side in range(2))
        starts_a, starts_b = (
            {side.links[value]: value for value in walk.starts if side.links[value] >= 0}
            for side, walk in zip(graph.matching.sides, walks)
        )
        lone_a, lone_b = (
            tuple(value for link, value in own.items() if link not in other)
            for own, other in ((starts_a, starts_b), (starts_b, starts_a))
        )
        is_short = _is_short(graph.a, here) and _is_short(graph.b, there)
        span = Span(here, there, lone_starts=(lone_a, lone_b))
        lines = _lines(graph.b, walks[1].operations)
        return Stretch(pair, look, ends, span, frozenset({*starts_a, *starts_b}), lines, is_short)

    def lines_before(self, pair: Pair) -> frozenset[Hashable]:
        """b's, back to the firm pairs before this one."""

        def is_a_cut(value: int) -> bool:
            other = self._pairs[1].get(value, pair)
            return other != pair and is_firm(self._graph, other)

        return _lines(self._graph.b, _walk_back(self._graph.b, pair.values_b[0], is_a_cut).operations)

    def _walk(self, side: int, end: Look, ends: tuple[int, int], cured: Collection[Pair]) -> _Walk:
        def is_sound(value: int) -> bool:
            pair = self._pairs[side].get(value)
            return pair in cured or self._agrees(side, value, pair, end, ends[1])

        return _walk_back(self._graph.matching.sides[side].trace, ends[side], is_sound)

    def _agrees(self, side: int, value: int, pair: Pair | None, end: Look, time: int) -> bool:
        """Up to this value of b. What was moved, and agrees only in other places, may stand in the wrong ones."""
        graph, own = self._graph, self._graph.matching.sides[side]
        look = pair and self._specimens.look(pair)
        link = own.links[value]
        node, match = graph.node_of_link(link), graph.matching.matches.get(link)
        seems_to = link >= 0 and (node < 0 or is_slight(graph.differences[node]))
        if pair is None or look is None:
            way = match.measure.way if match else Way.IN_ORDER
            return seems_to and (way is Way.IN_ORDER or (way is Way.IN_ANY_ORDER and not _only_moves(own.trace, value)))
        if look.is_moved and not seems_to and not (own.trace.is_activation(value) or is_firm(graph, pair)):
            return False  # any run's positions are found among another's
        if any(values[side] == value and values[1] <= time for values in look.differing):
            return False
        if value in look.lone[side] or (look.is_partial and not end.is_partial):
            return False
        return not (look.is_moved and _only_moves(own.trace, value))

    def _widened(self, side: int, walks: list[_Walk], end: Look) -> tuple[int, ...]:
        """With the steps before it that may be at fault although their values agree. Latest first.

        Rows in the wrong order pass through a layer unnoticed, and of two operands in unlike orders either may be
        wrong. A step that was left out may remain as one that changes nothing, or be due in the line that
        reads on. And where only the other side has a layer, this one may have applied the wrong layer just before.
        """
        traces = self._graph.a, self._graph.b
        trace, other, walk, theirs = traces[side], traces[1 - side], walks[side], walks[1 - side]
        lacks_a_shift = _shifts(other, theirs.operations) and not _shifts(trace, walk.operations)
        lacks_a_layer = _depth(other, theirs.operations) and not _depth(trace, walk.operations)
        found, starts = set(walk.operations), [value for value in walk.starts if trace.is_activation(value)]
        looks = (pair and self._specimens.look(pair) for pair in map(self._pairs[side].get, starts))
        reordered = {
            value for value, look in zip(starts, looks) if look and (look.is_reordered or look.is_moved > end.is_moved)
        }
        for value in starts:
            if lacks_a_shift or value in reordered:
                found.update(_back_to(trace, value, lambda index: trace.kind_at(index).family in _MOVERS))
            if lacks_a_layer:
                found.update(_back_to(trace, value, lambda index: is_a_layer(trace, index)))
            if not end.is_uneven:
                found.update(self._since_rows_were_even(side, value))
            if trace.changes_nothing(index := trace.recording.producers[value]) or 0 < len(reordered) < len(starts):
                found.add(index)
        if trace.is_computation(last := max(walk.operations)) and trace.changes_nothing(last):
            found.update(filter(trace.is_computation, trace.readers_of(trace.recording.first_values[last])))
        return tuple(sorted(found, reverse=True))

    def _since_rows_were_even(self, side: int, value: int) -> set[int]:
        """Rows that one side has made or dropped were not compared. Those that came with the input are its padding."""
        trace = self._graph.matching.sides[side].trace

        def is_uneven(each: int) -> bool | None:
            look = (pair := self._pairs[side].get(each)) and self._specimens.look(pair)
            return look.is_uneven if look else None

        if not is_uneven(value):
            return set()
        walk = _walk_back(trace, value, lambda each: not trace.is_activation(each) or is_uneven(each) is False)
        is_near = any(map(trace.is_activation, walk.starts)) and _depth(trace, walk.operations) <= _MOST_LAYERS_BACK
        return walk.operations if is_near else set()


def _walk_back(trace: Trace, end: int, is_a_start: Callable[[int], bool]) -> _Walk:
    recording, waiting = trace.recording, [end]
    walk = _Walk(set(), set())
    for number, value in enumerate(waiting):
        if value < 0 or (index := recording.producers[value]) in walk.operations:
            continue
        if number and is_a_start(value):
            walk.starts.add(value)
        elif len(walk.operations) < _MOST_OPERATIONS:
            walk.operations.add(index)
            waiting += [*recording.reads_at(index), recording.value_rests[value]]
    return walk


def _back_to(trace: Trace, value: int, is_wanted: Callable[[int], bool]) -> list[int]:
    """The steps that each read one value, from a wanted one on. Empty if there is none shortly before."""
    recording = trace.recording
    steps: list[int] = []
    while sum(trace.kind_at(index).is_weighted for index in steps) <= _MOST_LAYERS_BACK:
        steps.append(index := recording.producers[value])
        kind, reads = trace.kind_at(index), [each for each in recording.reads_at(index) if each >= 0]
        if is_wanted(index):  # there may be several in a row
            makers = (recording.producers[each] for each in reads if trace.is_activation(each))
            return steps + [maker for maker in makers if is_wanted(maker)]
        followed = {*filter(trace.is_activation, reads)} or (
            reads[kind.data_operand :][:1] if kind.is_weighted else reads
        )
        if len(followed) != 1:
            break
        (value,) = followed
    return []


def _shifts(trace: Trace, operations: Iterable[int]) -> bool:
    return any(
        trace.kind_at(index).family in _SHIFTS and trace.is_activation(trace.recording.first_values[index])
        for index in operations
    )


def _depth(trace: Trace, operations: Iterable[int]) -> int:
    """The most products with weights that follow one another."""
    recording = trace.recording
    depths: dict[int, int] = {}
    for index in sorted(operations):
        before = (depths.get(recording.producers[value], 0) for value in recording.reads_at(index) if value >= 0)
        depths[index] = max(before, default=0) + (trace.kind_at(index).family in PRODUCTS and is_a_layer(trace, index))
    return max(depths.values(), default=0)


def _is_short(trace: Trace, operations: tuple[int, ...]) -> bool:
    """A swap after half of a model says little."""
    is_within_limits = len(operations) < _MOST_OPERATIONS and len(_lines(trace, operations)) <= _MOST_LINES
    return is_within_limits and _depth(trace, operations) <= _MOST_LAYERS


def _only_moves(trace: Trace, value: int) -> bool:
    """Or scales, which is the same in any order."""
    kind, reads = trace.kind_of_value(value), trace.recording.reads_at(trace.recording.producers[value])
    return kind.family in _MOVERS or (kind.is_arithmetic and len(reads) == 1)


def only_picks(graph: Graph, stretch: Stretch) -> bool:
    """Whether b computes nothing here but takes a part of what agrees, or joins such parts."""
    b = graph.b
    computations = filter(b.is_computation, stretch.span.operations_b)
    return all(b.kind_at(index).family in _MOVERS or b.changes_nothing(index) for index in computations)


def _lines(trace: Trace, operations: Iterable[int]) -> frozenset[Hashable]:
    return frozenset(trace.recording.site_at(index).frames[:1] for index in operations if trace.is_computation(index))
