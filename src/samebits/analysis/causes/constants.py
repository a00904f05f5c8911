"""Two formulas for one value have other constants in them, such as an epsilon or a scale."""

import math
from typing import NamedTuple

from samebits.analysis import measure
from samebits.analysis.causes import code_path, suspects
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import hints, sides, steps
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.numerics import CLEAR
from samebits.operators import CONSTANT_ARGUMENTS, GELU_CONSTANTS
from samebits.recording.fingerprint import HUGE

_SAME_CONSTANT = 1e-5  # relative; people type fewer digits than float64 has
_IN_ANY_FORMULA = (0.0, 1.0, 2.0, 3.0, 0.5)
_LARGEST_MASK_VALUE = -1e4
_POWERS = 1, -1, 0.5, -0.5, 2, -2  # a factor may be a divisor, or be applied as its root to both operands of a product


class Constant(NamedTuple):
    value: float
    name: str | None
    position: int  # of its operation

    @property
    def gelu_form(self) -> str | None:
        sizes = abs(self.value), 1 / abs(self.value)
        return next(
            (form for form, (value, *_) in GELU_CONSTANTS.items() for size in sizes if _is_same(size, value)), None
        )


class OtherConstant(Reason, tag="arguments"):
    name: str | None
    values: tuple[float, float]


class OtherGelu(Reason, tag="code-path"):
    forms: tuple[str, str]


class LoneConstant(Reason, tag="code-path"):
    side: Side
    constant: Constant


def diagnose(clue: Clue) -> Diagnosis | None:
    difference = clue.difference
    if not clue.is_stretch or difference.is_guessed or difference.is_discrete or clue.parameter or not clue.is_fault:
        return None
    if any(side.opaque is not None or code_path.fused_operations(clue, side) for side in clue.sides):
        return None
    stretch = Stretch(clue)
    here, there = ([c for c in _constants(s) if c.position not in clue.folded_norms(s)] for s in clue.sides)
    lone = {
        side: [each for each in _without_counterpart(own, others) if each.position not in stretch.right[side]]
        for side, own, others in ((clue.a, here, there), (clue.b, there, here))
    }
    telling = {side: found for side, own in lone.items() if (found := [c for c in own if _may_matter(clue, side, c)])}
    if not telling or not all(side.computations for side in clue.sides):
        return None
    if not all(lone.values()):
        applied = ((side, c) for side, found in telling.items() for c in found if c.position in side.main_path)
        return next(
            (_on_one_side(stretch, *each) for each in applied if each[1].value != 1 or each[1].name == "correction"),
            None,
        )
    pairs = [(x, y) for x in lone[clue.a] for y in lone[clue.b]]
    x, y = min(pairs, key=lambda pair: (not all(each.gelu_form for each in pair), _how_far(*pair)))
    reason: Reason
    if x.gelu_form and y.gelu_form:
        reason = OtherGelu((x.gelu_form, y.gelu_form))
    elif abs(math.log(abs(x.value * y.value))) < abs(math.log(abs(x.value / y.value))):  # a factor and a divisor
        reason = OtherConstant(x.name or y.name, (1 / x.value, y.value) if y.name else (x.value, 1 / y.value))
    else:
        reason = OtherConstant(x.name or y.name, (x.value, y.value))
    side, at = sides.preferred(clue.sides), {clue.a: (clue.a, x.position), clue.b: (clue.b, y.position)}
    # Among several that have no counterpart, these two may only happen to be alike.
    is_certain = isinstance(reason, OtherGelu) or len({each.position for each in telling.get(side, ())}) <= 1
    return Diagnosis(reason, clue.excess, Pointer(at[side], at[clue.other(side)], is_certain))


def _on_one_side(stretch: Stretch, side: Side, constant: Constant) -> Diagnosis | None:
    clue = stretch.clue
    if clue.batching is not None and sides.is_same_code(clue):
        return None
    if isinstance(
        suspects.hinted(stretch).hint, hints.OtherMask | hints.OtherWeight | hints.TransposedWeight | hints.OtherAxis
    ):
        return None
    pointer = suspects.suspect_of(stretch, steps.with_the_gap(stretch, side, constant.position)).pointer
    return Diagnosis(LoneConstant(side, constant), clue.excess, pointer, is_conditional=True)


