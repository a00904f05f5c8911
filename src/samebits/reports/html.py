"""One self-contained page. Recorded text is escaped, and the page's policy lets nothing else run or load."""

import base64
import functools
import hashlib
import html
import math
import re
from importlib import resources
from typing import TYPE_CHECKING

import jinja2
from markupsafe import Markup

from samebits.analysis.report import FindingSide, Report
from samebits.recording.records import Frame
from samebits.reports import experiments, sentences
from samebits.reports.chart import chart_data, is_drawn
from samebits.reports.outline import ListedFinding, Outline, outline_of
from samebits.reports.step_chart import step_chart
from samebits.reports.text import frame_place, harmless, site_place
from samebits.reports.wording import figure
from samebits.version import __version__

if TYPE_CHECKING:
    from samebits.experiments.check_outcome import Check

_MOST_LESSER_FINDINGS = 200
_MOST_LINES_OF_A_SIDE = 8
_MOST_MATCHED_LINES = 200
_CODE_OR_NUMBER = re.compile(r"`([^`]+)`|((?<![\w.])(?:-?\d[\d.,]{0,24}e[-+]\d{1,3}|-\d[\d.]{0,24})|:\d{1,7})")


def report_html(subject: "Report | Check", everything: bool = False) -> str:
    return _page(outline_of(subject, everything))


def notebook_html(report: Report) -> str:
    """The page in a frame of its own, so that neither its style nor its script can touch the notebook."""
    outline = outline_of(report)
    height = min(900, 170 + 280 * len(outline.findings) + 520 * bool(outline.comparisons) + 40 * len(outline.unseen))
    return (
        f'<iframe title="samebits: {html.escape(report.verdict)}" sandbox="allow-scripts" '
        f'style="width:100%;height:{height}px;border:0;resize:vertical" '
        f'srcdoc="{html.escape(_page(outline))}"></iframe>'
    )


def _page(outline: Outline) -> str:
    style, script = _asset("report.css"), _asset("chart.js")
    return _template().render(
        outline=outline,
        lesser_findings=outline.lesser_findings[:_MOST_LESSER_FINDINGS],
        charts=[chart_data(report, outline.findings) for report in outline.comparisons],
        step_chart=outline.steps and step_chart(outline.steps),
        chart_of=lambda entry: _chart_number(entry, outline),
        most_matched_lines=_MOST_MATCHED_LINES,
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; base-uri 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}",
        version=__version__,
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        prose=_prose,
        site_place=site_place,
        frame_place=frame_place,
        callers=sentences.callers,
        sides_apart=sentences.sides_apart,
        standing=experiments.standing,
        lines_around=_lines_around,
        distance=_distance,
        modules=sentences.modules,
    )
    return environment.from_string(_asset("report.html"))


def _prose(text: str) -> Markup:
    """Backticks become code. A browser would break a number such as 3e-7 at its hyphen."""
    parts = []
    for position, piece in enumerate(_CODE_OR_NUMBER.split(harmless(text))):
        if piece:
            parts.append(
                Markup(("{}", "<code>{}</code>", '<span class="figure">{}</span>')[position % 3]).format(piece)
            )
    return Markup().join(parts)


def _lines_around(side: FindingSide) -> list[Frame]:
    """What this side ran between the values that agree and those that do not, nearest to the named line."""
    named = side.site.frames[0]
    lines = {frame.line: frame for frame in (*side.lines, named) if frame.file == named.file}
    nearest = sorted(lines, key=lambda line: abs(line - named.line))[:_MOST_LINES_OF_A_SIDE]
    return [lines[line] for line in sorted(nearest)]


def _distance(value: float) -> str:
    return "equal" if not value else "differs" if math.isinf(value) else figure(value)


def _chart_number(entry: ListedFinding, outline: Outline) -> int | None:
    if not is_drawn(entry.finding):
        return None
    return next((number for number, drawn in enumerate(outline.comparisons) if drawn is entry.report), None)
