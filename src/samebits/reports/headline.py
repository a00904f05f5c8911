"""The sentence after the verdict. An all-clear states its own scope."""

from samebits.analysis.pair import Analysis
from samebits.analysis.report import Result
from samebits.analysis.trace.trace import Trace
from samebits.analysis.verdict import Ground, limit_of
from samebits.recording.records import NO_STEPS
from samebits.reports.wording import counted, described, figure, listed


def summary(analysis: Analysis, results: list[Result]) -> str:
    graph, outcome, (ground, trace) = analysis.graph, analysis.outcome, analysis.verdict
    worst = described(results[0]) if results else "the results are equal"
    if trace is not None:
        return why_incomplete(ground, trace)
    match ground:
        case Ground.RESULT_CHANGED:
            return worst + (f" (and {counted(outcome.changed - 1, 'more result')})" if outcome.changed > 1 else "")
        case Ground.OTHER_RESULTS:
            return "the runs do not produce the same set of results"
        case Ground.LONE_LINE:
            line = outcome.lone_lines[0]
            label, text = (graph.b.label, line.texts[1]) if line.texts[0] is None else (graph.a.label, line.texts[0])
            what = repr(f"{line.name} {text}" if line.name else text)
            return f"only {label} wrote {what} to {line.file}" if line.file else f"only {label} printed {what}"
        case Ground.FAULT_IN_RESULTS:
            return f"{worst}{', within tolerance' if results else ''}, but more than rounding leads there"
        case Ground.WITHIN_TOLERANCE if not (results or graph.differences) and analysis.coverage.lone_results:
            return f"all that was compared has the same bits{_scope(analysis)}"
        case Ground.WITHIN_TOLERANCE:
            how = (
                f"within the tolerance of {figure(results[0].tolerance)}"
                if results
                else "and the runs differ on the way"
            )
            return f"{worst}, {how}{_scope(analysis)}"
        case Ground.SAME_BITS:
            noun = "compared operation" if graph.a.replicated is None else "replicated value"
            count = graph.compared if graph.a.replicated is None else outcome.compared
            return f"all {counted(count, noun)} have the same bits{_scope(analysis)}"
    return "the runs have no result that can be compared"


def why_incomplete(ground: Ground, trace: Trace) -> str:
    label = trace.label
    return {
        Ground.NOT_LIGHT: f"only the printed output was compared: {label} has no steps. Record both runs the same way",
        Ground.NO_STEPS: f"{label} holds no steps: {NO_STEPS}",
        Ground.NO_OPERATIONS: f"{label} holds no operations",
        Ground.CUT_SHORT: f"no divergence up to where {label} is cut short",
        Ground.FAILED: f"no divergence up to where {label} failed with exit status {trace.job.failing_status}",
        Ground.UNFOLLOWED_CHILD: f"no divergence was recorded, but a child process of {label} could not be followed",
        Ground.NO_RESULT_IN_LIMIT: f"no divergence in the first {limit_of(trace)} operations, which reach no result",
    }[ground]


def _scope(analysis: Analysis) -> str:
    resumption = analysis.graph.matching.resumption
    return (f", from step {resumption.step} on" if resumption else "") + not_compared(left_out_of(analysis))


def left_out_of(analysis: Analysis) -> list[str]:
    graph, outcome = analysis.graph, analysis.outcome
    left_out = [what for trace in (graph.a, graph.b) for what in trace.recording.unseen]
    if outcome.metric is None:
        if lone := max(analysis.coverage.lone_results, len(outcome.lone_lines)):
            left_out.append(f"{counted(lone, 'result')} that only one run has")
        if outcome.uncompared:
            left_out.append(f"{counted(outcome.uncompared, 'result')} of each batch alone")
        if outcome.partly_compared:
            left_out.append("the rows of the results that only one run has")
        if outcome.ignored:
            left_out.append(f"the ignored {listed(outcome.ignored)}")
        if outcome.unjudged_files:
            left_out.append(f"what was written to {listed(outcome.unjudged_files, 3)}")
        if graph.a.replicated is None and any(trace.recording.header.private for trace in (graph.a, graph.b)):
            left_out.append("printed output and written files, which private recordings leave out")
        elif any(trace.recording.is_format_1 for trace in (graph.a, graph.b)):
            left_out.append("printed words and written files, which format 1 leaves out")
    return left_out


def not_compared(left_out: list[str]) -> str:
    return f". Not compared: {listed(left_out, 3)}" if left_out else ""
