"""Where a value that agrees only in any order was put into that order."""

import itertools
import operator

from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.causes.suspects.hints import NewestFirst, Picks, Scrambled
from samebits.analysis.causes.suspects.sides import preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.match.matching import Match
from samebits.analysis.measure import Way
from samebits.operators import REARRANGES


def scrambling(clue: Clue, cleared: frozenset[int] | set[int] = frozenset()) -> Picks | None:
    """Another layout has another shape, and permuted heads begin with a permuted weight. This is neither."""
    side = preferred(clue.sides)
    for index in sorted(clue.before_reordering(side, set(side.indices) - cleared)):
        if (match := _reordering(clue, side, index)) is None:
            continue
        values = match.values_a[0], match.values_b[0]
        if _begins_here(clue, side, index) and _is_shaped_alike(clue, match):
            makers = {each: each.recording.producers[value] for each, value in zip(clue.sides, values)}
            return Picks(makers, Scrambled(values))
    return None


def newest_first(stretch: Stretch) -> Picks | None:
    """A run that has all of a sequence at once has it in the order of time."""
    for side in stretch.clue.sides:
        makers = (side.recording.producers[v] for i in side.indices for v in side.recording.reads_at(i) if v >= 0)
        for index in sorted(each for each in makers if side.run.kind_at(each).family == "cat"):
            parts = [v for v in side.recording.reads_at(index) if v >= 0 and side.run.is_activation(v)]
            are_older = [side.recording.producers[value] <= side.end_of_earlier_calls for value in parts]
            if are_older != sorted(are_older, reverse=True):
                return Picks({side: index}, NewestFirst(side))
    return None


def _reordering(clue: Clue, side: Side, index: int) -> Match | None:
    match = clue.matching.matches.get(clue.matching.sides[side is clue.b].links[side.recording.first_values[index]])
    return match if match is not None and match.measure.way is Way.IN_ANY_ORDER else None


def _begins_here(clue: Clue, side: Side, index: int) -> bool:
    takes_activations = any(value >= 0 and side.run.is_activation(value) for value in side.recording.reads_at(index))
    is_rearranged = side.run.kind_at(index).family in REARRANGES or not takes_activations
    return is_rearranged and not any(_reordering(clue, side, i) for i in clue.before_reordering(side, {index}))


def _is_shaped_alike(clue: Clue, match: Match) -> bool:
    """One side's axes are the other's, or some of them merged."""
    here, there = (
        {1, *itertools.accumulate(side.recording.layout_of(values[0]).shape, operator.mul)}
        for side, values in zip(clue.sides, (match.values_a, match.values_b))
    )
    return len(match.values_a) == len(match.values_b) == 1 and (here <= there or there <= here)
