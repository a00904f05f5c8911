"""Formats a replay: the verdict, the findings, each operator's accuracy, and what was left out."""

import dataclasses

from rich.text import Text

from samebits.experiments.replay.outcome import HERE, RECORDED, Measurement, Replay
from samebits.quoting import command_line
from samebits.reports import sentences
from samebits.reports.document import Document, finding_document
from samebits.reports.replay_findings import finding_of
from samebits.reports.terminal import VERDICT_STYLES, add_finding
from samebits.reports.text import Page
from samebits.reports.wording import counted, figure, listed

_MOST_FINDINGS = 5
_MOST_ROWS = 10


def replay_document(replay: Replay) -> Document:
    return {
        "verdict": replay.verdict,
        "summary": _summary(replay),
        "findings": [finding_document(finding_of(line)) | _figures(line.worst) for line in replay.lines],
        "unseen": _unseen(replay),
        "operations": {"replayed": replay.replayed, "differing": replay.differing, "not_replayed": _skipped(replay)},
        "operators": [dataclasses.asdict(row) for row in replay.operators],
        "not_replayed": [
            {"op": name, "count": count, "reason": reason}
            for reason, counts in replay.not_replayed.items()
            for name, count in counts.items()
        ],
        "machines": [{"what": each.what, "values": [each.a, each.b], "why": each.why} for each in replay.machines],
        "exported": replay.exported,
    }


def _figures(worst: Measurement) -> Document:
    errors = {RECORDED: worst.recorded, HERE: worst.here, "between": worst.gap}
    return {
        "share": None,  # each operation is judged alone, so its part in the program's results is not known
        "reaches_results": None,
        "operation": worst.index,
        "output": worst.output,
        "errors": {side: error and dataclasses.asdict(error) for side, error in errors.items()},
    }


def _skipped(replay: Replay) -> int:
    return sum(sum(counts.values()) for counts in replay.not_replayed.values())


def _summary(replay: Replay) -> str:
    if not replay.replayed:
        return "no operation could be replayed"
    where = f"{replay.device} under emulated {replay.profile}" if replay.profile else replay.device
    replayed = f"{counted(replay.replayed, 'operation')} replayed on {where}"
    bits = f"{replay.differing:,} with other bits" if replay.differing else "all with the recorded bits"
    ending = {"diverged": ", and rounding does not explain every error", "rounding": ", by rounding only"}
    skipped = f"; {_skipped(replay):,} not replayed" if replay.not_replayed else ""
    return f"{replayed}, {bits}{ending.get(replay.verdict, '')}{skipped}"


def _unseen(replay: Replay) -> list[str]:
    notes = [
        f"{listed(f'{name} ({count:,})' for name, count in counts.items())}: {'each ' * (len(counts) > 1)}{reason}"
        for reason, counts in replay.not_replayed.items()
    ]
    notes += [f"the recording is cut short: {replay.cut_short}"] if replay.cut_short else []
    notes += [f"{what} ({count:,})" for what, count in replay.unseen.items()]
    if replay.outside_writes:
        notes.append(f"{counted(replay.outside_writes, 'write')} by native code or NumPy, which replay takes as given")
    return notes


def replay_text(replay: Replay, everything: bool = False) -> Text:
    page = Page()
    page.line((replay.verdict.upper(), VERDICT_STYLES[replay.verdict]), "  ", _summary(replay))
    findings = list(map(finding_of, replay.lines))
    faults = [finding for finding in findings if finding.cause != "rounding"]
    shown = findings if everything else faults[:_MOST_FINDINGS] or findings[:1]
    for number, finding in enumerate(shown, 1):
        page.line()
        add_finding(page, number, finding, None, all(other.cause != finding.cause for other in shown[: number - 1]))
    if hidden := sentences.left_out(findings, shown):
        page.line()
        page.paragraph(f"{hidden.replace('Less effect', 'Smaller')} (--all lists them).", 3, "dim")
    operators = replay.operators if everything else replay.operators[:_MOST_ROWS]
    _add_table(
        page,
        ("Largest error, in ulps", RECORDED, HERE, "calls", "other bits"),
        [
            (row.name, _ulps(row.recorded_ulps), _ulps(row.here_ulps), f"{row.calls:,}", f"{row.differing:,}")
            for row in operators
        ],
    )
    if len(operators) < len(replay.operators):
        page.line((f"   and {counted(len(replay.operators) - len(operators), 'more operator')}", "dim"))
    _add_table(page, ("Machines", RECORDED, HERE), [(each.what, each.a, each.b) for each in replay.machines])
    if notes := _unseen(replay):
        page.line()
        page.line(("Not replayed or not seen", "bold"))
        for note in notes:
            page.paragraph(note, 3, hanging=2)
    if replay.exported:
        page.line()
        page.line(
            "The worst operation is exported. Run it with: ", (command_line("python", replay.exported[0]), "bold")
        )
    elif faults and faults[0].cause in ("wrong-kernel", "unknown"):
        page.line()
        page.line("For a bug report, add ", ("--export DIR", "bold"), ".")
    return page.text


def _ulps(value: float | None) -> str:
    return "-" if value is None else figure(value)


def _add_table(page: Page, headings: tuple[str, ...], rows: list[tuple[str, ...]]) -> None:
    if not rows:
        return
    page.line()
    page.table(rows, headings, indent=3)
