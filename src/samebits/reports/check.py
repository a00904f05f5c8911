"""Formats what `check` found: the verdict, one table, then the findings behind it."""

from rich.text import Text

from samebits.analysis.report import Finding
from samebits.arithmetic.names import narrows
from samebits.experiments.check_outcome import FAILED, HARMLESS, Check, Row
from samebits.quoting import command_line
from samebits.reports import sentences
from samebits.reports.document import Document, finding_document, report_document
from samebits.reports.headline import not_compared
from samebits.reports.terminal import VERDICT_STYLES, add_finding
from samebits.reports.text import Page, short_file
from samebits.reports.wording import figure, listed, told_apart

_MOST_LINES_IN_A_ROW = 2
_STYLES = VERDICT_STYLES | {HARMLESS: VERDICT_STYLES["rounding"]}
_HEADINGS = ("Variation", "", "Verdict", "Largest change", "Responsible")


def check_document(check: Check) -> Document:
    return {
        "verdict": check.verdict,
        "summary": summary(check),
        "findings": [
            finding_document(finding) | {"variations": [row.variation.name for row in rows]}
            for finding, rows in check.findings
        ],
        "unseen": check.unseen + [f"{row.variation.name}: {row.verdict}: {row.note}" for row in check.rows if row.note],
        "metric": check.metric and {"name": check.metric, "value": check.value},
        "rows": [_row_document(row) for row in check.rows],
    }


def _row_document(row: Row) -> Document:
    compared = report_document(row.report) if row.report else {}
    return {
        "variation": row.variation.name,
        "emulated": row.variation.is_emulated,
        "verdict": row.verdict,
        "counts": row.counts,
        "note": row.note,
        "value": row.value,
        **{key: compared.get(key, []) for key in ("results", "findings")},
    }


def summary(check: Check) -> str:
    def names(*verdicts: str) -> str:
        return listed((row.variation.name for row in check.rows if row.counts and row.verdict in verdicts), 9)

    subject = check.metric or "the results"
    moved = [row.variation.name for row in check.rows if row.counts and row.has_moved]
    if moved:
        return f"{subject} did not survive {listed(moved, 9)}"
    if check.verdict == "incomplete":
        return f"no divergence was found, but these were not compared in full: {names('incomplete', FAILED)}"
    what_if = next((row for row in check.rows if row.has_moved), None)
    risk = what_if and f"TF32 turned on everywhere would change {_movement(what_if) or subject}"
    if check.verdict == "diverged":
        count = sum(row.counts and row.verdict == "diverged" for row in check.rows)
        cause = f"{names('diverged')} add{'s' * (count == 1)} more than rounding"
        return (
            f"{risk}; {cause}, though not yet enough to matter"
            if risk
            else f"{cause}, though {subject} stayed within tolerance"
        )
    tried = sum(row.counts for row in check.rows)
    how = "the same bits" if check.verdict == "identical" else "within tolerance"
    scope = not_compared([what for row in check.rows if row.counts and row.report for what in row.report.left_out])
    if risk:
        return f"the {tried} variations that count pass, but {risk}{scope}"
    return f"{subject} stayed {how} under all {tried} variations that count{scope}"


def table(check: Check) -> list[tuple[str, ...]]:
    """The headings, then the cells of each row."""
    rows = [
        (
            row.variation.name,
            ("emulated" if row.counts or not row.report else "what-if") if row.variation.is_emulated else "real",
            row.label,
            _movement(row),
            _responsible(check, row),
        )
        for row in check.rows
    ]
    return [_HEADINGS, *rows]


def _movement(row: Row) -> str:
    """Names the result that moved most, and says what the figure is."""
    if row.report is None or not row.report.results:
        return "" if row.report is None or row.has_moved else "none"
    worst = row.report.results[0]
    if worst.values is not None:
        before, after = worst.values
        ends = "from {} to {}".format(*told_apart(before, after))
        return f"{worst.name} by {figure(abs(after - before))}, {ends}" if after != before else "none"
    if worst.note:
        return f"{worst.name} ({worst.note})"
    return f"{worst.name} by {figure(worst.distance)} of its size" if worst.distance else worst.name


