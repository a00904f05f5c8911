"""Puts the analysis of two recordings of steps into words, as the same `Report` that `diff` always gives."""

import itertools
import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samebits.analysis.report import Finding, FindingSide, Report, Result, StepPoint
from samebits.analysis.steps.culprits import Culprits
from samebits.analysis.steps.pair import ProcessComparison, StepAnalysis
from samebits.analysis.steps.parting import Jump, Quantity, growth
from samebits.analysis.steps.results import Change, ShownForm
from samebits.analysis.verdict import Ground
from samebits.numerics import GROSS
from samebits.quoting import command_line
from samebits.recording.records import LIBRARY_FOLDER, STEP, Header, Site
from samebits.reports import remarks
from samebits.reports.composition import compose
from samebits.reports.headline import why_incomplete
from samebits.reports.shown import ShownReport
from samebits.reports.wording import counted, described, figure, listed, place, told_apart

_MOST_RESULTS = 50
_MOST_POINTS = 600
_LOOK_CLOSER = "Record that step in detail on both sides, and `diff` names the line."
_OTHER_PIECES = "The runs have other micro-batches or ranks."
_WEIGH = f"If that is the reason, weigh each piece of the batch by its samples or tokens. {_LOOK_CLOSER}"
_NO_LINE = "No single operation of that step explains it: look at hooks, clipping and other code that one run has."
_SEED = "Seed the generator, restore its state when resuming, and give other random work a generator of its own."
# Digests know these for certain, and a window's operations only add to them.
_KNOWN_FROM_DIGESTS = (
    Quantity.RATE,
    Quantity.STATE,
    Quantity.SETTINGS,
    Quantity.SKIP,
    Quantity.OPTIMIZERS,
    Quantity.PARAMETERS,
)


class _Words(NamedTuple):
    cause: str
    title: str
    evidence: str
    advice: str


def compose_steps(found: StepAnalysis) -> Report:
    labels, outcome = (found.a.label, found.b.label), found.outcome
    results = [_result(found, change) for change in outcome.changes[:_MOST_RESULTS]]
    report = ShownReport(found.verdict.word, "", labels, unseen=_unseen(found), results=results)
    report.operations = len(found.a.recording), len(found.b.recording)
    if found.comparisons:
        _add_steps(report, found, found.comparisons[0])
    if found.detail is not None:
        _add_detail(report, found, compose(found.detail))
    if not report.findings and found.verdict.ground is Ground.RESULT_CHANGED and found.comparisons:
        report.findings = [_after_the_steps(results[0])]
    report.machines = remarks.machines(found.a, found.b, report.findings)
    report.summary = _summary(found, report)
    return report


def _add_steps(report: Report, found: StepAnalysis, comparison: ProcessComparison) -> None:
    a, b, series, parting = comparison
    is_diverged = report.verdict == "diverged"
    if parting.fault is not None and found.culprits is not None:
        report.parts_at_step = comparison.step_at(parting.fault.row)
        report.findings = [_finding(found, _of_fault(found, parting.fault, found.culprits), parting.fault.moved)]
    elif parting.first_row is not None and (
        parting.beyond_row is not None or found.verdict.ground is not Ground.RESULT_CHANGED
    ):
        if parting.beyond_row is not None and is_diverged:
            report.parts_at_step = comparison.step_at(parting.beyond_row)
        report.findings = [_finding(found, _of_growth(found, comparison, is_diverged), Quantity.UPDATE)]
    report.growth = growth(series, parting, comparison.first_step)
    report.step_points = _points(comparison) if parting.first_row is not None and report.growth else []
    report.coverage = (
        f"{counted(len(series), 'step')}{_start(found)} compared by their digests: data, loss, learning rate, "
        "generators, a sample of the gradients and weights, and a checksum of all the weights."
    )
    if (look := found.second_look) is not None and is_diverged and not found.among_replicas:
        here, there = (range(look.start + run.first, look.stop + run.first) for run in (a, b))
        report.second_look = here, there
        commands = [_command(trace.job.recording.header, steps) for trace, steps in ((found.a, here), (found.b, there))]
        report.next_command = "; ".join(dict.fromkeys(commands))


def _command(header: Header, steps: range) -> str:
    """The header of a private recording names no program, and a rank's does not know how it was launched."""
    arithmetic = header.arithmetic or ""
    options = ["--emulate", emulated[1]] if (emulated := re.search(r"emulated ([^,]+)", arithmetic)) else []
    options += ["--exact"] * (arithmetic == "exact")
    words = "samebits", "record", "--steps", f"{steps.start}:{steps.stop}", *options, *(header.program or ["PROGRAM"])
    return "torchrun ... -m " * (header.rank is not None) + command_line(*words)


