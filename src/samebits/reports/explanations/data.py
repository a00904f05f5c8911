"""Data, parameters and state that differ, and memory that PyTorch did not fill."""

from samebits.analysis.causes import data, lost_state, outside_write, uninitialised
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.data import Filling
from samebits.analysis.causes.side import Side
from samebits.machine.extensions import extension_problems
from samebits.numerics import GROSS
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import inputs, outputs, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.wording import counted, figure, listed, place, tensor

_FILL_IT = "Fill it before it is read, or allocate it with `torch.zeros`."


@explain.register
def _other_data(reason: data.OtherData, clue: Clue) -> Words:
    a, b = (side.summary for side in clue.sides)
    shuffled = None
    if (
        clue.is_measured
        and clue.relative > GROSS
        and (a.largest, a.zeros) == (b.largest, b.zeros)
        and not clue.is_split
    ):
        shuffled = f"The largest is {figure(a.largest)} on both sides, as if they were the same in another order."
    text = f"This {tensor(clue.a.layout)} tensor differs before any operation has touched it."
    is_ids = clue.a.layout.dtype in ("int32", "int64")
    tools = "tokenizers, with the same special tokens" if is_ids else "image decoders, resizers and feature extractors"
    return Words(
        "The data differs as it enters PyTorch",
        sentences(text, outputs(clue, "The values"), shuffled, evidence.batches(clue)),
        "Sort file lists and sets, whose order varies; seed Python's and NumPy's generators; and use the same versions "
        f"of {tools}. Or save this tensor on one side and load it on the other.",
    )


@explain.register
def _prepared_outside(reason: data.PreparedOutside, clue: Clue) -> Words:
    other = clue.other(reason.side)
    text = (
        f"On {reason.side.label} it enters PyTorch finished, and what came before, as in NumPy, is not seen. "
        f"{other.label} computes it with {evidence.operations(other)}."
    )
    advice = "Either the raw data or the formula differs. Give the values in between to `samebits.watch` on both sides."
    return Words("One side computes this outside PyTorch", sentences(text, outputs(clue, "The values")), advice)


def _filled(side: Side, how: Filling) -> str:
    return {
        Filling.DRAWN: "initialised at random",
        Filling.COMPUTED: f"set by {side.kind.short_name} at {place(side.site)}",
        Filling.COPIED_IN: f"loaded at {place(side.site)}",
        Filling.LOADED: "loaded",
    }[how]


@explain.register
def _other_parameter(reason: data.OtherParameter, clue: Clue) -> Words:
    here, there = map(_filled, clue.sides, reason.fillings)
    how = f"{here} on both sides" if here == there else f"{here} on {clue.a.label} and {there} on {clue.b.label}"
    return Words(
        f"The parameter {clue.parameter} differs",
        f"{clue.parameter} is {how}. {outputs(clue, 'Its values')}",
        "Load the same checkpoint with `strict=True`, which names keys that are missing, and seed PyTorch before "
        "building any layer that no checkpoint fills.",
    )


@explain.register
def _lost_state(reason: lost_state.LostState, clue: Clue) -> Words:
    unbroken, resumed = reason.unbroken, clue.other(reason.unbroken)
    updated, fresh = unbroken.recording.site_at(reason.last_update), resumed.recording.site_at(reason.fresh_start)
    name = "the optimizer's state" if reason.is_optimizers else f"a {tensor(unbroken.layout)} tensor"
    name = reason.parameter or (f"a buffer of {updated.module}" if updated.module else name)
    text = (
        f"On {unbroken.label}, {name} was last updated at {place(updated)} before step {reason.step}. "
        f"On {resumed.label} it comes from {resumed.run.kind_at(reason.fresh_start).short_name} at {place(fresh)}."
    )
    advice = "Save it in the checkpoint, and restore it after everything has been built."
    return Words(f"The resumed run does not restore {name}", sentences(text, outputs(clue, "The values")), advice)


def _at(side: Side, index: int, detail: str) -> str:
    site = side.site_in(index, detail)
    return f" at {place(site)}" if site else ""


