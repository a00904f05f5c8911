"""Sums whose true value is 0, so that what a run computes is nothing but the rounding of their terms.

The mean of centred data is 0 by one formula and 7e-9 by another. That is a relative distance of 1, and no fault.
"""

import math
from collections.abc import Container

from samebits.analysis import measure
from samebits.analysis.explain.differences import Difference
from samebits.analysis.trace.trace import Trace
from samebits.numerics import CLEAR, NOTICEABLE
from samebits.operators import PRODUCTS, SUMS
from samebits.recording.dtypes import FLOAT32_UNIT

_ADDITIONS = ("add", "sub", "rsub")
_KEEP_A_ZERO = ("mul", "div", "neg", "abs", "copy")


def vanishing_side(a: Trace, b: Trace, difference: Difference) -> tuple[Trace, int] | None:
    """The run and its sum, if even the larger of the two values is only the rounding that a sum has left."""
    if difference.span is None or not difference.has_size:
        return None
    sides = (a, difference.value_a, difference.span.operations_a), (b, difference.value_b, difference.span.operations_b)
    run, value, operations = max(sides, key=lambda side: _magnitude(side[0], side[1]))
    # A value in several pieces is known here only by its first.
    is_all = difference.magnitude <= NOTICEABLE * _magnitude(run, value)
    index = _vanishing_sum(run, value, operations) if is_all else None
    return None if index is None else (run, index)


def _vanishing_sum(run: Trace, value: int, operations: Container[int]) -> int | None:
    """The one among these operations that cancels to its last bits, if the value is only a multiple of its output."""
    while value >= 0 and (index := run.recording.producers[value]) in operations:
        kind, reads = run.kind_at(index), run.recording.reads_at(index)
        if kind.family not in _KEEP_A_ZERO and not kind.is_result:
            unit = min(run.unit_of(value), FLOAT32_UNIT)  # 16-bit terms leave too much room for a real fault
            return index if CLEAR * unit * _cancellation(run, index, value) >= 1 else None
        value = reads[0] if reads else -1
    return None


def _magnitude(run: Trace, value: int) -> float:
    """The root mean square, or 0 if it is not known."""
    found = measure.summary(run, value)
    size = math.hypot(*found.sketch) / math.sqrt(max(1, run.size_of(value)))
    return size if math.isfinite(size) else 0.0


def _cancellation(run: Trace, index: int, value: int) -> float:
    """The size of the terms over that of their sum. It is 0 for a sum that is exactly 0, which no rounding has left."""
    family, reads, size = run.kind_at(index).family, run.recording[index].reads, _magnitude(run, value)
    if family in PRODUCTS:
        return grade.cancellation if size and (grade := run.recording[index].grade) else 0.0
    # The figures of a whole tensor say nothing about a slice of it.
    whole = [read for read in reads if read.value >= 0 and run.sizes[read.layout] >= run.size_of(read.value)]
    if not size or not whole or (family not in SUMS and family not in _ADDITIONS):
        return 0.0
    terms = min(_magnitude(run, read.value) for read in whole)
    count = run.size_of(whole[0].value) / run.size_of(value) if family in SUMS and family != "mean" else 1
    return terms * math.sqrt(count) / size
