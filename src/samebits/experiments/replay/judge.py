"""Measures a rerun's outputs, and says whether rounding explains what it finds."""

import math
from dataclasses import replace
from typing import Any

import torch

from samebits import operators
from samebits.experiments.replay import choices, known
from samebits.experiments.replay.calls import NO_OUTPUT
from samebits.experiments.replay.outcome import HERE, RECORDED, Error, Measurement, NotReplayed, Proof
from samebits.experiments.replay.rerun import Outputs, Rerun, is_real_or_complex
from samebits.experiments.replay.ulps import count_differing, errors
from samebits.numerics.own_errors import allowed_roundings, has_size_of_narrow_sums, has_size_of_tf32

_ASSUMED_NOISE = 16.0  # ulps, where there is no float64 kernel to measure it with
_CLEARLY = 8  # times
# Others may use a formula that loses digits in every implementation, so only a better side shows one to be wrong.
_ALWAYS_ACCURATE = (
    known.ELEMENTARY
    | known.ACCUMULATIONS
    | operators.PRODUCTS
    | operators.NORMS
    | {name for name in operators.MOVES if not name.startswith("upsample")}
    | {"softmax", "attention"}
)


def measure(rerun: Rerun) -> Measurement:
    positions = [position for position in rerun.recorded if _is_comparable(rerun, position)]
    if not positions:
        raise NotReplayed(NO_OUTPUT)
    measurements = [_measured(rerun, position) for position in positions]
    has_same_bits = all(each.has_same_bits for each in measurements)
    worst = choices.explained(rerun, measurements) or max(
        (_judged(rerun, each) for each in measurements),
        key=lambda each: (*each.severity[:2], not each.output, each.severity),
    )
    return replace(worst, has_same_bits=has_same_bits)


def _is_comparable(rerun: Rerun, position: int) -> bool:
    """Devices differ in which of the auxiliary outputs they fill."""
    if position >= len(rerun.here):
        return False
    return position == 0 or (rerun.recorded[position].numel() > 0 and rerun.here[position].numel() > 0)


def _measured(rerun: Rerun, position: int) -> Measurement:
    recorded, here = rerun.recorded[position], rerun.here[position]
    found = Measurement(rerun.index, position, rerun.call.outputs[position].layout, has_same_bits=False)
    if (
        recorded.shape != here.shape
        or is_real_or_complex(recorded) != is_real_or_complex(here)
        or recorded.is_complex() != here.is_complex()
    ):
        proof = Proof.OTHER_OUTPUT.of(f"{_type_name(here)}{list(here.shape)}")
        return replace(found, differing=max(recorded.numel(), here.numel()), cause="unknown", proof=proof)
    differing = count_differing(recorded, here)
    found = replace(found, has_same_bits=not differing, differing=differing)
    if not is_real_or_complex(recorded):
        return replace(found, cause="unknown" if differing else "rounding")
    found = replace(found, gap=Error(*errors(here, recorded, recorded.dtype)) if differing else None)
    true = _output(rerun.true, position, recorded) if _bits(recorded.dtype) < 64 else None
    if true is None:
        return found
    of_recorded = Error(*errors(recorded, true, recorded.dtype))
    return replace(
        found, recorded=of_recorded, here=Error(*errors(here, true, recorded.dtype)) if differing else of_recorded
    )


def _output(outputs: Outputs | None, position: int, like: torch.Tensor) -> torch.Tensor | None:
    fits = outputs and position < len(outputs) and outputs[position].shape == like.shape
    return outputs[position] if outputs and fits else None


