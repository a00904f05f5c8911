"""Finds which row of one run is which row of the other, by the sums of rows in many layers."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samebits.analysis.measure import Reals, RowMap
from samebits.analysis.trace.trace import Indices, starts_of
from samebits.numerics import CLEAR

Shape = tuple[tuple[int, ...], tuple[int, ...]]  # the number of rows in each call, on each side

_NEAREST_BY_SORT = 16  # on either side of a row's place
_NOMINATING_VOTERS = 3


class Tokens(NamedTuple):
    """A map of rows, and how many of each call's rows make one sequence."""

    shape: Shape
    rows: RowMap
    lengths: Shape
    are_time_first: tuple[bool, bool]

    def places(self, side: int, rows: Indices) -> tuple[Indices, Indices, Indices]:
        """The call, the sample within it and the position of each of these rows."""
        call, place = call_and_place(rows, self.shape[side])
        lengths = np.maximum(1, np.array(self.lengths[side])[call])
        if self.are_time_first[side]:
            return call, *np.divmod(place, np.array(self.shape[side])[call] // lengths)[::-1]
        return call, *np.divmod(place, lengths)


class _Order(NamedTuple):
    """One side's rows, sample by sample."""

    rows: Indices
    is_time_first: bool = False


def elect(
    shape: Shape, second_axes: Shape, sums: list[tuple[Reals, Reals]], agreement: float, are_tokens: bool
) -> Tokens | None:
    """`sums` has each voter's row sums on both sides. `are_tokens` if one of them is an embedding."""
    ballots = []
    for orders in itertools.product(*map(_orders, shape, second_axes)):
        ordered = [(here[orders[0].rows], there[orders[1].rows]) for here, there in sums]
        if found := _vote(ordered, agreement, are_tokens):
            ballots.append((orders, found))
    if not ballots:
        return None
    orders, found = max(ballots, key=lambda each: _fit(each[1]))
    # Calls that add up to the other side's rows cover them all. The rows left out would be those that differ.
    is_partial = len(found.rows_a) < sum(shape[0]) == sum(shape[1]) and len(shape[0]) != len(shape[1])
    return None if is_partial and not are_tokens else _as_tokens(shape, second_axes, orders, found)


def _orders(calls: Sequence[int], second_axes: Sequence[int]) -> list[_Order]:
    """The rows as they lie; and also if each call continues the same sequences, whichever axis holds the samples."""
    found = [_Order(np.arange(sum(calls)))]
    if 0 in calls or 0 in second_axes or any(count % length for count, length in zip(calls, second_axes)):
        return found
    parts = [part.reshape(-1, n) for part, n in zip(np.split(found[0].rows, starts_of(calls)[1:-1]), second_axes)]
    for is_time_first, by_sample in enumerate((parts, [part.T for part in parts])):
        if len({len(part) for part in by_sample}) == 1:
            rows = np.concatenate(by_sample, axis=1).ravel()
            found += [] if np.array_equal(rows, found[0].rows) else [_Order(rows, bool(is_time_first))]
    return found


def _fit(found: RowMap) -> tuple[int, bool]:
    """How many rows have a partner, and whether most of those follow the one before on both sides."""
    are_next = (np.diff(found.rows_a) == 1) & (np.diff(found.rows_b) == 1)
    return len(found.rows_a), bool(2 * np.count_nonzero(are_next) >= len(are_next))


def _as_tokens(shape: Shape, second_axes: Shape, orders: Sequence[_Order], found: RowMap) -> Tokens:
    here, there = (
        tuple(map(operator.floordiv, calls, axes)) if order.is_time_first else axes
        for calls, axes, order in zip(shape, second_axes, orders)
    )
    rows = RowMap(orders[0].rows[found.rows_a], orders[1].rows[found.rows_b])
    return Tokens(shape, rows, (here, there), (orders[0].is_time_first, orders[1].is_time_first))


def _vote(sums: list[tuple[Reals, Reals]], agreement: float, are_tokens: bool) -> RowMap | None:
    """Each row of the side with fewer goes with the row that it agrees with in most layers."""
    is_swapped = len(sums[0][0]) > len(sums[0][1])
    sums = [(pair[1], pair[0]) if is_swapped else pair for pair in sums]
    few_count, many_count = len(sums[0][0]), len(sums[0][1])
    agreement = min(agreement, 1 / CLEAR)

    def votes(few_rows: Indices, many_rows: Indices) -> Reals:
        """A layer's vote is 1 for agreement, and a little for each digit that the rows share."""
        inside = (few_rows >= 0) & (few_rows < few_count) & (many_rows >= 0) & (many_rows < many_count)
        few_rows, many_rows = few_rows * inside, many_rows * inside
        total = np.zeros(len(few_rows))
        for few, many in sums:
            with np.errstate(all="ignore"):
                gaps = np.linalg.norm(few[few_rows] - many[many_rows], axis=1) / np.linalg.norm(few[few_rows], axis=1)
                closeness = np.clip(np.log(gaps) / math.log(agreement), 0, 1)
            total += np.nan_to_num(np.where(closeness == 1, 1.0, closeness / len(sums)))
        return total * inside

    everything = np.arange(few_count)
    if few_count == many_count and np.mean(votes(everything, everything) >= 1) > 0.5:
        return RowMap(everything, everything)
    few_rows, many_rows = _nominated(sums[:_NOMINATING_VOTERS] + sums[len(sums) // 2 :][:1], agreement)
    own = votes(few_rows, many_rows)
    beside = np.maximum(votes(few_rows - 1, many_rows - 1), 0), np.maximum(votes(few_rows + 1, many_rows + 1), 0)
    # A token id comes up again by chance, so it needs a neighbour to agree too.
    is_sound = (own >= 1) & ((beside[0] >= 1) | (beside[1] >= 1) | (not are_tokens) | (few_count in (1, many_count)))
    score = own + (np.minimum(beside[0], 1) + np.minimum(beside[1], 1)) / (CLEAR * len(sums))
    order = np.lexsort((many_rows, -np.round(score, 6), few_rows))
    order = order[is_sound[order]]
    best = order[np.unique(few_rows[order], return_index=True)[1]]
    if not len(best) or (not are_tokens and 2 * len(best) < np.isfinite(sums[0][0][:, 0]).sum()):
        return None
    return RowMap(many_rows[best], few_rows[best]) if is_swapped else RowMap(few_rows[best], many_rows[best])


def _nominated(sums: list[tuple[Reals, Reals]], agreement: float) -> tuple[Indices, Indices]:
    """Pairs of rows whose first sums are close in some layer, and the pairs next to those."""
    found = [np.zeros((2, 0), np.int64)]
    for few, many in sums:
        order = np.argsort(many[:, 0], kind="stable")
        places = np.searchsorted(many[order, 0], few[:, 0])[:, None] + np.arange(-_NEAREST_BY_SORT, _NEAREST_BY_SORT)
        near = order[places.clip(0, len(order) - 1)]
        gaps = np.linalg.norm(many[near] - few[:, None], axis=2)
        rows, columns = np.nonzero(gaps <= agreement * np.linalg.norm(few, axis=1)[:, None])
        found += [np.stack([rows, near[rows, columns]]) + shift for shift in (-1, 0, 1)]
    few_rows, many_rows = np.unique(np.concatenate(found, axis=1), axis=1)
    return few_rows, many_rows


def call_and_place(rows: Indices, counts: Sequence[int]) -> tuple[Indices, Indices]:
    """For rows of tensors laid end to end: which tensor each is in, and which row of that."""
    starts = starts_of(counts)
    call = np.searchsorted(starts, rows, "right") - 1
    return call, rows - starts[call]
