"""Memory was read that nothing had written."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.numerics import DECISIVE, NOTICEABLE
from samebits.recording.records import OUTSIDE_WRITE, UNINITIALISED


class NeverWritten(Reason, tag="uninitialised"):
    allocations: list[tuple[Side, int]]


class LeftByAScatter(Reason, tag="uninitialised"):
    pass


class TakenByASelection(Reason, tag="uninitialised"):
    pass


def diagnose(clue: Clue) -> Diagnosis | None:
    found = clue.operations_named(UNINITIALISED)
    if clue.is_stretch and all(side.computations for side in clue.sides):
        found = [(side, i) for side, i in found if "overwritten" not in (side.recording[i].details or ())]
    if not found:
        return None if clue.is_stretch else _left_by_a_scatter(clue) or _taken_by_a_selection(clue)
    if clue.jump <= NOTICEABLE or clue.operations_named(OUTSIDE_WRITE):
        return None
    return Diagnosis(NeverWritten(found), clue.excess, Pointer(found[0]))


def _left_by_a_scatter(clue: Clue) -> Diagnosis | None:
    """Later writes may still fill the other places, so it counts only if a result changes."""
    recording = clue.a.recording
    reads = recording.reads_at(clue.a.index)
    if not reads or reads[0] < 0 or clue.a.detail("duplicates"):
        return None
    index = recording.producers[reads[0]]
    if recording.name_at(index) != UNINITIALISED or "overwritten" not in (recording[index].details or ()):
        return None
    if clue.jump <= NOTICEABLE:
        return None
    return Diagnosis(LeftByAScatter(), clue.excess, Pointer((clue.a, index)), is_conditional=True)


def _taken_by_a_selection(clue: Clue) -> Diagnosis | None:
    if clue.a.detail("unfilled") is None or clue.jump <= DECISIVE:
        return None
    return Diagnosis(TakenByASelection(), clue.excess, is_conditional=True)
