"""Which line to name where each run takes several operations from values that agree to one that does not.

Nothing in between could be matched. So this first clears what it can, and then goes by hints, the strongest first.
Without a hint it names the first step that is left.
"""

from collections.abc import Callable
from typing import NamedTuple

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Pointer
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import attention, caches, hints, operands, orders, slices, steps
from samebits.analysis.causes.suspects.first_step import are_operands_right, first_step, into_the_table
from samebits.analysis.causes.suspects.sides import is_one_line, is_users, preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.trace import places
from samebits.recording.records import Site

_FINDERS: tuple[Callable[[Stretch], hints.Picks | None], ...] = (
    caches.shared_by_layers,
    operands.transposed_weight,
    operands.other_weight,
    attention.other_axis,
    attention.other_mask,
    slices.other_part,
    caches.newest_first,
    caches.written_in_one_place,
    orders.other_rows,
    orders.reordered_layer,
    operands.other_start,
    steps.other_count,
    steps.other_scale,
    steps.lone_function,
    steps.without_effect,
    lambda stretch: orders.scrambling(stretch.clue, stretch.cleared[preferred(stretch.clue.sides)]),
    lambda stretch: attention.shared_mask(stretch.clue),
)


class Suspect(NamedTuple):
    pointer: Pointer
    hint: hints.Hint | None = None


def likeliest(clue: Clue) -> Suspect:
    stretch = Stretch(clue)
    return suspect_of(stretch, hinted(stretch))


def hinted(stretch: Stretch) -> hints.Picks:
    return next(filter(None, (find(stretch) for find in _FINDERS)), hints.Picks({}))


def suspect_of(stretch: Stretch, picks: hints.Picks) -> Suspect:
    clue, hint = stretch.clue, picks.hint
    found = {side: picks.operations.get(side, first_step(stretch, side)) for side in clue.sides}
    named = {side: index for side, index in found.items() if index is not None}
    if not named:
        return Suspect(_among_copies(clue), hint)
    side = preferred(named)
    if not picks.operations or isinstance(hint, hints.OtherWeight):
        named[side] = into_the_table(stretch, side, named[side])
    other = clue.other(side)
    is_lacking = picks.lacking is side or (_may_lack_a_step(clue, side, hint) and len(side.main_path) == 1)
    site = _where_it_takes_over(side, named[side]) if is_lacking else None
    at_other = other, named.get(other, _last_step_before(other))
    return Suspect(Pointer((side, named[side]), at_other, _is_certain(stretch, side, picks), site), hint)


def _is_certain(stretch: Stretch, side: Side, picks: hints.Picks) -> bool:
    """By a hint that leaves no doubt, or because no other line could have done it."""
    clue, other = stretch.clue, stretch.clue.other(side)
    match picks.hint:
        case hints.TransposedWeight():
            return True
        case hints.OtherWeight(names) if all(names):
            return True
        case hints.OtherMask() if are_operands_right(stretch, side):
            return True
        case hints.OtherStart() | hints.ChangesNothing():  # the fault may lie where the operand was made
            return False
    is_alone = is_one_line(side) and (is_one_line(other) or not is_users(other))
    may_be_earlier = bool(clue.before_reordering(side)) or side.reads_a_slice
    # What one side leaves out could have stood anywhere between the lines that it has.
    may_be_missing = (
        picks.lacking is side or _may_lack_a_step(clue, side, picks.hint) or steps.has_more_to_it(stretch, side)
    )
    return is_alone and not may_be_earlier and not may_be_missing


def _may_lack_a_step(clue: Clue, side: Side, hint: hints.Hint | None) -> bool:
    other = clue.other(side)
    has_more = isinstance(hint, hints.LoneFunction) or any(map(other.run.is_activation, other.lone_starts))
    return has_more and len(other.main_path) > len(side.main_path)


def _among_copies(clue: Clue) -> Pointer:
    """Neither side computes anything here. The last copy put the elements where they are."""
    copies = [(side, i) for side in clue.sides for i in side.indices if side.run.kind_at(i).family == "copy"]
    at = next(iter(copies or [(side, side.indices[0]) for side in clue.sides if side.indices]), None)
    return Pointer(at, is_certain=not any(side.reads_a_slice or side.lone_starts for side in clue.sides))


def _where_it_takes_over(side: Side, index: int) -> Site | None:
    """A missing step belongs in the function that passes this operation its operand, and not in a helper below it."""
    recording = side.recording
    operands = [value for value in recording.reads_at(index) if value >= 0 and side.run.is_activation(value)]
    return places.after(side.site_of(side.run.origins[max(operands)]), recording.site_at(index)) if operands else None


def _last_step_before(side: Side) -> int:
    """For a side that only copies here."""
    return side.recording.producers[side.run.origins[side.value]]
