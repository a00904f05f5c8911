"""Splits an output's difference among the inputs that differ and the operation's own rounding."""

import math
from typing import NamedTuple

import numpy as np

from samebits.analysis.explain.differences import Difference, Input
from samebits.analysis.measure import Reals, State
from samebits.analysis.trace.trace import Indices
from samebits.numerics import CLEAR, DECISIVE, GROSS
from samebits.operators import MAY_DROP_ELEMENTS, SUMS, Kind
from samebits.recording.records import Argument

_TRACE = 1e-3  # of the gap: what an input is left with when it seems to play no part


def attribute(
    difference: Difference, inputs: list[Input], kind: Kind | None, arguments: dict[str, Argument], error: float
) -> None:
    """`error` is the two sides' own relative error, taken together."""
    is_plain = difference.state is State.MEASURED and not difference.is_discrete
    magnitude = difference.magnitude
    if is_plain:
        difference.relative = difference.gap / magnitude if magnitude else 0.0
        difference.own = error * magnitude
        parts = _measured_parts(difference, inputs, kind, arguments) if inputs else []
    else:
        # Nothing can be weighed against the output, so the inputs count by how different they are themselves.
        difference.own = 0.0 if difference.is_discrete or difference.state is State.RESHAPED else error
        parts = [source.difference.relative for source in inputs]
        difference.relative = 1.0
        if difference.state is State.UNMEASURED:
            difference.gap = difference.relative = min(1.0, max([difference.own, *parts]))
    difference.inherited = math.hypot(*parts)
    total = math.hypot(difference.inherited, difference.own)
    difference.inputs = tuple([source.node for source in inputs])
    difference.shares = tuple([(part / total) ** 2 if total else 1 / len(parts) for part in parts])


def _measured_parts(
    difference: Difference, inputs: list[Input], kind: Kind | None, arguments: dict[str, Argument]
) -> list[float]:
    gap = difference.gap
    parts = []
    added = 0.0
    scaled: list[int] = []
    unknown: list[int] = []
    for position, (_, source, argument, read_count) in enumerate(inputs):
        if source.is_discrete or source.state in (State.BROKEN, State.RESHAPED):
            part = 0.0
            unknown.append(position)
        elif kind is not None and kind.adds(argument) and source.state is State.MEASURED:
            weight = weight_as_a_term(kind, argument, arguments, read_count or source.count, difference.count)
            part = source.gap * weight
            if part > DECISIVE * gap and (0 < read_count < source.count or kind.family in MAY_DROP_ELEMENTS):
                part = 0.0  # most of that difference lies outside the elements that were taken
                unknown.append(position)
            added = math.hypot(added, part)
        else:
            part = source.relative * difference.magnitude
            scaled.append(position)
        parts.append(part)

    for position in list(scaled):
        # A gross difference in a factor cannot cause a slight one that is explained without it: it cancelled out.
        others = (
            math.hypot(difference.own, *parts[:position], *parts[position + 1 :])
            if parts[position] > DECISIVE * gap
            else 0
        )
        if CLEAR * others > gap and inputs[position].difference.relative > GROSS / CLEAR:
            parts[position] = 0.0
            scaled.remove(position)
    if added and scaled:
        # The size of the other terms is not known, only what is left for them to explain.
        prior = math.hypot(*(parts[position] for position in scaled))
        left = max(_less(gap, added), _TRACE * gap)
        for position in scaled if prior > left else ():
            parts[position] *= left / prior
    if unknown:
        explained = math.hypot(difference.own, *parts)
        for position in unknown:
            parts[position] = (_less(gap, explained) if gap > CLEAR * explained else 0.0) / math.sqrt(len(unknown))
    return parts


class Operands(NamedTuple):
    """The inputs of many outputs, all of them measured."""

    rows: Indices  # of their outputs
    gaps: Reals
    relatives: Reals
    weights: Reals  # see `weight_as_a_term`


def attribute_many(gaps: Reals, magnitudes: Reals, own: Reals, inputs: Operands) -> tuple[Reals, Reals]:
    """What `attribute` gives as `inherited` and `shares`. NaN where a part is far too large, and needs its care."""
    rows, is_term = inputs.rows, ~np.isnan(inputs.weights)

    def together(parts: Reals) -> Reals:
        found = np.zeros(len(gaps))
        np.hypot.at(found, rows, parts)
        return found

    parts = np.where(is_term, inputs.gaps * inputs.weights, inputs.relatives * magnitudes[rows])
    parts[parts > DECISIVE * gaps[rows]] = np.nan
    added, prior = together(np.where(is_term, parts, 0.0)), together(np.where(is_term, 0.0, parts))
    left = np.maximum(np.where(added < gaps, gaps * np.sqrt(1 - (added / gaps) ** 2), 0.0), _TRACE * gaps)
    parts *= np.where(~is_term & ((added > 0) & (prior > left))[rows], (left / prior)[rows], 1.0)
    inherited = together(parts)
    totals = np.hypot(inherited, own)
    return np.where(totals > 0, inherited, np.nan), (parts / totals[rows]) ** 2


def _less(total: float, part: float) -> float:
    return total * math.sqrt(1 - (part / total) ** 2) if part < total else 0.0


def weight_as_a_term(
    kind: Kind, argument: str, arguments: dict[str, Argument], count: float, output_count: int
) -> float:
    """How the root mean square of a difference changes on its way into the output. NaN if the input is no term."""
    if not kind.adds(argument):
        return math.nan
    family = kind.family
    if family in ("cat", "stack") or argument in ("values", "src", "source"):
        return math.sqrt(min(1.0, count / output_count))
    if family in SUMS:
        return math.sqrt(output_count / count if family == "mean" else count / output_count)
    factor = arguments.get("alpha") if argument == "other" else arguments.get("weight") if family == "lerp" else None
    if isinstance(factor, int | float) and math.isfinite(factor):
        return abs(1 - factor if argument == "self" else factor)
    return 1.0
