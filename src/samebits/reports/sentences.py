"""The parts of a diff that read the same in every format."""

import math
from collections.abc import Iterable

from samebits.analysis.report import Finding, FindingSide, Groups, Growth, Report
from samebits.operators import kind_of
from samebits.recording.records import Site
from samebits.reports import experiments
from samebits.reports.text import calling_frame, frame_place, site_place
from samebits.reports.wording import counted, figure, listed

_NOTABLE_SHARE = 0.1
_MOST_SHOWN = 5
_MOST_CALLERS = 5
_PLUMBING = ("forward", "__call__", "wrapper", "wrapped", "inner", "<lambda>")


def notable(findings: list[Finding]) -> list[Finding]:
    """Each cause once, and again only where it has a real part in the results. Rounding only if it is all there is."""
    faults = [finding for finding in findings if finding.cause != "rounding"]
    faults = [finding for finding in faults if finding.confirmed is not False] or faults[:1]
    if not any(finding.reaches_results for finding in faults):
        faults = [finding for finding in findings if finding.cause == "rounding"][:1] + faults
    shown: list[Finding] = []
    for finding in faults:
        if all(other.cause != finding.cause for other in shown) or (
            finding.share >= _NOTABLE_SHARE and len(shown) < _MOST_SHOWN
        ):
            shown.append(finding)
    return shown


def left_out(findings: list[Finding], shown: list[Finding]) -> str | None:
    hidden = [finding.cause for finding in findings if not any(finding is other for other in shown)]
    counts = [f"{counted(hidden.count(cause), 'more line')} with {cause}" for cause in dict.fromkeys(hidden)]
    return f"Less effect: {listed(counts, 6)}" if hidden else None


def effect(finding: Finding, report: Report) -> str | None:
    doubt = None if finding.is_certain or finding.cause == "not-located" else _likeliest(finding)
    parts = doubt, experiments.outcome(finding, report) or _estimated_effect(finding, report)
    return " ".join(filter(None, parts)) or None


def _likeliest(finding: Finding) -> str:
    lines = max((side.lines for side in finding.sides if side.site == finding.site), key=len, default=())
    numbers = sorted({frame.line for frame in lines if frame.file == finding.file})
    if len(numbers) < 2:
        return "This line is the likeliest, and not certain."
    return f"Of lines {listed(map(str, numbers), 8)}, this one is the likeliest."


def _estimated_effect(finding: Finding, report: Report) -> str | None:
    if not finding.reaches_results:
        return "It does not reach the results."
    if not (report.results and finding.share and finding.is_share_known and finding.is_certain):
        return None
    if finding.share > 0.9:
        return "Nearly all of the difference in the results comes from here."
    if finding.share < 0.01:
        return "Its part in the results is small."
    return f"Its part in the results' difference is about {finding.share:.0%}."


def are_apart(sites: Iterable[Site]) -> bool:
    """One line of a library is two places if the user's code calls it from other lines, which choose its arguments."""
    shown = (filter(None, (*site.frames[:1], calling_frame(site))) for site in sites)
    return len({tuple((frame.function, frame.source) for frame in frames) for frames in shown}) > 1


def sides_apart(finding: Finding) -> list[FindingSide]:
    """Both sides, the one that is named first, unless they are at the same line."""
    if not are_apart(side.site for side in finding.sides):
        return []
    return sorted((side for side in finding.sides if side.site.frames), key=lambda side: side.site != finding.site)


def callers(site: Site) -> str | None:
    """From a line inside a library up to the user's own. A function is named once, and a long way is cut short."""
    own = calling_frame(site)
    if own is None:
        return None
    names = [frame.function for frame in site.frames[1 : site.frames.index(own)] if frame.function not in _PLUMBING]
    names = [name for name in dict.fromkeys(names) if name != site.frames[0].function]
    through = f"{', '.join(names[:_MOST_CALLERS])}{', ...' * (len(names) > _MOST_CALLERS)}"
    return f"called from {frame_place(own)}" + (f", through {through}" if names else "")


def modules(finding: Finding) -> str | None:
    others = len(set(finding.modules) - {finding.module})
    return finding.module and f"module {finding.module}" + (f" and {others:,} more" if others else "")


def first_difference(report: Report) -> str | None:
    point = report.first_difference
    if point is None:
        return None
    size = f", by {figure(point.distance)}" if point.distance and point.distance != 1 else ""
    module = f" (module {point.site.module})" if point.site.module else ""
    return (
        f"First difference: {kind_of(point.op).short_name} at {site_place(point.site)}{module}{size}. "
        f"{report.differing:,} of {report.compared:,} compared operations differ."
    )


def growth(found: Growth) -> str:
    trend = "without steady growth"
    if (found.until_step - found.first_step) * math.log(found.factor) > math.log(3):
        until = f" until step {found.until_step}" if found.until_step < found.steps - 2 else ""
        trend = f"growing about {found.factor:.3g}x per step{until}"
    jump = "There is no jump."
    if found.jump_step is not None:
        jump = f"It jumps{f' {figure(found.jump_factor)}x' if found.jump_factor else ''} at step {found.jump_step}."
    return (
        f"Training: the difference goes from {figure(found.first)} at step {found.first_step} to {figure(found.last)} "
        f"at step {found.steps - 1}, {trend}. {jump}"
    )


def groups(found: Groups) -> list[str]:
    if len(found.members) == 1:
        return [f"All {len(found.members[0])} recordings agree."]
    listing = " | ".join(", ".join(members) for members in found.members)
    lines = [
        f"{found.odd_one_out} is the odd one out: {listed(found.members[0], 8)} agree."
        if found.odd_one_out
        else f"Groups that agree: {listing}."
    ]
    facts = [f"{each.what} ({each.a} against {each.b})" for each in found.separated_by]
    return [
        *lines,
        f"What separates them: {listed(facts)}." if facts else "No recorded fact about the machines separates them.",
    ]


def remarks(report: Report) -> list[str]:
    lines = [
        report.non_deterministic,
        report.growth and growth(report.growth),
        first_difference(report),
        report.coverage,
        experiments.cost(report),
    ]
    return [line for line in lines if isinstance(line, str)]
