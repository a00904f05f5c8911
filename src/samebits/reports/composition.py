"""Puts an analysis into words, as the `Report` that every format then lays out."""

from collections.abc import Sequence

from samebits.analysis.coverage import Parting
from samebits.analysis.explain import points
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.explain.growth import growth, parts_at_step, step_starts
from samebits.analysis.explain.overlap import overlap
from samebits.analysis.pair import Analysis
from samebits.analysis.report import Experiment, Finding, FindingSide, Report
from samebits.reports import headline, remarks
from samebits.reports.explanations.code import SAME_PATH
from samebits.reports.findings import finding_of
from samebits.reports.results import result_of
from samebits.reports.shown import ShownReport
from samebits.reports.wording import counted, place

_RANKS = {True: 0, None: 1, False: 2}  # by whether an experiment confirmed it


def compose(analysis: Analysis, experiments: Sequence[tuple[Blamed, Experiment]] = ()) -> Report:
    graph, outcome = analysis.graph, analysis.outcome
    a, b = graph.a, graph.b
    results = [result_of(a, b, moved) for moved in outcome.results]
    tested = {id(blamed): experiment for blamed, experiment in experiments}
    blames = {id(blamed): blamed for blamed in (*analysis.findings, *(blamed for blamed, _ in experiments))}
    ranks = {key: _RANKS[experiment.is_confirmed] for key, experiment in tested.items()}
    findings = [
        finding_of(graph, blames[key], not number, tested.get(key))
        for number, key in enumerate(
            sorted(blames, key=lambda key: (not blames[key].is_fault_in_results, ranks.get(key, _RANKS[None])))
        )
    ]
    is_explained = any(each.is_fault_in_results and each.cause != "outside-pytorch" for each in analysis.findings)
    if analysis.coverage.parting and not outcome.metric and not is_explained:
        others = (finding for finding in findings if finding.cause != "outside-pytorch")
        findings = [_of_parting(analysis.coverage.parting), *others]
    summary = headline.summary(analysis, results)
    report = ShownReport(
        analysis.verdict.word, summary, (a.label, b.label), findings, remarks.unseen(analysis), results
    )
    report.left_out = headline.left_out_of(analysis)
    report.operations = len(a.recording), len(b.recording)
    report.machines = remarks.machines(a, b, findings)
    if a.replicated is not None:
        report.summary = f"between {a.label} and {b.label}, {summary}" if outcome.seeds else summary
        report.compared, report.differing = outcome.compared, len(outcome.seeds)
        return report
    report.blame, report.coverage, report.compared = list(analysis.blame), remarks.coverage(analysis), graph.compared
    report.differing = graph.differing
    report.overlap = overlap(graph, analysis.coverage)
    if graph.differences:
        report.first_difference = points.first_point(graph, graph.differences)
        report.points = points.points(graph, list(blames.values()))
        resumption = graph.matching.resumption
        first_step = resumption.step if resumption and resumption.resumed is a else 0
        report.growth = growth(a, graph.differences, first_step)
        report.step_starts = step_starts(a) if report.growth else ()
        report.parts_at_step = parts_at_step(a, graph.differences, first_step)
        report.non_deterministic = remarks.non_determinism(analysis, findings)
    if report.verdict == "diverged":
        report.next_command = remarks.next_command(report, graph)
    return report


def _of_parting(parting: Parting) -> Finding:
    trace, other, index, missed = parting
    name, site = trace.recording.name_at(index), trace.recording.site_at(index)
    text = "The runs have no result in common."
    if missed:
        where = place(trace.recording.site_at(missed[0]))
        text = f"{trace.label} has {counted(len(missed), 'more result')} than {other.label}, first at {where}."
    text = f"{text} This is the first operation that only {trace.label} ran."
    sides = (FindingSide(trace.label, name, site),)
    advice = SAME_PATH + " If the further work is meant, name the result that counts with `--metric`." * bool(missed)
    return Finding("code-path", name, site, "One run does more than the other", text, advice, sides, position=index)
