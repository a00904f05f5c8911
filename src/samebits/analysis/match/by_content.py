"""Matches values by what they hold. Two implementations share few lines, but pass through the same values."""

import math
from collections.abc import Callable, Hashable

import numpy as np

from samebits.analysis import measure
from samebits.analysis.arguments import changed_arguments
from samebits.analysis.match.folded import norm_after
from samebits.analysis.match.matching import Match, Matching, MatchSide
from samebits.analysis.match.nearest import nearest_pairs
from samebits.analysis.measure import Measure, Reals, Way
from samebits.analysis.trace.trace import Trace
from samebits.numerics import tolerance_for

CLOSE = 0.2  # the relative distance up to which two tensors may be one tensor with a fault in it
_SMALLEST_CLOSE = 8  # elements; fewer come that close by chance
_SMALLEST_REORDERED = 16
_CLOSE_IN_ANY_ORDER = 0.05


def match_by_content(matching: Matching) -> None:
    a, b = matching.a, matching.b
    _match_nearest(matching, _equal_class, lambda trace, value: np.ones(1), 0.0)
    _match_nearest(matching, _size_class, measure.sketch_of, CLOSE)
    _match_nearest(matching, _reordered_class, _profile, _CLOSE_IN_ANY_ORDER)
    for match in [match for match in matching.matches.values() if match.batching is None]:
        index, partner = a.recording.producers[match.values_a[0]], b.recording.producers[match.values_b[0]]
        if are_the_same_call(matching, index, partner):
            pair_calls(matching, index, partner)


def agrees(found: Measure, unit: float) -> bool:
    apart = found.distance
    return apart is None or (not apart.state and apart.gap <= tolerance_for(unit) * apart.magnitude)


def are_the_same_call(matching: Matching, index: int, partner: int) -> bool:
    """One operator, on operands that correspond. A weight that has no counterpart may be the very difference."""
    a, b = matching.a, matching.b
    here, there = a.recording.reads_at(index), b.recording.reads_at(partner)
    if max(matching.side_a.partners[index], matching.side_b.partners[partner]) >= 0 or len(here) != len(there):
        return False
    if a.kind_at(index).family != b.kind_at(partner).family or not (here or a.kind_at(index).is_source):
        return False
    if a.kind_at(index).is_arithmetic and changed_arguments(a.recording[index], b.recording[partner]):
        return False  # two steps of two formulas
    operands = [(x, y) for x, y in zip(here, there) if x >= 0 and y >= 0]
    alike = [a.hashes[x] == b.hashes[y] or matching.common_link(x, y) >= 0 for x, y in operands]
    return all(alike) or (
        any(alike)
        and a.kind_at(index).is_weighted
        and (norm_after(a, index) is None) == (norm_after(b, partner) is None)
        and all(
            same or (a.is_stored(x) and b.is_stored(y) and a.size_of(x) == b.size_of(y))
            for same, (x, y) in zip(alike, operands)
        )
    )


def pair_calls(matching: Matching, index: int, partner: int) -> None:
    matching.pair(index, partner)
    a, b = matching.a, matching.b
    for value, other in matching.outputs(index, partner):
        # Two implementations may order equal keys as they like, and each undo its own order.
        is_own_order = a.kind_at(index).family == "sort" and a.is_discrete(value) and a.hashes[value] != b.hashes[other]
        if not is_own_order or value == a.recording.first_values[index]:
            guess_match(matching, value, other)


def guess_match(matching: Matching, value: int, other: int) -> None:
    """Matches two values that are still free, whether they agree or not."""
    a, b = matching.a, matching.b
    if matching.side_a.links[value] < 0 and matching.side_b.links[other] < 0 and a.size_of(value) == b.size_of(other):
        found = measure.in_the_best_order(a, value, b, other)
        matching.add(Match((value,), (other,), found, not agrees(found, max(a.unit_of(value), b.unit_of(other)))))


