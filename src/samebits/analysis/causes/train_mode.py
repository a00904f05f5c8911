"""Dropout or batch statistics are active where that changes the results."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.numerics import DECISIVE, NOTICEABLE
from samebits.recording.records import COMPILED


class BatchStatistics(Reason, tag="train-mode"):
    only_on: Side | None  # None if both sides use them, on other batches


class ActiveDropout(Reason, tag="train-mode"):
    only_on: Side | None


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.parameter:
        return None
    return _batch_statistics(clue) if clue.family == "batch_norm" else _against_a_folded_norm(clue) or _dropout(clue)


def _uses_batch_statistics(side: Side) -> bool:
    return bool(side.operation.arguments.get("training", "with_update" in side.name))


def _batch_statistics(clue: Clue) -> Diagnosis | None:
    training = [side for side in clue.sides if _uses_batch_statistics(side)]
    if len(training) == 1:
        return Diagnosis(BatchStatistics(training[0]), clue.excess)
    if training and clue.is_split and clue.a.is_first_output and (clue.jump > DECISIVE or not clue.is_measured):
        return Diagnosis(BatchStatistics(None), clue.excess)
    return None


def _against_a_folded_norm(clue: Clue) -> Diagnosis | None:
    """A norm that is folded into weights has fixed statistics."""
    for side in clue.sides if clue.is_stretch and clue.is_fault else ():
        for index in sorted(clue.folded_norms(side)):
            if _uses_batch_statistics(Side(side.run, side.recording.first_values[index])):
                return Diagnosis(BatchStatistics(side), clue.excess, Pointer((side, index)))
    return None


def _dropout_in(side: Side) -> int | None:
    """On the CPU, dropout is `bernoulli_` and then `div_`."""
    for index in side.indices:
        family = side.run.kind_at(index).family
        is_scaled = index + 1 < len(side.recording) and side.run.kind_at(index + 1).short_name == "div_"
        has_attention_dropout = family == "attention" and side.recording[index].arguments.get("dropout_p")
        if family == "native_dropout" or (family == "bernoulli" and is_scaled) or has_attention_dropout:
            return index
    return None


def _dropout(clue: Clue) -> Diagnosis | None:
    active = [(side, index) for side in clue.sides if (index := _dropout_in(side)) is not None]
    # A compiled region or a fused layer may be drawing for a dropout that cannot be seen.
    both_draw = all(s.run.draws_among(s.indices) or s.operation_named(COMPILED) is not None for s in clue.sides)
    is_alone = len(active) == 1 and not both_draw and (clue.is_stretch or clue.family == "attention")
    if is_alone and clue.jump > NOTICEABLE:
        return Diagnosis(ActiveDropout(active[0][0]), clue.excess, Pointer(active[0]))
    if active and clue.jump > DECISIVE and all(side.run.first_backward is None for side in clue.sides):
        return Diagnosis(ActiveDropout(None), clue.excess, Pointer(active[0]))
    return None
