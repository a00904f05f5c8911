"""One operator reads the same values in another order, where the order matters."""

from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.causes.diagnosis import At, Diagnosis, Pointer, Reason
from samebits.analysis.causes.suspects import orders, sides
from samebits.analysis.measure import Way
from samebits.analysis.trace import views


class ReorderedOperand(Reason, tag="arguments"):
    values: tuple[int, int]


class ReorderedWeight(ReorderedOperand, tag="input"):
    pass


class ReorderedData(ReorderedOperand, tag="input"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.is_split or clue.difference.is_guessed or not clue.is_fault:
        return None
    if data := _of_data(clue):
        return data
    a, b = clue.sides
    for values in () if clue.is_stretch else zip(a.recording.reads_at(a.index), b.recording.reads_at(b.index)):
        if _are_reordered(clue, values):
            side = sides.preferred(clue.sides)
            if _are_data(clue, values):
                at, at_other = map(_entrance, clue.sides, values)
                pointer = Pointer(at_other, at, is_certain=False)
                return Diagnosis(ReorderedData(values), clue.excess, pointer, is_conditional=True)
            is_weight = a.run.is_stored(values[0]) or b.run.is_stored(values[1])
            makers = {each: each.index for each in clue.sides}
            if not is_weight and (scrambling := orders.scrambling(clue)):
                makers = scrambling.operations
            pointer = Pointer((side, makers[side]), (clue.other(side), makers[clue.other(side)]), is_certain=False)
            return Diagnosis((ReorderedWeight if is_weight else ReorderedOperand)(values), clue.excess, pointer, True)
    return None


def _are_data(clue: Clue, values: tuple[int, int]) -> bool:
    return all(
        side.recording.reads_at(side.index)[side.run.kind_at(side.index).data_operand] == value
        and not side.run.is_activation(value)
        and not side.parameter_of(value)
        for side, value in zip(clue.sides, values)
    ) and (clue.a.kind.is_weighted and any(side.run.is_stored(value) for side, value in zip(clue.sides, values)))


def _entrance(side: Side, value: int) -> At:
    index = side.recording.producers[value]
    while (reads := side.recording.reads_at(index)) and reads[0] >= 0:
        index = side.recording.producers[reads[0]]
    return side, index


def _are_reordered(clue: Clue, values: tuple[int, int]) -> bool:
    match = clue.matching.matches.get(clue.matching.common_link(*values))
    return match is not None and match.measure.way is Way.IN_ANY_ORDER


def _of_data(clue: Clue) -> Diagnosis | None:
    """Both sides begin by reading all of the program's data in one shape, and its elements stand elsewhere."""
    a, b = clue.sides
    if not (a.main_path and b.main_path):
        return None
    firsts = [(side, side.main_path[0]) for side in clue.sides]
    operands = [side.recording[index].reads[side.run.kind_at(index).data_operand :][:1] for side, index in firsts]
    reads = [(side, read) for side, own in zip(clue.sides, operands) for read in own if read.value >= 0]
    if len(reads) < 2 or len({side.recording.layouts[read.layout].shape for side, read in reads}) > 1:
        return None
    values = reads[0][1].value, reads[1][1].value
    is_data = not any(side.run.is_activation(read.value) or side.parameter_of(read.value) for side, read in reads)
    is_data = is_data and any(side.run.is_stored(read.value) for side, read in reads)
    if not is_data or clue.matching.common_link(*values) < 0:
        return None
    some = views.some_places(a.run.sizes[reads[0][1].layout])
    here, there = (views.places_in_value(side.recording, read, some) for side, read in reads)
    is_whole = all(side.run.sizes[read.layout] == side.run.size_of(read.value) for side, read in reads)
    # Where both the order and the view differ, as in a model that takes its channels last, they may well cancel.
    if not is_whole or here is None or there is None or (here != there) == _are_reordered(clue, values):
        return None
    at, at_other = firsts if sides.preferred(clue.sides) is a else firsts[::-1]
    return Diagnosis(ReorderedData(values), clue.excess, Pointer(at, at_other), is_conditional=True)
