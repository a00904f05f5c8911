"""Which pairs of values two implementations keep for an experiment, and which of those can be swapped."""

from collections.abc import Iterator

from samebits.analysis.explain.graph import Graph
from samebits.experiments.compare.layers import is_firm, pairs_by_weights
from samebits.experiments.compare.taps import Exchange, Pair, Planner, line_in_b
from samebits.recording.dtypes import FLOAT32_UNIT

_MOST_PAIRS = 4000
_NEAREST_PAIRS = 16  # their lines are kept in every layer, before any others


def surroundings(graph: Graph, planner: Planner, position: int, room: int) -> Exchange:
    """The pairs round this operation of b, as many as there is room for."""
    producers, found = graph.b.recording.producers, Exchange()
    pairs = sorted(_pairs(graph), key=lambda pair: min(abs(producers[value] - position) for value in pair.values_b))
    nearest, others = pairs[:_NEAREST_PAIRS], pairs[_NEAREST_PAIRS:]
    lines = {line_in_b(graph, pair) for pair in nearest}
    others.sort(key=lambda pair: line_in_b(graph, pair) not in lines)
    for exchange in filter(None, map(planner.of_pair, (nearest + others)[:_MOST_PAIRS])):
        if exchange.bytes <= room:
            found.routes |= exchange.routes
            room -= exchange.bytes
    return found


def _pairs(graph: Graph) -> list[Pair]:
    """A match of the analysis gives way to a pair by weights that has more of the calls, or other values."""
    matched = {pair[:2]: pair for pair in _matched(graph)}
    owners = {value: pair for pair in matched.values() for value in pair.values_b}
    for pair in pairs_by_weights(graph):
        rivals = {owners[value] for value in pair.values_b if value in owners}
        if not any(_covers(graph, rival, pair) for rival in rivals):
            for rival in rivals:
                matched.pop(rival[:2], None)
            matched[pair[:2]] = pair
            owners |= dict.fromkeys(pair.values_b, pair)
    return list(matched.values())


def _covers(graph: Graph, rival: Pair, pair: Pair) -> bool:
    own, rivals = ({graph.a.origins[value] for value in each.values_a} for each in (pair, rival))
    agrees = rival.match is not None and not rival.match.is_guess
    return {*pair.values_b} <= {*rival.values_b} and (agrees or own <= rivals)


def _matched(graph: Graph) -> Iterator[Pair]:
    a, b, matching = graph.a, graph.b, graph.matching
    for value, link in enumerate(matching.side_a.links):
        if link != value or not a.is_live(value) or a.is_backward(value) or a.is_stored(value):
            continue
        match = matching.matches.get(link)
        if match is not None:
            yield Pair(match.values_a, match.values_b, match)
        elif a.size_of(value) == b.size_of(matching.twins[link]):
            yield Pair((value,), (matching.twins[link],), is_in_order=True)


def is_a_cut(graph: Graph, pair: Pair) -> bool:
    return can_hold(graph, pair) and is_firm(graph, pair)


def can_hold(graph: Graph, pair: Pair) -> bool:
    """A narrower type would round a's values again, and indices are too easily taken for each other."""
    b, value = graph.b, pair.values_b[0]
    is_wide = b.unit_of(value) <= max(graph.a.unit_of(pair.values_a[0]), FLOAT32_UNIT)
    return is_wide and (not b.is_discrete(value) or b.kind_of_value(value).is_result)
