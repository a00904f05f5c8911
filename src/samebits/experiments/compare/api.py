"""`samebits.compare`, and what it shares with the command."""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from samebits.analysis.diff import check_tolerance, diff
from samebits.analysis.report import Experiment, Finding, Obstacle, Report
from samebits.experiments.compare.experiment import Experimenter
from samebits.experiments.compare.laboratory import Laboratory
from samebits.experiments.compare.runners import FunctionRunner, RecordingScope
from samebits.reports.composition import compose


def compare(
    a: Callable[[], object], b: Callable[[], object], *, metric: str | None = None, tolerance: float | None = None
) -> Report:
    """Says where and why two functions give other results, and tests that by swapping values between them.

    Each takes no arguments, and is called several times, so it should give the same result every time. Its result is
    what it returns: a tensor, an array, a number or a text, or lists and dicts of those. `metric` is a key of such a
    dict. With a `metric`, only that result counts and `tolerance` is absolute; without one it is a relative distance.
    """
    check_tolerance(tolerance)
    names = [getattr(function, "__name__", "") for function in (a, b)]
    labels = names if names[0] != names[1] and all(map(str.isidentifier, names)) else ["a", "b"]
    runners = FunctionRunner(labels[0], a), FunctionRunner(labels[1], b)
    with tempfile.TemporaryDirectory(prefix="samebits-") as folder:
        report = compare_sides(Laboratory(runners, Path(folder), (metric, tolerance, ()), lambda _: None, a is b))
    report.next_command = None  # there is no program to name
    report.calls_functions = True
    return report


def compare_sides(laboratory: Laboratory) -> Report:
    paths = laboratory.record(0, "as it is"), laboratory.record(1, "as it is")
    analysis = laboratory.analyse(*paths)
    if any(trace.has_hit_its_limit for trace in (analysis.graph.a, analysis.graph.b)):
        report = _step_by_step(laboratory) or compose(analysis)
        report.findings = _untested(report, Obstacle.PARTLY_RECORDED)
    elif analysis.verdict.word == "diverged":
        experimenter = Experimenter(laboratory, analysis, paths)
        experimenter.run()
        report = compose(analysis._replace(findings=experimenter.findings), experimenter.outcomes)
    else:
        report = compose(analysis)
    report.runs = laboratory.runs
    return report


def _step_by_step(laboratory: Laboratory) -> Report | None:
    """None for a program that takes no optimizer steps."""
    metric, tolerance, ignore = laboratory.judging

    def look(purpose: str, extents: Sequence[RecordingScope]) -> Report:
        paths = [laboratory.record(side, purpose, extent) for side, extent in enumerate(extents)]
        return diff(*paths, metric=metric, tolerance=tolerance, ignore=ignore)

    report = look("a digest of each step", [RecordingScope(is_light=True)] * 2)
    if report.second_look is not None:
        return look("the steps where they part", [RecordingScope(steps=steps) for steps in report.second_look])
    return None if report.verdict == "incomplete" else report


def _untested(report: Report, obstacle: Obstacle) -> list[Finding]:
    experiment = Experiment(None, obstacle=obstacle)
    return [
        dataclasses.replace(finding, experiment=experiment) if not number and finding.cause != "rounding" else finding
        for number, finding in enumerate(report.findings)
    ]