def _constants(side: Side) -> list[Constant]:
    found = []
    tensors = (i for i in side.real_operations if not _is_only_a_number(side, side.recording.first_values[i]))
    applied = {value for index in tensors for value in side.recording.reads_at(index) if value >= 0}
    numbers = {side.recording.producers[value] for value in applied if _is_only_a_number(side, value)}
    for index in sorted(side.real_operations):
        operation, family = side.recording[index], side.run.kind_at(index).family
        values = side.recording.values_at(index)
        if family == "histc" or (len(values) == 1 and _is_only_a_number(side, values[0]) and index not in numbers):
            continue
        if index in numbers:
            found += [Constant(float(value), None, index) for value in measure.whole_values(side.run, values[0]) or ()]
            continue
        for key, value in operation.arguments.items():
            if key in CONSTANT_ARGUMENTS and isinstance(value, int | float) and not isinstance(value, bool):
                found.append(Constant(float(value), key if CONSTANT_ARGUMENTS[key] else None, index))
        if family == "attention" and operation.arguments.get("scale") is None and operation.reads:
            width = side.recording.layouts[operation.reads[0].layout].shape[-1:]
            found += [Constant(length**-0.5, "scale", index) for length in width if length]
        elif family in ("var", "std", "var_mean", "std_mean") and operation.arguments.get("correction") is None:
            found.append(Constant(1.0, "correction", index))
        elif family == "gelu":
            form = "tanh" if operation.arguments.get("approximate") == "tanh" else "erf"
            found += [Constant(value, None, index) for value in GELU_CONSTANTS[form]]
    return [each for each in found if _LARGEST_MASK_VALUE < each.value < HUGE and abs(each.value) > 1 / HUGE]


def _is_only_a_number(side: Side, value: int) -> bool:
    """A constant that is held in a tensor, or worked out in one. What it was made from does not matter."""
    return side.run.size_of(value) == 1 and not side.run.is_activation(value) and not side.is_from_tensors(value)


def _is_same(x: float, y: float) -> bool:
    return math.isclose(x, y, rel_tol=_SAME_CONSTANT)


def _without_counterpart(own: list[Constant], others: list[Constant]) -> list[Constant]:
    def has_counterpart(constant: Constant) -> bool:
        alike = [each for each in others if (each.name == "correction") == (constant.name == "correction")]
        forms = (
            abs(each.value) ** power
            for each in alike
            for power in (_POWERS if _is_telling(each) or constant.name or _is_repeated(each, alike) else (1, -1))[
                : 1 if "eps" in (constant.name, each.name) else None
            ]
        )
        return any(_is_same(abs(constant.value), form) for form in forms)

    return [each for each in own if _is_telling(each) and not has_counterpart(each)]


def _is_repeated(constant: Constant, others: list[Constant]) -> bool:
    """As the root of a scale is, once for the queries and once for the keys."""
    return sum(each.value == constant.value for each in others) == 2


def _is_telling(constant: Constant) -> bool:
    return constant.name in ("scale", "correction") or abs(constant.value) not in _IN_ANY_FORMULA


def _may_matter(clue: Clue, side: Side, constant: Constant) -> bool:
    """A term that is added last moves the output by no more than itself."""
    is_last_term = constant.position == side.index and side.kind.family in ("add", "sub")
    return not _is_a_size(side, constant) and not (is_last_term and CLEAR * abs(constant.value) < clue.difference.gap)


def _is_a_size(side: Side, constant: Constant) -> bool:
    """As the divisor of a mean that is written out is."""
    layouts = (side.recording.layouts[read.layout] for index in side.indices for read in side.recording[index].reads)
    lengths = {length for layout in layouts for length in (*layout.shape, layout.size)} - {1}
    sizes = abs(constant.value), 1 / abs(constant.value)
    return any(math.isclose(size, round(size)) and round(size) in lengths for size in sizes)


def _how_far(x: Constant, y: Constant) -> float:
    logs = math.log(abs(x.value)), math.log(abs(y.value))
    return min(abs(logs[0] - logs[1]), abs(logs[0] + logs[1]))
