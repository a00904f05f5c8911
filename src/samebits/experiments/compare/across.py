"""The experiment between two implementations, where the diagnosis may have guessed both the place and the match.

It takes the first pair of whole tensors that differs, and swaps it in every call of its line. One fault may show in
several places, as a missing norm does in the keys and in the values. So while the results still differ, it looks where
that run first parts from a, and swaps there too.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from samebits.analysis.explain.graph import Graph
from samebits.analysis.report import Experiment, Obstacle
from samebits.experiments.compare.effects import LEAST_OWN_PART, REAL_PART, Effects, Rerun
from samebits.experiments.compare.layers import is_firm, pairs_by_weights
from samebits.experiments.compare.stretches import Stretch, Stretches, only_picks
from samebits.experiments.compare.taps import Exchange, Pair, Planner, line_in_b, looked_at
from samebits.numerics import CLEAR
from samebits.recording.dtypes import FLOAT32_UNIT

_MOST_PAIRS = 4000
_NEAREST_PAIRS = 16  # their lines are kept in every layer, before any others
_MOST_PLACES = 4


class Proof(NamedTuple):
    stretches: list[Stretch]  # that were swapped together, the earliest first
    experiment: Experiment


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
    origins = ({graph.a.origins[value] for value in each.values_a} for each in (pair, rival))
    agrees = rival.match is not None and not rival.match.is_guess
    return {*pair.values_b} <= {*rival.values_b} and (agrees or next(origins) <= next(origins))


def _matched(graph: Graph) -> Iterator[Pair]:
    a, b, matching = graph.a, graph.b, graph.matching
    for value, link in enumerate(matching.side_a.links):
        if link != value or not a.is_live(value) or a.is_backward(value) or a.is_stored(value):
            continue
        match = matching.matches.get(link)
        pair = (
            Pair(match.values_a, match.values_b, match)
            if match
            else Pair((value,), (matching.twins[link],), None, True)
        )
        if match or a.size_of(value) == b.size_of(pair.values_b[0]):
            yield pair


def is_a_cut(graph: Graph, pair: Pair) -> bool:
    return _can_hold(graph, pair) and is_firm(graph, pair)


def _can_hold(graph: Graph, pair: Pair) -> bool:
    """A narrower type would round a's values again, and indices are too easily taken for each other."""
    b, value = graph.b, pair.values_b[0]
    is_wide = b.unit_of(value) <= max(graph.a.unit_of(pair.values_a[0]), FLOAT32_UNIT)
    return is_wide and (not b.is_discrete(value) or b.kind_of_value(value).is_result)


