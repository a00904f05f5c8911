"""Overflow, underflow, flushed denormals, saturation, or a NaN born on one side."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import State, has_subnormals
from samebits.numerics import CLEAR, GROSS, NOTICEABLE
from samebits.recording.dtypes import element_type

_MOSTLY_FLUSHED = 0.5  # of one side's subnormals, which the other must have as zeros
_LEAST_SATURATION = 1e-3  # one step of an 8-bit output in a few elements stays below this
_MANY_LOST = 0.05  # of the elements
_LONGEST_WAY_BACK = 8  # differences
_UNDERFLOW_ERROR = 8  # roundings
_FLOAT16_SMALLEST = element_type("float16").smallest_normal


class Overflow(Reason, tag="range"):
    good: Side
    dtype: str
    largest: float


class BornNotFinite(Reason, tag="range"):
    pass


class RoundedToZero(Reason, tag="range"):
    cast: Side
    count: int


class Saturation(Reason, tag="range"):
    side: Side


class CastOutOfRange(Reason, tag="range"):
    pass


class FlushedDenormals(Reason, tag="range"):
    lossy: Side
    is_in_outputs: bool
    is_flag_on: bool


class Underflow(Reason, tag="range"):
    narrow: Side


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.is_split or clue.a.kind.is_result or (clue.a.kind.is_source and clue.b.kind.is_source):
        return None
    return _not_finite(clue) or _saturation(clue) or _cast_to_integer(clue) or _lost_small_values(clue)


def _not_finite(clue: Clue) -> Diagnosis | None:
    if clue.difference.state is not State.BROKEN or any(source.state is State.BROKEN for source in clue.inputs):
        return None
    bad, good = sorted(clue.sides, key=lambda side: -side.summary.nans - side.summary.infinities)
    is_alike = (bad.summary.nans, bad.summary.infinities) == (good.summary.nans, good.summary.infinities)
    if is_alike or not bad.element.unit or not bad.operation.reads:
        return None
    # What is infinite on one side may be a mask's huge value on the other, which does as well.
    here, there = ((side.summary.nans, side.summary.infinities + side.summary.huge) for side in clue.sides)
    may_be_a_mask, pointer = here == there, Pointer((bad, bad.index))
    largest, dtype = min((element_type(each.dtype).largest, each.dtype) for each in (bad.layout, *bad.input_layouts))
    if largest < good.element.largest and (clue.input_distance < GROSS or not clue.has_faulty_inputs):
        return Diagnosis(Overflow(good, dtype, largest), 1.0, pointer, may_be_a_mask)
    if lost := _rounded_to_zero(clue, bad):
        return lost
    if clue.has_faulty_inputs or clue.changes or (clue.is_stretch and not bad.summary.nans and bad.masks):
        return None  # the fault upstream, the other argument or the other mask is what pushed it over
    return Diagnosis(BornNotFinite(), 1.0, pointer, may_be_a_mask)


def _rounded_to_zero(clue: Clue, bad: Side) -> Diagnosis | None:
    """A few tiny values hardly count in a distance, until something divides by the zeros that they became."""
    source, position = clue, clue.sides.index(bad)
    for _ in range(_LONGEST_WAY_BACK):
        earlier = (source.before(each) for each in source.inputs)
        zeroed = [
            each for each in earlier if each.sides[position].summary.zeros > each.sides[1 - position].summary.zeros
        ]
        if not zeroed:
            return None
        source = zeroed[0]
        for part in source.sides[position].parts():
            lost = part.summary.zeros - (part.input_summary(0).zeros if part.operation.reads else part.layout.size)
            if lost > 0 and part.element.smallest_normal > source.sides[1 - position].element.smallest_normal:
                return Diagnosis(RoundedToZero(part, lost), 1.0, Pointer((bad, part.index)))
    return None


def _saturation(clue: Clue) -> Diagnosis | None:
    ranked = clue.worse_and_better()
    if ranked is None or not clue.a.name.startswith(("quantized.", "aten._int_mm")):
        return None
    worse, better, grade = ranked
    if grade.error < _LEAST_SATURATION or (better.grade is not None and better.grade.error > grade.error / CLEAR):
        return None
    return Diagnosis(Saturation(worse), clue.share_of_error(grade.error) if clue.is_measured else 1.0)


def _cast_to_integer(clue: Clue) -> Diagnosis | None:
    if clue.family != "copy" or not clue.difference.is_discrete or not clue.has_same_inputs:
        return None
    is_from_floats = all(element_type(layout.dtype).unit for layout in clue.a.input_layouts)
    return Diagnosis(CastOutOfRange()) if is_from_floats else None


def _lost_small_values(clue: Clue) -> Diagnosis | None:
    if clue.difference.is_discrete or clue.difference.state is State.RESHAPED:
        return None
    if clue.a.element.smallest_normal != clue.b.element.smallest_normal:
        return _underflow(clue, *sorted(clue.sides, key=lambda side: -side.element.smallest_normal))
    if clue.has_faulty_inputs:
        return None
    flushing = [side for side in clue.sides if side.facts.get("flag.flush_denormal") == "on"]
    may_flush_alone = len(flushing) == 1 or clue.a.layout.device != clue.b.layout.device
    if clue.jump <= NOTICEABLE and (clue.inputs or not may_flush_alone):
        return None
    if len(flushing) != 1 and not any(has_subnormals(side.run, side.value) for side in clue.sides):
        return None
    lossy, kept = sorted(clue.sides, key=lambda side: (side not in flushing, side.summary.subnormals))
    new_zeros = lossy.summary.zeros - kept.summary.zeros
    is_in_outputs = not lossy.summary.subnormals and 0 < _MOSTLY_FLUSHED * kept.summary.subnormals < new_zeros
    if not is_in_outputs and not (flushing == [lossy] and _reads_subnormals(kept)):
        return None
    return Diagnosis(FlushedDenormals(lossy, is_in_outputs, lossy in flushing), is_conditional=True)


def _reads_subnormals(side: Side) -> bool:
    return any(side.input_summary(position).subnormals for position in range(len(side.operation.reads)))


def _underflow(clue: Clue, narrow: Side, wide: Side) -> Diagnosis | None:
    unit, smallest = narrow.element.unit, narrow.element.smallest_normal
    is_tiny = wide.summary.largest < smallest and clue.relative > _UNDERFLOW_ERROR * unit
    has_lost_many = narrow.summary.zeros - wide.summary.zeros > _MANY_LOST * narrow.layout.size
    if not unit or not (is_tiny or (has_lost_many and clue.input_distance <= GROSS and not clue.has_faulty_inputs)):
        return None
    # Beside float64, any softmax loses values that count for nothing, and a sum that cancels may give zero.
    is_small_enough = clue.difference.gap**2 < smallest  # norms square first
    if smallest < _FLOAT16_SMALLEST and not (clue.is_beyond_rounding and is_small_enough):
        return None
    return Diagnosis(Underflow(narrow), clue.excess, Pointer((narrow, narrow.index)))
