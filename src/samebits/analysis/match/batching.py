"""The same samples or tokens in other pieces: which row of one run is which row of the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samebits.analysis import measure
from samebits.analysis.match.voting import Shape, Tokens, call_and_place, elect
from samebits.analysis.measure import Measure, RowMap, Way
from samebits.analysis.trace.trace import Indices, Trace, starts_of
from samebits.numerics import CLEAR, GROSS, NOTICEABLE, tolerance_for
from samebits.operators import COUNTERS, LOOKUPS, PRODUCTS
from samebits.recording.rows import SUMS, row_count

Values = Sequence[int]

_MOST_VOTERS = 24
_COMMONEST_SHAPES = 3
_LONGEST_POSITION_FORMULA = 24  # operations


class RowPlace(NamedTuple):
    """Each counts from 0, and is None where there is only one."""

    call: int | None
    sample: int | None
    position: int | None


class Batching:
    """Calls of one run that together cover the samples of some calls of the other.

    One map of rows serves all values with the same numbers of rows. It is voted on by many layers together, since at
    any one of them a real token may equal a padding token, and after a fault nothing agrees.
    """

    def __init__(self, a: Trace, b: Trace, is_cached: bool = False) -> None:
        self.a, self.b = a, b
        self.is_cached = is_cached  # the rows that one side lacks are in its cache
        self._voters: dict[Shape, list[tuple[Values, Values]]] = {}
        self._maps: dict[Shape, Tokens | None] = {}
        self._tokens: Tokens | None = None

    def add_voter(self, values_a: Values, values_b: Values) -> None:
        widths = {
            t.size_of(v) // max(1, row_count(t.recording.layout_of(v))) for t, v in self._each(values_a, values_b)
        }
        if (
            len(widths) == 1
            and min(widths) >= SUMS
            and not self.a.is_discrete(values_a[0])
            and not self._is_positional(values_a[0], values_b[0])
        ):
            self._voters.setdefault(self.shape_of(values_a, values_b), []).append((values_a, values_b))

    def shape_of(self, values_a: Values, values_b: Values) -> Shape:
        return self.counts_of(self.a, values_a), self.counts_of(self.b, values_b)

    @staticmethod
    def counts_of(trace: Trace, values: Values) -> tuple[int, ...]:
        return tuple(row_count(trace.recording.layout_of(value)) for value in values)

    def _each(self, values_a: Values, values_b: Values) -> list[tuple[Trace, int]]:
        return [*((self.a, value) for value in values_a), *((self.b, value) for value in values_b)]

    @property
    def tokens(self) -> Tokens | None:
        """The map that most layers have."""
        if self._tokens is None:
            for shape in sorted(self._voters, key=lambda shape: -len(self._voters[shape]))[:_COMMONEST_SHAPES]:
                if (found := self._voted(shape)) is not None:
                    self._tokens = found
                    break
        return self._tokens

    def _second_axes(self, shape: Shape) -> Shape:
        lengths = list(shape)
        for side, trace in enumerate((self.a, self.b)):
            for voter in self._voters[shape]:
                shapes = [trace.recording.layout_of(value).shape for value in voter[side]]
                if len(shapes[0]) != 2:
                    lengths[side] = tuple(each[1] if len(each) == 3 else 1 for each in shapes)
                    break
        return lengths[0], lengths[1]

    def maps(self) -> dict[Shape, RowMap]:
        found = {shape: self._rows_for(shape) for shape in self._voters}
        if (samples := self._per_sample()) is not None and found.get(samples[0]) is None:
            found[samples[0]] = samples[1]
        return {shape: rows for shape, rows in found.items() if rows is not None}

    def measure(self, values_a: Values, values_b: Values) -> Measure | None:
        """By the best evidence that there is. None if they cannot be compared."""
        a, b = self.a, self.b
        sizes = tuple(map(a.size_of, values_a)), tuple(map(b.size_of, values_b))
        is_repeated = len({a.hashes[v] for v in values_a}) == len({b.hashes[v] for v in values_b}) == 1
        if is_repeated and sizes[0][0] == sizes[1][0]:
            return measure.in_the_best_order(a, values_a[0], b, values_b[0])
        shape = self.shape_of(values_a, values_b)
        whole = measure.joined(a, values_a, b, values_b)
        if whole is not None and whole.distance is None:
            return whole
        are_uneven = len(values_a) > 1 and self.tokens is not None and self.tokens.shape[0] != self.tokens.shape[1]
        if are_uneven and sizes[0] == sizes[1] and not self._knows(sizes) and not self._knows(shape):
            return None  # each sums up its own batch
        is_narrow = a.is_discrete(values_a[0]) or self._knows(sizes)
        for counts, by_element in ((sizes, True), (shape, False)) if is_narrow else ((shape, False),):
            rows = self._map_for(counts, values_a[0], values_b[0])
            if rows is not None and (found := measure.by_rows(a, values_a, b, values_b, rows, by_element)) is not None:
                if not by_element and (swapped := self._with_axes_swapped(values_a, values_b, rows, found)):
                    return swapped
                return whole if whole is not None and _says_more(whole, found, rows, sum(counts[0])) else found
            if rows is not None and not np.array_equal(*rows) and whole is not None and whole.way is Way.JOINED:
                return measure.in_any_order(a, values_a, b, values_b)  # laid end to end, other samples would meet
        return whole

    def _with_axes_swapped(self, values_a: Values, values_b: Values, rows: RowMap, found: Measure) -> Measure | None:
        """Inside a model that has its samples first, a recurrent layer or `MultiheadAttention` has its time first."""
        if found.distance is None or not _is_gross(found):
            return None
        swapped = RowMap(_swapped(self.a, values_a, rows.rows_a), _swapped(self.b, values_b, rows.rows_b))
        other = measure.by_rows(self.a, values_a, self.b, values_b, swapped)
        is_nearer = other and (other.distance is None or NOTICEABLE * other.distance.gap < found.distance.gap)
        return other if is_nearer else None

    def describe_row(self, values_a: Values, values_b: Values, rows: RowMap, number: int) -> list[RowPlace]:
        """Where one pair of rows lies on each side."""
        shape, tokens, found = self.shape_of(values_a, values_b), self.tokens, []
        for side, counts in enumerate(shape):
            if rows[side].max() >= sum(counts):  # each element was taken for a row
                counts = tuple(map((self.a, self.b)[side].size_of, (values_a, values_b)[side]))
            row = rows[side][number : number + 1]
            call, sample = (int(each[0]) for each in call_and_place(row, counts))
            length, position = 1, None
            if tokens is not None and counts == tokens.shape[side]:
                length = tokens.lengths[side][call]
                _, sample, position = (int(each[0]) for each in tokens.places(side, row))
                axes = (self.a, self.b)[side].recording.layout_of((values_a, values_b)[side][call]).shape[:-1]
                if len(axes) == 2 and axes[0] == length != axes[1]:  # this value has its time first
                    position, sample = divmod(int(call_and_place(row, counts)[1][0]), axes[1])
            elif tokens is not None and counts == tokens.lengths[side]:
                length, position = counts[call], sample
            has_positions = tokens is not None and max(map(max, tokens.lengths)) > 1
            found.append(
                RowPlace(
                    call if len(counts) > 1 else None,
                    sample if counts[call] > length else None,
                    position if has_positions else None,
                )
            )
        return found

    @property
    def spare_rows(self) -> tuple[int, int]:
        """On each side, the rows that the other has no counterpart of, in sequences of which it has a part."""
        if (tokens := self.tokens) is None:
            return 0, 0
        spare = []
        for side, lengths in enumerate(tokens.lengths):
            call, sample, _ = tokens.places(side, np.unique(tokens.rows[side]))
            spare.append(sum(lengths[each] for each, _ in set(zip(call.tolist(), sample.tolist()))) - len(call))
        return spare[0], spare[1]

    @property
    def has_sequences(self) -> bool:
        """Whether a layer's shape tells samples from positions. Otherwise a call counts as one sequence."""
        voters = self._voters[self.tokens.shape] if self.tokens else []
        sides = (zip((self.a, self.b), voter) for voter in voters)
        return any(len(trace.recording.layout_of(own[0]).shape) == 3 for each in sides for trace, own in each)

    @property
    def sequence_counts(self) -> tuple[int, int]:
        """How many sequences each side has the common tokens in. Packing makes fewer of them, and chunks more."""
        if (tokens := self.tokens) is None:
            return 0, 0
        here, there = (np.unique(tokens.places(side, rows)[:2], axis=1) for side, rows in enumerate(tokens.rows))
        return here.shape[1], there.shape[1]

    @property
    def has_other_neighbours(self) -> bool:
        """Whether a side has padding beside the common tokens, or several sequences in one row."""
        is_one_call = self.tokens is not None and set(map(len, self.tokens.shape)) == {1}
        return any(self.spare_rows) or (is_one_call and len(set(self.sequence_counts)) > 1)

    @property
    def only_shifts_sequences(self) -> bool:
        """Whether each sequence stands unbroken on both sides, as it does after padding or packing."""
        if (tokens := self.tokens) is None:
            return False
        here, there = (np.stack(tokens.places(side, rows)) for side, rows in enumerate(tokens.rows))
        sequences = np.concatenate([here[:2], there[:2]])
        return bool(np.unique(np.vstack([sequences, here[2] - there[2]]), axis=1).shape[1] == max(self.sequence_counts))

    def _knows(self, shape: Shape) -> bool:
        samples = self._per_sample()
        return self.tokens is not None and shape in (self.tokens.shape, self.tokens.lengths, samples and samples[0])

    def _map_for(self, shape: Shape, value_a: int, value_b: int) -> RowMap | None:
        tokens = self.tokens
        if tokens is not None and shape == tokens.shape:
            return tokens.rows
        if (
            tokens is not None
            and self._is_positional(value_a, value_b)
            and (rows := _by_position(tokens, shape)) is not None
        ):
            return rows
        samples = self._per_sample()
        return self._rows_for(shape) or (samples[1] if samples and samples[0] == shape else None)

    def _rows_for(self, shape: Shape) -> RowMap | None:
        """Few layers vote on another map than the tokens'. If it left rows out, those would be the ones that differ."""
        found = self._voted(shape) if shape in self._voters else None
        if found is None or self.tokens is None or found is self.tokens:
            return found and found.rows
        covered, usual = (len(each.rows.rows_a) / min(map(sum, each.shape)) for each in (found, self.tokens))
        return found.rows if covered >= usual else None

    def _per_sample(self) -> tuple[Shape, RowMap] | None:
        if (tokens := self.tokens) is None:
            return None
        counts, samples = [], []
        for side, (calls, lengths) in enumerate(zip(tokens.shape, tokens.lengths)):
            counts.append(tuple(count // max(1, length) for count, length in zip(calls, lengths)))
            call, sample, _ = tokens.places(side, tokens.rows[side])
            samples.append(starts_of(counts[-1])[call] + sample)
        pairs = np.unique(np.stack(samples), axis=1)
        # A packed sequence, or one that a cache feeds token by token, is no single sample of the other run.
        is_one_to_one = len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]
        return ((counts[0], counts[1]), RowMap(*pairs)) if is_one_to_one else None

    def _is_positional(self, value_a: int, value_b: int) -> bool:
        return is_positional(self.a, value_a) or is_positional(self.b, value_b)

    def _voted(self, shape: Shape) -> Tokens | None:
        if shape not in self._maps:
            voters = self._voters[shape]
            half = _MOST_VOTERS // 2
            chosen = voters[:half] + voters[half :: math.ceil(len(voters) / half)]
            sums = [(measure.row_sums(self.a, here), measure.row_sums(self.b, there)) for here, there in chosen]
            sums = [pair for pair in sums if all(np.isfinite(side).any() for side in pair)]
            units = (max(self.a.unit_of(here[0]), self.b.unit_of(there[0])) for here, there in chosen)
            are_tokens = any(self.a.kind_of_value(here[0]).family in LOOKUPS for here, _ in chosen)
            has_layer = any(self.a.kind_of_value(here[0]).is_weighted for here, _ in voters)
            agreement = CLEAR * tolerance_for(max(units))
            is_held = bool(sums) and has_layer
            self._maps[shape] = elect(shape, self._second_axes(shape), sums, agreement, are_tokens) if is_held else None
        return self._maps[shape]


def _swapped(trace: Trace, values: Values, rows: Indices) -> Indices:
    """Where these rows lie if the values have their two leading axes the other way round."""
    counts, shapes = Batching.counts_of(trace, values), (trace.recording.layout_of(value).shape for value in values)
    call, place = call_and_place(rows, counts)
    first, second = np.array([shape[:2] if len(shape) == 3 else (1, 1) for shape in shapes])[call].T
    swapped: Indices = starts_of(counts)[call] + place % first * second + place // first
    return swapped


def _says_more(whole: Measure, by_rows: Measure, rows: RowMap, count: int) -> bool:
    """Whether the measure of all the pieces laid end to end is to be preferred to that of the rows."""
    assert by_rows.rows is not None
    if whole.distance is not None and whole.distance.state:
        return True
    if whole.way is Way.IN_ANY_ORDER:
        return _is_gross(by_rows)  # the features of each row stand in another order
    return np.array_equal(*rows) and (len(by_rows.rows.rows_a) < count or by_rows.distance is None)


def _is_gross(found: Measure) -> bool:
    return found.distance is not None and found.distance.gap > GROSS * found.distance.magnitude


def is_positional(trace: Trace, value: int) -> bool:
    """Computed from a counter and constants, and not from the tokens."""
    values, has_counter = [value], False
    for each in values:
        index = trace.recording.producers[each]
        if trace.kind_at(index).family in COUNTERS:
            has_counter = True
        elif trace.is_discrete(each) and trace.kind_at(index).is_source and trace.size_of(each) > 1:
            return False
        elif trace.kind_at(index).family in PRODUCTS and trace.matrices_at(index):
            return False  # a layer, on samples that a counter picked
        elif each not in trace.parameters:
            values += [v for v in trace.recording.reads_at(index) if v >= 0 and v not in values]
        if len(values) > _LONGEST_POSITION_FORMULA:
            return False
    return has_counter


def _by_position(tokens: Tokens, shape: Shape) -> RowMap | None:
    """For values with a row for each position, which a batch's sequences share."""
    sides = []
    for side, (rows, calls, lengths, counts) in enumerate(zip(tokens.rows, tokens.shape, tokens.lengths, shape)):
        if counts not in (lengths, calls) or 0 in counts:
            return None
        call, _, position = tokens.places(side, rows)
        sides.append(rows if counts == calls else starts_of(counts)[call] + position)
    return RowMap(*sides)
