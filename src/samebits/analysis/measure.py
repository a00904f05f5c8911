"""How far apart two runs' tensors are, from their fingerprints."""

import cmath
import enum
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.analysis.trace.trace import Flags, Indices, Trace, column, starts_of
from samebits.numerics import CLEAR, GROSS
from samebits.operators import PADS
from samebits.recording import fingerprint, rows
from samebits.recording.fingerprint import BUCKETS, FREQUENCIES, HUGE, LANES, MOST_KEPT_WHOLE, SKETCH_AT, Summary

_SKETCH = struct.Struct(f"<56x{BUCKETS}d")
_RANGE_COUNTS = slice(8, 32)  # NaN, infinite and huge values
_FLOAT64_NOISE = 1e-13
_LEAST_SQUARED = 1e-140  # the square of a smaller number may underflow
_SHARED_ROUNDINGS = 4  # of a constant, say, which move all elements the same way and so add up in a moment
_SCATTER_OF_FEW_SUMS = 3  # how far off an estimate from four or eight sums may be
_LARGEST_AGREES = 0.02  # to about a 16-bit type's precision

Reals = NDArray[np.float64]


class State(enum.IntEnum):
    MEASURED = 0
    BROKEN = 1  # NaN, infinite or huge values stand in other places
    RESHAPED = 2  # the sizes differ
    UNMEASURED = 3  # the fingerprints do not tell


class Distance(NamedTuple):
    gap: float  # root mean square of the difference, over the values that are finite on both sides
    magnitude: float  # root mean square of the larger side
    state: State = State.MEASURED


class Way(enum.IntEnum):
    """How the elements of two values correspond."""

    IN_ORDER = 0
    JOINED = 1  # several tensors, laid end to end
    BY_ROWS = 2  # some rows of one are rows of the other
    IN_ANY_ORDER = 3


class RowMap(NamedTuple):
    """Rows of each side's tensors, laid end to end, that hold the same sample or token."""

    rows_a: Indices
    rows_b: Indices


class Measure(NamedTuple):
    distance: Distance | None  # None if no difference shows
    way: Way = Way.IN_ORDER
    slack: float = 1.0  # the factor by which the estimate may be off
    rows: RowMap | None = None  # those that were compared
    row_gaps: Reals | None = None  # and the relative distance of each


UNMEASURED = Distance(0.0, 1.0, State.UNMEASURED)
UNREADABLE = Summary(0, 0, 0, 0, 0, 0, math.nan, (), ())
RESHAPED = Distance(1.0, 1.0, State.RESHAPED)


def distance(a: Trace, value_a: int, b: Trace, value_b: int) -> Distance | None:
    """None if the values are the same, or if either could not be read."""
    count = a.size_of(value_a)
    here, there = a.recording.write_of(value_a).fingerprint, b.recording.write_of(value_b).fingerprint
    if (count and not here) or (b.size_of(value_b) and not there):
        return None
    if count != b.size_of(value_b):
        return RESHAPED
    if not count:
        return None
    if a.recording.header.private or b.recording.header.private:
        summary_a, summary_b = summary(a, value_a), summary(b, value_b)
        if summary_a.hash == summary_b.hash:
            return None
        return Distance(1.0, 1.0, State.BROKEN) if summary_a[1:4] != summary_b[1:4] else UNMEASURED
    if count <= MOST_KEPT_WHOLE:
        return _between_values(_unpacked(a, value_a, here), _unpacked(b, value_b, there))
    sketch_a, sketch_b = _SKETCH.unpack_from(here), _SKETCH.unpack_from(there)
    root = math.sqrt(count)
    gap, magnitude = math.dist(sketch_a, sketch_b) / root, max(math.hypot(*sketch_a), math.hypot(*sketch_b)) / root
    if not math.isfinite(gap + magnitude):
        return UNMEASURED
    if here[_RANGE_COUNTS] != there[_RANGE_COUNTS]:
        return Distance(gap, magnitude, State.BROKEN)
    if not gap and any(here[_RANGE_COUNTS]):
        return UNMEASURED  # what differs is among the values that the sketch leaves out
    return Distance(gap, magnitude)


