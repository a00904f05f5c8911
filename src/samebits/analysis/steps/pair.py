"""The pipeline for two recordings of steps. `reports/steps.py` puts the outcome into words."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samebits.analysis.pair import Analysis
from samebits.analysis.programs import is_same_program
from samebits.analysis.steps import results
from samebits.analysis.steps.culprits import Culprits, find_culprits
from samebits.analysis.steps.parting import Jump, Quantity, StepParting, find_parting
from samebits.analysis.steps.results import Change, ShownForm, ShownOutcome
from samebits.analysis.steps.resumption import aligned
from samebits.analysis.steps.runs import Run, paired_runs, trainers
from samebits.analysis.steps.series import RECENT, Series, measure
from samebits.analysis.steps.window import analyse_window, shared_window
from samebits.analysis.trace.trace import Trace
from samebits.analysis.verdict import UNFINISHED, Ground, RunTests, Verdict, first_that_holds
from samebits.numerics import CLEAR, GROSS, tolerance_for
from samebits.recording.dtypes import FLOAT32_UNIT, element_type

_LAST = 5  # steps, of which one or two may have a flipped unit


class ProcessComparison(NamedTuple):
    """Of one process of each run."""

    a: Run
    b: Run
    series: Series
    parting: StepParting

    @property
    def first_step(self) -> int:
        """Steps are numbered as in the unbroken run."""
        return self.a.first + self.b.first

    def step_at(self, row: int) -> int:
        return int(self.series.places[row]) + self.first_step


@dataclass
class StepAnalysis:
    a: Trace
    b: Trace
    tolerance: float
    is_absolute: bool = False
    among_replicas: bool = False
    comparisons: list[ProcessComparison] = field(default_factory=list)  # the one that parts first comes first
    outcome: ShownOutcome = field(default_factory=ShownOutcome)
    idle_distance: float | None = None  # of the last weights, if that is large and the gradients do not show it
    culprits: Culprits | None = None
    window: range | None = None  # as places in the comparison
    detail: Analysis | None = None
    second_look: range | None = None  # likewise
    verdict: Verdict = field(init=False)

    @property
    def fault(self) -> Jump | None:
        return self.comparisons[0].parting.fault if self.comparisons else None


def analyse_steps(
    a: Trace, b: Trace, metric: str | None, tolerance: float | None, ignore: Sequence[str], among_replicas: bool = False
) -> StepAnalysis:
    optimizers = [each for trace in (a, b) for process in trace.job.processes for each in process.optimizers]
    unit, weights_unit = (
        max((element_type(getattr(each, name)).unit for each in optimizers), default=0.0) or FLOAT32_UNIT
        for name in ("precision", "dtype")
    )
    found = StepAnalysis(a, b, tolerance_for(unit) if tolerance is None else tolerance, among_replicas=among_replicas)
    with np.errstate(all="ignore"):
        if not (among_replicas and any(each.is_sharded for each in optimizers)):
            found.comparisons = _compare(a, b, unit, weights_unit, among_replicas)
        of_metric = metric and results.of_metric(a.job, b.job, metric, found.tolerance, tolerance is not None)
        if of_metric:
            found.outcome, found.is_absolute = of_metric, tolerance is not None
        else:
            if metric:  # a run ended before it had the metric, so what there is gets judged
                found.tolerance, tolerance = tolerance_for(unit), None
            _add_results(found, tolerance is not None, ignore)
        if found.comparisons:
            _look_closer(found, None if metric else tolerance)
    found.verdict = _decide(found, bool(of_metric), tolerance is not None)
    return found


def _compare(a: Trace, b: Trace, unit: float, weights_unit: float, among_replicas: bool) -> list[ProcessComparison]:
    comparisons: list[ProcessComparison] = []
    for x, y in paired_runs(a.job, b.job):
        if comparisons and x.recording.header.rank is not None:
            x, y = (dataclasses.replace(run, first=lead.first) for run, lead in zip((x, y), comparisons[0][:2]))
        elif not among_replicas:
            x, y = aligned(x, y)
        if len(series := measure(x, y, among_replicas)):
            comparisons.append(
                ProcessComparison(x, y, series, find_parting(series, unit, weights_unit, among_replicas))
            )

    def order(comparison: ProcessComparison) -> tuple[float, ...]:
        fault = comparison.parting.fault
        return (comparison.step_at(fault.row), fault.moved.value) if fault else (np.inf, -comparison.series.weights[-1])

    return sorted(comparisons, key=order)


def _add_results(found: StepAnalysis, has_tolerance: bool, ignore: Sequence[str]) -> None:
    firsts = (found.comparisons[0].a.first, found.comparisons[0].b.first) if found.comparisons else (0, 0)
    if not found.among_replicas:
        found.outcome = results.of_everything(found.a.job, found.b.job, firsts, found.tolerance, ignore)
        if not all(trace.job.recording.header.light for trace in (found.a, found.b)):
            found.outcome.lone_watched = found.outcome.uncompared = 0
    # Several optimizers may take turns, so the last step need not have them all.
    distance = max((float(each.series.weights[-_last_turns(each) :].max()) for each in found.comparisons), default=0.0)
    is_unmeasured = any(each.series.differs["weights"][-1] for each in found.comparisons)
    gradients = max((float(np.median(each.series.gradients[-_LAST:])) for each in found.comparisons), default=0.0)
    if not (has_tolerance or found.fault) and gradients * CLEAR < found.tolerance < distance < GROSS:
        # Adam has moved weights that nothing depends on, such as the part of an attention bias that is for the keys.
        found.idle_distance = distance
        found.outcome.changes.append(Change(ShownForm.GRADIENTS, None, gradients, False))
    elif distance or is_unmeasured:
        figure = None if is_unmeasured or distance == np.inf else distance
        found.outcome.changes.append(
            Change(ShownForm.WEIGHTS, None, figure, is_unmeasured or distance > found.tolerance)
        )
    found.outcome.changes.sort(key=lambda change: (not change.has_changed, change.form.value))


def _last_turns(comparison: ProcessComparison) -> int:
    return RECENT if len(comparison.a.recording.optimizers) > 1 else 1


def _look_closer(found: StepAnalysis, tolerance: float | None) -> None:
    a, b, series, (fault, flip, first_row, _) = found.comparisons[0]
    if (jump := fault or flip) is not None:
        place = int(series.places[jump.row])
        found.culprits = find_culprits(a, b, place, jump, was_equal=first_row == jump.row)
        has_just_drawn = jump.generator_row is not None and jump.row - jump.generator_row < RECENT
        found.second_look = range(int(series.places[jump.generator_row]) if has_just_drawn else place, place + 1)
    elif first_row is not None:
        found.second_look = range(place := int(series.places[first_row]), place + 1)
    if found.among_replicas or (window := shared_window(a, b)) is None:
        return
    is_fault_here = fault is not None and series.places[fault.row] in window
    moved = fault.moved if fault is not None and is_fault_here else None
    was_apart = first_row is not None and series.places[first_row] < window.start
    inherits_weights = (was_apart or bool(a.first or b.first)) and moved is not Quantity.WEIGHTS_BEFORE
    inherits_data = was_apart and moved not in (
        Quantity.DATA,
        Quantity.DATA_ORDER,
        Quantity.WEIGHTS_BEFORE,
        Quantity.LOSS,
    )
    found.window, found.detail = window, analyse_window(found.a, found.b, tolerance, inherits_weights, inherits_data)
    if found.second_look is not None and found.second_look[0] in window and found.second_look[-1] in window:
        found.second_look = None


def _decide(found: StepAnalysis, has_metric: bool, has_tolerance: bool) -> Verdict:
    outcome, traces, detail = found.outcome, (found.a, found.b), found.detail
    is_partial = any(trace.recording.cut_short or trace.job.failing_status for trace in traces)
    is_resumed = any(each.first_step for each in found.comparisons)
    has_same_shape = not (is_partial or is_resumed) and len(found.a.job.ranks) == len(found.b.job.ranks)
    if any(change.has_changed for change in outcome.changes):
        return Verdict(Ground.RESULT_CHANGED)
    if not has_metric:
        if not is_partial and any(each.a.length != each.b.length for each in found.comparisons):
            return Verdict(Ground.OTHER_LENGTH)
        if has_same_shape and (outcome.lone_watched or (outcome.lone_lines and is_same_program(*traces))):
            return Verdict(Ground.OTHER_RESULTS)
    if not has_tolerance and (found.fault or (detail and any(each.is_fault_in_results for each in detail.findings))):
        return Verdict(Ground.FAULT_IN_RESULTS)
    tests: RunTests = {
        Ground.NOT_LIGHT: lambda trace: not trace.job.recording.header.light,
        **UNFINISHED,
        Ground.CUT_SHORT: lambda trace: trace.recording.cut_short or any(p.cut_short for p in trainers(trace.job)),
        Ground.NO_STEPS: lambda trace: not trainers(trace.job),
    }
    if incomplete := first_that_holds(tests, *traces):
        return incomplete
    counts = [len(trainers(trace.job)) for trace in traces]
    is_paired = len(found.comparisons) == max(counts) or len(found.a.job.ranks) != len(found.b.job.ranks)
    if not (found.comparisons and is_paired) or any(_is_patchy(each) for each in found.comparisons):
        return Verdict(Ground.OTHER_PARAMETERS)
    differs = any(each.parting.first_row is not None for each in found.comparisons)
    is_partly_compared = outcome.lone_lines or outcome.lone_watched or outcome.uncompared
    has_other_length = any(each.a.length != each.b.length for each in found.comparisons)
    if differs or is_partly_compared or has_other_length or any(change.distance for change in outcome.changes):
        return Verdict(Ground.WITHIN_TOLERANCE)
    return Verdict(Ground.WITHIN_TOLERANCE if detail and detail.graph.differences else Ground.SAME_BITS)


def _is_patchy(comparison: ProcessComparison) -> bool:
    """Whether some steps have no digests, or digests of other parameters."""
    a, b, series, _ = comparison
    return len(series) < min(a.length, b.length) or bool(series.differs["parameters"].any())