def _add_detail(report: Report, found: StepAnalysis, detail: Report) -> None:
    assert found.window is not None
    first = found.window.start + found.comparisons[0].first_step
    faults = [each for each in detail.findings if each.cause != "rounding" and each.reaches_results]
    others = [each for each in detail.findings if not any(each is fault for fault in faults)]
    fault = found.fault
    is_later = fault is not None and report.parts_at_step is not None and report.parts_at_step < first
    if fault is not None and found.second_look is None and report.findings[0].advice.endswith(_LOOK_CLOSER):
        (vague,) = report.findings  # this is the closer look
        if faults:
            faults[0], report.findings = replace(faults[0], evidence=f"{vague.evidence} {faults[0].evidence}"), []
        else:
            report.findings = [replace(vague, advice=vague.advice.replace(_LOOK_CLOSER, _NO_LINE))]
    if fault is not None and (is_later or fault.moved in _KNOWN_FROM_DIGESTS):
        report.findings += faults + others
    else:
        report.findings = [*faults, *report.findings, *others]
    if faults and fault is None:
        report.parts_at_step = min(first + (detail.parts_at_step or 0), report.parts_at_step or math.inf)  # type: ignore[assignment]
    report.first_difference, report.points, report.blame = detail.first_difference, detail.points, detail.blame
    report.compared, report.differing = detail.compared, detail.differing
    report.unseen += [note for note in detail.unseen if note not in report.unseen and "cut short" not in note]
    report.coverage = f"{report.coverage} {_steps(first, first + len(found.window)).capitalize()} compared in detail."


def _steps(start: int, stop: int) -> str:
    return f"step {start} was" if stop == start + 1 else f"steps {start} to {stop - 1} were"


def _finding(found: StepAnalysis, words: _Words, moved: Quantity) -> Finding:
    comparison, sites = found.comparisons[0], []
    for side, run in enumerate((comparison.a, comparison.b)):
        optimizer = run.optimizer(found.culprits.steps[side]) if found.culprits else run.recording.optimizers[0]
        is_forward = moved in (Quantity.DATA, Quantity.DATA_ORDER, Quantity.MODE, Quantity.WEIGHTS_BEFORE)
        is_backward = moved in (Quantity.LOSS, Quantity.GRADIENTS)
        number = optimizer.data_site if is_forward else optimizer.loss_site if is_backward else optimizer.step_site
        sites.append(_own_part(run.recording.sites[number]))
    sides = tuple(FindingSide(trace.label, STEP, site) for trace, site in zip((found.a, found.b), sites))
    rank = comparison.a.recording.header.rank if len(found.comparisons) > 1 else None
    cause, title, evidence, advice = words
    evidence = evidence if rank is None or cause == "rounding" else f"{evidence} It shows first on rank {rank}."
    return Finding(cause, STEP, sites[0], title, evidence, advice, sides, rank=rank, is_share_known=False)


def _own_part(site: Site) -> Site:
    """From the program's own line on. A framework's call of `backward` or `save` tells nobody anything."""
    return Site(tuple(itertools.dropwhile(lambda frame: LIBRARY_FOLDER.search(frame.file), site.frames)) or site.frames)


def _of_fault(found: StepAnalysis, jump: Jump, culprits: Culprits) -> _Words:
    comparison = found.comparisons[0]
    step = comparison.step_at(jump.row)
    if found.a.recording.header.private:
        what = {
            Quantity.WEIGHTS_BEFORE: "weights",
            Quantity.RATE: "hyperparameters",
            Quantity.UPDATE: "updated weights",
        }
        title = f"At step {step} the bits of the {what.get(jump.moved, jump.moved.name.lower())} differ first"
        advice = "Record without --private to tell rounding from a fault."
        return _Words("unknown", title, "Private recordings hold no values, so the difference has no size.", advice)
    cause, title, evidence, advice = _what_moved(found, jump, culprits)
    if jump.generator_row is not None:
        since = comparison.step_at(jump.generator_row)
        cause, advice = "random-stream", _SEED
        title = f"The random generator has another state from step {since} on"
        evidence = f"{evidence} The default generators differ from the end of step {since} on."
    before = ""
    if jump.row and comparison.parting.first_row == jump.row:
        before = "Until then the runs have the same bits."
    elif jump.level >= GROSS:
        before = f"Rounding had already grown to {figure(jump.level)}, so this may follow from that."
    elif jump.level:
        before = f"In the steps before, the gradients differ by {figure(jump.level)} at most."
    return _Words(cause, title, f"{evidence} {before}".strip(), advice)


