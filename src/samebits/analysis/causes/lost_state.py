"""A resumed run starts some state afresh that the unbroken run has built up."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.recording.records import INPUT


class LostState(Reason, tag="input"):
    unbroken: Side
    last_update: int  # its operation on the unbroken side
    fresh_start: int  # and on the resumed side
    step: int
    parameter: str | None
    is_optimizers: bool


def diagnose(clue: Clue) -> Diagnosis | None:
    resumption = clue.matching.resumption
    if resumption is None or not clue.is_stretch or not clue.is_beyond_rounding:
        return None
    unbroken, resumed = clue.sides if resumption.unbroken is clue.a.run else clue.sides[::-1]
    state = next((part for part in unbroken.parts() if part.index in resumption.skipped), None)
    if state is None or (state.index != unbroken.index and not clue.is_fault):
        return None
    run, recording = unbroken.run, unbroken.recording
    updates = (recording.producers[value] for value, first in run.weights.items() if value != first)
    is_optimizers = any(recording.site_numbers[index] == recording.site_numbers[state.index] for index in updates)
    parameter = run.parameters.get(run.weights.get(state.value, -1)) or resumed.parameter_of(resumed.value)
    fresh = resumed.indices[-1] if resumed.indices else resumed.index
    copies = (index for index in resumed.indices if resumed.run.kind_at(index).family == "copy")
    filled = min(copies, default=fresh) if resumed.recording.name_at(fresh) == INPUT else fresh
    reason = LostState(unbroken, state.index, fresh, resumption.step, parameter, is_optimizers)
    return Diagnosis(reason, 1.0, Pointer((resumed, filled), (unbroken, state.index)))
