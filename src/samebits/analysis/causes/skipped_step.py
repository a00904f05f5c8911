"""GradScaler skipped an optimiser step on one side, since its scaled gradients overflowed."""

from samebits.analysis import measure
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.measure import State
from samebits.analysis.trace.trace import Trace
from samebits.numerics import NOTICEABLE

_UPDATE_OF_SCALE = "aten._amp_update_scale_.default"  # once a step. It reads the scale, a counter and `found_inf`


class SkippedStep(Reason, tag="range"):
    side: Side
    steps: list[int]  # from 0


def diagnose(clue: Clue) -> Diagnosis | None:
    if not any(_UPDATE_OF_SCALE in side.recording.names for side in clue.sides) or clue.jump <= NOTICEABLE:
        return None
    for stepping in clue.sides:
        skipping = clue.other(stepping)
        update = _next_update(stepping) if _overflows(clue, skipping) else _update_in(stepping)
        if update is None:
            continue
        skipped = sorted(_skipped_steps(skipping.run) - _skipped_steps(stepping.run))
        if skipped and _updates_before(stepping.run, update) >= skipped[0]:
            return Diagnosis(
                SkippedStep(skipping, skipped), 1.0, Pointer((stepping, stepping.recording.producers[update]))
            )
    return None


def _overflows(clue: Clue, side: Side) -> bool:
    """In a gradient, which is what the scaler looks out for."""
    is_born_here = clue.difference.state is State.BROKEN and side.summary.infinities > 0
    return is_born_here and side.run.is_backward(side.value) and clue.other(side).summary.infinities == 0


def _next_update(side: Side) -> int | None:
    return min((value for value, first in side.run.weights.items() if first != value > side.value), default=None)


def _update_in(side: Side) -> int | None:
    """A value that a weight takes here."""
    values = (*(value for index in side.indices for value in side.recording.values_at(index)), side.value)
    return next((value for value in values if side.run.weights.get(value, value) != value), None)


def _updates_before(run: Trace, update: int) -> int:
    return sum(first == run.weights[update] and first < value < update for value, first in run.weights.items())


def _skipped_steps(run: Trace) -> set[int]:
    flags = (run.recording.reads_at(index)[-1] for index in run.recording.indices_named(_UPDATE_OF_SCALE))
    return {number for number, flag in enumerate(flags) if flag >= 0 and measure.summary(run, flag).largest > 0}
