"""A diff as JSON."""

import dataclasses
import json
import math
from typing import Any

import msgspec

from samebits.analysis.report import Experiment, Finding, Point, Report, Result
from samebits.machine.differences import MachineDifference
from samebits.recording.records import Site
from samebits.reports.experiments import tested_lines

SCHEMA = 1
Document = dict[str, Any]


def as_json(document: Document) -> str:
    return json.dumps(_finite({"schema": SCHEMA, **document}), indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are spelt as text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def site_document(site: Site) -> Document:
    innermost = site.frames[0] if site.frames else None
    return {
        "file": innermost and innermost.file,
        "line": innermost and innermost.line,
        "module": site.module,
        "backward": site.backward,
        "frames": [msgspec.structs.asdict(frame) for frame in site.frames],
    }


def finding_document(finding: Finding) -> Document:
    return {
        "cause": finding.cause,
        "title": finding.title,
        "op": finding.op,
        **site_document(finding.site),
        "modules": finding.modules,
        "evidence": finding.evidence,
        "advice": finding.advice,
        "share": finding.share if finding.is_share_known else None,
        "certain": finding.is_certain,
        "confirmed": finding.confirmed,
        "experiment": finding.experiment and _experiment(finding.experiment, tested_lines(finding)),
        "reaches_results": finding.reaches_results,
        "nearer": finding.nearer,
        "rank": finding.rank,
        "sides": [
            {"recording": side.recording, "op": side.op, **site_document(side.site), "own_error": side.own_error}
            | {"lines": [{"file": frame.file, "line": frame.line} for frame in side.lines]}
            for side in finding.sides
        ],
    }


def _experiment(experiment: Experiment, lines: int) -> Document:
    if experiment.obstacle is not None and not experiment.whole:
        return {"obstacle": experiment.obstacle.name.lower()}
    distances = {"before": experiment.whole, "with_inputs": experiment.with_inputs, "with_outputs": experiment.left}
    obstacle = experiment.obstacle and experiment.obstacle.name.lower()
    return distances | {"lines": lines, "noise": experiment.noise, "obstacle": obstacle}


def _result(result: Result) -> Document:
    return {
        "name": result.name,
        "distance": result.distance,
        "tolerance": result.tolerance,
        "changed": result.has_changed,
        "values": result.values,
    }


def _point(point: Point) -> Document:
    return {"op": point.op, **site_document(point.site), "distance": point.distance}


def _machine(difference: MachineDifference) -> Document:
    return {"what": difference.what, "values": [difference.a, difference.b], "why": difference.why}


def report_document(report: Report) -> Document:
    document: Document = {
        "verdict": report.verdict,
        "summary": report.summary,
        "recordings": report.labels,
        "findings": [finding_document(finding) for finding in report.findings],
        "unseen": report.unseen,
        "results": [_result(result) for result in report.results],
        "first_difference": report.first_difference and _point(report.first_difference),
        "operations": {"recorded": report.operations, "compared": report.compared, "differing": report.differing},
        "machines": [_machine(difference) for difference in report.machines],
        "growth": report.growth and dataclasses.asdict(report.growth),
        "parts_at_step": report.parts_at_step,
        "second_look": report.second_look and [[steps.start, steps.stop] for steps in report.second_look],
        "coverage": report.coverage,
        "runs": report.runs or None,
        "non_deterministic": report.non_deterministic,
    }
    if report.groups is not None:
        document["groups"] = report.groups.members
        document["odd_one_out"] = report.groups.odd_one_out
        document["separated_by"] = [_machine(difference) for difference in report.groups.separated_by]
    return document
