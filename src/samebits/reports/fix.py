"""Formats what `fix` found."""

import textwrap

import msgspec
from rich.text import Text

from samebits.experiments.fix import Fix, FoundPin
from samebits.quoting import command_line
from samebits.reports.document import Document
from samebits.reports.text import Page
from samebits.reports.wording import counted, place


def fix_document(fix: Fix, output: str | None) -> Document:
    return {
        "status": fix.status,
        "pins": [_pin_document(found) for found in fix.pins],
        "pins_file": output,
        "runs": fix.runs,
        "resumed_runs": fix.resumed_runs,
        "metric": {
            "name": fix.question.metric,
            "tolerance": fix.question.tolerance,
            "reference": fix.reference,
            "before": fix.before,
            "after": fix.after,
            "noise": fix.noise,
        },
        "fast_share": fix.fast_share,
        "everything_pinned": fix.everything_pinned,
        "advice": _advice(fix),
        "unseen": fix.unseen,
    }


def _pin_document(found: FoundPin) -> Document:
    frame = found.site.frames[0]
    return {
        "file": frame.file,
        "line": frame.line,
        "module": found.pin.module,
        "precision": found.pin.precision,
        "source": frame.source,
        "called_from": [{"file": caller.file, "line": caller.line} for caller in found.pin.called_from],
        "edit": msgspec.to_builtins(found.edit),
    }


def fix_text(fix: Fix, output: str | None) -> Text:
    page = Page()
    word, rest = _headline(fix)
    page.line((word, "bold green" if fix.is_settled else "bold red"), "  ", rest)
    for precision, value in fix.everything_pinned.items() if not fix.pins else ():
        outcome = "the program failed" if value is None else f"it is {value:.10g}"
        page.line(f"With every site pinned to {precision}, {outcome}.")
    if fix.noise:
        page.line(f"{fix.question.metric} is noisy: its standard deviation is {fix.noise:.2g}. Figures are means.")
    shown: set[str] = set()
    for number, found in enumerate(fix.pins, 1):
        page.line()
        _add_pin(page, number, found, shown)
    if advice := _advice(fix):
        page.line()
        page.line(("What to try", "bold"))
        for text in advice:
            page.paragraph(f"- {text}", 3, hanging=2)
    page.line()
    if fix.pins and fix.fast_share is not None:
        page.line(f"{_percent(fix.fast_share)} of the arithmetic stays fast, counted in multiply-adds.")
    resumed = f", after {fix.resumed_runs} before the interruption" if fix.resumed_runs else ""
    page.line(f"The search took {counted(fix.runs, 'run')}{resumed}.")
    if fix.unseen:
        page.paragraph(f"Not seen, and so perhaps neither emulated nor pinned: {'; '.join(fix.unseen)}.")
    if output is not None and fix.pins:
        emulation = ["--emulate", fix.question.profile] if fix.question.profile else []
        command = ["samebits", "run", *emulation, "--pins", output, *fix.question.program.words]
        page.line()
        page.line("Next: ", (command_line(*command), "bold"))
    return page.text


def _headline(fix: Fix) -> tuple[str, str]:
    question = fix.question
    how = f"with {question.profile} emulated" if question.profile else "here"
    facts = f"{question.metric} is {fix.reference:.10g} {fix.reference_source} and {fix.before:.10g} {how}"
    pins = counted(len(fix.pins), "pin")
    if fix.status == "fixed":
        return "FIXED", f"{facts}; with {pins} it is {fix.after:.10g}"
    if fix.status == "unconfirmed":
        return "NOT CONFIRMED", f"{facts}; {pins} passed a trial, but the last run gave {fix.after:.10g}"
    if fix.status == "nothing-to-fix":
        return "NOTHING TO FIX", f"{facts}, which is within {question.tolerance:g}"
    if fix.status == "too-noisy":
        return "TOO NOISY", f"{facts}, but equal runs differ by more than the tolerance of {question.tolerance:g}"
    return "NO PINS SUFFICE", facts


def _add_pin(page: Page, number: int, found: FoundPin, shown: set[str]) -> None:
    pin, edit = found.pin, found.edit
    page.line((f"{number}. {pin.precision} at ", "bold"), (str(pin), "cyan"))
    page.line("       ", found.site.frames[0].source)
    page.paragraph(f"Without samebits: {edit.advice[0].lower()}{edit.advice[1:]}", 3)
    *helpers, change = edit.code.split("\n\n")
    code = "\n\n".join([*(helper for helper in helpers if helper not in shown), change])
    shown.update(helpers)
    for line in textwrap.indent(code, "       ").splitlines():
        page.line((line, "green"))


def _advice(fix: Fix) -> list[str]:
    if fix.is_settled:
        return []
    if fix.status != "no-pins-suffice":
        return [
            "Seed every generator (`torch.manual_seed`, NumPy, `random`, PYTHONHASHSEED) and call "
            "`torch.use_deterministic_algorithms(True)`.",
            "Record the program twice and run `samebits diff` on the two files, to find the source of the noise.",
            f"Or give a tolerance of at least {3 * fix.noise:.2g}.",
        ]
    advice = [
        f"Look at {place(each.site)}, where the cause is `{each.cause}`: {each.title}. {each.advice}"
        for each in fix.leads
    ]
    if against := fix.question.against:
        advice.append(
            "Precision may not be the cause: record the program here, then run "
            f"`{command_line('samebits', 'diff', against.path, 'HERE.bits', '--metric', fix.question.metric)}`."
        )
    return [
        *advice,
        "If the program magnifies last bits, only equal bits will do: use `samebits run --exact` on both machines.",
        "Pins reach PyTorch operations only, so look at NumPy code, extensions and compiled regions.",
        "Or give a wider --tolerance.",
    ]


def _percent(share: float) -> str:
    return "Over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"
