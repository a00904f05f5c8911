"""The step to name where no hint picks one: the first that is in doubt and could be wrong."""

import itertools

from samebits.analysis.causes import masks
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.operators import (
    FUSED_PRODUCTS,
    LOOKUPS,
    MATRIX_PRODUCTS,
    PRODUCTS,
    REARRANGES,
    SCATTERS,
)


def first_step(stretch: Stretch, side: Side) -> int | None:
    """All before it is known to agree."""
    steps, other = stretch.likelier_steps(side), stretch.clue.other(side)
    theirs = {other.run.kind_at(i).family for i in stretch.steps[other] if not other.run.changes_nothing(i)}
    computing = [index for index in steps if not _only_moves(side, index, theirs)]
    # A factor would have shown among the constants.
    telling = [index for index in computing if not is_a_scaling(side, index) and not side.run.changes_nothing(index)]
    if (rescaled := _rescaled_parameter(stretch, side)) is not None:
        return rescaled
    if telling and _begins_an_attention(side, telling[0]):
        return _around_the_product(stretch, side, steps, telling[0])
    return next(iter(telling or computing or steps or side.computations), None)


def are_operands_right(stretch: Stretch, side: Side) -> bool:
    """Whether nothing but moves and scalings is in doubt before the attention's product."""
    steps = stretch.steps[side]
    before = itertools.takewhile(lambda index: side.run.kind_at(index).family not in PRODUCTS | FUSED_PRODUCTS, steps)
    return all(side.run.kind_at(index).family in REARRANGES or is_a_scaling(side, index) for index in before)


def into_the_table(stretch: Stretch, side: Side, step: int) -> int:
    """If this step only adds or multiplies in a table, it is the table that differs: the line to name made it."""
    other, family = stretch.clue.other(side), side.run.kind_at(step).family
    if family not in ("add", "mul"):
        return step
    is_all = stretch.steps[side] == [step] and [other.run.kind_at(i).family for i in stretch.steps[other][-1:]] == [
        family
    ]
    aside = sorted(filter(side.run.is_computation, side.real_operations.difference(side.main_path)))
    if not is_all or not aside or side.masks:
        return step
    return next((index for index in aside if index not in stretch.cleared[side]), aside[-1])


def _rescaled_parameter(stretch: Stretch, side: Side) -> int | None:
    """A factor on a parameter that the other side's layer takes as it is."""
    other = stretch.clue.other(side)
    plain = {other.run.hashes[v] for index in other.main_path for v in other.recording.reads_at(index) if v >= 0}
    scalings = (i for i in stretch.steps_on_weights(side) if is_a_scaling(side, i) and not side.run.changes_nothing(i))
    operands = ((index, side.recording.reads_at(index)[0]) for index in scalings)
    return next((i for i, value in operands if side.run.is_stored(value) and side.run.hashes[value] in plain), None)


def _begins_an_attention(side: Side, index: int) -> bool:
    operands = side.recording.reads_at(index)[-2:]
    is_bare = side.run.kind_at(index).family in MATRIX_PRODUCTS and all(map(side.run.is_activation, operands))
    return is_bare and (found := masks.attention_in(side)) is not None and found.position > index


def _around_the_product(stretch: Stretch, side: Side, steps: list[int], product: int) -> int:
    """Little can be wrong with a product of right operands. Likelier are their moves, and a mask that is unchecked."""
    here, there = masks.attention_in(side), masks.attention_in(stretch.clue.other(side))
    assert here is not None
    moves = [index for index in steps if index < product and side.run.kind_at(index).family in REARRANGES]
    is_masked = side.run.kind_at(here.position).family not in ("softmax", "exp") and here.position in steps
    is_checked = there is not None and here.visible is not None and here.visible == there.visible
    return moves[0] if moves else here.position if is_masked and not is_checked else product


def _only_moves(side: Side, index: int, theirs: set[str]) -> bool:
    """A move does tell if the other side moves things in the same way and to another end, or if it serves a cache."""
    family, recording = side.run.kind_at(index).family, side.recording
    operands = [value for value in recording.reads_at(index) if value >= 0 and side.run.is_activation(value)]
    is_carrying = any(recording.producers[value] <= side.end_of_earlier_calls for value in operands)
    is_a_layer = family in LOOKUPS and not side.run.is_activation(recording.reads_at(index)[0])
    return family in REARRANGES - SCATTERS and not (family in theirs or is_carrying or is_a_layer)


def is_a_scaling(side: Side, index: int) -> bool:
    return side.run.kind_at(index).family in ("mul", "div") and len(side.recording.reads_at(index)) == 1