def _bits(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits


def _type_name(values: torch.Tensor) -> str:
    return str(values.dtype).removeprefix("torch.")


def _judged(rerun: Rerun, found: Measurement) -> Measurement:
    recorded, here = rerun.recorded[found.output], rerun.here[found.output]
    if found.cause != "rounding" or not is_real_or_complex(recorded):
        return found
    if found.differing and recorded.dtype != here.dtype:
        guilty = HERE if torch.finfo(here.dtype).eps > torch.finfo(recorded.dtype).eps else RECORDED
        proof = Proof.OTHER_TYPE.of(_type_name(here))
        return replace(found, cause="low-precision", guilty=(guilty,), proof=proof)
    own = {side: error for side, error in ((RECORDED, found.recorded), (HERE, found.here)) if error is not None}
    largest = max((error.ulps for error in own.values()), default=found.gap.ulps if found.gap else 0)
    unit = torch.finfo(recorded.dtype).eps / 2
    if largest <= allowed_roundings(unit, 1, 1):
        return found
    noise = _noise(rerun, found.output)
    if largest <= _CLEARLY * noise:
        return found
    if own and (verdict := _narrower_operands(rerun, found, own, noise)):
        return replace(found, **verdict)
    allowed = allowed_roundings(unit, noise, _terms(rerun, recorded))
    guilty_sides = tuple(side for side, error in own.items() if error.ulps > allowed)
    is_apart = found.gap is not None and found.gap.ulps > allowed
    if len(guilty_sides) == 2 and _family(rerun) not in _ALWAYS_ACCURATE:
        guilty_sides = tuple(
            side for side in own if own[side].ulps > _CLEARLY * min(each.ulps for each in own.values())
        )
    if guilty_sides:
        return replace(found, guilty=guilty_sides, **_fault(rerun, found, own, guilty_sides, allowed))
    if is_apart and own and min(error.ulps for error in own.values()) > allowed:
        proof = Proof.BOTH_FAR.of()
        return replace(found, cause="unstable", proof=proof)
    if is_apart and not own:
        proof = Proof.APART.of(float(allowed))
        return replace(found, cause="unknown", proof=proof)
    return found


def _family(rerun: Rerun) -> str:
    return operators.kind_of(rerun.operation.name).family


def _noise(rerun: Rerun, position: int) -> float:
    """How many ulps the output moves when the inputs move by one."""
    recorded = rerun.recorded[position]
    true = _output(rerun.true, position, recorded)
    if true is None:
        return _ASSUMED_NOISE
    shaken = (_output(outputs, position, recorded) for outputs in rerun.shaken())
    moves = [errors(output, true, recorded.dtype)[0] for output in shaken if output is not None]
    return max([1.0, *(move for move in moves if math.isfinite(move))])


def _terms(rerun: Rerun, output: torch.Tensor) -> float:
    """Roughly how many numbers add up to one output element. Exact for a square product and for a full sum."""
    if "pointwise" in rerun.call.operator.tags or rerun.call.operator.is_foreach or _bits(output.dtype) < 32:
        return 1
    largest = max((stored.layout.size for stored in rerun.call.inputs), default=1)
    return largest / math.sqrt(max(1, output.numel()))


def _narrower_operands(rerun: Rerun, found: Measurement, own: dict[str, Error], noise: float) -> dict[str, Any] | None:
    outputs = {RECORDED: rerun.recorded[found.output], HERE: rerun.here[found.output]}
    suspects = [side for side in own if _CLEARLY * noise < own[side].ulps < math.inf]
    if outputs[RECORDED].dtype != torch.float32 or not suspects:
        return None
    for format_name, results in rerun.narrowed():
        narrow = _output(results, found.output, outputs[RECORDED])
        if narrow is None:
            continue
        left = {side: errors(outputs[side], narrow, torch.float32)[2] for side in suspects}
        if guilty := tuple(side for side in suspects if left[side] < own[side].relative / 3):
            spelt = "TF32" if format_name == "tf32" else format_name
            within = max(left[side] for side in guilty)
            proof = Proof.REPRODUCED.of(spelt, within)
            return {"cause": "tf32" if format_name == "tf32" else "low-precision", "guilty": guilty, "proof": proof}
    return None


def _fault(
    rerun: Rerun, found: Measurement, own: dict[str, Error], guilty: tuple[str, ...], allowed: float
) -> dict[str, Any]:
    side = max(guilty, key=lambda each: own[each].ulps)
    error, dtype = own[side], rerun.recorded[found.output].dtype
    output = (rerun.recorded if side == RECORDED else rerun.here)[found.output]
    if math.isinf(error.ulps):
        return {"cause": "range", "proof": Proof.NOT_FINITE.of()}
    assert rerun.true is not None
    if not output.any() and rerun.true[found.output].abs().max() < torch.finfo(dtype).tiny:
        return {"cause": "range", "proof": Proof.FLUSHED.of()}
    device = rerun.call.outputs[found.output].layout.device if side == RECORDED else rerun.device.type
    facts = rerun.recording.facts_at(rerun.index) if side == RECORDED else {}
    name, family = rerun.operation.name, _family(rerun)
    if device != "cpu" and dtype == torch.float32 and has_size_of_tf32(name, family, device, facts, error.relative, 1):
        return {"cause": "tf32", "proof": Proof.SIZE_OF_TF32.of()}
    if device != "cpu" and has_size_of_narrow_sums(family, torch.finfo(dtype).eps / 2, error.relative):
        return {"cause": "low-precision", "proof": Proof.SIZE_OF_NARROW_SUMS.of()}
    longest = max((stored.layout.size for stored in rerun.call.inputs), default=1)
    terms = longest if rerun.call.name.startswith("cum") else longest // max(1, output.numel())
    if rerun.call.name in known.ACCUMULATIONS and error.ulps <= terms:
        return {"cause": "unstable", "proof": Proof.LONG_SUM.of(terms)}
    return {"cause": "wrong-kernel", "proof": Proof.BEYOND_ROUNDING.of(float(allowed))}
