"""The program magnifies rounding. No single operation shows that, so this rule reads the path to a result."""

import math
from collections.abc import Callable, Sequence

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.explain.differences import Difference, Moved
from samebits.analysis.explain.vanishing import vanishing_side
from samebits.numerics import DECISIVE
from samebits.recording.dtypes import FLOAT32_UNIT

_FEW_PASSES, _MANY_PASSES = 3, 50
_ONE_PASS_DID_IT = 0.6  # of the digits that were lost
_LINES_OF_A_SUM = 4
_SMOOTH_METRIC = 100  # times what left PyTorch


class Iterated(Reason, tag="unstable"):
    origin: Clue
    reached: float
    passes: int
    is_a_sum: bool


class Magnified(Reason, tag="unstable"):
    origin: Clue | None  # None if the rounding is this operation's own
    cancels: bool


class TrueZero(Reason, tag="unstable"):
    side: Side  # whose sum leaves its rounding
    index: int


class SensitiveMetric(Reason, tag="unstable"):
    name: str | None


def amplifier_on(
    path: Sequence[Difference], clue_of: Callable[[Difference], Clue], line_of: Callable[[Difference], object]
) -> tuple[Difference, Diagnosis]:
    """`path` leads from a result back to the rounding that most of its difference began as."""
    path = path[::-1]
    floor = path[0].unit or FLOAT32_UNIT
    levels = [max(min(difference.relative, 1.0), floor) for difference in path]
    by_line: dict[object, list[tuple[float, int]]] = {}
    for position, (difference, before, after) in enumerate(zip(path, [floor, *levels], levels)):
        by_line.setdefault(line_of(difference), []).append((math.log(after / before), position))
    gains = max(by_line.values(), key=lambda gains: sum(gain for gain, _ in gains))
    largest, position = max(gains)
    amplifier, origin, passes = clue_of(path[position]), clue_of(path[0]), len(gains)
    if passes > _MANY_PASSES or (passes > _FEW_PASSES and largest < _ONE_PASS_DID_IT * math.log(levels[-1] / floor)):
        is_a_sum = len(by_line) <= _LINES_OF_A_SUM and amplifier.family in ("add", "sub")
        return path[position], Diagnosis(Iterated(origin, levels[-1], passes, is_a_sum))
    if amplifier.is_stretch and (zero := vanishing_side(amplifier.a.run, amplifier.b.run, amplifier.difference)):
        at = amplifier.a if zero[0] is amplifier.a.run else amplifier.b, zero[1]
        return path[position], Diagnosis(TrueZero(*at), pointer=Pointer(at))
    cancellation = max((side.grade.cancellation for side in amplifier.sides if side.grade is not None), default=1.0)
    cancels = amplifier.family in ("add", "sub", "rsub") or cancellation > math.exp(largest) / DECISIVE > 1
    return path[position], Diagnosis(Magnified(origin if position else None, cancels))


def outside_pytorch(clue: Clue, metric: Moved) -> Diagnosis | None:
    """The metric moved far more than anything that left PyTorch."""
    x, y = metric.values or (0.0, 0.0)
    return (
        None if math.isclose(x, y, rel_tol=_SMOOTH_METRIC * clue.relative) else Diagnosis(SensitiveMetric(metric.name))
    )
