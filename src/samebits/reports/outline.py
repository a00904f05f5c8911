"""What a written report says, for `diff` and `check` alike. The HTML and Markdown reports only lay it out."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from samebits.analysis.report import Finding, Report, Result
from samebits.quoting import command_line
from samebits.reports import sentences
from samebits.reports.wording import figure, listed, told_apart

if TYPE_CHECKING:
    from samebits.experiments.check_outcome import Check

Table = list[tuple[str, ...]]  # the headings, then the rows
_MOST_RESULTS = 10


class ListedFinding(NamedTuple):
    finding: Finding
    effect: str | None
    report: Report  # the comparison that it comes from

    @property
    def is_alarming(self) -> bool:
        finding = self.finding
        is_a_fault = finding.cause != "rounding" and finding.confirmed is not False
        return is_a_fault and self.report.verdict not in ("identical", "rounding")


@dataclass
class Outline:
    verdict: str
    summary: str
    subject: str
    lead: list[str] = field(default_factory=list)
    variations: Table = field(default_factory=list)
    findings: list[ListedFinding] = field(default_factory=list)
    lesser_findings: list[ListedFinding] = field(default_factory=list)
    left_out: str | None = None
    failures: list[str] = field(default_factory=list)  # a program's own output, of several lines
    comparisons: list[Report] = field(default_factory=list)  # those with differences to draw, the main one first
    steps: Report | None = None  # if there are distances by step to draw
    remarks: list[str] = field(default_factory=list)
    results: Table = field(default_factory=list)
    more_results: str | None = None
    overlap: Report | None = None  # if only parts of the runs, or other lines, were matched
    machines: Table = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    next_command: str | None = None


def outline_of(subject: "Report | Check", everything: bool = False) -> Outline:
    return _of_diff(subject, everything) if isinstance(subject, Report) else _of_check(subject)


def _of_diff(report: Report, everything: bool) -> Outline:
    outline = Outline(report.verdict, report.summary, _subject(report))
    outline.lead = sentences.groups(report.groups) if report.groups else []
    entries = [ListedFinding(finding, sentences.effect(finding, report), report) for finding in report.findings]
    _divide(outline, entries, report.findings if everything else sentences.notable(report.findings))
    outline.comparisons = [report] if report.points else []
    outline.steps = report if report.step_points else None
    outline.remarks = sentences.remarks(report)
    if report.results:
        headings = ("Result", *report.labels, "Difference", "Tolerance")
        shown = report.results if everything else report.results[:_MOST_RESULTS]
        columns = zip(headings, *(_result_row(result, report) for result in shown))
        outline.results = list(zip(*(column for column in columns if any(column[1:]))))
        if len(shown) < len(report.results):
            total = len(report.results)
            outline.more_results = f"These are the worst {len(shown)} of {total:,} that differ. `--all` lists them all."
    outline.overlap = report if report.overlap else None
    if report.machines:
        outline.machines = [("Fact", *report.labels), *((each.what, each.a, each.b) for each in report.machines)]
    outline.unseen, outline.next_command = report.unseen, report.next_command
    return outline


def _subject(report: Report) -> str:
    pair = " against ".join(report.labels)
    if report.groups is None:
        return pair
    labels = [label for members in report.groups.members for label in members]
    return pair if len(labels) < 3 else f"{len(labels):,} recordings: {listed(labels, 6)}. Shown in detail: {pair}"


def _of_check(check: "Check") -> Outline:
    from samebits.experiments.check_outcome import FAILED
    from samebits.reports import check as wording

    subject = f"check of {command_line(*check.program.words)}, on one machine under other arithmetic"
    outline = Outline(check.verdict, wording.summary(check), subject)
    outline.lead = [] if check.value is None else [f"{check.metric} is {check.value:.8g} on this machine."]
    outline.variations = wording.table(check)
    explained = wording.explained(check)
    explaining = {id(finding): rows for finding, rows in explained}
    entries = []
    for finding, all_rows in check.findings:
        rows = explaining.get(id(finding), all_rows)
        assert rows[0].report is not None
        entries.append(
            ListedFinding(finding, f"Seen under {listed((row.variation.name for row in rows), 9)}.", rows[0].report)
        )
    _divide(outline, entries, [finding for finding, _ in explained])
    outline.failures = [row.note for row in check.rows if row.verdict == FAILED and row.note]
    drawable = [row.report for row in check.rows if row.report and row.report.points]
    main = [entry.report for entry in (outline.findings or entries)[:1]]
    outline.comparisons = sorted(drawable, key=lambda report: not (main and report is main[0]))
    outline.remarks = wording.remarks(check)
    outline.unseen, outline.next_command = check.unseen, wording.next_command(check)
    return outline


def _divide(outline: Outline, entries: list[ListedFinding], shown: list[Finding]) -> None:
    by_finding = {id(entry.finding): entry for entry in entries}
    outline.findings = [by_finding.pop(id(finding)) for finding in shown]
    outline.lesser_findings = list(by_finding.values())
    outline.left_out = sentences.left_out([entry.finding for entry in entries], shown)


def _result_row(result: Result, report: Report) -> tuple[str, ...]:
    values = told_apart(*result.values) if result.values else ("", "")
    scale = "absolute" if result.is_absolute else "relative"
    difference = result.note or ("not measured" if result.distance is None else f"{figure(result.distance)} {scale}")
    standing = "exceeded" if result.has_changed else "met"
    name = result.name if result.labels == report.labels else f"{result.name} ({' against '.join(result.labels)})"
    return (name, *values, difference, "" if result.note else f"{figure(result.tolerance)} {scale}, {standing}")
