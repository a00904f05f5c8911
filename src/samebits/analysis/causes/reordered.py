"""One operator reads the same values in another order, where the order matters."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import At, Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import orders, sides
from samebits.analysis.measure import Way
from samebits.analysis.trace import views
from samebits.operators import REARRANGES
from samebits.recording.records import INPUT, Read


class ReorderedOperand(Reason, tag="arguments"):
    values: tuple[int, int]


class ReorderedWeight(ReorderedOperand, tag="input"):
    pass


class ReorderedData(ReorderedOperand, tag="input"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.difference.is_guessed or not clue.is_fault:
        return None
    if data := of_data(clue):
        return data
    a, b = clue.sides
    reads = zip(a.recording.reads_at(a.index), b.recording.reads_at(b.index))
    for values in reads if not (clue.is_stretch or clue.is_split) and a.is_first_output else ():
        if _are_reordered(clue, values):
            side = sides.preferred(clue.sides)
            is_weight = a.run.is_stored(values[0]) or b.run.is_stored(values[1])
            makers = {each: each.index for each in clue.sides}
            if a.kind.is_result:  # which only shows what it is given
                makers = {each: each.recording.producers[value] for each, value in zip(clue.sides, values)}
                side = max(clue.sides, key=lambda each: each.run.kind_at(makers[each]).family in REARRANGES)
            elif not is_weight and (scrambling := orders.scrambling(clue)):
                makers = scrambling.operations
            pointer = Pointer((side, makers[side]), (clue.other(side), makers[clue.other(side)]), is_certain=False)
            return Diagnosis((ReorderedWeight if is_weight else ReorderedOperand)(values), clue.excess, pointer, True)
    return None


def _entrance(side: Side, value: int) -> At:
    index = side.recording.producers[value]
    while (reads := side.recording.reads_at(index)) and reads[0] >= 0:
        index = side.recording.producers[reads[0]]
    return side, index


def _are_reordered(clue: Clue, values: tuple[int, int]) -> bool:
    match = clue.matching.matches.get(clue.matching.common_link(*values))
    return match is not None and match.measure.way is Way.IN_ANY_ORDER


def of_data(clue: Clue) -> Diagnosis | None:
    """Both sides begin by reading all of the program's data in one shape, and its elements stand elsewhere."""
    firsts = {side: side.main_path[0] for side in clue.sides if side.main_path}
    operands = ((side, side.recording[i].reads[side.run.kind_at(i).data_operand :]) for side, i in firsts.items())
    reads = {side: own[0] for side, own in operands if own and _is_data(side, own[0])}
    if len(reads) < 2:
        return None
    values = reads[clue.a].value, reads[clue.b].value
    shapes = {side.recording.layouts[read.layout].shape[clue.is_split :] for side, read in reads.items()}
    if len(shapes) > 1 or clue.matching.common_link(*values) < 0:
        return None
    some = views.some_places(min(side.run.sizes[read.layout] for side, read in reads.items()))
    here, there = (views.places_in_value(side.recording, read, some) for side, read in reads.items())
    is_reordered = _are_reordered(clue, values)
    # Where both the order and the view differ, as in a model that takes its channels last, they may well cancel.
    if here is None or there is None or (here != there) == is_reordered:
        return None
    # Data that has been converted since it came in was perhaps in that order already.
    is_converted = is_reordered and not all(side.run.is_stored(read.value) for side, read in reads.items())
    at = {side: _entrance(side, reads[side].value) if is_converted else (side, firsts[side]) for side in clue.sides}
    side = sides.preferred(clue.sides)
    pointer = Pointer(at[side], at[clue.other(side)], is_certain=not is_converted)
    return Diagnosis(ReorderedData(values), clue.excess, pointer, is_conditional=True)


def _is_data(side: Side, read: Read) -> bool:
    """All of a tensor that came from outside, and that no layer has been applied to."""
    run, value = side.run, read.value
    if (
        value < 0
        or run.is_activation(value)
        or side.parameter_of(value)
        or run.sizes[read.layout] != run.size_of(value)
    ):
        return False
    return side.recording.name_at(_entrance(side, value)[1]) == INPUT