def distances(
    a: Trace, values_a: Indices, here: list[bytes], b: Trace, values_b: Indices, there: list[bytes]
) -> tuple[Reals, Reals]:
    """The gaps and magnitudes of `distance`, NaN unless measured. `here` and `there` are the values' fingerprints."""
    counts, sizes_a, sizes_b = a.sizes_of(values_a), column(list(map(len, here))), column(list(map(len, there)))
    is_private = a.recording.header.private or b.recording.header.private
    is_usable = (counts == b.sizes_of(values_b)) & (sizes_a > 0) & (sizes_b > 0) & (not is_private)
    lengths = np.full((3, len(counts)), np.nan)  # of the difference, and of each side

    def words(fingerprints: list[bytes], chosen: Flags, dtype: str) -> NDArray[Any]:
        return np.frombuffer(b"".join(itertools.compress(fingerprints, chosen.tolist())), dtype)

    if (whole := is_usable & (counts <= MOST_KEPT_WHOLE) & (sizes_a == 4 * counts) & (sizes_b == sizes_a)).any():
        x, y = (words(each, whole, "<f4").astype(np.float64) for each in (here, there))
        lengths[:, whole] = [np.add.reduceat(each**2, starts_of(counts[whole])[:-1]) ** 0.5 for each in (x - y, x, y)]
    if (sketched := is_usable & (counts > MOST_KEPT_WHOLE)).any():
        x, y = (words(each, sketched, "<f8").reshape(sketched.sum(), -1) for each in (here, there))
        has_other_range = (x.view(np.uint8)[:, _RANGE_COUNTS] != y.view(np.uint8)[:, _RANGE_COUNTS]).any(1)
        x, y = x[:, SKETCH_AT : SKETCH_AT + BUCKETS], y[:, SKETCH_AT : SKETCH_AT + BUCKETS]
        squares = [np.einsum("ij,ij->i", each, each) for each in (x - y, x, y)]
        lengths[:, sketched] = np.where(has_other_range, np.nan, np.sqrt(squares))
    gaps, magnitudes = lengths[0] / np.sqrt(counts), lengths[1:].max(0) / np.sqrt(counts)
    for row in np.flatnonzero(~((lengths[0] > _LEAST_SQUARED) & (lengths.max(0) <= HUGE))).tolist():
        found = distance(a, values_a[row], b, values_b[row])
        gaps[row], magnitudes[row] = (np.nan, np.nan) if found is None or found.state else found[:2]
    return gaps, magnitudes


def could_be_rearranged(a: Trace, value_a: int, b: Trace, value_b: int) -> bool:
    """Whether what does not depend on the order of the elements agrees, to about a 16-bit type's precision."""
    here, there = summary(a, value_a), summary(b, value_b)
    is_as_large = math.isclose(here.largest, there.largest, rel_tol=_LARGEST_AGREES) or not (
        here.sketch and there.sketch
    )
    is_whole = a.recording.value_rests[value_a] < 0 and b.recording.value_rests[value_b] < 0
    return is_whole and a.size_of(value_a) == b.size_of(value_b) and here[1:4] == there[1:4] and is_as_large


def _unpacked(run: Trace, value: int, data: bytes) -> Sequence[float]:
    carrier = run.elements[run.recording.value_layouts[value]].carrier
    return memoryview(data).cast("f" if carrier == "float32" else "d" if carrier == "float64" else "q").tolist()


def whole_values(run: Trace, value: int) -> Sequence[float] | None:
    data = run.recording.write_of(value).fingerprint
    is_whole = fingerprint.is_kept_whole(run.recording.layout_of(value), run.recording.header.private)
    return _unpacked(run, value, data) if is_whole and data else None


def summary(run: Trace, value: int) -> Summary:
    data = run.recording.write_of(value).fingerprint
    if not data:
        return UNREADABLE
    return fingerprint.summary_of(data, run.recording.layout_of(value), run.recording.header.private)


def has_subnormals(run: Trace, value: int) -> bool:
    """What `summary` says, without the 0.2 ms that it takes for a tensor that is kept whole."""
    layout, element = run.recording.layout_of(value), run.elements[run.recording.value_layouts[value]]
    if run.is_discrete(value) or not fingerprint.is_kept_whole(layout, run.recording.header.private):
        return summary(run, value).subnormals > 0
    values = abs(fingerprint.whole_values(run.recording.write_of(value).fingerprint, layout))
    bits = values.view(f"i{values.itemsize}")  # a processor that flushes denormals also compares them as zero
    return bool(((bits > 0) & (bits < fingerprint.magnitude_bits(element.smallest_normal, values.itemsize))).any())


