"""Runs the two sides, and measures how far each run's result lies from another's."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from samebits.analysis.diff import analyse_files
from samebits.analysis.explain.differences import Moved
from samebits.analysis.pair import Analysis
from samebits.experiments.compare.plan import Swap, SwapPlan, Tap, kept_file, swaps_made, write_plan
from samebits.experiments.compare.runners import RecordingScope, Runner

# Beyond this many operations a run is looked at step by step first.
MOST_OPERATIONS = 500_000


class Gap(NamedTuple):
    distance: float  # relative, and 1 where there is no such figure
    value: float | None = None  # of the result in the second run, if it is one number


class Laboratory:
    def __init__(
        self,
        runners: tuple[Runner, Runner],
        folder: Path,
        judging: tuple[str | None, float | None, Sequence[str]],
        progress: Callable[[str], None],
        is_rerun: bool,
    ) -> None:
        """`judging` is the metric, the tolerance and the names to ignore."""
        self.runners = runners
        self.is_rerun = is_rerun  # the two sides are one program
        self.runs = 0
        self.judging = judging
        self.folder = folder
        self._progress = progress
        self._numbers = itertools.count()

    def record(
        self, side: int, purpose: str, extent: RecordingScope | None = None, plan: SwapPlan | None = None
    ) -> Path:
        """Each run has a folder of its own, so that its file can bear the side's name."""
        runner = self.runners[side]
        path = self.folder / str(next(self._numbers)) / f"{runner.label}.bits"
        path.parent.mkdir()
        self.runs += 1
        self._progress(f"run {self.runs}: {runner.label}, {purpose}")
        if plan is not None:
            write_plan(self.folder, plan)
        runner.record(
            path, extent or RecordingScope(first=MOST_OPERATIONS), purpose, None if plan is None else self.folder
        )
        return path

    def keep(self, side: int, taps: dict[str, Tap], purpose: str) -> Path:
        self._discard("ab"[side])
        return self.record(side, purpose, plan=SwapPlan(keep=taps))

    def swap(self, swaps: list[Swap], keep: dict[str, Tap], purpose: str) -> Path | None:
        """b keeps its values as they are before a swap. None if it never came to any that it was to swap."""
        self._discard("b")
        path = self.record(1, purpose, plan=SwapPlan(keep, swaps))
        return path if swaps_made(self.folder) else None

    def _discard(self, side: str) -> None:
        for earlier in self.folder.glob(kept_file(self.folder, f"{side}-*").name):
            earlier.unlink()

    def analyse(self, first: Path, second: Path) -> Analysis:
        return analyse_files([str(first), str(second)], *self.judging)


def gap_in(analysis: Analysis, leading: Moved) -> Gap:
    """In the result that the report leads with, or in the worst one if that is no number with a name."""
    outcome = analysis.outcome
    is_missing = any(change.name == leading.name for change in outcome.lone_lines) and leading.name is not None
    if analysis.verdict.word == "incomplete" or analysis.graph.b.recording.cut_short or not outcome.compared:
        return Gap(1.0)
    if not leading.is_metric:
        return Gap(max((1.0 if each.distance is None else each.distance for each in outcome.results), default=0.0))
    values = next((each.values for each in outcome.results if each.name == leading.name and each.values), None)
    if values is None:
        return Gap(float(is_missing and analysis.graph.matching.resumption is None))
    x, y = values
    return Gap(0.0 if x == y else abs(x - y) / max(abs(x), abs(y)) if math.isfinite(x - y) else 1.0, y)
