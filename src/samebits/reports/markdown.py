"""A short report for an issue tracker. Recorded text never becomes markup, a link or a mention."""

import re
from typing import TYPE_CHECKING

from samebits.analysis.report import Report
from samebits.recording.records import Site
from samebits.reports import experiments, sentences
from samebits.reports.outline import ListedFinding, Table, outline_of
from samebits.reports.text import harmless, site_place
from samebits.version import __version__

if TYPE_CHECKING:
    from samebits.experiments.check_outcome import Check

_MOST_LISTED = 10
# Trackers link addresses, mentions and issue numbers, and expand emoji and mathematics, whatever is escaped.
# Only code is safe from that.
_CODE = re.compile(r"`([^`]+)`|(?<![^\s`])([^\s`]*(?:[@$]|://|www\.|#\d|GH-\d|:\w[\w+-]{0,40}:)[^\s`]*)", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*\[\]<>&~#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_BLOCK_START = re.compile(r"^(\d*)(?=[-+=]|(?<=\d)[.)])")


def report_markdown(subject: "Report | Check", everything: bool = False) -> str:
    outline = outline_of(subject, everything)
    blocks = [f"**{outline.verdict.upper()}**: {_prose(outline.summary)}", *map(_prose, outline.lead)]
    blocks.append(_table(outline.variations))
    for number, entry in enumerate(outline.findings, 1):
        is_new_advice = all(other.finding.advice != entry.finding.advice for other in outline.findings[: number - 1])
        blocks += _finding(number, entry, is_new_advice)
    if outline.left_out and outline.findings:
        blocks.append(_prose(f"{outline.left_out}."))
    blocks += [*map(_fenced, outline.failures), *map(_prose, outline.remarks)]
    blocks.append(_table(outline.machines if everything else outline.machines[: _MOST_LISTED + 1]))
    if outline.unseen:
        notes = outline.unseen if everything else outline.unseen[:_MOST_LISTED]
        more = [f"and {len(outline.unseen) - len(notes):,} more"] if len(notes) < len(outline.unseen) else []
        blocks += ["**Not seen or not compared**", "\n".join(f"- {_prose(note)}" for note in notes + more)]
    if outline.next_command:
        blocks.append(f"Next: {_code(outline.next_command)}")
    blocks.append(f"*samebits {__version__}*, {_prose(outline.subject)}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(number: int, entry: ListedFinding, with_advice: bool) -> list[str]:
    finding, standing = entry.finding, experiments.standing(entry.finding)
    blocks = [f"### {number}. {_prose(finding.title)} ({_code(finding.cause)})" + (f", {standing}" if standing else "")]
    sides = sentences.sides_apart(finding)
    for side in sides:
        module = side.site.module and f"module {side.site.module}"
        blocks += _site(f"On {_prose(side.recording)}, at", side.site, module)
    return [
        *blocks,
        *([] if sides else _site("At", finding.site, sentences.modules(finding))),
        _prose(f"{finding.evidence} {entry.effect or ''}"),
        f"**What to do:** {_prose(finding.advice)}" if with_advice else "",
    ]


def _site(opening: str, site: Site, module: str | None) -> list[str]:
    details = (_prose(words) for words in (module, sentences.callers(site)) if words)
    source = site.frames[0].source if site.frames else ""
    return [
        ", ".join([f"{opening} {_code(site_place(site))}", *details]),
        source and _fenced(harmless(source), "python"),
    ]


def _prose(text: str) -> str:
    """One line of text. What it holds in backticks is shown as code."""
    pieces = _CODE.split(harmless(text).strip())
    written = ""
    for position in range(0, len(pieces), 3):
        written += _MARKUP.sub(r"\\\g<0>", pieces[position])
        if code := "".join(filter(None, pieces[position + 1 : position + 3])):
            joins_another = position > 0 and not pieces[position]
            written = f"{written[:-1]}{code}`" if joins_another else f"{written}`{code}`"
    return _BLOCK_START.sub(r"\1\\", written)


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    text = harmless(text) or " "
    fence, padding = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{padding}{text}{padding}{fence}"


def _fenced(text: str, language: str = "text") -> str:
    fence = _fence(text, 3)
    return "\n".join([fence + language, *map(harmless, text.split("\n")), fence])


def _table(rows: Table) -> str:
    if not rows:
        return ""
    cells = [[_prose(cell).replace("|", "\\|") for cell in row] for row in rows]
    cells.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
