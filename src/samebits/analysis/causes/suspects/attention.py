"""Hints inside an attention, of which a fused kernel shows nothing but the ends."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.causes.suspects.hints import OtherAxis, OtherMask, Picks
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.trace import views
from samebits.operators import MATRIX_PRODUCTS


def other_mask(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    here, there = map(masks.attention_in, clue.sides)
    is_comparable = clue.batching is None or not any(clue.batching.spare_rows)
    if here is None or there is None or here.visible is None or there.visible is None or not is_comparable:
        return None
    if here.visible == there.visible or here.queries != there.queries:
        return None
    return Picks({clue.a: here.position, clue.b: there.position}, OtherMask((here.visible, there.visible)))


def shared_mask(clue: Clue) -> Picks | None:
    """Among padding or other sequences, the masks cannot be compared, and are the prime suspects."""
    found = {side: attention.position for side in clue.sides if (attention := masks.attention_in(side))}
    return Picks(found) if found and clue.batching is not None and any(clue.batching.spare_rows) else None


def other_axis(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    crossed = {side: index for side in clue.sides for index in stretch.steps[side] if _is_summed_across(side, index)}
    if len(crossed) != 1 or not all(map(masks.attention_in, clue.sides)):
        return None
    return Picks(crossed, OtherAxis(*crossed))


def _is_summed_across(side: Side, index: int) -> bool:
    """Whether this is a softmax whose weights the next product does not add up to 1."""
    recording = side.recording
    value, dim = recording.first_values[index], recording[index].arguments.get("dim")
    if side.run.kind_at(index).family != "softmax" or not isinstance(dim, int):
        return False
    for reader in (i for i in side.run.readers_of(value) if side.run.kind_at(i).family in MATRIX_PRODUCTS):
        for position, read in enumerate(recording[reader].reads[-2:]):
            if read.value == value and (axes := views.axes_along(recording, read, -1 - position)):
                return dim % len(recording.layout_of(value).shape) not in axes
    return False
