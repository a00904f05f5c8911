"""Too little of the runs could be matched here to say where they part."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.first_step import first_step
from samebits.analysis.causes.suspects.sides import preferred
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.operators import PRODUCTS

# A block of a transformer has about this much between two values that any implementation of it has.
_MOST_LAYERS, _MOST_LINES = 4, 30


class LongStretch(Reason, tag="not-located"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    if not clue.is_stretch or clue.parameter or not all(map(_is_long, clue.sides)) or not clue.is_fault:
        return None
    stretch, side = Stretch(clue), preferred(clue.sides)
    at, at_other = ((each, first_step(stretch, each) or each.computations[0]) for each in (side, clue.other(side)))
    return Diagnosis(LongStretch(), clue.excess, Pointer(at, at_other, is_certain=False), is_conditional=True)


def _is_long(side: Side) -> bool:
    run = side.run
    layers = (index for index in side.computations if run.kind_at(index).family in PRODUCTS)
    operands = (side.recording.reads_at(index)[run.kind_at(index).data_operand :][:2] for index in layers)
    weights = {run.origins[value] for each in operands for value in each if value >= 0 and not run.is_activation(value)}
    return len(weights) > _MOST_LAYERS or len(side.lines_of(side.computations)) > _MOST_LINES
