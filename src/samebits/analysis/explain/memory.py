"""The difference of a buffer that is written a part at a time."""

import math

from samebits.analysis.explain.differences import Difference, Differences
from samebits.analysis.measure import State
from samebits.analysis.trace.trace import Trace


class _Cover:
    """The parts that have been written since the buffer was last whole."""

    def __init__(self, size: int) -> None:
        self.size = self.left = size
        self.offsets: set[int] = set()
        self.node = -1


class Buffers:
    def __init__(self, trace: Trace, differences: Differences) -> None:
        self._trace = trace
        self._differences = differences
        self._covers: dict[int, _Cover] = {}  # by the latest write

    def after_write(self, value: int, part: int, before: int) -> int:
        """From the nodes of the part and of what the buffer held, which counts until new parts cover it."""
        trace = self._trace
        rest, offset = trace.recording.value_rests[value], trace.recording.value_offsets[value]
        cover = self._covers.pop(rest, None)
        if cover is None and trace.recording.value_rests[rest] < 0:
            cover = _Cover(trace.size_of(rest))
        if cover is not None and offset not in cover.offsets:
            cover.offsets.add(offset)
            cover.left -= trace.size_of(value)
            cover.node = self._merged(part, cover.node)
            if cover.left == 0 and len(cover.offsets) > 1:
                self._covers[value] = _Cover(cover.size)
                return cover.node
            if cover.left > 0:
                self._covers[value] = cover
        return self._merged(part, before)

    def _merged(self, part: int, rest: int) -> int:
        if part < 0 or rest < 0:
            return max(part, rest)
        first, second = self._differences[part], self._differences[rest]
        count = max(first.count, second.count)
        gaps = [
            d.gap * math.sqrt(d.count / count) if not d.state and not d.is_discrete else d.relative
            for d in (first, second)
        ]
        gap, magnitude = math.hypot(*gaps), max(first.magnitude, second.magnitude)
        shares = tuple((each / gap) ** 2 if gap else 0.5 for each in gaps)
        state = max(first.state, second.state, key=lambda state: state is not State.MEASURED)
        merged = Difference(first.value_a, first.value_b, gap, magnitude, state, count, first.is_discrete)
        merged.relative = (
            min(gap / magnitude, 1.0)
            if magnitude and not state and not first.is_discrete
            else max(first.relative, second.relative)
        )
        merged.inherited, merged.inputs, merged.shares = gap, (part, rest), shares
        merged.fault = shares[0] * first.fault + shares[1] * second.fault
        merged.of_formulas = shares[0] * first.of_formulas + shares[1] * second.of_formulas
        merged.unit = max(first.unit, second.unit)
        return self._differences.add(merged)