def _between_values(here: Sequence[float], there: Sequence[float]) -> Distance | None:
    if len(here) != len(there):
        return RESHAPED  # complex on one side
    root = math.sqrt(len(here))
    gap, magnitude = math.dist(here, there), max(math.hypot(*here), math.hypot(*there))
    if magnitude <= HUGE and gap == gap:
        return Distance(gap / root, magnitude / root)
    if all((x != x and y != y) or (x == y and math.copysign(1, x) == math.copysign(1, y)) for x, y in zip(here, there)):
        return None
    # Equal masks and NaNs are left out, as they are from a sketch.
    kept = [(x, y) for x, y in zip(here, there) if not (x != x and y != y) and not (x == y and abs(x) > HUGE)]
    usable = [(x, y) for x, y in kept if math.isfinite(x + y) and (abs(x) > HUGE) == (abs(y) > HUGE)]
    xs, ys = [x / root for x, _ in usable], [y / root for _, y in usable]
    state = State.MEASURED if len(usable) == len(kept) else State.BROKEN
    return Distance(min(math.dist(xs, ys), 1e300), min(max(math.hypot(*xs), math.hypot(*ys)), 1e300), state)


def sketch_of(trace: Trace, value: int) -> Reals | None:
    """Numbers that are as far apart as two tensors of this size are."""
    data, layout = trace.recording.write_of(value).fingerprint, trace.recording.layout_of(value)
    if not data or trace.recording.header.private:
        return None
    if not fingerprint.is_kept_whole(layout):
        return np.frombuffer(data, "<f8", BUCKETS, _SKETCH.size - 8 * BUCKETS)
    values = fingerprint.whole_values(data, layout).astype(np.float64)
    return np.where(abs(values) <= HUGE, values, 0.0)


def moments_of(trace: Trace, values: Sequence[int]) -> Reals | None:
    """Of these tensors together: the sum, the sum of magnitudes, the sum of squares, and the largest magnitude."""
    found = np.zeros(4)
    for value in values:
        if (whole := whole_values(trace, value)) is not None:
            usable = [x for x in whole if abs(x) <= HUGE]
            moments = sum(usable), sum(map(abs, usable)), sum(x * x for x in usable)
            largest = max(map(abs, usable), default=0.0)
        elif (part := summary(trace, value)).moments:
            moments, largest = part.moments, 0.0 if part.huge else part.largest  # type: ignore[assignment]
        else:
            return None
        found[:3] += moments
        found[3] = max(found[3], largest)
    return found if np.isfinite(found).all() and found[2] >= 0 else None


def order_free_profile(moments: Reals, count: int) -> Reals:
    """Each entry moves by about the root mean square of a random difference, and by more for a shift or a scale."""
    root = math.sqrt(count)
    return np.array([moments[0] / root, moments[1] / root, math.sqrt(moments[2])])


def in_any_order(a: Trace, values_a: Sequence[int], b: Trace, values_b: Sequence[int]) -> Measure | None:
    """None unless they may be the same elements, rearranged or cut into shards."""
    count, here, there = sum(map(a.size_of, values_a)), moments_of(a, values_a), moments_of(b, values_b)
    if here is None or there is None or not count or count != sum(map(b.size_of, values_b)):
        return None
    root, magnitude = math.sqrt(count), math.sqrt(max(here[2], there[2]) / count)
    apart = math.dist(order_free_profile(here, count), order_free_profile(there, count)) / math.sqrt(3)
    shared_rounding = _SHARED_ROUNDINGS * max(a.unit_of(values_a[0]), b.unit_of(values_b[0])) * magnitude * root
    gap = max(apart / root, apart - shared_rounding, min(apart, shared_rounding / root))
    if apart / root > GROSS / CLEAR * magnitude or not math.isclose(here[3], there[3], rel_tol=_LARGEST_AGREES):
        return None
    found = Distance(min(gap, magnitude), magnitude) if gap > _FLOAT64_NOISE * magnitude else None
    return Measure(found, Way.IN_ANY_ORDER, root)