def _match_nearest(
    matching: Matching,
    class_of: Callable[[Trace, int], Hashable],
    vector_of: Callable[[Trace, int], Reals | None],
    limit: float,
) -> None:
    a, b = matching.a, matching.b
    classes_a, classes_b = (_classes(side, class_of) for side in matching.sides)
    for key in classes_a.keys() & classes_b.keys():
        (values_a, here), (values_b, there) = (
            _vectors(trace, classes[key], vector_of) for trace, classes in ((a, classes_a), (b, classes_b))
        )
        repeats_a, repeats_b = _repeats(a, values_a), _repeats(b, values_b)
        for row, column in nearest_pairs(here, there, limit) if values_a and values_b else ():
            value = _first_of_its_repeats(matching.side_a, repeats_a, values_a[row])
            other = _first_of_its_repeats(matching.side_b, repeats_b, values_b[column])
            found = measure.in_the_best_order(a, value, b, other)
            is_agreed = agrees(found, max(a.unit_of(value), b.unit_of(other)))
            if is_agreed or _may_be_a_fault(a, value, b, other, found):
                matching.add(Match((value,), (other,), found, is_guess=not is_agreed))


def _repeats(trace: Trace, values: list[int]) -> dict[int, list[int]]:
    """For a layer's output that a later layer gives again, all of those, the latest first."""
    equal: dict[Hashable, list[int]] = {}
    for value in (each for each in reversed(values) if trace.kind_of_value(each).is_weighted):
        equal.setdefault(trace.hashes[value], []).append(value)
    return {value: each for each in equal.values() if len(each) > 1 for value in each}


def _first_of_its_repeats(side: MatchSide, repeats: dict[int, list[int]], value: int) -> int:
    """Where one layer is applied in the place of another too, the repeat is the one without a counterpart."""
    waiting = repeats.get(value, [])
    while waiting and side.links[waiting[-1]] >= 0:
        waiting.pop()
    return waiting[-1] if waiting else value


def _may_be_a_fault(a: Trace, value: int, b: Trace, other: int, found: Measure) -> bool:
    """Positions and masks come close by being built from the same counters, and any two softmaxes in their moments."""
    apart = found.distance
    is_close = (
        apart is not None and not apart.state and apart.gap <= CLOSE * apart.magnitude and found.way is Way.IN_ORDER
    )
    are_alike = (a.is_activation(value) and b.is_activation(other)) or (a.is_stored(value) and b.is_stored(other))
    return is_close and are_alike and a.size_of(value) >= _SMALLEST_CLOSE and not a.is_backward(value)


def _classes(side: MatchSide, class_of: Callable[[Trace, int], Hashable]) -> dict[Hashable, list[int]]:
    trace, classes = side.trace, {}  # type: ignore[var-annotated]
    for index in side.unpaired():
        if trace.kind_at(index).is_result or trace.is_recomputed(index):
            continue
        values = trace.recording.values_at(index)
        for value in values[:1] if trace.kind_at(index).has_auxiliary_outputs else values:
            is_free = side.links[value] < 0 and side.through_copies(value) == value
            if is_free and (key := class_of(trace, value)) is not None:
                classes.setdefault(key, []).append(value)
    return classes


def _vectors(
    trace: Trace, values: list[int], vector_of: Callable[[Trace, int], Reals | None]
) -> tuple[list[int], Reals]:
    found = {value: vector for value in values if (vector := vector_of(trace, value)) is not None}
    return list(found), np.array(list(found.values()))


def _equal_class(trace: Trace, value: int) -> Hashable:
    return trace.hashes[value] if trace.size_of(value) > 1 else None


def _size_class(trace: Trace, value: int) -> Hashable:
    parts = trace.elements[trace.recording.value_layouts[value]].parts
    return None if trace.is_discrete(value) or not trace.size_of(value) else (trace.size_of(value), parts)


def _reordered_class(trace: Trace, value: int) -> Hashable:
    return _size_class(trace, value) if trace.size_of(value) >= _SMALLEST_REORDERED else None


def _profile(trace: Trace, value: int) -> Reals | None:
    moments, count = measure.moments_of(trace, [value]), trace.size_of(value)
    if moments is None or not moments[2]:
        return None
    return np.append(measure.order_free_profile(moments, count) / math.sqrt(count), moments[3])
