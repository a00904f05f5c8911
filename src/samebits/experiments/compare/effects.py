"""Reruns b with values taken from a, and judges what that does to the result.

Taking a suspect's outputs also erases every difference that came before them. So that run is set against one that
erases those alone, by taking the suspect's inputs. What lies between the two results is the suspect's own effect.
"""

import statistics
from pathlib import Path
from typing import NamedTuple

from samebits.analysis.pair import Analysis
from samebits.analysis.report import Experiment, Obstacle
from samebits.errors import SamebitsError
from samebits.experiments.compare.laboratory import Gap, Laboratory, gap_in
from samebits.experiments.compare.specimens import Specimens
from samebits.experiments.compare.suspects import Trial, line_of
from samebits.experiments.compare.taps import Exchange
from samebits.numerics import CLEAR, NOTICEABLE

REAL_PART = 0.1  # of the difference between the sides
LEAST_OWN_PART = 0.02  # for the first of a line's many calls
_REPEATS = 3  # of each experiment, where runs vary by themselves


class Rerun(NamedTuple):
    path: Path
    gap: Gap  # from a's result


class Effects:
    def __init__(self, laboratory: Laboratory, analysis: Analysis, paths: tuple[Path, Path]) -> None:
        self._laboratory, self._analysis = laboratory, analysis
        self._a = self._keeper = paths[0]  # the keeper is the run of a whose values b is given
        self._noise: float | None = None
        self.whole = gap_in(analysis, analysis.outcome.results[0]).distance
        self.as_it_is = Rerun(paths[1], Gap(self.whole))
        self.label = laboratory.runners[0].label
        self.kept = Exchange()
        self.specimens = Specimens(analysis.graph, laboratory.folder, self.kept)

    @property
    def is_noisy(self) -> bool:
        return (self._noise or 0.0) > self.whole / CLEAR or self._laboratory.is_rerun

    def keep(self, exchange: Exchange) -> None:
        """b keeps its own where the order of the elements has to be found."""
        laboratory, self.kept = self._laboratory, exchange
        self._keeper = laboratory.keep(0, exchange.keep, "again, keeping the suspects' values")
        is_in_order = all(pair.is_in_order for pair in exchange.routes)
        self.specimens = Specimens(self._analysis.graph, laboratory.folder, Exchange() if is_in_order else exchange)
        runs = [] if self._noise is not None else [(self._a, self._keeper)]
        if not is_in_order or (runs and not laboratory.is_rerun):
            again = laboratory.keep(1, self.specimens.own, "again, to see whether it varies by itself")
            runs.append((self.as_it_is.path, again))
        self._noise = max([self._noise or 0.0, *(self.between(*pair).distance for pair in runs)])

    def swapped(self, exchange: Exchange, purpose: str, count: int = 1, keeps: bool = False) -> list[Rerun] | None:
        """None if the values could not be put in, or the program could not bear them."""
        runs, swaps = [], self.specimens.swaps(exchange)
        for _ in range(count):
            try:
                if (path := self._laboratory.swap(swaps, self.specimens.own if keeps else {}, purpose)) is None:
                    return None
                runs.append(Rerun(path, self.between(self._keeper, path)))
            except (SamebitsError, RuntimeError, IndexError):
                return None
        return runs

    def between(self, first: Path, second: Path) -> Gap:
        return gap_in(self._laboratory.analyse(first, second), self._analysis.outcome.results[0])

    def measured(self, run: Rerun, is_confirmed: bool | None, obstacle: Obstacle | None = None) -> Experiment:
        return Experiment(is_confirmed, self.whole, *run.gap, noise=self._noise or 0.0, obstacle=obstacle)

    def test(self, trial: Trial) -> Experiment:
        whole, noise, count = self.whole, self._noise or 0.0, _REPEATS if self.is_noisy else 1
        cured = self.swapped(trial.outputs, f"with a suspect's outputs taken from {self.label}", count)
        controls: list[Rerun] | None = [self.as_it_is._replace(gap=Gap(max(whole, noise)))]
        if cured is not None and trial.first_outputs is None:
            controls = self.swapped(trial.inputs, f"with its inputs taken from {self.label}", count)
        if cured is None or controls is None:
            return Experiment(None, obstacle=Obstacle.OUT_OF_REACH)
        left, value = max((run.gap for run in cured), key=lambda gap: gap.distance)
        start = statistics.fmean(run.gap.distance for run in controls)
        found = Experiment(None, whole, left, value, None if trial.first_outputs else start, noise)
        if self.is_noisy:
            found.obstacle = None if NOTICEABLE * left < start else Obstacle.NOISE
        elif self.between(controls[0].path, cured[0].path).distance < REAL_PART * whole and left > whole / 2:
            if not trial.has_backward:
                found.is_confirmed = False
                return found
            found.obstacle = Obstacle.OWN_BACKWARD
        elif not REAL_PART * whole <= start - left or start > (1 + NOTICEABLE * REAL_PART) * whole:
            found.obstacle = Obstacle.OWN_BACKWARD if trial.has_backward else Obstacle.NO_NEARER
        elif self._may_erase_another(trial, cured[0].path):
            found.obstacle = Obstacle.ERASES_ANOTHER
        found.is_confirmed = None if found.obstacle else True
        return found

    def _may_erase_another(self, trial: Trial, cured: Path) -> bool:
        """Where no inputs were swapped, the later calls' outputs may have erased a fault that lies between them."""
        if trial.first_outputs is None or len(trial.first_outputs) == len(trial.outputs):
            return False
        analysis = self._laboratory.analyse(self._keeper, cured)
        if all(line_of(analysis, each) in trial.lines for each in analysis.graph.differences if each.cause):
            return False  # with clean inputs, another fault would have stood out
        runs = self.swapped(trial.first_outputs, "with only the first of those")
        return runs is None or self.moved(runs[0]) < LEAST_OWN_PART

    def moved(self, run: Rerun) -> float:
        """How far b's result has, as a part of the difference between the sides."""
        return self.between(self.as_it_is.path, run.path).distance / self.whole
