"""Hints from what each side does: a step that only one has, or else the first that is in doubt."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.clue import Side
from samebits.analysis.causes.suspects.hints import ChangesNothing, LoneFunction, OtherScale, Picks
from samebits.analysis.causes.suspects.sides import own_operations, preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.operators import (
    IN_ANY_FORMULA,
    LOOKUPS,
    MASKS,
    MATRIX_PRODUCTS,
    NORMS,
    PARTS,
    PRODUCTS,
    REARRANGES,
    SCATTERS,
)

_MOST_MEANWHILE = 400  # operations


def other_scale(stretch: Stretch) -> Picks | None:
    if stretch.factor is None:
        return None
    last_steps = {side: steps[-1] for side, steps in stretch.steps.items() if steps}
    scalings = {side: i for side, steps in stretch.steps.items() for i in steps if _is_a_scaling(side, i)}
    return Picks(last_steps | scalings, OtherScale(stretch.factor))


def lone_function(stretch: Stretch) -> Picks | None:
    """Something other than arithmetic that the other side has in no form."""
    picks = {side: index for side in stretch.clue.sides if (index := _lone_function(stretch, side)) is not None}
    if not picks:
        return None
    side = preferred(picks)
    return with_the_gap(stretch, side, picks[side])._replace(hint=LoneFunction(side, picks[side]))


def _lone_function(stretch: Stretch, side: Side) -> int | None:
    clue, other = stretch.clue, stretch.clue.other(side)
    meanwhile = range(min(other.main_path, default=other.index), other.index + 1)[-_MOST_MEANWHILE:]
    called = {other.run.kind_at(index).family for index in (*other.indices, *meanwhile)}
    theirs = called | {part for family in called for part in PARTS.get(family, ())}
    theirs |= MASKS if masks.attention_in(other) else set()
    for index in sorted(set(stretch.steps[side]) & set(own_operations(clue, side)) - clue.folded_norms(side)):
        kind = side.run.kind_at(index)
        is_spelt_out = bool(PARTS.get(kind.family, frozenset()) & called) and len(other.computations) > 1
        is_plain = kind.is_arithmetic or kind.family in PRODUCTS | REARRANGES | IN_ANY_FORMULA
        if not (is_plain or is_spelt_out or kind.family in theirs):
            return index
    return None


def without_effect(stretch: Stretch) -> Picks | None:
    """Only the other side brings in an earlier value, and this one then adds zeros, as from a lost state."""
    for side in stretch.clue.sides:
        other = stretch.clue.other(side)
        if any(map(other.run.is_activation, other.lone_starts)) and not any(
            map(side.run.is_activation, side.lone_starts)
        ):
            readers = filter(side.run.is_computation, side.run.readers_of(side.value))
            if (index := next((each for each in readers if _changes_nothing(side, each)), None)) is not None:
                return Picks({side: index}, ChangesNothing(side, index))
    return None


def has_more_to_it(stretch: Stretch, side: Side) -> bool:
    """Whether the other side takes all of this one's steps and more, so that one may be missing here or before."""
    here, there = ({_sort_of(each, i) for i in stretch.steps[each]} for each in (side, stretch.clue.other(side)))
    return here < there and not any(PARTS.get(sort) for sort in here | ({"addmm"} if "product" in here else set()))


def with_the_gap(stretch: Stretch, side: Side, index: int) -> Picks:
    """A step that only this side takes, and what the other does in its place, or else does next."""
    other = stretch.clue.other(side)
    if (own := _lone_function(stretch, other)) is not None:
        return Picks({side: index, other: own})
    theirs = {_sort_of(other, each): each for each in reversed(stretch.steps[other])}
    following = (_sort_of(side, each) for each in stretch.steps[side] if each > index)
    partner = next((theirs[sort] for sort in following if sort in theirs), None)
    return Picks({side: index}) if partner is None else Picks({side: index, other: partner}, lacking=other)


def without_the_weight(stretch: Stretch, side: Side, index: int) -> Picks:
    """Where the other side would have applied a weight that only this one does."""
    other, picks = stretch.clue.other(side), with_the_gap(stretch, side, index)
    steps = stretch.steps[other]
    if not steps or (other in picks.operations and picks.lacking is None):
        return picks
    alike = [each for each in steps if _sort_of(other, each) == _sort_of(side, index) == "product"]
    spelt_out = [each for each in steps if each < picks.operations.get(other, steps[-1] + 1)]
    if alike or (spelt_out and (side.run.kind_at(index).family in NORMS or picks.lacking is None)):
        return Picks({side: index, other: (alike or spelt_out)[-1]})
    return picks


def _sort_of(side: Side, index: int) -> str:
    family = side.run.kind_at(index).family
    return "product" if family in PRODUCTS else family


def first_step(stretch: Stretch, side: Side) -> int | None:
    """All before it is known to agree."""
    steps, other = stretch.likelier_steps(side), stretch.clue.other(side)
    theirs = {other.run.kind_at(i).family for i in stretch.steps[other] if not _changes_nothing(other, i)}
    computing = [index for index in steps if not _only_moves(side, index, theirs)]
    # A factor would have shown among the constants.
    telling = [index for index in computing if not _is_a_scaling(side, index) and not _changes_nothing(side, index)]
    if telling and _begins_an_attention(side, telling[0]):
        return _around_the_product(stretch, side, steps, telling[0])
    return next(iter(telling or computing or steps or side.computations), None)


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


def _is_a_scaling(side: Side, index: int) -> bool:
    return side.run.kind_at(index).family in ("mul", "div") and len(side.recording.reads_at(index)) == 1


def _changes_nothing(side: Side, index: int) -> bool:
    operands = {side.run.hashes[value] for value in side.recording.reads_at(index) if value >= 0}
    return side.run.hashes[side.recording.first_values[index]] in operands
