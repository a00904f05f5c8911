"""Hints from what each side does: a step that only one has, or has in another form."""

from samebits.analysis.causes import masks
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.first_step import is_a_scaling
from samebits.analysis.causes.suspects.hints import (
    ChangesNothing,
    LoneFunction,
    OtherCount,
    OtherScale,
    Picks,
)
from samebits.analysis.causes.suspects.sides import own_operations, preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.operators import (
    IN_ANY_FORMULA,
    MASKS,
    NORMS,
    PARTS,
    PRODUCTS,
    REARRANGES,
)

_MOST_MEANWHILE = 400  # operations


def other_scale(stretch: Stretch) -> Picks | None:
    if stretch.factor is None:
        return None
    last_steps = {side: steps[-1] for side, steps in stretch.steps.items() if steps}
    scalings = {side: i for side, steps in stretch.steps.items() for i in steps if is_a_scaling(side, i)}
    return Picks(last_steps | scalings, OtherScale(stretch.factor))


def other_count(stretch: Stretch) -> Picks | None:
    """Both sides only gather values and average them, and one has more of them."""
    means, counts = {}, []
    for side, steps in stretch.steps.items():
        families = [side.run.kind_at(index).family for index in steps]
        if families[-1:] != ["mean"] or not REARRANGES.issuperset(families[:-1]):
            return None
        means[side] = steps[-1]
        counts.append(side.run.sizes[side.recording[steps[-1]].reads[0].layout] // max(1, side.layout.size))
    return Picks(means, OtherCount((counts[0], counts[1]))) if counts[0] != counts[1] else None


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
    for index in sorted(
        {*stretch.steps[side], *stretch.steps_on_weights(side)}
        & set(own_operations(clue, side)) - clue.folded_norms(side)
    ):
        kind = side.run.kind_at(index)
        is_spelt_out = bool(PARTS.get(kind.family, frozenset()) & called) and len(other.computations) > 1
        is_plain = kind.is_arithmetic or kind.family in PRODUCTS | REARRANGES | IN_ANY_FORMULA
        if not (is_plain or is_spelt_out or kind.family in theirs or side.run.changes_nothing(index)):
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
            if (index := next((each for each in readers if side.run.changes_nothing(each)), None)) is not None:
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
    spelt_out = [each for each in spelt_out if other.run.kind_at(each).family not in REARRANGES]
    if alike or (spelt_out and (side.run.kind_at(index).family in NORMS or picks.lacking is None)):
        return Picks({side: index, other: (alike or spelt_out)[-1]})
    return picks


def _sort_of(side: Side, index: int) -> str:
    family = side.run.kind_at(index).family
    return "product" if family in PRODUCTS else family
