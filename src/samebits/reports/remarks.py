"""What a report says besides its findings."""

from samebits.analysis.causes.not_located import LongStretch
from samebits.analysis.explain.blame import rounding_path
from samebits.analysis.explain.differences import Form
from samebits.analysis.explain.graph import Graph
from samebits.analysis.pair import Analysis
from samebits.analysis.programs import changed_packages, is_same_program
from samebits.analysis.report import Finding, Report
from samebits.analysis.trace.trace import Trace
from samebits.machine.differences import MachineDifference, differences
from samebits.operators import kind_of
from samebits.quoting import command_line
from samebits.reports.wording import counted, place

# These follow from how the run was set up, not from chance.
_DELIBERATE = ("tf32", "low-precision", "arguments", "code-path", "range", "train-mode", "outside-write", "not-located")


def unseen(analysis: Analysis) -> list[str]:
    graph = analysis.graph
    runs = graph.a, graph.b
    notes = [
        f"{run.label} is cut short after {counted(len(run.recording), 'operation')}: {run.recording.cut_short}"
        for run in runs
        if run.recording.cut_short
    ]
    notes += [f"{run.label} failed with exit status {status}" for run in runs if (status := run.job.failing_status)]
    notes += [
        f"{run.label}: {what}" + f" ({n:,})" * (n > 1) for run in runs for what, n in run.recording.unseen.items()
    ]
    if graph.differences and any(run.recording.header.private for run in runs):
        notes.append("private recordings hold no values: distances and margins could not be measured")
    if graph.matching.batchings():
        notes.append("the batches differ: samples were compared by a few sums each, and per-batch values not at all")
    for run, beside in zip(runs, analysis.coverage.beside):
        if beside:
            first = f"{run.kind_at(beside[0]).short_name} at {place(run.recording.site_at(beside[0]))}"
            notes.append(f"{counted(len(beside), 'operation')} ran only on {run.label}, first {first}")
    return notes


def coverage(analysis: Analysis) -> str:
    graph, outcome, shares = analysis.graph, analysis.outcome, analysis.coverage.shares
    runs, resumption = (graph.a, graph.b), graph.matching.resumption
    is_partial = any(run.recording.unseen or run.recording.cut_short for run in runs)
    if resumption is not None:
        extent = f"{resumption.resumed.label} against {resumption.unbroken.label} from step {resumption.step} on"
    elif min(shares) == 1:
        extent = "all that was recorded" if is_partial else "both runs from start to end"
    else:
        extent = " and ".join(f"{int(100 * share)}% of {run.label}" for share, run in zip(shares, runs))
        extent += ", of what was recorded" * is_partial
    if any(isinstance(each.diagnosis.reason, LongStretch) for each in analysis.findings):
        extent += ", apart from the stretch that could not be matched"
    text = f"{counted(graph.matching.count(), 'value')} matched, which covers {extent}."
    if outcome.is_outside and outcome.metric is None:
        name = outcome.results[0].name
        source = "A written file" if outcome.results[0].form is Form.WRITTEN else "The printed output"
        text += f" {source} alone decides the verdict"
        text += f": `{command_line('--ignore', name)}` sets it aside." if name else "."
    return text


def machines(a: Trace, b: Trace, findings: list[Finding]) -> list[MachineDifference]:
    """The differences between the machines that bear on the findings."""
    has_fault = any(finding.cause != "rounding" and finding.reaches_results for finding in findings)
    causes = {finding.cause for finding in findings if finding.reaches_results or not has_fault}
    if causes & {"unstable", "decision"}:
        causes.add("rounding")
    elif has_fault:
        causes.discard("rounding")
    found = [each for each in differences(a.recording.facts, b.recording.facts) if each.causes & causes]
    evidence = " ".join(finding.evidence for finding in findings)
    return found + [
        MachineDifference(name, x, y, "It ran the operations of a finding, or made their data.", "", frozenset(causes))
        for name, x, y in changed_packages(a, b)
        if (f"{name} is {x}" in evidence or "outside-pytorch" in causes) and all(each.what != name for each in found)
    ]


def non_determinism(analysis: Analysis, findings: list[Finding]) -> str | None:
    graph, seeds = analysis.graph, analysis.outcome.seeds
    if not findings or findings[0].cause in _DELIBERATE or not _is_a_rerun(graph):
        return None
    name, site = findings[0].op, findings[0].site
    if findings[0].cause in ("unstable", "decision", "rounding"):
        origins = rounding_path(graph.differences, seeds[0].node)[-1:] if seeds else []
        origin = next((each for each in origins if not each.inputs), graph.differences[0])
        if origin.span is not None or graph.differences[0].span is not None:
            return None  # it began where the runs ran other operations
        name, site = graph.clue_of(origin).a.name, graph.site_of(origin)
    subject = "the data" if kind_of(name).is_source else kind_of(name).short_name
    return (
        "Nothing recorded tells the machines or commands apart. If they are the same, the program is "
        f"non-deterministic: {subject} at {place(site)} gives other values from run to run."
    )


def _is_a_rerun(graph: Graph) -> bool:
    """Only this remark looks at how the runs were started. The findings never do."""
    a, b = graph.a.recording, graph.b.recording
    is_same_command = is_same_program(graph.a, graph.b) and a.header.arithmetic == b.header.arithmetic
    has_same_shape = not (graph.matching.groups or graph.matching.resumption)
    has_same_shape &= any(site.in_graph for site in a.sites) == any(site.in_graph for site in b.sites)
    devices_a, devices_b = ({layout.device for layout in each.layouts} for each in (a, b))  # no fact tells of MPS
    return is_same_command and has_same_shape and (a.facts, devices_a) == (b.facts, devices_b) and not a.header.private


def next_command(report: Report, graph: Graph) -> str | None:
    program = graph.a.recording.header.program
    result = report.results[0] if report.results else None
    if result is None or result.values is None or not result.is_metric or not program or not report.findings:
        return None
    if report.findings[0].cause != "tf32" or report.findings[0].rank is not None:
        return None
    allowed = (result.is_absolute and result.tolerance) or float(f"{abs(result.values[0] - result.values[1]) / 10:.0e}")
    layouts = (*graph.a.recording.layouts, *graph.b.recording.layouts)
    emulation = [] if any(layout.device.startswith("cuda") for layout in layouts) else ["--emulate", "tf32"]
    return command_line("samebits", "fix", "--metric", result.name, "--tolerance", f"{allowed:g}", *emulation, *program)