def in_the_best_order(a: Trace, value_a: int, b: Trace, value_b: int) -> Measure:
    """For values that two implementations need not hold in the same order."""
    found = None if a.hashes[value_a] == b.hashes[value_b] else distance(a, value_a, b, value_b)
    are_padded = a.kind_of_value(value_a).family in PADS and b.kind_of_value(value_b).family in PADS
    if are_padded and a.recording.layout_of(value_a).shape == b.recording.layout_of(value_b).shape:
        return Measure(found)
    return _or_in_any_order(Measure(found), a, [value_a], b, [value_b])


def _or_in_any_order(ordered: Measure, a: Trace, values_a: Sequence[int], b: Trace, values_b: Sequence[int]) -> Measure:
    found = ordered.distance
    if found is None or found.state or found.gap <= GROSS * found.magnitude or a.is_discrete(values_a[0]):
        return ordered
    unordered = in_any_order(a, values_a, b, values_b)
    if unordered is None or (unordered.distance and unordered.distance.gap > found.gap / CLEAR):
        return ordered
    return unordered


def joined(a: Trace, values_a: Sequence[int], b: Trace, values_b: Sequence[int]) -> Measure | None:
    """Between the same elements in other pieces. None if the fingerprints cannot tell."""
    sides = (a, values_a), (b, values_b)
    count, count_b = (sum(map(trace.size_of, values)) for trace, values in sides)
    if count != count_b or a.recording.header.private or b.recording.header.private:
        return None
    wholes = [[whole_values(trace, value) for value in values] for trace, values in sides]
    if all(part is not None for parts in wholes for part in parts):
        xs, ys = ([x for part in parts for x in part or ()] for parts in wholes)
        ordered = Measure(None if xs == ys else _between_values(xs, ys), Way.JOINED)
        largest_a, largest_b = max(map(abs, xs), default=0.0), max(map(abs, ys), default=0.0)
    else:
        (waves_a, counts_a, largest_a), (waves_b, counts_b, largest_b) = (joined_waves(*side) for side in sides)
        root = math.sqrt(max(1, count) * len(FREQUENCIES))
        gap = math.hypot(*(abs(x - y) for x, y in zip(waves_a, waves_b))) / root
        magnitude = max(math.hypot(*map(abs, waves)) for waves in (waves_a, waves_b)) / root
        magnitude = max(magnitude, max(largest_a, largest_b) / math.sqrt(max(1, count)))  # waves miss a constant
        here, there = (moments_of(*side) for side in sides)
        if here is not None and there is not None and count:
            gap, magnitude = max(gap, abs(here[0] - there[0]) / count), math.sqrt(max(here[2], there[2]) / count)
        if not math.isfinite(gap + magnitude):
            return None
        state = State.MEASURED if counts_a == counts_b else State.BROKEN
        found = None if gap <= _FLOAT64_NOISE * magnitude and not state else Distance(gap, magnitude, state)
        ordered = Measure(found, Way.JOINED, _SCATTER_OF_FEW_SUMS)
    best = _or_in_any_order(ordered, a, values_a, b, values_b)
    if best.distance is None or best.way is Way.IN_ANY_ORDER or best.distance.gap <= GROSS * best.distance.magnitude:
        return best
    # A gross difference says nothing if the pieces were cut along another axis than the first.
    is_cut_otherwise = len({trace.recording.layout_of(v).shape[1:] for trace, values in sides for v in values}) > 1
    has_moments = not (a.recording.is_format_1 or b.recording.is_format_1)
    is_same_largest = math.isclose(largest_a, largest_b, rel_tol=1e-5) and not a.is_discrete(values_a[0])
    return None if not has_moments and (is_cut_otherwise or is_same_largest) else best


def row_sums(trace: Trace, values: Sequence[int], by_element: bool = False) -> Reals:
    """Each row's sums, NaN where they are not known. `by_element` takes each element for a row, as of token ids."""
    parts = []
    for value in values:
        layout, write = trace.recording.layout_of(value), trace.recording.write_of(value)
        count = layout.size if by_element else rows.row_count(layout)
        sums, sketch = np.full((count, rows.SUMS), np.nan), sketch_of(trace, value)
        if sketch is None or not count or trace.elements[write.layout].parts > 1:
            pass
        elif fingerprint.is_kept_whole(layout):
            sums = rows.rows_of_array(sketch.reshape(count, -1))
        elif count == 1:
            sums[0] = sketch.reshape(-1, rows.SUMS).sum(0)
        elif not by_element:
            stored = np.frombuffer(write.rows, "<f4").reshape(-1, rows.SUMS)[:count]
            sums[: len(stored)] = stored
        with np.errstate(over="ignore"):
            parts.append(sums.astype(np.float32).astype(np.float64))  # stored and derived sums must round alike
    return np.concatenate(parts)


