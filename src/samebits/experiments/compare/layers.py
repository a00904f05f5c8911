"""The values at which two implementations can be cut, since both surely hold the same thing there.

Two values that differ may only have been guessed to belong together. What goes into two layers with the same weight
does belong together, whatever each side has made of that weight: a transpose, a slice, or one matrix for q, k and v.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from samebits.analysis.explain.graph import Graph
from samebits.analysis.match.matching import MatchSide
from samebits.analysis.trace.trace import Trace
from samebits.experiments.compare.taps import Pair
from samebits.operators import PRODUCTS

_MOST_PREPARATION = 64  # values between the stored weights and their use


class _Layer(NamedTuple):
    matrices: frozenset[Hashable]  # the stored tensors that it is made from, by what both sides call them
    stored: frozenset[Hashable]  # with its bias, or a norm that is folded in
    data: int | None  # None if it reads only a part of a value
    output: int


def pairs_by_weights(graph: Graph) -> Iterator[Pair]:
    here, there = map(_layers, graph.matching.sides)
    for matrix, calls in here.items():
        if others := there.get(matrix):
            inputs = ([layer.data for layer in layers] for layers in (calls, others))
            yield from _paired(graph, *inputs)
            if len({layer.stored for layer in (*calls, *others)}) == 1:
                yield from _paired(graph, *([layer.output for layer in layers] for layers in (calls, others)))


def _paired(graph: Graph, here: Sequence[int | None], there: Sequence[int | None]) -> Iterator[Pair]:
    if None not in (*here, *there):
        values_a, values_b = (tuple(dict.fromkeys(v for v in values if v is not None)) for values in (here, there))
        if list(map(graph.a.size_of, values_a)) == list(map(graph.b.size_of, values_b)):
            yield from (Pair((x,), (y,)) for x, y in zip(values_a, values_b))
        else:
            yield Pair(values_a, values_b)


def _layers(side: MatchSide) -> dict[Hashable, list[_Layer]]:
    trace, found = side.trace, collections.defaultdict(list)
    for index in trace.indices_where(lambda kind: kind.family in PRODUCTS):
        if trace.levels[index] and (layer := _layer_at(side, index)) is not None:
            for matrix in layer.matrices:
                found[matrix].append(layer)
    return found


def _layer_at(side: MatchSide, index: int) -> _Layer | None:
    trace, recording = side.trace, side.recording
    reads = [read for read in recording[index].reads if read.value >= 0]
    data = [read for read in reads if trace.is_activation(read.value)] or reads[trace.kind_at(index).data_operand :][:1]
    if len(data) != 1 or recording.site_at(index).backward:
        return None
    stored = _stored_behind(trace, [read.value for read in reads if read is not data[0]])
    names = {value: side.links[value] if side.links[value] >= 0 else (trace.hashes[value],) for value in stored}
    matrices = (value for value in stored if sum(length > 1 for length in recording.layout_of(value).shape) > 1)
    is_whole = trace.sizes[data[0].layout] == trace.size_of(data[0].value)
    return _Layer(
        frozenset(map(names.__getitem__, matrices)),
        frozenset(names.values()),
        side.through_copies(data[0].value) if is_whole else None,
        recording.first_values[index],
    )


def _stored_behind(trace: Trace, values: list[int]) -> list[int]:
    recording, waiting = trace.recording, list(values)
    for value in waiting:
        if len(waiting) > _MOST_PREPARATION:
            return []
        waiting += [
            each for each in recording.reads_at(recording.producers[value]) if each >= 0 and each not in waiting
        ]
    return [value for value in waiting if trace.kind_of_value(value).is_source and not trace.is_discrete(value)]


def is_firm(graph: Graph, pair: Pair) -> bool:
    """Whether both are results, both go into layers, or both come out of them."""
    return bool(_roles(graph.a, pair.values_a[0]) & _roles(graph.b, pair.values_b[0]))


def _roles(trace: Trace, value: int) -> set[str]:
    roles = {"result"} if trace.kind_of_value(value).is_result else set()
    if is_a_layer(trace, trace.recording.producers[trace.origins[value]]):
        roles.add("output")
    if any(is_a_layer(trace, index) and _is_applied_to(trace, index, value) for index in trace.readers_of(value)):
        roles.add("input")
    return roles


def _is_applied_to(trace: Trace, index: int, value: int) -> bool:
    """Before the first layer nothing is an activation yet."""
    reads = [each for each in trace.recording.reads_at(index) if each >= 0]
    data = [*filter(trace.is_activation, reads)] or reads[trace.kind_at(index).data_operand :][:1]
    return trace.origins[value] in map(trace.origins.__getitem__, data)


def is_a_layer(trace: Trace, index: int) -> bool:
    weights = (value for value in trace.recording.reads_at(index) if value >= 0 and not trace.is_discrete(value))
    return trace.kind_at(index).is_weighted and not all(map(trace.is_activation, weights))
