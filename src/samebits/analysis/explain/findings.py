"""Turns blame into suspects: one per cause and line, in order of effect on the results."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from samebits.analysis import causes
from samebits.analysis.causes import unstable
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import At, Diagnosis
from samebits.analysis.causes.rounding import Rounding
from samebits.analysis.explain.blame import Blame, blame, heaviest_path, rounding_path
from samebits.analysis.explain.differences import Difference, Seed, Weighted
from samebits.analysis.explain.graph import Graph
from samebits.analysis.explain.outside import beyond_the_tensors
from samebits.analysis.explain.reconvergence import OF_FORMULAS, lasting_causes
from samebits.analysis.explain.results import Outcome, is_beyond
from samebits.analysis.measure import State, Way
from samebits.analysis.programs import is_same_program
from samebits.numerics import CLEAR, GROSS, NOTICEABLE
from samebits.recording.dtypes import FLOAT32_UNIT
from samebits.recording.records import Site

_MOST_ROUNDING_FINDINGS = 10
_MOST_FINDINGS = 200
_MOST_FOLLOWED = 5  # findings whose way to the results is traced
_ABSORBED_WEIGHT = 1e-9
_MAGNIFIED = 100  # roundings
_MOSTLY = 0.5


@dataclass
class Blamed:
    """A finding before it is put into words."""

    clue: Clue  # the clearest of its differences
    diagnosis: Diagnosis
    nodes: Sequence[int]  # all of them, heaviest first
    share: float | None  # None if it does not reach the results
    path: Sequence[Difference] = ()  # from it to the result that changed most
    is_share_known: bool = True

    @property
    def cause(self) -> str:
        return self.diagnosis.cause

    @property
    def is_fault_in_results(self) -> bool:
        return self.cause != "rounding" and self.share is not None

    @property
    def at(self) -> At:
        a, b = self.clue.sides
        is_users_in_b = a.run.is_in_library(a.index) and not b.run.is_in_library(b.index)
        is_users_in_b = b.site.in_graph < a.site.in_graph or (is_users_in_b and a.site.in_graph == b.site.in_graph)
        side = b if self.clue.difference.is_only_in_b or is_users_in_b else a
        return self.diagnosis.pointer.at or (side, side.index)

    @property
    def site(self) -> Site:
        side, index = self.at
        return self.diagnosis.pointer.site or side.recording.site_at(index)

    @property
    def key(self) -> Hashable:
        return self.cause, self.site.frames[:1]


class Findings:
    def __init__(self, graph: Graph, outcome: Outcome) -> None:
        self._graph = graph
        self._differences = differences = graph.differences
        self._is_outside = outcome.is_outside
        self._changed = [seed for seed in outcome.seeds if seed.has_changed]
        # A fault that went into a decision has reached the results, even if the decision happened to hold.
        floor = _ABSORBED_WEIGHT * (sum(seed.weight for seed in outcome.seeds) or 1.0)
        absorbed = (Seed(node, floor * min(differences[node].relative, 1.0), False) for node in graph.absorbed)
        found = blame(differences, [*outcome.seeds, *absorbed])
        self._total = sum(found.causes.values()) + found.rounding.total or 1.0
        self.sites = self._by_site(found)
        listing = self._of_causes(found.causes, reaches_results=True)
        amplifier = self._of_instability(found, outcome)
        listing += [amplifier] if amplifier else []
        listing += self._of_rounding(found.rounding, 1 - (amplifier.share or 0.0) if amplifier else 1.0)
        listing.sort(key=_rank)
        if all(each.cause == "rounding" for each in listing) and (unexplained := beyond_the_tensors(graph, outcome)):
            listing.insert(0, Blamed(*unexplained, [], 0.0))
        self.listing = listing + self._beside_the_results(found, listing)

    def _line_of(self, difference: Difference) -> Hashable:
        return self._graph.site_of(difference).frames[:1]

    def _by_site(self, found: Blame) -> list[tuple[Site, float]]:
        weights: dict[Site, float] = {}
        for part in (Weighted.of(found.causes), found.rounding):
            for site, group in self._graph.grouped(part, self._graph.site_of).items():
                weights[site] = weights.get(site, 0.0) + group.total / self._total
        return sorted(weights.items(), key=lambda entry: -entry[1])

    def _grouped(self, chosen: Weighted, by_cause: bool) -> list[Weighted]:
        """Heaviest first, both the groups and within them."""
        heaviest = chosen.heaviest_first()
        groups = self._graph.grouped(heaviest, lambda each: (by_cause and each.cause, self._line_of(each)))
        return sorted(groups.values(), key=lambda group: -group.total)

    def _of_causes(self, weights: dict[int, float], reaches_results: bool) -> list[Blamed]:
        listing: list[Blamed] = []
        for group in self._grouped(Weighted.of(weights), by_cause=True)[:_MOST_FINDINGS]:
            node, nodes = self._clearest(group), group.nodes.tolist()
            clue = self._graph.clue_of(self._differences[node])
            diagnosis = causes.diagnose(clue)
            assert diagnosis is not None
            share = group.total / self._total if reaches_results else None
            path = self._path_to_the_results(node) if reaches_results and len(listing) < _MOST_FOLLOWED else []
            is_share_known = not self._is_outside and not any(each.is_guessed for each in path[1:])
            blamed = Blamed(clue, diagnosis, nodes, share, path, is_share_known and not diagnosis.is_despite_inputs)
            listing.append(blamed)
        # Rules may point at another operation than the one that they examined, so lines can meet again.
        return _merged(_merged(listing, lambda each: each.key), _step_left_out)

    def _clearest(self, group: Weighted) -> int:
        """The first of the heavy ones, since later ones are muddied by what they inherit. A cast says least."""
        first = self._differences[earliest := int(group.nodes.min())]
        if first.cause and first.relative > GROSS and not self._graph.clue_of(first).has_faulty_inputs:
            return earliest  # of one fault in every layer, where each takes most of the blame from those before it
        heavy = group.nodes[group.weights >= group.weights[0] / NOTICEABLE]
        return int(heavy[np.lexsort((heavy, self._differences.have_spans(heavy)))[0]])

    def _path_to_the_results(self, node: int) -> Sequence[Difference]:
        nodes = heaviest_path(self._differences, self._changed[0].node, node) if self._changed else []
        return self._differences.at(nodes[::-1])

    def _of_instability(self, found: Blame, outcome: Outcome) -> Blamed | None:
        """If most of what changed the results began as rounding, something magnified it."""
        if not found.magnified > _MOSTLY * sum(seed.weight for seed in self._changed) > 0:
            return None
        graph = self._graph
        start = min(self._changed, key=lambda seed: self._differences[seed.node].fault > _MOSTLY)
        result = self._differences[start.node]
        if result.state is State.UNMEASURED:
            return None
        if is_beyond(result, _MAGNIFIED * (result.unit or FLOAT32_UNIT)) or is_beyond(result):
            path = rounding_path(self._differences, start.node)
            amplifier, diagnosis = unstable.amplifier_on(path, graph.clue_of, self._line_of)
            return Blamed(graph.clue_of(amplifier), diagnosis, [], found.magnified / self._total)
        if outcome.is_outside and is_same_program(graph.a, graph.b):
            sensitive = unstable.outside_pytorch(graph.clue_of(result), outcome.results[0])
            return sensitive and Blamed(graph.clue_of(result), sensitive, [], found.magnified / self._total)
        return None  # the tolerance that was asked for is finer than rounding

    def _of_rounding(self, chosen: Weighted, scale: float | None) -> list[Blamed]:
        listing = []
        for group in self._grouped(chosen, by_cause=False)[:_MOST_ROUNDING_FINDINGS]:
            clue = self._graph.clue_of(self._differences[self._clearest(group)])
            share = None if scale is None else group.total / self._total * scale
            listing.append(Blamed(clue, Diagnosis(Rounding()), array("q", group.nodes.tobytes()), share))
        return listing

    def _beside_the_results(self, found: Blame, listed_already: list[Blamed]) -> list[Blamed]:
        """Causes whose effect dies out, and failing any finding at all, the rounding that does."""
        stray = {
            node: difference.claim * min(difference.relative, 1.0)
            for node, difference in self._differences.examined.items()
            if difference.cause and not difference.is_conditional and node not in found.causes
        }
        if doubtful := {node for node in stray if _may_cancel(self._differences[node])}:
            lasting = lasting_causes(self._graph.a, self._differences)
            stray = {node: weight for node, weight in stray.items() if node in lasting or node not in doubtful}
        known = {each.key for each in listed_already}
        listing = [each for each in self._of_causes(stray, reaches_results=False) if each.key not in known]
        if listing or listed_already:
            return listing
        firsts = ((node, each) for node, each in self._differences.examined.items() if not each.inputs)
        # Another formula or order that comes to the same is no finding, and it is no rounding either.
        origins = {node: each.relative for node, each in firsts if not (each.cause and each.relative > GROSS)}
        return self._of_rounding(Weighted.of(origins), None)


def _merged(listing: list[Blamed], key: Callable[[Blamed], Hashable]) -> list[Blamed]:
    """Of those with one key, the earliest that is about as heavy as any stands for all, and takes their shares."""
    groups: dict[Hashable, list[Blamed]] = {}
    for blamed in listing:
        groups.setdefault(key(blamed), []).append(blamed)
    kept = []
    for group in groups.values():
        shares = [each.share or 0.0 for each in group]
        heavy = (each for each, share in zip(group, shares) if share >= max(shares) / CLEAR)
        kept.append(min(heavy, key=lambda each: (each.diagnosis.is_symptom, min(each.nodes))))
        kept[-1].share = kept[-1].share and sum(shares)
    return kept


def _step_left_out(blamed: Blamed) -> Hashable:
    """One step of the other side shows at each line that wants its output."""
    at = blamed.diagnosis.pointer.at_other if blamed.clue.is_stretch else None
    return (blamed.cause, at[0].label, at[1]) if at else blamed.key


def _rank(blamed: Blamed) -> tuple[bool, bool, int, float]:
    """A cause comes before any rounding, however small its part, and before one that a gross fault has muddied."""
    is_muddied = blamed.cause != "rounding" and blamed.clue.has_faulty_inputs and blamed.clue.input_distance > GROSS
    doubt = -1 if blamed.diagnosis.is_despite_inputs else 2 if is_muddied else blamed.diagnosis.is_symptom
    return blamed.cause == "rounding", blamed.cause == "outside-pytorch", doubt, -(blamed.share or 0.0)


def _may_cancel(difference: Difference) -> bool:
    """A parameter that one side computes, as when it folds a norm into a convolution, is part of another formula."""
    is_of_batches = difference.cause == "unknown" and (difference.is_discrete or difference.way is Way.BY_ROWS)
    return (
        difference.cause in OF_FORMULAS
        or is_of_batches
        or (difference.cause == "input" and difference.span is not None)
    )
