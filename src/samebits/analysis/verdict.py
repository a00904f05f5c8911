"""The one place that decides a verdict, for `diff`, `check` and the pytest plugin. Not compared is never equal."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from samebits.analysis.coverage import Coverage, lone_lines_count
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.explain.graph import Graph
from samebits.analysis.explain.results import Outcome
from samebits.analysis.trace.trace import Trace
from samebits.recording.records import AFTER_THE_LIMIT, UNFOLLOWED_CHILD


class Ground(enum.Enum):
    """Why a verdict is given, on operations or on the digests of steps."""

    RESULT_CHANGED = enum.auto(), "diverged"
    OTHER_LENGTH = enum.auto(), "diverged"
    OTHER_RESULTS = enum.auto(), "diverged"
    LONE_LINE = enum.auto(), "diverged"
    FAULT_IN_RESULTS = enum.auto(), "diverged"

    NOT_LIGHT = enum.auto(), "incomplete"
    NO_OPERATIONS = enum.auto(), "incomplete"
    NO_STEPS = enum.auto(), "incomplete"
    CUT_SHORT = enum.auto(), "incomplete"
    FAILED = enum.auto(), "incomplete"
    UNFOLLOWED_CHILD = enum.auto(), "incomplete"
    NO_RESULT_IN_LIMIT = enum.auto(), "incomplete"
    NOTHING_COMPARED = enum.auto(), "incomplete"
    OTHER_PARAMETERS = enum.auto(), "incomplete"

    WITHIN_TOLERANCE = enum.auto(), "rounding"

    SAME_BITS = enum.auto(), "identical"


RunTests = dict[Ground, Callable[[Trace], object]]
UNFINISHED: RunTests = {
    Ground.CUT_SHORT: lambda trace: trace.recording.cut_short,
    Ground.FAILED: lambda trace: trace.job.failing_status,
    Ground.UNFOLLOWED_CHILD: lambda trace: UNFOLLOWED_CHILD in trace.recording.unseen,
}


class Verdict(NamedTuple):
    ground: Ground
    trace: Trace | None = None  # the run that the ground is about

    @property
    def word(self) -> str:
        return self.ground.value[1]


def decide(
    graph: Graph, outcome: Outcome, coverage: Coverage, findings: list[Blamed], has_tolerance: bool, differs: bool
) -> Verdict:
    """The first ground that holds decides. `differs` says whether any value that should be equal is not."""
    if outcome.results and outcome.results[0].has_changed:
        return Verdict(Ground.RESULT_CHANGED)
    if outcome.metric is None and coverage.parting is not None:
        return Verdict(Ground.OTHER_RESULTS)
    if outcome.lone_lines and lone_lines_count(graph.matching):
        return Verdict(Ground.LONE_LINE)
    if not has_tolerance and any(each.is_fault_in_results for each in findings):
        return Verdict(Ground.FAULT_IN_RESULTS)
    tests: RunTests = {
        Ground.NO_OPERATIONS: lambda trace: not len(trace.recording),
        **UNFINISHED,
        Ground.NO_RESULT_IN_LIMIT: lambda trace: not outcome.has_shown and limit_of(trace),
    }
    if incomplete := first_that_holds(tests, graph.a, graph.b):
        return incomplete
    if not outcome.compared:
        return Verdict(Ground.NOTHING_COMPARED)
    is_partly_compared = any(coverage.beside) or outcome.uncompared or outcome.partly_compared or outcome.lone_lines
    if differs or is_partly_compared or any(result.distance for result in outcome.results):
        return Verdict(Ground.WITHIN_TOLERANCE)
    return Verdict(Ground.SAME_BITS)


def first_that_holds(tests: RunTests, *traces: Trace) -> Verdict | None:
    return next((Verdict(ground, trace) for ground, holds in tests.items() for trace in traces if holds(trace)), None)


def limit_of(trace: Trace) -> str | None:
    """The number that `--first` was given."""
    notes = (what for what in trace.recording.unseen if what.startswith(AFTER_THE_LIMIT))
    return next((what.removeprefix(AFTER_THE_LIMIT).strip() for what in notes), None)