class Pursuit:
    def __init__(self, graph: Graph, effects: Effects) -> None:
        self._graph, self._effects, self._specimens = graph, effects, effects.specimens
        self._stretches = Stretches(graph, effects.specimens)
        self._cuts = {pair for pair in effects.specimens.pairs if is_a_cut(graph, pair)}
        self._places_left = _MOST_PLACES
        self._swapped_last: list[Pair] = []
        self._harmless: list[Pair] = []  # these stay swapped

    def run(self) -> list[Proof]:
        """Those that were refuted come first."""
        proofs: list[Proof] = []
        proof = self._narrowest()
        while proof is not None:
            proofs.append(proof)
            if proof.experiment.is_confirmed is not False:
                break
            first, self._harmless = proof.stretches[0], self._swapped_last
            self._cuts -= {*self._calls_like(first)}
            if first.look.distance < self._effects.whole / CLEAR:
                self._specimens.overlook(first.look.distance)
            proof = self._from(self._next())
        return proofs

    def _next(self) -> Stretch | None:
        """Where the latest run first parts from a."""
        return self._stretches.first(self._cuts.__contains__, {*self._swapped_last})

    def _narrowest(self) -> Proof | None:
        """A pair may differ before the first cut does. Only a cure can show that its values belong together."""
        graph, b, firm = self._graph, self._graph.b, self._next()
        has_layers = firm is not None and b.is_activation(firm.ends[1])  # then masks and tables make poor ends
        found = self._stretches.first(
            lambda pair: _can_hold(graph, pair) and (b.is_activation(pair.values_b[0]) or not has_layers), ()
        )
        if found is None or not found.is_short or found.pair in self._cuts:
            return self._from(firm)
        for pair in self._calls_like(firm) if firm else ():
            self._specimens.look(pair)  # while b's values are still its own
        run = self._swapped(self._calls_like(found))
        return self._judged([found], run) if run is not None and self._is_cured(run) else self._from(firm)

    def _from(self, first: Stretch | None) -> Proof | None:
        if first is None:
            return None
        if self._graph.b.kind_of_value(first.ends[1]).is_result and only_picks(self._graph, first):
            return Proof([first], Experiment(None, obstacle=Obstacle.ONLY_PICKS))
        effects = self._effects
        stretch: Stretch | None = first
        swapped: list[Pair] = []
        places: list[tuple[Stretch, Rerun]] = []
        while self._places_left and stretch is not None and stretch.is_short:
            self._places_left -= 1
            swapped += self._calls_like(stretch)
            if places and (shared := stretch.lines & first.lines):
                swapped += self._calls_through(shared)
            if (run := self._swapped(swapped)) is None:
                break
            places.append((stretch, run))
            if self._is_cured(run):
                return self._judged([each for each, _ in places], run)
            if stretch is first and effects.moved(run) < LEAST_OWN_PART:
                return Proof([first], effects.measured(run, False))
            stretch = self._next()
        if not places:
            return None
        run = places[0][1]
        if run.gap.distance > effects.whole / 2:
            return Proof([first], effects.measured(run, None, Obstacle.NO_NEARER))
        is_own = len(self._calls_like(first)) == 1 or self._matters_alone(first)[0]
        return Proof([first], effects.measured(run, is_own or None, None if is_own else Obstacle.ERASES_ANOTHER))

    def _judged(self, stretches: list[Stretch], run: Rerun) -> Proof:
        """Of the latest run, which was a cure. Whatever stood out there before a swap has its part in that."""
        effects, first, cured = self._effects, stretches[0], {*self._swapped_last}
        others = [*stretches[1:], *filter(None, [self._next()])]
        for pair in (pair for pair in self._swapped_last if pair not in self._harmless):
            for each in self._stretches.to(pair, cured):
                if not each.lines <= frozenset().union(*(known.lines for known in stretches)):
                    stretches = [*stretches, each]
        obstacle = None if all(each.is_short for each in stretches) else Obstacle.ERASES_ANOTHER
        if any(each.lines.isdisjoint(first.lines) for each in others) and len(self._calls_like(first)) > 1:
            matters, alone = self._matters_alone(first)
            if alone is not None and not matters:
                return Proof([first], effects.measured(alone, False))
        return Proof(stretches, effects.measured(run, None if obstacle else True, obstacle))

    def _matters_alone(self, first: Stretch) -> tuple[bool, Rerun | None]:
        run = self._swapped([first.pair], "with only the first of those")
        return run is not None and self._effects.moved(run) >= LEAST_OWN_PART, run

    def _calls_like(self, stretch: Stretch) -> list[Pair]:
        graph, line = self._graph, line_in_b(self._graph, stretch.pair)
        later = (pair for pair in self._specimens.pairs if pair.values_b[-1] >= stretch.ends[1])
        alike = (pair for pair in later if line_in_b(graph, pair) == line)
        return [pair for pair in alike if pair in self._cuts or stretch.pair not in self._cuts]

    def _calls_through(self, lines: frozenset[Hashable]) -> list[Pair]:
        """A fault in a helper shows wherever that is called."""
        cuts = (pair for pair in self._specimens.pairs if pair in self._cuts)
        return [pair for pair in cuts if lines <= self._stretches.lines_before(pair)]

    def _swapped(self, pairs: list[Pair], purpose: str | None = None) -> Rerun | None:
        purpose = purpose or f"with a suspect's outputs taken from {self._effects.label}"
        earlier, self._swapped_last = self._swapped_last, list(dict.fromkeys(self._harmless + pairs))
        exchange = Exchange({pair: self._effects.kept.routes[pair] for pair in self._swapped_last})
        runs = self._effects.swapped(exchange, purpose, keeps=True)
        self._specimens.renew(min(looked_at(self._graph.b, pair.values_b[0]) for pair in earlier + pairs))
        return runs[0] if runs else None

    def _is_cured(self, run: Rerun) -> bool:
        return run.gap.distance < REAL_PART * self._effects.whole
