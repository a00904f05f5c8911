"""Sentences that several explanations use."""

import collections

import numpy as np

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.code_path import fused_operations
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import State, Way
from samebits.numerics import DECISIVE
from samebits.recording.dtypes import FLOAT32_UNIT
from samebits.recording.records import COMPILED, INPUT
from samebits.reports.wording import figure, listed, place, tensor, told_apart

_MOST_OPERATIONS = 6
_MOST_LINES = 8
_MOST_LAYOUTS = 3


def sentences(*parts: str | None) -> str:
    return " ".join(part for part in parts if part)


def exact_mode(clue: Clue, purpose: str = "For equal results on every machine") -> str | None:
    """It has no say in what ONNX Runtime computes."""
    return None if any(side.run.has_graphs for side in clue.sides) else f"{purpose}, run with `--exact`."


def inputs(clue: Clue) -> str:
    if clue.has_same_inputs and clue.batching:
        return "The inputs agree for the samples that both sides have."
    if clue.has_same_inputs:
        with_more = [side for side in clue.sides if clue.is_stretch and side.operation_named(INPUT) is not None]
        if len(with_more) == 1:
            return f"The inputs that both sides read are the same, and {with_more[0].label} reads more."
        return "Same inputs on both sides."
    if not clue.inputs:
        return "The two sides read other tensors, or other views of them."
    if any(source.state is State.UNMEASURED for source in clue.inputs):
        return "The inputs differ by an amount that could not be measured."
    if any(source.state or source.is_discrete for source in clue.inputs):
        return "The inputs differ already."
    return f"The inputs differ by {figure(clue.input_distance)}."


def outputs(clue: Clue, subject: str = "The outputs") -> str:
    difference, (a, b) = clue.difference, clue.sides
    if difference.state is State.RESHAPED:
        return f"{subject} are {tensor(a.layout)} on {a.label} and {tensor(b.layout)} on {b.label}."
    if difference.state is State.UNMEASURED:
        return f"{subject} differ by an amount that could not be measured."
    here, there = difference.whole_values(a.run, b.run)
    if here:
        unequal = [i for i, (x, y) in enumerate(zip(here, there)) if x != y and (x == x or y == y)]
        if not unequal:
            return f"{subject} are equal as numbers, and differ only in type or in the sign of zeros."
        if difference.is_discrete or len(here) == 1 or difference.state:
            first, second = told_apart(here[unequal[0]], there[unequal[0]])
            where = f" in {len(unequal)} of {len(here)} places, first at {unequal[0]}" if len(here) > 1 else ""
            return f"{subject} differ{where}: {first} on {a.label}, {second} on {b.label}."
    if difference.is_discrete or difference.state:
        return f"{subject}, {tensor(a.layout)}, differ."
    if not difference.gap:
        return f"{subject} are equal as numbers, and differ only in type or in the sign of zeros."
    if difference.way is Way.IN_ANY_ORDER:
        least = figure(clue.relative / difference.slack)
        return (
            f"{subject} stand in another order on each side, and differ by between {least} and {figure(clue.relative)}."
        )
    sizes = f"about {figure(difference.gap)} on values near {figure(difference.magnitude)}"
    return f"{subject} differ by a relative {figure(clue.relative)}: {sizes}."


def own_errors(clue: Clue) -> str | None:
    a, b = clue.sides
    if clue.is_stretch or (a.grade is None and b.grade is None):
        return None
    figures = [f"{figure(side.grade.error) if side.grade else 'not measured'} on {side.label}" for side in clue.sides]
    subject = "Own error" if a.is_first_output else "Own error of its first output"
    if a.grade is None or b.grade is None:
        return f"{subject}: {', '.join(figures)}."
    nearer = clue.nearer_side
    verdict = f"{nearer.label} is nearer the truth" if nearer else "neither is clearly nearer the truth"
    return f"{subject}: {', '.join(figures)}; {verdict}."


def operations(side: Side) -> str:
    indices = sorted({*side.computations, *side.run.draws_among(side.indices)} or side.indices)
    names = ("a fused kernel" if _kernel_at(side, i) else side.run.kind_at(i).short_name.lstrip("_") for i in indices)
    return listed(names, _MOST_OPERATIONS)


def _kernel_at(side: Side, index: int) -> bool:
    return side.run.kind_at(index).is_opaque and side.recording.site_at(index).in_graph


def _fused_lines(clue: Clue) -> str | None:
    for side in clue.sides:
        sites = map(clue.other(side).recording.site_at, fused_operations(clue, side))
        if lines := listed(map(place, sites), _MOST_LINES):
            return f"On {side.label} the work of {lines} is fused."
    return None


def stretch(clue: Clue) -> str:
    a, b = clue.sides
    if not a.indices and not b.indices:
        return f"This reads the output of {a.kind.short_name} on {a.label}, and of another operation on {b.label}."
    text = f"To get here, {a.label} ran {operations(a)} where {b.label} ran {operations(b)}."
    if not (a.indices and b.indices):
        busy = a if a.indices else b
        text = f"On the way here only {busy.label} ran {operations(busy)}."
    text = sentences(text, _fused_lines(clue))
    for side in filter(clue.folded_norms, clue.sides):
        text += f" {clue.other(side).label} seems to have the norm folded into its weights, so those were not compared."
    if any(side.operation_named(COMPILED) is not None and side.element.unit > FLOAT32_UNIT for side in clue.sides):
        text += (
            " Compiled code skips roundings to 16 bits, unless `torch._inductor.config.emulate_precision_casts` is set."
        )
    return text


def batches(clue: Clue) -> str | None:
    match = clue.difference.match
    if match is None or match.batching is None:
        return None
    calls = match.values_a, match.values_b
    a, b = (f"{_calls(side, values)} on {side.label}" for side, values in zip(clue.sides, calls))
    return f"The batches differ: {a}, {b}."


def _calls(side: Side, values: tuple[int, ...]) -> str:
    layouts = collections.Counter(tensor(side.recording.layout_of(value)) for value in values)
    return listed((f"{count} x {layout}" for layout, count in layouts.items()), _MOST_LAYOUTS)


def which_rows(clue: Clue) -> str | None:
    """The first sample and position that differ, and how many do."""
    match = clue.difference.match
    if match is None or match.batching is None or match.measure.rows is None or match.measure.row_gaps is None:
        return None
    gaps = match.measure.row_gaps
    wrong = np.flatnonzero(gaps > gaps.max() / DECISIVE**2)
    if not len(wrong):
        return None
    where = match.batching.describe_row(match.values_a, match.values_b, match.measure.rows, int(wrong[0]))
    a, b = (
        ", ".join(
            f"{noun} {number}" for noun, number in zip(("call", "sample", "position"), place) if number is not None
        )
        or "the only sample"
        for place in where
    )
    count = f"All {len(gaps):,}" if len(wrong) == len(gaps) else f"{len(wrong):,} of the {len(gaps):,}"
    first = f"{a} on {clue.a.label}, which is {b} on {clue.b.label}"
    return f"{count} rows that both sides have differ; the first is {first}." if len(gaps) > 1 else f"This is {first}."


def layouts(clue: Clue) -> str | None:
    if clue.is_stretch or clue.is_split:
        return None
    for here, there in zip(clue.a.input_layouts, clue.b.input_layouts):
        if here.shape == there.shape and any(
            n > 1 and x != y for n, x, y in zip(here.shape, here.strides, there.strides)
        ):
            strides = f"{list(here.strides)} on {clue.a.label}, {list(there.strides)} on {clue.b.label}"
            return f"An input has another memory layout: strides {strides}."
    return None
