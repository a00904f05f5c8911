"""An operation's own error is far beyond its precision."""

import math

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import Way
from samebits.analysis.trace.trace import Trace
from samebits.numerics import CLEAR, GROSS
from samebits.numerics.own_errors import allowed_roundings, has_size_of_narrow_sums
from samebits.operators import CONVOLUTIONS, FUSED_PRODUCTS, MOVES, NORMS, PRODUCTS, SUMS
from samebits.recording.dtypes import element_type
from samebits.recording.records import Grade

_WELL_CONDITIONED = MOVES | NORMS | PRODUCTS | SUMS | {"add", "sub", "mul", "attention"}
_ILL_CONDITIONED = "linalg", "euclidean_dist"  # in places that a sample can miss
_HIDDEN_MAGNIFICATION = 10  # in the steps that a grade does not see
_FREE_CANCELLATION = 4
_LEAST_IMPOSSIBLE_JUMP = 100
_LARGEST_ALLOWED = 0.3
_SAMPLING_SLACK = 100  # how far a sample's error may be from the whole tensor's
_PLAINLY_WRONG = 0.01
_NEAR_UNDERFLOW = 64  # smallest normal numbers


class WrongKernel(Reason, tag="wrong-kernel"):
    side: Side | None  # None if the grades do not show which


def allowed_error(run: Trace, index: int, grade: Grade) -> float:
    """More than any honest order of operations loses at this precision."""
    recording = run.recording
    values, reads = recording.values_at(index), recording[index].reads
    layouts = [*map(recording.layout_of, values[:1]), *(recording.layouts[read.layout] for read in reads)]
    unit = max((element_type(layout.dtype).unit for layout in layouts), default=0.0)
    family = run.kind_at(index).family
    if grade.operands == "tensor-cores" or has_size_of_narrow_sums(family, unit, grade.error):
        return math.inf
    if not values or not reads or family in PRODUCTS:
        terms = 1.0
    else:  # a long sum, taken one term at a time, may lose much more
        terms = run.sizes[reads[0].layout] / (1 if family in ("cumsum", *NORMS) else max(1, run.size_of(values[0])))
    is_transformed = family in CONVOLUTIONS and layouts[0].device != "cpu"  # as by Winograd's method or an FFT
    hides_steps = is_transformed or family in FUSED_PRODUCTS or family.startswith("linalg")
    magnification = (1 + grade.cancellation / _FREE_CANCELLATION) * (_HIDDEN_MAGNIFICATION if hides_steps else 1)
    generous = unit * allowed_roundings(unit, magnification, terms)
    # Beyond the cap lie only sums that cancel so far that one rounding of their terms outweighs them.
    return max(min(_LARGEST_ALLOWED, generous), _FREE_CANCELLATION * unit * grade.cancellation)


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.is_stretch or clue.a.kind.is_source or clue.a.kind.is_result or clue.difference.reads_other_values:
        return None
    if clue.difference.is_discrete or _is_near_underflow(clue):
        return None
    if (ranked := clue.worse_and_better()) is not None:
        worse, better, grade = ranked
        is_alone = better.grade is not None and better.grade.error < grade.error / CLEAR
        shows_here = clue.relative > grade.error / _SAMPLING_SLACK
        shows_here &= clue.a.is_first_output or grade.error > _PLAINLY_WRONG
        if is_alone and shows_here and grade.error > allowed_error(worse.run, worse.index, grade):
            claim = max(clue.share_of_error(grade.error), clue.excess if clue.is_measured else 0.0)
            return Diagnosis(WrongKernel(worse), claim, Pointer((worse, worse.index)))
    return Diagnosis(WrongKernel(None), clue.excess) if _is_impossible(clue) else None


def _is_near_underflow(clue: Clue) -> bool:
    """There, right kernels lose digits too. One side alone does not count: a wrong kernel may leave zeros."""
    limit = _NEAR_UNDERFLOW * max(side.element.smallest_normal for side in clue.sides)
    return clue.is_measured and 0 < clue.difference.magnitude < limit


def _shortfall(side: Side) -> float:
    """How far a product falls short of its largest factors. If those meet zeros, it is made of the small ones alone."""
    layouts = side.input_layouts
    factors = sorted(range(len(layouts)), key=lambda position: layouts[position].size)[-2:]
    return math.prod(side.input_summary(position).largest for position in factors) / (side.summary.largest or math.inf)


def _is_impossible(clue: Clue) -> bool:
    """Two right answers from nearly equal inputs cannot be this far apart, even if the sample shows nothing."""
    if clue.difference.match is not None or clue.changes or not clue.is_measured or not clue.is_beyond_rounding:
        return False
    if any(source.way is not Way.IN_ORDER for source in clue.inputs):
        return False  # they agree only as rearranged, which may be the fault
    grades = [side.grade for side in clue.sides if side.grade is not None]
    if not clue.a.is_first_output or (clue.family not in MOVES and len(grades) < 2):
        return False
    reads_everything = all(
        read.value < 0 or clue.a.run.sizes[read.layout] >= clue.a.run.size_of(read.value)
        for read in clue.a.operation.reads
    )
    is_bounded = clue.family in _WELL_CONDITIONED and reads_everything
    if clue.inputs and not (is_bounded and all(not source.state and source.relative < GROSS for source in clue.inputs)):
        return False
    if any(grade.error > clue.relative / _SAMPLING_SLACK for grade in grades):
        return False
    cancellation = max((grade.cancellation for grade in grades), default=1.0)
    if clue.inputs and clue.family in PRODUCTS | {"mul"}:
        cancellation = max(cancellation, _shortfall(clue.a))
    return not (clue.family or "").startswith(_ILL_CONDITIONED) and clue.jump > _LEAST_IMPOSSIBLE_JUMP * cancellation
