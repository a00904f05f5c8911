"""Native code wrote on one side only, or wrote something grossly different from equal inputs."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.numerics import NOTICEABLE
from samebits.recording.records import OUTSIDE_WRITE

# Native code has no grade, and may use fast approximations or 16-bit types inside.
_LEAST_DISTANCE, _LEAST_JUMP = 1e-3, 100


class WroteOnOneSide(Reason, tag="outside-write"):
    writer: Side


class WroteOtherValues(Reason, tag="outside-write"):
    pass


class ExtensionDiffers(Reason, tag="outside-write"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    writes = clue.operations_named(OUTSIDE_WRITE)
    if len(writes) == 1 and clue.jump > NOTICEABLE:
        return Diagnosis(WroteOnOneSide(writes[0][0]), clue.excess, Pointer(writes[0]))
    is_gross = clue.is_beyond_rounding and clue.relative > _LEAST_DISTANCE and clue.jump > _LEAST_JUMP
    if len(writes) == 2 and is_gross and not all(side.detail("shared") for side in clue.sides):
        return Diagnosis(WroteOtherValues(), clue.excess, Pointer(writes[0]))
    if clue.a.kind.is_extension and not clue.is_stretch and is_gross:
        return Diagnosis(ExtensionDiffers(), clue.excess)
    return None
