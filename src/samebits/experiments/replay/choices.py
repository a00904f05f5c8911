"""Operations with more than one right answer: ties, repeated indices, and the signs and bases of decompositions."""

from dataclasses import replace
from typing import Any

import torch

from samebits.capture.duplicates import count_duplicates, places_for
from samebits.capture.grading.decompositions import EQUATIONS
from samebits.experiments.replay.outcome import HERE, RECORDED, Measurement, Proof
from samebits.experiments.replay.rerun import Rerun, is_real_or_complex
from samebits.experiments.replay.stored import widened
from samebits.experiments.replay.ulps import count_differing, errors
from samebits.operators import DECOMPOSITIONS, SELECTORS, SIZED_BY_DATA, family_of

_PICKERS = SELECTORS - SIZED_BY_DATA
_FREE_DECOMPOSITIONS = frozenset(name for name in EQUATIONS if family_of(name) in DECOMPOSITIONS)
_ANOTHER_ANSWER = 0.01
_RESIDUAL_ROUNDINGS = 1000


def explained(rerun: Rerun, outputs: list[Measurement]) -> Measurement | None:
    """The measurement of the whole operation, if comparing its outputs one by one would mislead."""
    worst = max(outputs, key=lambda each: each.severity)
    if any(rerun.recorded[each.output].shape != rerun.here[each.output].shape for each in outputs):
        return worst
    if rerun.call.operator.name in _FREE_DECOMPOSITIONS and len(outputs) == len(rerun.here) > 1:
        return _decomposition(rerun, worst)
    if not worst.differing:
        return None
    places = places_for(rerun.call.operator)
    count = places and count_duplicates(places, rerun.call.operator.defaults | rerun.arguments())
    if count is not None and count:
        proof = Proof.REPEATED_INDICES.of(int(count))
        return replace(worst, cause="tie", proof=proof, recorded=None, here=None)
    discrete = [each for each in outputs if each.differing and not is_real_or_complex(rerun.recorded[each.output])]
    if not discrete:
        return None
    if _pick_equal_values(rerun, outputs):
        return replace(discrete[-1], cause="tie", proof=Proof.EQUAL_VALUES.of())
    return replace(discrete[-1], proof=Proof.WHOLE_NUMBERS.of())


def _pick_equal_values(rerun: Rerun, outputs: list[Measurement]) -> bool:
    name, position = rerun.call.name, outputs[-1].output
    if (name not in _PICKERS and "max_pool" not in name) or not (position or name.startswith("arg")):
        return False
    named: dict[str, Any] = rerun.call.operator.defaults | rerun.arguments()
    source, dim = named["self"], named.get("dim")

    def picked(values: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
        if "max_pool" in name:
            first = -3 if "3d" in name else -2
            return [source.flatten(first).gather(-1, indices.flatten(first)), values]
        if dim is None:
            return [source.flatten()[indices]]
        both = [source.gather(dim, indices if indices.dim() == source.dim() else indices.unsqueeze(dim))]
        both += [values] if position else []
        return [each.sort(dim).values for each in both] if named.get("sorted") is False else both

    try:
        sides = [picked(side[0], side[position]) for side in (rerun.recorded, rerun.here)]
    except (IndexError, RuntimeError):  # a position outside the tensor
        return False
    return not any(count_differing(x + 0, y + 0) for x, y in zip(*sides))  # adding 0 makes the two zeros alike


def _decomposition(rerun: Rerun, worst: Measurement) -> Measurement | None:
    """Graded by how well each answer gives the input back, since float64 is free to choose other signs too."""
    named: dict[str, Any] = rerun.call.operator.defaults | rerun.arguments()
    matrices = named["A"] if "A" in named else named["self"]
    sides = {RECORDED: list(rerun.recorded.values()), HERE: rerun.here}
    if not all(output.numel() for output in rerun.here):
        return None
    residuals = {side: _residual(rerun, named, matrices, outputs) for side, outputs in sides.items()}
    limit = _RESIDUAL_ROUNDINGS * torch.finfo(matrices.dtype).eps
    guilty = tuple(side for side, residual in residuals.items() if not residual <= limit)
    proof = Proof.RESIDUALS.of(*residuals.values())
    is_another = worst.gap is not None and worst.gap.relative > _ANOTHER_ANSWER
    cause = "wrong-kernel" if guilty else "non-unique" if is_another else "rounding"
    return replace(worst, cause=cause, guilty=guilty, proof=proof, recorded=None, here=None)


def _residual(rerun: Rerun, named: dict[str, Any], matrices: torch.Tensor, outputs: list[torch.Tensor]) -> float:
    batch_dims = matrices.dim() - 2
    batches = [each.to(widened(each.dtype)).reshape(-1, *each.shape[batch_dims:]) for each in (matrices, *outputs)]
    equations = (EQUATIONS[rerun.call.operator.name](named, *one) for one in zip(*batches))
    return max(errors(left @ right, expected, matrices.dtype)[2] for left, right, expected in equations)
