"""What an experiment showed, or why there was none."""

from samebits.analysis.report import Finding, Obstacle, Report
from samebits.reports.wording import counted, figure, listed, told_apart

_OBSTACLES = {
    Obstacle.NO_RESULT_MOVED: "no result has moved that it could restore",
    Obstacle.AMPLIFIER: "this line passes on a difference that it is given, so a swap could not single it out",
    Obstacle.OUTSIDE_PYTORCH: "no tensor differs that could be swapped",
    Obstacle.PARTLY_RECORDED: "the runs were not recorded in detail to their ends",
    Obstacle.OTHER_PROCESSES: "the values lie in child processes or on several ranks",
    Obstacle.SHAPES: "the two sides hold these values in shapes that cannot be swapped",
    Obstacle.OUT_OF_REACH: "a rerun could not get at these values, as inside compiled or exported code",
    Obstacle.ONLY_PICKS: "the result is only picked out here, so a swap would replace it and prove nothing",
    Obstacle.TOO_LARGE: "its values are over the limit of 1 GiB that an experiment may keep",
}


def standing(finding: Finding) -> str | None:
    if finding.confirmed and (count := tested_lines(finding)) > 1:
        return f"confirmed within {count} lines"
    return {True: "confirmed", False: "refuted", None: None}[finding.confirmed]


def tested_lines(finding: Finding) -> int:
    """How many an experiment can only test together: on the side that is named, unless it may be the other."""
    sides = (side for side in finding.sides if side.site == finding.site or not finding.is_certain)
    counts = [(side.site == finding.site and len(side.lines) > 1, len(side.lines)) for side in sides]
    return max(counts, default=(False, 1))[1]


def _subject(finding: Finding) -> str:
    if not finding.is_certain:
        return "the output of these lines"
    lines = max((side.lines for side in finding.sides if side.site == finding.site), key=len, default=())
    if len(lines) < 2:
        return "this line's output"
    if any(frame.file != finding.file for frame in lines):
        return f"the output of the {len(lines)} lines round this one"
    return f"the output of lines {listed(map(str, sorted(frame.line for frame in lines)), 8)}"


def outcome(finding: Finding, report: Report) -> str | None:
    experiment = finding.experiment
    if experiment is None:
        return None
    if experiment.obstacle in _OBSTACLES:
        return f"Not tested by experiment: {_OBSTACLES[experiment.obstacle]}."
    result, subject = report.results[0], _subject(finding)
    effect = f"the results differ by {figure(experiment.left)} instead of {figure(experiment.whole)}"
    if not experiment.left:
        effect = f"{result.name} is the same on both sides" if result.values else "the results are equal"
    if result.values is not None and not experiment.noise:
        value = result.values[0] if experiment.value is None else experiment.value
        effect = f"{result.name} is {told_apart(value, result.values[1])[0]}"
    text = f"With {subject} taken from {report.labels[0]}, {effect}."
    if experiment.with_inputs is not None:
        text += f" With only its inputs taken, a difference of {figure(experiment.with_inputs)} is left."
    if experiment.obstacle is Obstacle.NOISE:
        text += f" That proves nothing, since the runs vary by {figure(experiment.noise)} by themselves."
    elif experiment.obstacle is Obstacle.NO_NEARER:
        text += " That is no nearer: there is another fault as large, or the two values do not correspond."
    elif experiment.obstacle is Obstacle.OWN_BACKWARD:
        text += " That proves nothing, since the backward pass of this line still ran as before."
    elif experiment.obstacle is Obstacle.ERASES_ANOTHER:
        text += " That proves nothing, since another difference arises between its calls."
    return text


def cost(report: Report) -> str | None:
    if not report.runs:
        return None
    refuted = sum(finding.confirmed is False for finding in report.findings)
    text = f"This took {counted(report.runs, 'call')} of the two functions" if report.calls_functions else None
    text = text or f"This took {counted(report.runs, 'run')}"
    return text + (f", and refuted {counted(refuted, 'suspect')}." if refuted else ".")