def row_widths(trace: Trace, values: Sequence[int], by_element: bool = False) -> Indices:
    layouts = list(map(trace.recording.layout_of, values))
    counts = [layout.size if by_element else rows.row_count(layout) for layout in layouts]
    return np.repeat([layout.size // max(1, count) for layout, count in zip(layouts, counts)], counts)


def by_rows(
    a: Trace, values_a: Sequence[int], b: Trace, values_b: Sequence[int], found: RowMap, by_element: bool = False
) -> Measure | None:
    """Between the rows that both sides have. None if none has sums, or if rows are not alike on both sides."""
    widths, widths_b = (
        row_widths(a, values_a, by_element)[found.rows_a],
        row_widths(b, values_b, by_element)[found.rows_b],
    )
    here, there = row_sums(a, values_a, by_element)[found.rows_a], row_sums(b, values_b, by_element)[found.rows_b]
    known = np.isfinite(here).all(1) & np.isfinite(there).all(1)
    if not known.any() or (widths != widths_b).any():
        return None
    here, there, root = here[known], there[known], math.sqrt(max(1, widths[known].sum()))
    gaps, magnitude = np.linalg.norm(here - there, axis=1), float(max(np.linalg.norm(here), np.linalg.norm(there)))
    apart = Distance(float(np.linalg.norm(gaps)) / root, magnitude / root) if gaps.any() else None
    relative = gaps * math.sqrt(len(gaps)) / (magnitude or 1.0)
    compared = RowMap(found.rows_a[known], found.rows_b[known])
    return Measure(apart, Way.BY_ROWS, 1 + (_SCATTER_OF_FEW_SUMS - 1) / len(gaps), compared, relative)


def factor_between(a: Trace, values_a: Sequence[int], b: Trace, values_b: Sequence[int]) -> tuple[float, float] | None:
    """The whole number, or its reciprocal, that b's values are of a's, and the relative distance that is then left."""
    is_repeated = len({a.hashes[v] for v in values_a}) == len({b.hashes[v] for v in values_b}) == 1
    is_as_many = sum(map(a.size_of, values_a)) == sum(map(b.size_of, values_b))
    if len(values_a) == len(values_b) == 1 or (is_repeated and not is_as_many):
        here, there = sketch_of(a, values_a[0]), sketch_of(b, values_b[0])
    else:
        here, there = (np.array(joined_waves(*side)[0]).view(np.float64) for side in ((a, values_a), (b, values_b)))
    if here is None or there is None or here.shape != there.shape or not np.dot(here, there) > 0:
        return None
    ratio = float(np.linalg.norm(there) / np.linalg.norm(here))
    if not 0 < ratio < math.inf:
        return None
    whole = max(ratio, 1 / ratio)
    power = 2.0 ** round(math.log2(whole))
    whole = power if math.isclose(whole, power, rel_tol=_LARGEST_AGREES) else round(whole)
    factor = whole if ratio > 1 else 1 / whole
    left = float(np.linalg.norm(there / factor - here) / np.linalg.norm(here))
    return (factor, left) if whole > 1 and left < _LARGEST_AGREES else None


def joined_waves(run: Trace, values: Sequence[int]) -> tuple[list[complex], tuple[int, int], float]:
    waves = [0j] * len(FREQUENCIES)
    start = nans = infinities = 0
    largest = 0.0
    for value in values:
        part = summary(run, value)
        for k, (wave, frequency) in enumerate(zip(part.waves, FREQUENCIES)):
            waves[k] += wave * cmath.exp(2j * math.pi * (start * frequency % LANES) / LANES)
        start += run.size_of(value) * run.elements[run.recording.value_layouts[value]].parts
        nans, infinities = nans + part.nans, infinities + part.infinities
        largest = max(largest, part.largest if not part.huge else 0.0)
    return waves, (nans, infinities), largest