def _what_moved(found: StepAnalysis, jump: Jump, culprits: Culprits) -> _Words:
    comparison, (x, y) = found.comparisons[0], culprits.steps
    a, b, step = found.a.label, found.b.label, comparison.step_at(jump.row)
    is_resumed, by = bool(comparison.first_step) and not jump.row, f"by {figure(jump.distance or 0.0)}"
    restore = "Save it in the checkpoint, and restore it after everything has been built."
    is_cut_otherwise = len(x.losses) != len(y.losses) or len(comparison.a.processes) != len(comparison.b.processes)
    if jump.distance == math.inf:
        what = {Quantity.LOSS: "the loss", Quantity.GRADIENTS: f"the gradients of {_names(culprits)}"}
        text = f"Only one run has NaN or infinite values in {what.get(jump.moved, _names(culprits))}."
        return _Words("range", f"One run leaves the range of its type at step {step}", text, _LOOK_CLOSER)
    match jump.moved:
        case Quantity.PARAMETERS:
            sizes = [sum(run.optimizer(each).sizes) for run, each in ((comparison.a, x), (comparison.b, y))]
            text = f"{a} trains {sizes[0]:,} values and {b} {sizes[1]:,}, in other tensors, and their losses differ."
            return _Words(
                "not-located", f"The runs train other parameters, and part at step {step}", text, _LOOK_CLOSER
            )
        case Quantity.WEIGHTS_BEFORE if not jump.row:
            advice = restore if is_resumed else "Seed before building the model, or load the same checkpoint."
            text = f"Before step {step}, the weights differ {by}: {_names(culprits)}."
            return _Words("input", "The runs start from other weights", text, advice)
        case Quantity.WEIGHTS_BEFORE:
            text = f"Something other than the optimizer has changed {_names(culprits)}. The weights differ {by}."
            return _Words("input", f"The weights change between steps {step - 1} and {step}", text, _LOOK_CLOSER)
        case Quantity.DATA | Quantity.DATA_ORDER:
            how = "other values" if jump.moved is Quantity.DATA else "the same values in another order"
            advice = "Check the sampler, the order of files, augmentation, and where a resumed run picks up its data."
            return _Words(
                "input", f"The data differs at step {step}", f"At step {step} the model is given {how}.", advice
            )
        case Quantity.MODE:
            text = f"The model is in eval mode on {a if x.evaluating > y.evaluating else b} only."
            return _Words(
                "train-mode",
                f"One run trains in eval mode at step {step}",
                text,
                "Call `model.train()` after validation.",
            )
        case Quantity.LOSS:
            here, there = told_apart(sum(x.losses), sum(y.losses))
            text = f"At step {step} the loss is {here} on {a}, {there} on {b}, from weights and inputs that agree."
            if is_cut_otherwise:
                return _Words("batch-dependent", f"The loss differs at step {step}", f"{text} {_OTHER_PIECES}", _WEIGH)
            advice = f"Labels, the forward pass or the loss itself differ. {_LOOK_CLOSER}"
            return _Words("not-located", f"The loss jumps apart at step {step}", text, advice)
        case Quantity.SKIP:
            label, scale = (a, x.loss_scale) if x.is_skipped else (b, y.loss_scale)
            text = f"The gradients overflow on {label} only, at a loss scale of {scale:g}."
            return _Words(
                "range",
                f"One run's gradient scaler skips step {step}",
                text,
                "Start from a lower scale, or use bfloat16.",
            )
        case Quantity.GRADIENTS:
            how = (
                f"are {figure(culprits.factor)} times as large on {b}"
                if culprits.factor and abs(culprits.factor - 1) > GROSS
                else f"differ {by}"
            )
            text = f"The gradients of {_names(culprits)} {how}"
            title = f"The gradients jump apart at step {step}"
            if not is_cut_otherwise:
                agree = "" if found.among_replicas else ", while the loss agrees"
                return _Words("not-located", title, f"{text}{agree}.", _LOOK_CLOSER)
            return _Words("batch-dependent", title, f"{text}. {_OTHER_PIECES}", _WEIGH)
        case Quantity.OPTIMIZERS:
            text = "One run steps an optimizer there that the other does not."
            return _Words(
                "code-path", f"Other optimizers take step {step}", text, "Check the conditions round each `step()`."
            )
        case Quantity.SETTINGS:
            changed = comparison.series.settings[max(row for row in comparison.series.settings if row <= jump.row)]
            text = " ".join(f"`{key}` is {here} on {a}, {there} on {b}." for key, (here, there) in changed.items())
            return _Words(
                "arguments", f"The optimizer has other settings at step {step}", text, "Pass them explicitly."
            )
        case Quantity.STATE:
            younger, ages = a if x.age < y.age else b, sorted((x.age, y.age))
            text = f"On {younger} it has counted {counted(ages[0], 'step')}, where the other has {ages[1]:,}."
            text = text if ages[0] else f"On {younger} its moments start afresh there."
            if is_resumed:
                return _Words("input", "The resumed run does not restore the optimizer's state", text, restore)
            return _Words(
                "input",
                f"The optimizer's state differs at step {step}",
                text,
                "Keep one optimizer, or carry its `state_dict()` over.",
            )
        case Quantity.RATE:
            pairs = [pair for pair in zip(x.rates, y.rates) if pair[0] != pair[1]]
            here, there = (
                told_apart(*pairs[0]) if pairs else (listed(f"{rate:g}" for rate in each.rates) for each in (x, y))
            )
            advice = (
                "Save and restore the scheduler's state too."
                if comparison.first_step
                else "Compare the schedules, and what they go by."
            )
            return _Words(
                "arguments",
                f"The learning rate differs at step {step}",
                f"It is {here} on {a}, {there} on {b}.",
                advice,
            )
    kinds = [run.optimizer(each).kind for run, each in ((comparison.a, x), (comparison.b, y))]
    text = f"The gradients agree, and the weights after the step differ {by}: {_names(culprits)}."
    if kinds[0] != kinds[1]:
        return _Words(
            "code-path",
            "The runs use other optimizers",
            f"{text} It is {kinds[0]} on {a}, {kinds[1]} on {b}.",
            "Use the same one.",
        )
    if is_resumed:
        return _Words("input", "The resumed run does not restore the optimizer's state", text, restore)
    return _Words("not-located", f"The update differs at step {step}", text, _LOOK_CLOSER)


