"""What page/chart.js draws. Sites, findings and origins are listed once, and points refer to them by number."""

import math
from typing import Any

from samebits.analysis.report import Finding, FindingKey, Origin, Point, Report
from samebits.operators import kind_of
from samebits.recording.records import STEP, Site
from samebits.reports import sentences
from samebits.reports.outline import ListedFinding
from samebits.reports.text import harmless, site_place
from samebits.reports.wording import figure, place

_MOST_FINDINGS = 400
_MOST_STEPS = 2000
_NO_OPERATIONS = ("samebits.result", STEP)


def is_drawn(finding: Finding) -> bool:
    return finding.op not in _NO_OPERATIONS


def chart_data(report: Report, numbered: list[ListedFinding]) -> dict[str, Any]:
    """`numbered` are the page's findings. In a `check` they may come from other comparisons, and are known by line."""
    flags = {_line_of(entry.finding): number for number, entry in reversed(list(enumerate(numbered, 1)))}
    findings = list(filter(is_drawn, report.findings))[:_MOST_FINDINGS]
    numbers: dict[FindingKey | None, int] = {(each.cause, each.position): n for n, each in enumerate(findings)}
    drawn = {point.position for point in report.points}
    # A finding may lie where no value differs, as when only one run has the operation. It must be there to click on.
    added = [
        Point(
            each.position, each.op, each.site, math.nan, (None, None), each.cause, finding=(each.cause, each.position)
        )
        for each in findings
        if each.position not in drawn
    ]
    points = sorted([*report.points, *added], key=lambda point: point.position)
    sites: dict[Site, int] = {}
    origins: dict[Origin, int] = {}
    rows = [
        [
            point.position,
            harmless(kind_of(point.op).short_name),
            [sites.setdefault(site, len(sites)) for site in _sites_apart(point)],
            [_drawable(value) for value in (point.distance, *point.own_errors, point.input_distance)],
            [_spelt(value) for value in (point.distance if point.has_size else None, *point.own_errors)]
            + [_spelt(point.input_distance)],
            point.cause,
            numbers.get(point.finding),
            point.origin and origins.setdefault(point.origin, len(origins)),
            "unmeasured" if point.distance is None else "measured" if point.has_size else "none",
            point.rank,
        ]
        for point in points
    ]
    first_step = report.growth.steps - len(report.step_starts) if report.growth else 0
    stride = 10 ** max(0, math.ceil(math.log10(max(1, len(report.step_starts)) / _MOST_STEPS)))
    return {
        "labels": [harmless(label) for label in report.labels],
        "length": max(report.operations[0], points[-1].position + 1),
        "firstDifference": (report.first_difference or report.points[0]).position,
        "thinned": f"{len(drawn):,} of {report.differing:,}" if len(drawn) < report.differing else None,
        "steps": [(start, step) for step, start in enumerate(report.step_starts, first_step) if step % stride == 0],
        "points": rows,
        "sites": [_site(site) for site in sites],
        "origins": [
            {
                "op": harmless(kind_of(origin.op).short_name),
                "place": harmless(place(origin.site)),
                "cause": origin.cause,
                "finding": numbers.get(origin.finding),
            }
            for origin in origins
        ],
        "findings": [
            {
                "position": finding.position,
                "cause": finding.cause,
                "title": harmless(finding.title),
                "place": harmless(place(finding.site)),
                "evidence": harmless(finding.evidence),
                "flag": flags.pop(_line_of(finding), None),
                "isAlarming": ListedFinding(finding, None, report).is_alarming,
            }
            for finding in findings
        ],
    }


def _line_of(finding: Finding) -> object:
    return finding.cause, finding.file, finding.line


def _sites_apart(point: Point) -> tuple[Site, ...]:
    return point.sites if sentences.are_apart(point.sites) else (point.site,)


def _drawable(value: float | None) -> float | None:
    return float(f"{value:.3g}") if value is not None and 0 < value < 1e300 else None


def _spelt(value: float | None) -> str | None:
    return None if value is None or math.isnan(value) else figure(value)


def _site(site: Site) -> dict[str, Any]:
    return {
        "place": harmless(site_place(site)),
        "module": site.module and harmless(site.module),
        "source": harmless(site.frames[0].source) if site.frames else "",
        "callers": harmless(sentences.callers(site) or ""),
    }
