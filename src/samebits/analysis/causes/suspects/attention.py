"""Hints inside an attention, of which a fused kernel shows nothing but the ends."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.hints import OtherAxis, OtherMask, Picks
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.trace import views
from samebits.operators import MATRIX_PRODUCTS


def other_mask(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    here, there = map(masks.attention_in, clue.sides)
    is_comparable = clue.batching is None or not clue.batching.has_other_neighbours
    if here is None or there is None or here.visible is None or there.visible is None or not is_comparable:
        return None
    if here.visible == there.visible or here.queries != there.queries:
        return None
    return Picks({clue.a: here.position, clue.b: there.position}, OtherMask((here.visible, there.visible)))


def shared_mask(clue: Clue) -> Picks | None:
    """Among padding or other sequences, the masks cannot be compared, and are the prime suspects."""
    found = {side: attention.position for side in clue.sides if (attention := masks.attention_in(side))}
    return Picks(found) if found and clue.batching is not None and clue.batching.has_other_neighbours else None


def other_axis(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    crossed = [(side, i, found) for side in clue.sides for i in stretch.steps[side] if (found := _crossing(side, i))]
    if len(crossed) != 1 or not all(map(masks.attention_in, clue.sides)):
        return None
    side, softmax, product = crossed[0]
    # Over the last axis is how a softmax is usually meant, which leaves the product to be wrong.
    rank = len(side.recording.layout_of(side.recording.first_values[softmax]).shape)
    return Picks(
        {side: product if side.recording[softmax].arguments["dim"] in (-1, rank - 1) else softmax}, OtherAxis(side)
    )


def _crossing(side: Side, index: int) -> int | None:
    """If this is a softmax, the next product if that does not add its weights up to 1."""
    recording = side.recording
    value, dim = recording.first_values[index], recording[index].arguments.get("dim")
    if side.run.kind_at(index).family != "softmax" or not isinstance(dim, int):
        return None
    for reader in (i for i in side.run.readers_of(value) if side.run.kind_at(i).family in MATRIX_PRODUCTS):
        for position, read in enumerate(recording[reader].reads[-2:]):
            if read.value == value and (axes := views.axes_along(recording, read, -1 - position)):
                return None if dim % len(recording.layout_of(value).shape) in axes else reader
    return None
