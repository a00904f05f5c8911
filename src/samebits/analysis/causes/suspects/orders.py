"""Where a value that agrees only in any order was put into that order."""

import itertools
import operator

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.hints import OtherRows, Picks, RightElsewhere, Scrambled
from samebits.analysis.causes.suspects.precedents import is_right_elsewhere
from samebits.analysis.causes.suspects.sides import preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.match.matching import Match
from samebits.analysis.measure import Way
from samebits.operators import PRODUCTS, REARRANGES


def scrambling(clue: Clue, cleared: frozenset[int] | set[int] = frozenset()) -> Picks | None:
    """Another layout has another shape, and permuted heads begin with a permuted weight. This is neither."""
    side = preferred(clue.sides)
    for index in sorted(clue.before_reordering(side, set(side.indices) - cleared)):
        if (match := clue.reordering_at(side, index)) is None:
            continue
        values = match.values_a[0], match.values_b[0]
        if _begins_here(clue, side, index) and _is_shaped_alike(clue, match):
            makers = {each: each.recording.producers[value] for each, value in zip(clue.sides, values)}
            return Picks(makers, Scrambled(values))
    return None


def other_rows(stretch: Stretch) -> Picks | None:
    """Samples that agree, wherever they stand in each run's batch, are then only picked out and put together."""
    clue = stretch.clue
    families = {side.run.kind_at(index).family for side in clue.sides for index in side.main_path}
    is_by_rows = bool(clue.inputs) and all(source.way is Way.BY_ROWS for source in clue.inputs)
    return Picks({}, OtherRows()) if is_by_rows and families <= REARRANGES and not clue.has_faulty_inputs else None


def reordered_layer(stretch: Stretch) -> Picks | None:
    """The first step in doubt was right for another operand, so that it wants this one in another order."""
    clue = stretch.clue
    side = preferred(clue.sides)
    run, recording, index = side.run, side.recording, next(iter(stretch.steps[side]), None)
    operands = [v for v in recording.reads_at(index) if v >= 0 and run.is_activation(v)] if index is not None else []
    if index is None or len(operands) != 1 or not is_right_elsewhere(side, index, stretch.steps[side]):
        return None
    layer = recording.producers[run.origins[operands[0]]]
    return Picks({side: layer}, RightElsewhere(side, index)) if run.kind_at(layer).family in PRODUCTS else None


def _begins_here(clue: Clue, side: Side, index: int) -> bool:
    takes_activations = any(value >= 0 and side.run.is_activation(value) for value in side.recording.reads_at(index))
    is_rearranged = side.run.kind_at(index).family in REARRANGES or not takes_activations
    return is_rearranged and not any(clue.reordering_at(side, i) for i in clue.before_reordering(side, {index}))


def _is_shaped_alike(clue: Clue, match: Match) -> bool:
    """One side's axes are the other's, or some of them merged."""
    here, there = (
        {1, *itertools.accumulate(side.recording.layout_of(values[0]).shape, operator.mul)}
        for side, values in zip(clue.sides, (match.values_a, match.values_b))
    )
    return len(match.values_a) == len(match.values_b) == 1 and (here <= there or there <= here)
