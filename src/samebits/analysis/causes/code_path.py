"""The runs reach a value by other operations, and it differs."""

from samebits.analysis.causes import suspects
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import hints
from samebits.numerics import DECISIVE
from samebits.operators import PARTS, PRODUCTS
from samebits.recording.dtypes import FLOAT32_UNIT, element_type
from samebits.recording.records import OPTIMISED


class OtherPath(Reason, tag="code-path"):
    hint: hints.Hint | None


class OpaqueCode(Reason, tag="code-path"):
    side: Side
    index: int


class FusedKernel(Reason, tag="code-path"):
    side: Side
    cast: int | None  # of the other side, to a narrower type


class OtherOperands(Reason, tag="code-path"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    difference = clue.difference
    if not clue.is_stretch:
        is_found = difference.reads_other_values and not (clue.is_split or difference.is_guessed)
        return (
            Diagnosis(OtherOperands(), clue.excess, is_conditional=True) if is_found and clue.jump > DECISIVE else None
        )
    if not clue.is_fault or any(side.detail("unrecorded") for side in clue.sides):
        return None
    # Two formulas for one thing may part in an intermediate value, and meet again.
    is_conditional = bool(clue.a.indices and clue.b.indices) or not clue.is_measured
    for side in clue.sides:
        if fused := _in_a_fused_kernel(clue, side):
            return Diagnosis(fused[0], clue.excess, fused[1], is_conditional)
        is_optimisation = [side.recording.name_at(index) for index in side.computations] == [OPTIMISED]
        if (index := side.computations[0] if is_optimisation else side.opaque) is not None:
            return Diagnosis(OpaqueCode(side, index), clue.excess, Pointer((side, index)), is_conditional)
    suspect = suspects.likeliest(clue)
    return Diagnosis(OtherPath(suspect.hint), clue.excess, suspect.pointer, is_conditional)


def _in_a_fused_kernel(clue: Clue, side: Side) -> tuple[Reason, Pointer] | None:
    """The lines of a kernel are those that the eager run took between the same values."""
    eager, lines = clue.other(side), fused_operations(clue, side)
    if not lines:
        return None
    kernel = side.index if side.opaque is None else side.opaque
    cast = _skipped_cast(clue, side, kernel, lines)
    first = next((index for index in lines if index in eager.main_path), lines[0])
    pointer = Pointer((eager, first if cast is None else cast), (side, kernel), len(eager.lines_of(lines)) == 1)
    return FusedKernel(side, cast), pointer


def fused_operations(clue: Clue, side: Side) -> list[int]:
    """If this side is compiled and the other eager, the other's operations here that no library call stands for."""
    eager, run = clue.other(side), side.run
    inside = [index for index in side.indices or (side.index,) if side.recording.site_at(index).in_graph]
    if not inside or run.has_graphs or any(eager.recording.site_at(index).in_graph for index in eager.indices):
        return []
    called = {run.kind_at(index).family for index in side.indices}
    called |= {part for family in called for part in PARTS.get(family, ()) if part in PRODUCTS}
    return [
        index
        for index in sorted(eager.indices)
        if eager.recording.reads_at(index)
        and eager.recording.values_at(index)
        and not eager.run.kind_at(index).is_result
        and eager.run.kind_at(index).family not in called
        and eager.recording.site_at(index).backward == eager.site.backward
    ]


def _skipped_cast(clue: Clue, side: Side, kernel: int, lines: list[int]) -> int | None:
    """A kernel may store the rounded value, as for the backward pass, and still go on from the unrounded one."""
    eager = clue.other(side)
    links, eager_links = (clue.matching.sides[each is clue.b].links for each in (side, eager))
    stored = {links[value] for value in side.recording.values_at(kernel)} - {-1}
    read = sorted({value for index in lines for value in eager.recording.reads_at(index)} - {-1})
    parts = (Side(eager.run, value) for value in read)
    return next(
        (each.index for each in parts if _narrows(each) and (each.index in lines or eager_links[each.value] in stored)),
        None,
    )


def _narrows(part: Side) -> bool:
    units = [element_type(layout.dtype).unit for layout in part.input_layouts]
    return (
        part.kind.family == "copy"
        and part.element.unit > FLOAT32_UNIT
        and 0 < min(units, default=0) < part.element.unit
    )