def _responsible(check: Check, row: Row) -> str:
    if row.report is None:
        return "see below" if row.verdict == FAILED else row.note or ""
    if row.verdict != "diverged" and not any(result.distance or result.note for result in row.report.results):
        return ""
    findings = [finding for finding in sentences.notable(row.report.findings) if finding.reaches_results]
    if row.verdict == "diverged" and not row.has_moved and any(other.has_moved for other in check.rows):
        return f"{listed(finding.cause for finding in findings)}, with too little effect to matter"
    return ", ".join(map(_briefly, findings[:_MOST_LINES_IN_A_ROW]))


def explained(check: Check) -> list[tuple[Finding, list[Row]]]:
    """The findings to show in full. Where a result moved, only those that moved it."""
    has_moved = any(row.has_moved for row in check.rows)
    diverged = [
        (finding, [row for row in rows if (row.has_moved if has_moved else row.verdict == "diverged")])
        for finding, rows in check.findings
    ]
    shown = sentences.notable([finding for finding, rows in diverged if rows])
    return [(finding, next(rows for each, rows in diverged if each is finding)) for finding in shown]


def _briefly(finding: Finding) -> str:
    return f"{short_file(finding.file)}:{finding.line} ({finding.cause})" if finding.file else finding.cause


def remarks(check: Check) -> list[str]:
    by_name = {row.variation.name: row for row in check.rows}
    rerun, wide = by_name["rerun"].report, by_name["float64"].report
    notes = []
    if wide and wide.results and (values := wide.results[0].values) and wide.results[0].has_changed:
        notes.append(
            f"Computed in float64, {wide.results[0].name} is {values[1]:.8g}: take that as the true value. "
            f"This machine gives {values[0]:.8g}."
        )
    if rerun and rerun.verdict != "identical":
        notes.append(f"{rerun.non_deterministic or 'A plain rerun already differs.'} Every row includes that noise.")
    if check.verdict == "diverged" and not any(row.has_moved for row in check.rows if row.counts):
        notes.append("To judge only by how far the results move, give a --tolerance.")
    if by_name["tf32"].verdict in ("diverged", FAILED) and not by_name["tf32"].counts:
        notes.append("The tf32 row shows TF32 turned on everywhere. It counts only against an explicit --tolerance.")
    return notes


def next_command(check: Check) -> str | None:
    if check.verdict != "diverged" or not check.findings:
        return None
    finding, rows = check.findings[0]
    row = rows[0]
    if finding.cause not in ("tf32", "unstable", "decision") or row.variation.name == "rerun":
        return None
    result = next(iter(row.report.results if row.report else ()), None)
    if result is None or not result.is_metric or result.values is None:
        return None
    given = check.tolerance if check.metric else None  # without a metric it is relative, which `fix` does not take
    tolerance = given or float(f"{abs(result.values[0] - result.values[1]) / 10:.0e}")
    emulation = ["--emulate", row.variation.name] if row.variation.is_emulated and narrows(row.variation.name) else []
    options = ["--metric", result.name, "--tolerance", f"{tolerance:g}", *emulation]
    return command_line("samebits", "fix", *options, *check.program.words) if 0 < tolerance < float("inf") else None


def check_text(check: Check) -> Text:
    page = Page()
    page.line((check.verdict.upper(), VERDICT_STYLES[check.verdict]), "  ", summary(check))
    if check.value is not None:
        page.line(f"{check.metric} is {check.value:.8g} on this machine.")
    page.line()
    _add_table(page, table(check))
    shown = explained(check)
    for number, (finding, rows) in enumerate(shown, 1):
        names = [row.variation.name for row in rows]
        page.line()
        is_new_advice = all(other.advice != finding.advice for other, _ in shown[: number - 1])
        add_finding(page, number, finding, f"Seen under {listed(names, 9)}.", is_new_advice)
    for row in check.rows:
        if row.verdict == FAILED and row.note:
            page.line()
            for line in row.note.split("\n"):
                page.line(line)
    if notes := remarks(check):
        page.line()
        for note in notes:
            page.paragraph(note)
    if check.unseen:
        page.line()
        page.line(("Not seen or not compared", "bold"))
        for note in check.unseen:
            page.paragraph(note, 3, hanging=2)
    if command := next_command(check):
        page.line()
        page.line("Next: ", (command, "bold"))
    return page.text


def _add_table(page: Page, rows: list[tuple[str, ...]]) -> None:
    styled = [list(zip(row, ("", "dim", _STYLES.get(row[2], "yellow"), "", ""))) for row in rows[1:]]
    page.table(styled, rows[0])
