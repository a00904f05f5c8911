"""Rounding, its growth, and what is left when no cause fits."""

from samebits.analysis.causes import outside_pytorch, rounding, unknown, unstable
from samebits.analysis.causes.clue import Clue
from samebits.analysis.explain import outside
from samebits.machine.differences import differences
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import exact_mode, inputs, outputs, own_errors, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.results import result_of
from samebits.reports.wording import described, figure, listed, place


def _more_precision(clue: Clue) -> str:
    return sentences(
        'Compute this line in float64, as under `with samebits.pin("float64")`, or rearrange it: subtract a common '
        "offset first, and use `torch.sum` for long sums.",
        exact_mode(clue),
    )


@explain.register
def _rounding(reason: rounding.Rounding, clue: Clue) -> Words:
    a, b = clue.sides
    facts = [f"{d.what} ({d.a} against {d.b})" for d in differences(a.facts, b.facts) if "rounding" in d.causes]
    kernels = evidence.stretch(clue) if clue.is_stretch else None
    if not clue.is_stretch and a.kind.short_name.strip("_") != b.kind.short_name.strip("_"):
        kernels = f"It is {a.kind.short_name} on {a.label} and {b.kind.short_name} on {b.label}."
    shapes = evidence.batches(clue) or evidence.layouts(clue)
    start = None if a.kind.is_source else inputs(clue)
    if unrecorded := a.detail("unrecorded") or b.detail("unrecorded"):
        start = f"This tensor was computed {unrecorded}."
    machines = f"The machines differ in {listed(facts, 3)}." if facts and not shapes else None
    advice = sentences(
        "Neither side is wrong: compare results with a tolerance.", exact_mode(clue, "If you need equal bits")
    )
    if a.recording.header.private:
        advice = "Whether this grows into a real difference could not be measured. Compare ordinary recordings to see."
    subject = "Last bits differ in" if a.kind.is_source else "Rounding in"
    title = f"{'Harmless difference in' if clue.difference.is_discrete else subject} {a.kind.short_name}"
    return Words(title, sentences(start, outputs(clue), own_errors(clue), kernels, shapes, machines), advice)


def _beginning(origin: Clue) -> str:
    where = f"{origin.a.kind.short_name} at {place(origin.a.site)}"
    return f"The difference begins as rounding of {figure(origin.relative)} in {where}"


@explain.register
def _iterated(reason: unstable.Iterated, clue: Clue) -> Words:
    text = (
        f"{_beginning(reason.origin)}, and grows to {figure(reason.reached)} over {reason.passes:,} operations on "
        "this line, which magnifies it most."
    )
    if reason.is_a_sum:
        return Words("Rounding piles up in a running sum", text, _more_precision(clue))
    advice = sentences(
        "Any rounding will grow this way, so more precision only delays it. Report the spread over several seeds, or "
        "damp the iteration, as with a smaller step.",
        exact_mode(clue),
    )
    return Words("Rounding grows over iterations", text, advice)


@explain.register
def _magnified(reason: unstable.Magnified, clue: Clue) -> Words:
    text = sentences(
        inputs(clue),
        evidence.stretch(clue) if clue.is_stretch else None,
        outputs(clue),
        "Its terms nearly cancel, which leaves their rounding errors." if reason.cancels else None,
        own_errors(clue),
        f"{_beginning(reason.origin)}." if reason.origin else None,
    )
    title = f"{'Cancellation in ' * reason.cancels}{clue.a.kind.short_name} magnifies rounding"
    return Words(title, text, _more_precision(clue))


@explain.register
def _true_zero(reason: unstable.TrueZero, clue: Clue) -> Words:
    name = reason.side.run.kind_at(reason.index).short_name
    text = f"The terms cancel, and what is left on {reason.side.label} is no more than their rounding."
    return Words(
        f"Rounding is all that is left of this {name}",
        sentences(inputs(clue), outputs(clue), text),
        "Both values are 0 as far as this precision can tell. Give such a result an absolute tolerance, with "
        "`--metric` and `--tolerance`, or set it aside with `--ignore`.",
    )


@explain.register
def _sensitive_metric(reason: unstable.SensitiveMetric, clue: Clue) -> Words:
    name = reason.name or "the printed output"
    return Words(
        f"{name} is sensitive to rounding",
        f"What leaves PyTorch here differs by only {figure(clue.relative)}, which is rounding. The code that computes "
        f"{name} from it was not seen, and magnifies that, as a threshold or a ranking would.",
        sentences("Report the metric with its spread.", exact_mode(clue)),
    )


@explain.register
def _outside_pytorch(reason: outside_pytorch.OutsidePyTorch, clue: Clue) -> Words:
    what = outputs(clue, "The values")
    if reason.result is not None:
        what = f"{described(result_of(clue.a.run, clue.b.run, reason.result))}."
    advice = "Look at the code that takes over from this line, such as NumPy or a metrics library, and at its versions."
    if reason.last_exit is None:
        text = f"{what} It was computed outside PyTorch, before any value had left PyTorch."
        return Words("A result differs for a reason outside PyTorch", text, advice)
    agreement = "has the same bits" if reason.has_same_bits else "agrees within rounding"
    text = (
        f"{what} It was computed outside PyTorch. Everything that left PyTorch {agreement} on both sides, last at "
        f"{place(reason.last_exit)}."
    )
    return Words("The runs part after the values left PyTorch", text, advice)


@explain.register
def _in_the_unrecorded(reason: outside.InTheUnrecorded, clue: Clue) -> Words:
    what = described(result_of(clue.a.run, clue.b.run, reason.result))
    text = f"{what}. Nothing that was recorded explains that. The recording leaves out {reason.left_out}."
    return Words("The runs part in what was not recorded", text, "Record that part too.")


@explain.register
def _not_recorded(reason: unknown.NotRecorded, clue: Clue) -> Words:
    text = f"This tensor was computed {reason.why}. {outputs(clue, 'Its values')}"
    return Words("A difference comes from a part that was not recorded", text, "Record that part too.")


@explain.register
def _unexplained(reason: unknown.Unexplained, clue: Clue) -> Words:
    errors = own_errors(clue) or "Its own error is not measured, so neither side is known to be nearer the truth."
    return Words(
        f"{clue.a.kind.short_name} gives other results",
        sentences(inputs(clue), evidence.batches(clue), outputs(clue), errors),
        "Record both sides with `--full`, and run `samebits replay` on each other's file to measure it alone.",
    )
