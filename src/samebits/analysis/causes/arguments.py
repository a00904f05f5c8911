"""The same operation got other options."""

from samebits.analysis import measure
from samebits.analysis.arguments import Changes, changed_arguments, is_option, relative_change
from samebits.analysis.causes import reordered
from samebits.analysis.causes.batch_dependent import other_samples
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import State
from samebits.analysis.trace import views
from samebits.numerics import DECISIVE, NOTICEABLE, is_rounding

_STEP_SIZES = frozenset({"alpha", "value", "lr", "other", "scalar", "scalars"})
_LAST_BITS = 1e-6  # relative; numbers that Python computed in two ways differ by less
_FEW_ROUNDINGS = 16
_UNSEEN_CLAIM = 1e-3  # for an option whose effect is lost in that of an earlier fault


class OtherOptions(Reason, tag="arguments"):
    index: int  # in a
    changes: Changes
    is_step_size: bool = False


class OtherElements(Reason, tag="arguments"):
    pass


class OtherShape(Reason, tag="arguments"):
    shapes: tuple[tuple[int, ...], tuple[int, ...]]


class ReadTransposed(Reason, tag="arguments"):
    side: Side
    values: tuple[int, int]


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.difference.is_guessed or clue.parameter:
        return None
    if clue.is_stretch:
        return _in_a_stretch(clue)
    is_reshaped = clue.difference.state is State.RESHAPED
    if clue.changes:
        # A fault that shifts its input survives a mean, say, far better than rounding does.
        is_seen = clue.jump > (DECISIVE if clue.has_faulty_inputs else NOTICEABLE)
        if not is_seen and not _changes_plainly(clue):
            return None
        reason = OtherOptions(clue.a.index, clue.changes, _is_step_size(clue))
        claim = clue.excess if is_seen or not clue.has_faulty_inputs else _UNSEEN_CLAIM
        is_numbering = clue.difference.is_discrete and bool(clue.matching.groups)  # samples count anew in each batch
        return Diagnosis(reason, claim, is_conditional=is_reshaped or is_numbering or _is_made_up_for(clue))
    is_as_many = len(clue.a.operation.reads) == len(clue.b.operation.reads)
    if (
        clue.jump > DECISIVE
        and not clue.is_split
        and is_as_many
        and (clue.difference.reads_other_values or is_reshaped)
    ):
        if unequal := other_samples(clue):  # then the labels are of course another slice
            return unequal
        if data := reordered.of_data(clue):
            return data
        pointer = Pointer(is_certain=not any(map(clue.before_reordering, clue.sides)))
        return Diagnosis(_transposition(clue) or OtherElements(), clue.excess, pointer, is_conditional=True)
    if clue.jump > DECISIVE and not clue.is_split and (shape := _other_shape(clue)):
        return Diagnosis(shape, clue.excess, is_conditional=True)
    return None


def _other_shape(clue: Clue) -> OtherShape | None:
    """The same elements in the same order, as when an image's height is taken for its width."""
    if clue.has_faulty_inputs or any(map(clue.before_reordering, clue.sides)):
        return None
    for here, there in zip(clue.a.input_layouts, clue.b.input_layouts):
        is_reshaped = here.size == there.size and len(here.shape) == len(there.shape) and here.shape != there.shape
        if is_reshaped and clue.a.operation.name == clue.b.operation.name:
            return OtherShape((here.shape, there.shape))
    return None


def _is_made_up_for(clue: Clue) -> bool:
    """Another option and another operand that give the same output are two conventions, each used rightly."""
    a, b = clue.sides
    operands = zip(a.recording.reads_at(a.index), b.recording.reads_at(b.index))
    distances = (measure.distance(a.run, x, b.run, y) for x, y in operands if min(x, y) >= 0)
    return not clue.is_beyond_rounding and any(
        each and each.magnitude and not is_rounding(each.gap / each.magnitude, clue.unit) for each in distances
    )


def _changes_plainly(clue: Clue) -> bool:
    """Last bits of a number that Python computed, or another spelling of the same size or dimension, are harmless."""
    are_options = all(
        is_option(*pair) or (key == "dim" and clue.difference.is_discrete and None not in pair)
        for key, pair in clue.changes.items()
    )
    is_slight = clue.is_measured and clue.relative < _FEW_ROUNDINGS * clue.unit
    return are_options and relative_change(clue.changes) > _LAST_BITS and bool(clue.inputs) and not is_slight


def _in_a_stretch(clue: Clue) -> Diagnosis | None:
    """One line's calls may lie between matches, if their own outputs could not be compared."""
    a, b = clue.sides
    for index in a.computations if clue.is_fault else ():
        partner = clue.matching.side_a.partners[index]
        changes = changed_arguments(a.recording[index], b.recording[partner]) if partner in b.indices else {}
        changes = {key: pair for key, pair in changes.items() if is_option(*pair) and key != "is_causal"}
        if changes and relative_change(changes) > _LAST_BITS:
            return Diagnosis(OtherOptions(index, changes), clue.excess, Pointer((a, index), (b, partner)), True)
    return None


def _is_step_size(clue: Clue) -> bool:
    """Optimisers hand the learning rate to the operation that updates a weight."""
    is_update = any(side.value in side.run.weights and side.run.first_backward is not None for side in clue.sides)
    return is_update and clue.a.kind.is_in_place and not clue.changes.keys() - _STEP_SIZES


def _transposition(clue: Clue) -> ReadTransposed | None:
    for reads in zip(clue.a.operation.reads, clue.b.operation.reads):
        if min(read.value for read in reads) >= 0:
            turned = [side for side, read in zip(clue.sides, reads) if views.is_transposed(side.recording, read)]
            if len(turned) == 1 and views.take_other_elements(clue.a.recording, reads[0], clue.b.recording, reads[1]):
                return ReadTransposed(turned[0], (reads[0].value, reads[1].value))
    return None
