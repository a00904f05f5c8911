"""What left PyTorch agrees, and what the program made of it does not."""

from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.explain.differences import Moved
from samebits.recording.records import Site


class OutsidePyTorch(Reason, tag="outside-pytorch"):
    result: Moved | None  # None for the watched value that is being examined
    last_exit: Site | None
    has_same_bits: bool


def after_the_last_exit(side: Side, before: int, result: Moved | None, has_same_bits: bool) -> Diagnosis:
    """It names the last line before the operation `before` where values left."""
    exits = [index for index in side.run.exits if index < before and not side.run.is_condition(index)]
    if not exits:
        return Diagnosis(OutsidePyTorch(result, None, has_same_bits))
    reason = OutsidePyTorch(result, side.recording.site_at(exits[-1]), has_same_bits)
    return Diagnosis(reason, pointer=Pointer((side, exits[-1])))
