"""The distance along the program, for drawing: each point with its own figures, and where its difference began."""

from collections.abc import Hashable, Sequence

from samebits.analysis.explain.differences import Difference
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.explain.graph import Graph
from samebits.analysis.measure import State
from samebits.analysis.report import FindingKey, Origin, Point

_MOST_POINTS = 3000
_MOSTLY = 0.5


def point_of(graph: Graph, difference: Difference) -> Point:
    a, b = graph.a.recording, graph.b.recording
    index, partner = a.producers[difference.value_a], b.producers[difference.value_b]
    errors = tuple(None if grade is None else grade.error for grade in (a.grades[index], b.grades[partner]))
    distance = None if difference.state is State.UNMEASURED else difference.relative
    recording, named = (b, partner) if difference.is_only_in_b else (a, index)
    name, site = recording.name_at(named), recording.site_at(named)
    return Point(
        index,
        name,
        site,
        distance,
        (errors[0], errors[1]),
        difference.cause,
        has_size=difference.has_size,
        sites=(a.site_at(index), b.site_at(partner)),
        rank=graph.rank_of(difference),
    )


def first_point(graph: Graph, differences: Sequence[Difference]) -> Point:
    """Passes over values that differ only in type, and those that are only used in place of one another."""
    telling = (each for each in differences if each.relative and not _is_mixed_up(graph, each))
    return point_of(graph, next(telling, differences[0]))


def _is_mixed_up(graph: Graph, difference: Difference) -> bool:
    """Each of the two values has a twin of its own, so nothing differs where they were made."""
    links = graph.matching.side_a.links[difference.value_a], graph.matching.side_b.links[difference.value_b]
    return links[0] != links[1] and all(link >= 0 and graph.node_of_link(link) < 0 for link in links)


def points(graph: Graph, findings: Sequence[Blamed]) -> list[Point]:
    """In a long run, each stretch is represented by its largest and smallest distance, its first cause and findings."""
    chosen = graph.differences.thinned(_MOST_POINTS, (blamed.clue.difference for blamed in findings))
    return sorted(map(_Lineage(graph, findings).point_of, chosen), key=lambda point: point.position)


class _Lineage:
    """Follows a difference back, always by the input that carries most of it, to the operation that made it.

    A line that magnifies rounding ends the walk too: what comes after it is owed to that finding.
    """

    def __init__(self, graph: Graph, findings: Sequence[Blamed]) -> None:
        self._graph = graph
        self._findings: dict[Hashable, FindingKey] = {}  # by cause and line
        for blamed in findings:
            line = graph.site_of(blamed.clue.difference).frames[:1]
            self._findings.setdefault((blamed.cause, line), (blamed.cause, blamed.clue.a.index))
        self._has_amplifier = any(blamed.cause == "unstable" for blamed in findings)
        self._origins: dict[int, Origin] = {}  # by the number of a difference

    def point_of(self, difference: Difference) -> Point:
        carrier = self._carrier(difference)
        inputs = [self._graph.differences[node] for node in (difference.inputs if carrier is None else [carrier])]
        return point_of(self._graph, difference)._replace(
            input_distance=max((each.relative for each in inputs if each.has_size), default=None),
            finding=self._finding(difference, is_made_here=carrier is None),
            origin=None if carrier is None else self._origin(carrier),
        )

    def _carrier(self, difference: Difference) -> int | None:
        """None if most of the difference is made here."""
        inherited = sum(difference.shares)
        if not inherited or (difference.claim if difference.cause else 1 - inherited) >= _MOSTLY:
            return None
        faults = (self._graph.differences.faults[node] for node in difference.inputs)
        parts = (fault if difference.fault > _MOSTLY else 1 - fault for fault in faults)
        inputs = zip(parts, difference.shares, difference.inputs)
        return max((part * share, share, node) for part, share, node in inputs)[2]

    def _finding(self, difference: Difference, is_made_here: bool) -> FindingKey | None:
        line = self._graph.site_of(difference).frames[:1]
        cause = difference.cause or ("rounding" if is_made_here else None)
        amplifier = None if difference.cause else self._findings.get(("unstable", line))
        return amplifier or self._findings.get((cause, line))

    def _origin(self, node: int) -> Origin:
        passed = []
        while node not in self._origins:
            difference = self._graph.differences[node]
            carrier = self._carrier(difference)
            if carrier is None or self._magnifies(difference):
                point, finding = point_of(self._graph, difference), self._finding(difference, carrier is None)
                self._origins[node] = Origin(point.op, point.site, point.cause, finding)
            else:
                passed.append(node)
                node = carrier
        self._origins.update(dict.fromkeys(passed, self._origins[node]))
        return self._origins[node]

    def _magnifies(self, difference: Difference) -> bool:
        is_of_rounding = self._has_amplifier and not difference.cause and difference.fault <= _MOSTLY
        return is_of_rounding and ("unstable", self._graph.site_of(difference).frames[:1]) in self._findings