@explain.register
def _never_written(reason: uninitialised.NeverWritten, clue: Clue) -> Words:
    side, index = reason.allocations[0]
    part = "some of it" if side.recording.reads_at(index) else "it"
    subject = f"The parameter {clue.parameter}" if clue.parameter else f"This {tensor(side.layout)} tensor"
    text = (
        f"{subject} is allocated here, as by `torch.empty`, and on {listed(s.label for s, _ in reason.allocations)} "
        f"nothing had written to {part} when it was read{_at(side, index, 'read_at')}."
    )
    advice = f"{_FILL_IT} If a checkpoint should fill it, load with `strict=True` to see the missing keys."
    return Words("Uninitialised memory is read", sentences(text, outputs(clue, "Its contents")), advice)


@explain.register
def _left_by_a_scatter(reason: uninitialised.LeftByAScatter, clue: Clue) -> Words:
    text = (
        f"This {tensor(clue.a.layout)} tensor is allocated here, as by `torch.empty`. Places that "
        f"{clue.a.kind.short_name} at {place(clue.a.site)} does not write keep what the memory held."
    )
    return Words("Uninitialised memory is only partly filled", sentences(text, inputs(clue), outputs(clue)), _FILL_IT)


@explain.register
def _taken_by_a_selection(reason: uninitialised.TakenByASelection, clue: Clue) -> Words:
    text = (
        f"This selects from a tensor that was allocated{_at(clue.a, clue.a.index, 'unfilled')}, as by `torch.empty`, "
        "and only partly written."
    )
    return Words("A selection takes uninitialised memory", sentences(text, inputs(clue), outputs(clue)), _FILL_IT)


@explain.register
def _other_layer(reason: data.OtherLayer, clue: Clue) -> Words:
    made = (f"{side.parameter_of(side.value) or 'one'} from {place(side.site)} on {side.label}" for side in clue.sides)
    return Words(
        "Another layer's parameter is applied",
        f"Both runs have the same parameters, but this line applies {' and another, '.join(made)}.",
        "Check the order of the layers, and the index or name by which this one is picked.",
    )


@explain.register
def _not_updated(reason: data.NotUpdated, clue: Clue) -> Words:
    counts = (f"{counted(count, 'time')} on {side.label}" for side, count in zip(clue.sides, reason.counts))
    return Words(
        f"{reason.name} is updated less often on one side",
        f"It is written {' and '.join(counts)}. An optimiser passes over a parameter that has no gradient. This line "
        "is the first to use it.",
        "Look for a `detach`, `no_grad` or `requires_grad` that only one side has. A checkpointed function may use "
        "another layer when it is run again, and with `use_reentrant=True` it needs an input that requires a gradient.",
    )


def _of_native_code(title: str, text: str, clue: Clue) -> Words:
    problems = (f"On {s.label}, {problem}" for s in clue.sides for problem in extension_problems(s.recording.facts))
    return Words(
        title,
        sentences(text, outputs(clue, "The contents"), *problems),
        "Check that the extension was built for this machine with `samebits doctor --extension PACKAGE`, and rebuild "
        "it there if not. A CUDA kernel that cannot launch leaves its output as it was, and reports nothing.",
    )


@explain.register
def _wrote_on_one_side(reason: outside_write.WroteOnOneSide, clue: Clue) -> Words:
    writer, idle = reason.writer, clue.other(reason.writer)
    text = (
        f"On {writer.label}, code outside PyTorch's operations wrote to this {tensor(writer.layout)} tensor. "
        f"On {idle.label} it left it {'uninitialised' if idle.kind.is_source else 'as it was'}."
    )
    return _of_native_code("Native code wrote on one side only", text, clue)


@explain.register
def _wrote_other_values(reason: outside_write.WroteOtherValues, clue: Clue) -> Words:
    text = "Code outside PyTorch's operations wrote to this tensor, and nothing just before it differed as much."
    return _of_native_code("Native code wrote other values", text, clue)


@explain.register
def _extension_differs(reason: outside_write.ExtensionDiffers, clue: Clue) -> Words:
    blank = (
        f"On {side.label} its output is all zeros." for side in clue.sides if side.summary.zeros == side.layout.size
    )
    title = f"The extension operator {clue.a.kind.short_name} gave other values"
    return _of_native_code(title, sentences(inputs(clue), *blank), clue)
