"""Activation checkpointing reruns a forward pass, and draws other random numbers or counts its batch again."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side


class RecomputedDraw(Reason, tag="random-stream"):
    side: Side


class RecomputedStatistics(Reason, tag="code-path"):
    side: Side


def diagnose(clue: Clue) -> Diagnosis | None:
    if not clue.is_stretch or not clue.is_fault:
        return None
    again = [side for side in clue.sides if _are_recomputed_statistics(side)]
    if len(again) == 1 and clue.other(again[0]).kind.family == "batch_norm":
        at, at_other = ((side, side.index) for side in (again[0], clue.other(again[0])))
        return Diagnosis(RecomputedStatistics(again[0]), clue.excess, Pointer(at, at_other))
    draws = [(side, i) for side in clue.sides for i in side.run.draws_among(side.indices) if side.run.is_recomputed(i)]
    if len({side for side, _ in draws}) != 1:
        return None
    return Diagnosis(RecomputedDraw(draws[0][0]), clue.excess, Pointer(draws[-1]))


def _are_recomputed_statistics(side: Side) -> bool:
    is_again = side.site.backward or side.run.is_recomputed(side.index)
    return is_again and side.kind.family == "batch_norm" and len(side.layout.shape) == 1
