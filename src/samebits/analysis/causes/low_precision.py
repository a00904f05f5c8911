"""One side computes in a narrower type."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import State
from samebits.numerics import DECISIVE, GROSS
from samebits.numerics.own_errors import has_size_of_narrow_sums
from samebits.operators import PRODUCTS
from samebits.recording.dtypes import FLOAT32_UNIT, element_type

_WORSE = 4  # times the other side's own error; grades come from a sample
_MOST_FROM_INTEGERS = 2 * GROSS  # one 8-bit scale for a weight with outliers costs MiniLM's position embedding 12%


class OtherType(Reason, tag="low-precision"):
    narrow: Side
    index: int
    dtype: str
    wide_dtype: str


class HiddenBfloat16(Reason, tag="low-precision"):
    side: Side


class NarrowSums(Reason, tag="low-precision"):
    side: Side


class TensorCoreSums(Reason, tag="low-precision"):
    side: Side


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.a.kind.is_result or clue.difference.state in (State.BROKEN, State.RESHAPED):
        return None
    if clue.difference.is_discrete:
        return _in_integers(clue)
    return _other_type(clue) or _in_integers(clue) or _hidden(clue)


def _narrowest(side: Side, is_stretch: bool) -> tuple[float, str, int]:
    """The unit and name of the coarsest type that this side computes in here, and the operation that does."""
    found = [(side.element.unit, side.layout.dtype, side.index)]
    for part in side.parts() if is_stretch else (side,):
        layouts = [part.layout] if part.kind.family == "copy" else [part.layout, *part.input_layouts]
        found += [(element_type(layout.dtype).unit, layout.dtype, part.index) for layout in layouts]
    return max(found, key=lambda entry: (entry[0], entry[2]))


def _other_type(clue: Clue) -> Diagnosis | None:
    types = [(_narrowest(side, clue.is_stretch), side) for side in clue.sides]
    ((unit, dtype, index), narrow), ((wide_unit, wide_dtype, _), _) = sorted(types, key=lambda entry: -entry[0][0])
    if unit <= max(wide_unit, FLOAT32_UNIT) or not wide_unit:
        return None
    if narrow.run.kind_at(index).is_opaque and unit > narrow.element.unit:
        return None  # it may be the type of something else that the same kernel handles
    grade = None if clue.is_stretch else narrow.grade
    allowed = DECISIVE * (unit * (grade.cancellation if grade else 1.0) + clue.input_distance)
    if clue.is_measured and clue.relative > allowed:
        return None
    claim = clue.share_of_error(max(unit / 2, grade.error if grade else 0))
    return Diagnosis(OtherType(narrow, index, dtype, wide_dtype), claim, Pointer((narrow, index)))


def _in_integers(clue: Clue) -> Diagnosis | None:
    """One side resizes or multiplies in 8-bit integers, where the other uses floats."""
    integers = {
        side: max(reversed(parts), key=_reads_bytes)
        for side in clue.sides
        if (parts := [part for part in side.parts() if _computes_in_bytes(part)])
    }
    if len(integers) != 1 or clue.difference.gap > _MOST_FROM_INTEGERS * clue.difference.magnitude:
        return None
    if clue.has_faulty_inputs and not clue.is_fault:
        return None
    ((narrow, part),) = integers.items()
    floats = [each.layout.dtype for each in clue.other(narrow).parts() if each.element.unit]
    if not floats:
        return None
    dtypes = [layout.dtype for layout in part.input_layouts]
    dtype, wide = next(filter(_is_bytes, dtypes), dtypes[0]), clue.other(narrow)
    index = _layer_in(narrow, part.index) if part.kind.family == "dequantize" else part.index
    pointer = Pointer(
        (narrow, index), (wide, _layer_in(wide, wide.index) if narrow.run.kind_at(index).is_weighted else wide.index)
    )
    return Diagnosis(OtherType(narrow, index, dtype, floats[0]), clue.excess, pointer)


def _layer_in(side: Side, default: int) -> int:
    return next((index for index in side.main_path if side.run.kind_at(index).is_weighted), default)


def _is_bytes(dtype: str) -> bool:
    return dtype.removeprefix("q").removeprefix("u") == "int8"


def _computes_in_bytes(part: Side) -> bool:
    family = part.kind.family
    is_resampling = family.startswith(("upsample", "avg_pool", "adaptive_avg_pool")) and "nearest" not in family
    if family == "dequantize":  # quantisation that is simulated round a layer of floats
        return bool(part.input_layouts)
    is_product = family in PRODUCTS or family.startswith(("quantized.", "onednn."))
    return (is_resampling or is_product) and _reads_bytes(part)


def _reads_bytes(part: Side) -> bool:
    return any(_is_bytes(layout.dtype) for layout in part.input_layouts)


def _hidden(clue: Clue) -> Diagnosis | None:
    """The types agree, and the own error gives the narrower arithmetic away."""
    ranked = clue.worse_and_better()
    if ranked is None or clue.jump > DECISIVE:
        return None
    worse, better, grade = ranked
    if better.grade is None or better.grade.error > grade.error / _WORSE:
        return None
    if grade.operands == "bfloat16":
        return Diagnosis(HiddenBfloat16(worse), clue.share_of_error(grade.error))
    if grade.operands == "tensor-cores":
        return Diagnosis(TensorCoreSums(worse), clue.share_of_error(grade.error), is_conditional=True)
    if has_size_of_narrow_sums(clue.family, worse.element.unit, grade.error):
        return Diagnosis(NarrowSums(worse), clue.share_of_error(grade.error))
    return None
