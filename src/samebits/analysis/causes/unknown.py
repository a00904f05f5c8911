"""Located, not explained."""

from samebits.analysis.causes import outside_pytorch
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.measure import State
from samebits.numerics import DECISIVE
from samebits.operators import PRODUCTS, SELECTIONS

_MOST_MAGNIFICATION = 1e4  # that is put down to an ill-conditioned operation
_SLIGHT = 0.01


class NotRecorded(Reason, tag="unknown"):
    why: str


class Unexplained(Reason, tag="unknown"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    a, b = clue.sides
    if a.kind.is_result and not a.operation.reads and not clue.inputs:
        return outside_pytorch.after_the_last_exit(a, a.index, None, has_same_bits=True)
    if clue.difference.state is State.BROKEN and clue.has_faulty_inputs:
        return None  # the fault upstream pushed it over
    if not clue.is_beyond_rounding or clue.jump <= DECISIVE:
        return None
    if why := a.detail("unrecorded") or b.detail("unrecorded"):
        return Diagnosis(NotRecorded(str(why)), clue.excess)
    is_graded = a.grade is not None and b.grade is not None and not clue.difference.is_discrete and clue.is_measured
    may_magnify = (is_graded and not _is_beyond_its_condition(clue)) or (
        clue.inputs and clue.jump < _MOST_MAGNIFICATION
    )
    if clue.is_stretch or (may_magnify and not clue.is_split):
        return None  # it magnifies what it is given, which `unstable` reports if a result changes
    # It may only be ill-conditioned, which is harmless unless a result changes.
    is_conditional = bool(clue.inputs) or (clue.is_measured and clue.relative < _SLIGHT)
    is_conditional |= clue.is_split and clue.difference.is_discrete  # positions start anew in each batch
    # What computes nothing can only have its rows in another order, as before a batch is sorted by length.
    is_conditional |= clue.is_split and clue.family in SELECTIONS
    return Diagnosis(Unexplained(), clue.excess, Pointer(is_certain=not clue.is_split), is_conditional)


def _is_beyond_its_condition(clue: Clue) -> bool:
    """A product magnifies only as far as its terms cancel, and that was measured.

    In the same code `wrong_kernel` judges this. Between two implementations the operands may also stand otherwise.
    """
    cancellation = max(side.grade.cancellation for side in clue.sides if side.grade is not None)
    is_across = clue.difference.match is not None
    return is_across and clue.family in PRODUCTS and clue.jump > _MOST_MAGNIFICATION * cancellation
