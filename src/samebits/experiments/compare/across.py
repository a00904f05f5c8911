"""The experiment between two implementations, where the diagnosis may have guessed both the place and the match.

It takes the first pair of whole tensors that differs, and swaps it in every call of its line. One fault may show in
several places, as a missing norm does in the keys and in the values. So while the results still differ, it looks where
that run first parts from a, and swaps there too.
"""

from collections.abc import Hashable
from typing import NamedTuple

from samebits.analysis.explain.graph import Graph
from samebits.analysis.report import Experiment, Obstacle
from samebits.analysis.trace.trace import Trace
from samebits.experiments.compare.effects import LEAST_OWN_PART, REAL_PART, Effects, Rerun
from samebits.experiments.compare.stretches import Stretch, Stretches, only_picks
from samebits.experiments.compare.surroundings import can_hold, is_a_cut
from samebits.experiments.compare.taps import Exchange, Pair, line_in_b, looked_at
from samebits.numerics import CLEAR

_MOST_PLACES = 4


class Proof(NamedTuple):
    stretches: list[Stretch]  # that were swapped together, the earliest first
    experiment: Experiment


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
            lambda pair: can_hold(graph, pair) and (b.is_activation(pair.values_b[0]) or not has_layers), ()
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
            if places and _steps(self._graph.b, stretch) == _steps(self._graph.b, first):
                swapped += self._calls_of_its_operator(first)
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

    def _calls_of_its_operator(self, stretch: Stretch) -> list[Pair]:
        """A fault in how layers of one kind are built shows in each of them, from whichever line it is called."""
        b = self._graph.b
        cuts = (pair for pair in self._specimens.pairs if pair in self._cuts and pair.values_b[-1] >= stretch.ends[1])
        return [pair for pair in cuts if b.kind_of_value(pair.values_b[0]) == b.kind_of_value(stretch.ends[1])]

    def _swapped(self, pairs: list[Pair], purpose: str | None = None) -> Rerun | None:
        purpose = purpose or f"with a suspect's outputs taken from {self._effects.label}"
        earlier, self._swapped_last = self._swapped_last, list(dict.fromkeys(self._harmless + pairs))
        exchange = Exchange({pair: self._effects.kept.routes[pair] for pair in self._swapped_last})
        runs = self._effects.swapped(exchange, purpose, keeps=True)
        self._specimens.renew(min(looked_at(self._graph.b, pair.values_b[0]) for pair in earlier + pairs))
        return runs[0] if runs else None

    def _is_cured(self, run: Rerun) -> bool:
        return run.gap.distance < REAL_PART * self._effects.whole


def _steps(b: Trace, stretch: Stretch) -> list[str]:
    return [b.recording.name_at(index) for index in stretch.span.operations_b if b.is_computation(index)]
