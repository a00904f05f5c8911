"""Pairs the vectors of two lists that are each other's nearest."""

from collections.abc import Iterator

import numpy as np

from samebits.analysis.measure import Reals
from samebits.analysis.trace.trace import Indices

_BLOCK = 1024  # a long list is compared a block at a time, with the same part of the other and its surroundings
_EQUALLY_NEAR = 3e-6  # relative distances below this differ only by rounding, so that order decides among them
_TRIES = 4
_CACHED_ROWS = 16  # of costs, which are worked out twice as fast in pieces that fit the processor's cache


def nearest_pairs(here: Reals, there: Reals, limit: float) -> Iterator[tuple[int, int]]:
    """Both lists are in the order of their runs. `limit` is a relative distance."""
    is_free = np.ones(len(there), bool)
    for start in range(0, len(here), _BLOCK):
        rows = np.arange(start, min(start + _BLOCK, len(here)))
        middle = (start + len(rows) // 2) * len(there) // len(here)
        low = max(0, min(middle - 2 * _BLOCK, len(there) - 4 * _BLOCK))
        columns = low + np.flatnonzero(is_free[low : low + 4 * _BLOCK])
        for row, column in _mutually_nearest(_costs(here, rows, there, columns, limit)):
            is_free[columns[column]] = False
            yield int(rows[row]), int(columns[column])


def _costs(here: Reals, rows: Indices, there: Reals, columns: Indices, limit: float) -> Reals:
    """The relative distance, and a little for standing at another place in the run."""
    block, window = here[rows], there[columns]
    with np.errstate(all="ignore"):
        costs, squares = 2 * block @ window.T, ((block**2).sum(1)[:, None], (window**2).sum(1))
        places = rows[:, None] / len(here), columns / len(there)
        for start in range(0, len(rows), _CACHED_ROWS):
            part = slice(start, start + _CACHED_ROWS)
            own, other = squares[0][part], squares[1]
            relative = np.sqrt(abs(own + other - costs[part]) / np.maximum(own, other))
            near = np.where(relative <= limit, np.maximum(relative, _EQUALLY_NEAR), np.inf)
            costs[part] = near + _EQUALLY_NEAR * abs(places[0][part] - places[1])
    return costs


def _mutually_nearest(costs: Reals) -> Iterator[tuple[int, int]]:
    """Values that repeat are equally near to several, and take some rounds to settle."""
    is_open = costs < np.inf
    for axis in (0, 1):
        is_open &= costs <= costs.min(axis, keepdims=True, initial=np.inf) + _EQUALLY_NEAR
    for _ in range(_TRIES):
        rows, columns = np.flatnonzero(is_open.any(1)), np.flatnonzero(is_open.any(0))
        if not len(rows):
            break
        left = np.where(is_open[rows].take(columns, 1), costs[rows].take(columns, 1), np.inf)
        nearest = left.argmin(1)
        is_mutual = left.argmin(0)[nearest] == np.arange(len(rows))
        rows, columns = rows[is_mutual], columns[nearest[is_mutual]]
        is_open[rows], is_open[:, columns] = False, False
        yield from zip(rows.tolist(), columns.tolist())
