"""Padding shifts a sequence's positions. Rotations and masks use only their differences, which undoes it."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.match.batching import Batching, is_positional
from samebits.operators import LOOKUPS

_MOST_FOLLOWED = 200  # values or differences


def should_have_cancelled(clue: Clue, batching: Batching) -> bool:
    """Whether this attention's output differs, and no fault reaches it but such a shift."""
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
