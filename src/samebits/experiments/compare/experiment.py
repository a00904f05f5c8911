"""Chooses the experiments for a diagnosis, and says which finding each is about."""

import functools
import operator
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from samebits.analysis.causes import diagnose
from samebits.analysis.causes.diagnosis import Diagnosis
from samebits.analysis.causes.unknown import Unexplained
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.pair import Analysis
from samebits.analysis.report import Experiment, Obstacle
from samebits.experiments.compare.across import Pursuit
from samebits.experiments.compare.effects import REAL_PART, Effects
from samebits.experiments.compare.laboratory import Laboratory
from samebits.experiments.compare.naming import blamed_for, is_about, operations_of
from samebits.experiments.compare.surroundings import is_a_cut, surroundings
from samebits.experiments.compare.suspects import Suspects, Trial, is_slight, line_of
from samebits.experiments.compare.taps import Exchange
from samebits.experiments.search import Search

MOST_KEPT_BYTES = 1 << 30
_MOST_SUSPECTS = 4
_MOST_BISECTED_LINES = 256
_OF_ONE_PLACE = Obstacle.SHAPES, Obstacle.OUT_OF_REACH  # values a little later may still be swapped


class Experimenter:
    def __init__(self, laboratory: Laboratory, analysis: Analysis, paths: tuple[Path, Path]) -> None:
        self._analysis, self._graph = analysis, analysis.graph
        self._suspects = Suspects(analysis)
        self._effects = Effects(laboratory, analysis, paths)
        self.findings = list(analysis.findings)  # without those that an experiment has put in another way
        self.outcomes: list[tuple[Blamed, Experiment]] = []

    def run(self) -> None:
        """Until a finding is confirmed. Where all are refuted or the first says little, it searches by itself."""
        findings = [each for each in self._analysis.findings if each.is_fault_in_results][:_MOST_SUSPECTS]
        trials = self._planned(findings)
        exchange = functools.reduce(operator.or_, (t.everything for t in trials if isinstance(t, Trial)), Exchange())
        around = self._surroundings(findings[0], trials[0]) if findings else None
        if around or exchange:
            self._effects.keep(around or exchange)
        if around and not self._effects.is_noisy:
            self._pursue(findings, trials[0] if isinstance(trials[0], Obstacle) else Obstacle.SHAPES)
            return
        if around and exchange:
            self._effects.keep(exchange)
        for blamed, trial in zip(findings, trials):
            self.outcomes.append((blamed, outcome := self._test(trial)))
            if outcome.is_confirmed:
                return
        verdicts = [outcome.is_confirmed for _, outcome in self.outcomes]
        if exchange and (findings[0].cause in ("unknown", "not-located") or None not in verdicts):
            self._bisect()

    def _surroundings(self, blamed: Blamed, trial: Trial | Obstacle) -> Exchange | None:
        """None unless the sides have other code or other batches here, and there is only a forward pass to swap."""
        graph, difference = self._graph, blamed.clue.difference
        is_across = difference.match is not None or difference.span is not None
        is_possible = isinstance(trial, Trial) or trial in _OF_ONE_PLACE
        if not is_across or not is_possible or graph.b.first_backward is not None or self._effects.is_noisy:
            return None
        found = surroundings(graph, self._suspects.planner, blamed.clue.b.index, MOST_KEPT_BYTES)
        return found if any(is_a_cut(graph, pair) for pair in found.routes) else None

    def _pursue(self, findings: list[Blamed], obstacle: Obstacle) -> None:
        """Each experiment goes to the finding that it is about. One that confirms another place becomes a finding."""
        for stretches, experiment in reversed(Pursuit(self._graph, self._effects).run()):
            if not experiment.whole:  # nothing ran
                obstacle = experiment.obstacle or obstacle
                continue
            untested = (each for each in findings if all(each is not other for other, _ in self.outcomes))
            blamed = next((each for each in untested if is_about(each, stretches[0])), None)
            if blamed is None and experiment.is_confirmed:
                blamed, inside = blamed_for(self._graph, stretches[0]), set(stretches[0].span.operations_b)
                self.findings = [f for f in self.findings if f.cause == "rounding" or f.clue.b.index not in inside]
            if blamed is not None:
                self.outcomes.append((blamed, replace(experiment, tested=operations_of(stretches))))
        if not any(outcome.is_confirmed or blamed is findings[0] for blamed, outcome in self.outcomes):
            self.outcomes.append((findings[0], Experiment(None, obstacle=obstacle)))

    def _planned(self, findings: list[Blamed]) -> list[Trial | Obstacle]:
        planned, room = [], MOST_KEPT_BYTES
        for trial in map(self._suspects.trial_for, findings):
            size = 0 if isinstance(trial, Obstacle) else trial.everything.bytes
            planned.append(trial if size <= room else Obstacle.TOO_LARGE)
            room -= size if size <= room else 0
        return planned

    def _test(self, trial: Trial | Obstacle) -> Experiment:
        return Experiment(None, obstacle=trial) if isinstance(trial, Obstacle) else self._effects.test(trial)

    def _bisect(self) -> None:
        """For the earliest line after which nothing is wrong any more."""
        graph, room = self._analysis.graph, MOST_KEPT_BYTES
        nodes: dict[Hashable, list[int]] = {}
        exchanges: dict[Hashable, Exchange] = {}
        for node, difference in enumerate(graph.differences):
            line = line_of(self._analysis, difference)
            exchange = None if is_slight(difference) else self._suspects.planner.outputs(difference)
            if exchange is not None and exchange.bytes <= room and (line in nodes or len(nodes) < _MOST_BISECTED_LINES):
                nodes.setdefault(line, []).append(node)
                exchanges[line] = exchanges.get(line, Exchange()) | exchange
                room -= exchange.bytes
        if not nodes:
            return
        self._effects.keep(functools.reduce(operator.or_, exchanges.values()))

        def suffices(lines: frozenset[Hashable]) -> bool:
            together = functools.reduce(operator.or_, (exchanges[line] for line in lines), Exchange())
            runs = self._effects.swapped(together, f"searching, with {len(lines)} of {len(nodes)} lines swapped")
            return runs is not None and runs[0].gap.distance < REAL_PART * self._effects.whole

        found = Search(list(nodes), {}, suffices).last_needed([], list(nodes))
        if found is not None and all(nodes[found][0] not in blamed.nodes for blamed, _ in self.outcomes):
            clue = graph.clue_of(graph.differences[nodes[found][0]])
            diagnosis = diagnose(clue) or Diagnosis(Unexplained())
            blamed = Blamed(clue, diagnosis, nodes[found], 0.0, is_share_known=False)
            (trial,) = self._planned([blamed])
            if isinstance(trial, Trial):
                self._effects.keep(trial.everything)
                if (outcome := self._test(trial)).is_confirmed:
                    self.outcomes.append((blamed, outcome))