def _names(culprits: Culprits) -> str:
    names = [_group_name(group) for group in culprits.groups]
    if culprits.is_all:
        return f"nearly all parameters, {names[0]} most"
    return listed(names) or "some parameters"


def _group_name(names: list[str]) -> str:
    columns = zip(*(name.split(".") for name in names))
    shared = ".".join(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns))
    return names[0] if len(names) == 1 else f"{shared}.*" if shared else f"{names[0]} to {names[-1]}"


def _of_growth(found: StepAnalysis, comparison: ProcessComparison, is_diverged: bool) -> _Words:
    _, flip, first_row, beyond_row = comparison.parting
    assert first_row is not None
    text = f"The bits first differ at step {comparison.step_at(first_row)}."
    if flip is not None and found.culprits is not None:
        text += (
            f" At step {comparison.step_at(flip.row)} the gradients differ by {figure(flip.distance or 0.0)} while the "
            f"loss agrees, as when rounding puts a unit on the other side of a ReLU: {_names(found.culprits)}."
        )
    if beyond_row is None or not is_diverged:
        return _Words("rounding", "The last bits differ", text, "Compare with a tolerance, or use exact mode.")
    text += (
        f" From step {comparison.step_at(beyond_row)} on the runs are further apart than one step's rounding. No jump "
        "in the data, the loss, the learning rate or the update leads there."
    )
    advice = "Training magnifies any last bit, so compare outcomes over several seeds. Exact mode gives the same bits."
    return _Words("rounding", "Rounding differences grow from step to step", text, advice)


def _after_the_steps(result: Result) -> Finding:
    text = "The digests of the steps agree, so it comes from what they do not hold: validation, buffers or other code."
    advice = "Record that part without --light, in a `samebits.record` block of its own."
    return Finding(
        "not-located",
        STEP,
        result.site,
        "A result differs, and the training does not",
        text,
        advice,
        is_share_known=False,
    )


