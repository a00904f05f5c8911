"""A token is given another position in another batch."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import sides
from samebits.analysis.match.batching import Batching, is_positional
from samebits.operators import COUNTERS, LOOKUPS

_MOST_FOLLOWED = 200  # values or differences


class OtherPositions(Reason, tag="batch-dependent"):
    pass


def other_positions(clue: Clue) -> Diagnosis | None:
    counters = {
        side: index for side in clue.sides for index in side.indices if side.run.kind_at(index).family in COUNTERS
    }
    are_positional = [is_positional(side.run, side.value) for side in clue.sides]
    # Floats are positions only in the same code: it counts in floats, or has a table that turns positions into them.
    is_counted = (
        bool(counters) or any(are_positional)
        if clue.difference.is_discrete
        else all(are_positional) and sides.is_same_code(clue)
    )
    if not is_counted or any(source.is_discrete for source in clue.inputs):
        return None
    side = sides.preferred(side for side in clue.sides if side.indices)
    at, at_other = (
        (each, counters.get(each, min(each.indices, default=each.index))) for each in (side, clue.other(side))
    )
    # Rotary positions are relative, so that counting the padding may well be harmless.
    is_looked_up = any(side.run.kind_at(index).family in LOOKUPS for index in side.run.readers_of(side.value))
    return Diagnosis(OtherPositions(), 1.0, Pointer(at, at_other, is_looked_up), is_conditional=True)


def should_have_cancelled(clue: Clue, batching: Batching) -> bool:
    """Whether this attention's output differs, and no fault reaches it but a shift of whole sequences.

    Padding and packing bring such a shift. Rotations and masks use only differences of positions, which undoes it.
    """
    if batching.is_cached or not batching.has_other_neighbours:
        return False  # keys that wait in a cache had another shift
    if not clue.is_beyond_rounding or not all(map(masks.attention_in, clue.sides)):
        return False
    origins = clue.first_faults(_MOST_FOLLOWED)
    return bool(origins) and all(map(_is_relative_count, origins)) and batching.only_shifts_sequences


def has_unmatched_positions(side: Side) -> bool:
    """Whether angles, or rows of a table, are worked out from a count here, which the other run may begin elsewhere."""
    return any(is_positional(side.run, side.recording.first_values[index]) for index in side.real_operations)


def _is_relative_count(clue: Clue) -> bool:
    are_counted = all(is_positional(side.run, side.value) for side in clue.sides)
    return clue.difference.cause == "batch-dependent" and are_counted and not any(map(_is_absolute, clue.sides))


def _is_absolute(side: Side) -> bool:
    """Looked up in a table, or added to the activations otherwise than as a mask."""
    run, values = side.run, [side.value]
    for value in values:
        for index in run.readers_of(value):
            family, outputs = run.kind_at(index).family, side.recording.values_at(index)[:1]
            is_applied = any(map(run.is_activation, outputs))
            if (is_applied and family in ("add", *LOOKUPS)) or len(values) > _MOST_FOLLOWED:
                return True
            if not is_applied:
                values += [v for v in outputs if v not in values and side.recording.layout_of(v).dtype != "bool"]
    return False
