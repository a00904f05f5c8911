"""One recording, for a terminal or as JSON."""

from rich.text import Text

from samebits.analysis.inspection import InspectedResult, Inspection, MemoryEvent, OwnError
from samebits.printed.metrics import last_numbers
from samebits.quoting import command_line
from samebits.recording.fingerprint import MOST_KEPT_WHOLE
from samebits.recording.records import ARITHMETIC, Site
from samebits.reports.doctor import summary
from samebits.reports.document import Document, site_document
from samebits.reports.text import Page, site_place
from samebits.reports.wording import counted, figure, listed, place, tensor

_MOST_LISTED = 5
_FLAGS = {
    "wrong-kernel": "WRONG KERNEL: no order of operations loses this much",
    "tf32": "TF32 operands",
    "bfloat16": "bfloat16 operands",
    "tensor-cores": "the bias of sums on tensor cores",
    "narrowed": "the size of TF32 or bfloat16 operands",
    "underflow": "the results underflow",
}


def size_text(size: float) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"


def inspection_text(found: Inspection, everything: bool = False) -> Text:
    page, recording = Page(), found.recording
    header = recording.header
    page.line(*_headline(found))
    page.line()
    backward = f", {found.backward_operations:,} of them in backward passes" if found.backward_operations else ""
    program = f"{command_line(*header.program)}, in {header.folder}, at {header.started}" if header.program else None
    rows = {
        "Machine": summary(recording.facts),
        "Program": program,
        "Arithmetic": recording.facts.get(ARITHMETIC, header.arithmetic),
        "Rank": None if header.rank is None else str(header.rank),
        "Steps": f"{found.steps:,}" if header.light else None,
        "Operations": f"{found.operations:,}{backward}",
        "With --full": None
        if header.full or header.light
        else f"about {size_text(found.full_bytes)} more, before compression",
    }
    page.table((label, text) for label, text in rows.items() if text)
    printed = [f"{name}: {number:g} (printed)" for name, number in last_numbers(recording).items()]
    sections = {
        "Extensions that cannot run": found.extension_problems,
        "Results, the last first": [*map(_result_line, found.results[::-1])] or printed[::-1],
        f"Largest own errors, of {counted(found.graded, 'graded operation')}": [*map(_error_line, found.own_errors)],
        "Uninitialised memory that was read": [*map(_event_line, found.uninitialised)],
        "Memory written outside PyTorch's operations": [*map(_event_line, found.outside_writes)],
        "Not seen": [f"{what} ({count:,})" for what, count in recording.unseen.items()],
        "This private recording holds only" if header.private else "Private data in this file": _private_data(found),
    }
    for title, lines in sections.items():
        if lines:
            page.line()
            page.line((title, "bold"))
            for line in lines if everything else lines[:_MOST_LISTED]:
                page.paragraph(line, 3, hanging=2)
            if not everything and len(lines) > _MOST_LISTED:
                page.paragraph(f"and {len(lines) - _MOST_LISTED:,} more (--all lists them)", 3, "dim")
    if not header.private:
        page.paragraph("`samebits record --private` keeps only what the last line names.", 3, "dim")
    return page.text


def _headline(found: Inspection) -> list[str | tuple[str, str]]:
    recording = found.recording
    kinds = {
        "wrong kernel": len(found.wrong_kernels),
        "uninitialised read": len(found.uninitialised),
        "extension problem": len(found.extension_problems),
    }
    parts = [counted(count, noun) for noun, count in kinds.items() if count]
    parts += [f"it is cut short: {recording.cut_short}"] if recording.cut_short else []
    if parts:
        return [("FOUND" if found.problems else "INCOMPLETE", "bold red"), f"  {recording.path}: {'; '.join(parts)}"]
    if not (found.operations or found.steps):
        return [
            ("INCOMPLETE", "bold red"),
            f"  {recording.path} holds no {'steps' if recording.header.light else 'operations'}",
        ]
    narrowed = sum(error.flag in ("tf32", "bfloat16", "narrowed") for error in found.own_errors)
    remark = f"; float32 is computed in a narrower format at {counted(narrowed, 'site')}" if narrowed else ""
    return [("OK", "bold green"), f"  {recording.path} shows no fault by itself{remark}"]


def _place(site: Site) -> str:
    return site_place(site) + (f", {site.module}" if site.module else "")


def _private_data(found: Inspection) -> list[str]:
    recording, held = found.recording, found.held
    header = recording.header
    names = "shapes, hashes, error figures, and the names of files, functions, modules, parameters and watched values"
    if header.private:
        return [names]
    is_held = {
        "the data of every tensor, weights and inputs included": header.full,
        f"the values of tensors of up to {MOST_KEPT_WHOLE} elements ({held.whole_tensors:,}), "
        "and sums over larger ones": True,
        f"lines of source ({held.source_lines:,}) with their files' full paths": True,
        "the command line, the working folder, the time, seeds and operations' arguments": True,
        "each step's loss and hyperparameters, and sums over its data, gradients and weights": header.light,
        f"the lines that the program printed ({len(recording.lines):,})": recording.lines,
        f"what the program wrote to {listed(held.written_files)}": held.written_files,
        f"printed numbers with their names ({len(recording.printed):,})": recording.printed,
    }
    return [*filter(is_held.get, is_held), names]


def _name(result: InspectedResult) -> str:
    return result.name if result.site is None else f"{result.name} at {place(result.site)}"


def _result_line(result: InspectedResult) -> str:
    text = tensor(result.layout) if result.value is None else f"{result.value:.9g}"
    if result.value is None and (result.nans or result.infinities):
        text += f", with {result.nans:,} NaN and {result.infinities:,} infinite values"
    return f"{_name(result)}: {text}"


def _error_line(found: OwnError) -> str:
    remark = _FLAGS.get(found.flag or "", found.flag)
    if remark is None and found.cancellation > 100:
        remark = f"its terms are {figure(found.cancellation)} times their sum"
    line = f"{figure(found.error):<6} {found.op}, {found.layout.dtype}, at {_place(found.site)}"
    return f"{line}: {remark}" if remark else line


def _event_line(event: MemoryEvent) -> str:
    return f"{tensor(event.layout)} at {_place(event.site)}" + (f" ({event.count:,} times)" if event.count > 1 else "")


def inspection_document(found: Inspection) -> Document:
    recording = found.recording
    header = recording.header

    def events(found: list[MemoryEvent]) -> list[Document]:
        return [{"tensor": tensor(each.layout), "count": each.count, **site_document(each.site)} for each in found]

    return {
        "file": recording.path,
        **{key: getattr(header, key) for key in ("program", "folder", "started", "arithmetic", "full", "private")},
        "rank": header.rank,
        "cut_short": recording.cut_short,
        "machine": recording.facts,
        "operations": found.operations,
        "steps": found.steps if header.light else None,
        "results": [
            {"name": _name(r), "tensor": tensor(r.layout), "value": r.value, "nans": r.nans, "infinities": r.infinities}
            for r in found.results
        ],
        "printed": last_numbers(recording),
        "graded": found.graded,
        "own_errors": [
            {"op": e.op, "tensor": tensor(e.layout), "error": e.error, "cancellation": e.cancellation, "flag": e.flag}
            | site_document(e.site)
            for e in found.own_errors
        ],
        "uninitialised": events(found.uninitialised),
        "outside_writes": events(found.outside_writes),
        "extension_problems": found.extension_problems,
        "unseen": [f"{what} ({count:,})" for what, count in recording.unseen.items()],
        "private_data": _private_data(found),
        "full_bytes": found.full_bytes,
    }