def _result(found: StepAnalysis, change: Change) -> Result:
    labels = found.a.label, found.b.label
    subjects = {
        ShownForm.WEIGHTS: "the trained model",
        ShownForm.GRADIENTS: "the last gradient",
        ShownForm.SAVED: f"what is saved at {place(_own_part(change.site))}",
    }
    note = None
    if change.form is ShownForm.PRINTED and change.values is None:
        note = f"is {change.texts[0]!r} on {labels[0]}, {change.texts[1]!r} on {labels[1]}"
    elif change.distance is None and change.values is None:
        note = "differs by an amount that could not be measured"
    name = change.name or subjects.get(change.form, "the printed output")
    figures = change.distance, found.tolerance, change.has_changed, change.values, note
    return Result(
        name,
        change.site,
        labels,
        *figures,
        change.values is not None,
        change.form is ShownForm.PRINTED,
        found.is_absolute,
    )


def _summary(found: StepAnalysis, report: Report) -> str:
    worst = described(report.results[0]) if report.results else "the results are equal"
    parting = "" if report.parts_at_step is None else f"; the runs part at step {report.parts_at_step}"
    if found.verdict.trace is not None:
        return why_incomplete(found.verdict.ground, found.verdict.trace)
    match found.verdict.ground:
        case Ground.RESULT_CHANGED:
            is_growth = parting and all(finding.cause == "rounding" for finding in report.findings)
            return worst + parting + (", by the growth of rounding" if is_growth else "")
        case Ground.OTHER_LENGTH:
            a, b, *_ = next(each for each in found.comparisons if each.a.length != each.b.length)
            here, there = (a.first + b.first + run.length for run in (a, b))
            return f"{found.a.label} ends after {counted(here, 'step')}, {found.b.label} after {there:,}{parting}"
        case Ground.OTHER_RESULTS:
            return f"the runs do not produce the same set of results{parting}"
        case Ground.FAULT_IN_RESULTS:
            return f"{worst}{', within tolerance' * bool(report.results)}, but more than rounding differs{parting}"
        case Ground.OTHER_PARAMETERS:
            return (
                "no divergence was found, but the runs train other parameters or shards, or some steps have no digest"
            )
    count = counted(len(found.comparisons[0].series), "step")
    if found.verdict.ground is Ground.SAME_BITS:
        return f"the digests of all {count}{_start(found)} have the same bits{_scope(found)}"
    within = f"within the tolerance of {figure(found.tolerance)}"
    return f"{worst}, {within}, after {count}{_start(found)}{_scope(found)}"


def _start(found: StepAnalysis) -> str:
    first = found.comparisons[0].first_step
    return f" from step {first} on" if first else ""


def _scope(found: StepAnalysis) -> str:
    outcome = found.outcome
    left_out = ["single operations" + " outside the window" * (found.detail is not None), "buffers"]
    left_out += [what for trace in (found.a, found.b) for what in trace.recording.unseen]
    if lone := max(outcome.lone_watched, len(outcome.lone_lines)):
        left_out.append(f"{counted(lone, 'result')} that only one run has")
    left_out += [counted(outcome.uncompared, "saved tensor")] * bool(outcome.uncompared)
    left_out += [f"the printed {listed(outcome.ignored)}"] * bool(outcome.ignored)
    return f". Not compared: {listed(left_out, 4)}"


def _unseen(found: StepAnalysis) -> list[str]:
    notes = []
    for trace in (found.a, found.b):
        label, recording = trace.label, trace.recording
        steps = counted(max(each.step_count for each in trace.job.processes), "step")
        notes += [f"{label} is cut short after {steps}: {recording.cut_short}"] * bool(recording.cut_short)
        notes += [f"{label} failed with exit status {trace.job.failing_status}"] * bool(trace.job.failing_status)
        notes += [f"{label}: {what}" + f" ({count:,})" * (count > 1) for what, count in recording.unseen.items()]
    if found.idle_distance is not None:
        notes.append(f"the last weights differ by {figure(found.idle_distance)}, in ways that no gradient depends on")
    if found.detail is None and any(len(trace.recording) for trace in (found.a, found.b)) and found.comparisons:
        notes.append("no operations were compared, since the runs did not record the same steps in detail")
    return notes


def _points(comparison: ProcessComparison) -> list[StepPoint]:
    """Of a long run, the largest distances in each stretch."""
    series = comparison.series
    starts = np.arange(0, len(series), -(-len(series) // _MOST_POINTS))
    columns = (np.maximum.reduceat(each, starts).tolist() for each in (series.loss, series.gradients, series.weights))
    return list(map(StepPoint, map(comparison.step_at, starts.tolist()), *columns))
