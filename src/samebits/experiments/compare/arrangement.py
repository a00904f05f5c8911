"""Which element of one side's tensors is which of the other's.

Positions may come before samples, channels first or last, and tokens in several calls. Tensors that agree show the
order exactly, and it is remembered for those that a fault has made unlike.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebits.analysis.trace.trace import Indices
from samebits.recording.fingerprint import HUGE

Tensors = Sequence[NDArray[Any]]
_Shapes = tuple[tuple[int, ...], ...]

_SAMPLE = 4096  # elements
_MOST_PERMUTED_AXES = 5
_BEYOND_CHANCE = 4  # standard deviations
_NEIGHBOURS = 8  # on either side of a row's place among the sorted ones
_ROW_SUMS = 8
_ROW_SLACK = 10  # one row may differ this much more than the whole
_MOST_REMEMBERED = 4  # orders of so many rows
_MOST_LINES = 8  # whose order is remembered
_MOST_WIDTHS = 4
_MOSTLY = 0.5
_LARGEST = 16  # elements


class Order(NamedTuple):
    """Two arrays of places, in each side's tensors laid end to end. They correspond element by element."""

    theirs: Indices
    own: Indices

    def places(self, count: int) -> Indices:
        """For each of its own elements the other side's, or -1."""
        found = np.full(count, -1)
        found[self.own.ravel()] = self.theirs.ravel()
        return found


class _Rows(NamedTuple):
    """A way to see both sides' tensors as rows of the same features."""

    theirs: Indices
    own: Indices
    keys: Sequence[Hashable]  # what tensors with the same order of rows have in common, the most telling first

    def order(self, rows: Indices) -> Order:
        return Order(self.theirs[rows[rows >= 0]], self.own[rows >= 0])

    def rows(self, places: Indices) -> Indices | None:
        """For each of its own rows the other side's, or -1. None if these places tear rows apart."""
        row_of = np.full(self.theirs.size + 1, -1)  # the extra place is for -1
        row_of[self.theirs[:, 0]] = np.arange(len(self.theirs))
        rows = row_of[places[self.own[:, 0]]]
        order = self.order(rows)
        is_whole = order.own.size == np.count_nonzero(places >= 0) and np.array_equal(places[order.own], order.theirs)
        return rows if is_whole else None


class Arranger:
    """To be shown the pairs of tensors in the order of the program."""

    def __init__(self) -> None:
        self._row_orders: dict[Hashable, list[Indices]] = {}  # the latest first
        self._of_lines: dict[Hashable, Order] = {}

    def arrange(
        self, theirs: Tensors, own: Tensors, line: Hashable, hint: Order | None, tolerance: float
    ) -> Indices | None:
        """For each of its own elements the other side's, or -1. `hint` is the order that the recordings suggest."""
        x, y = _end_to_end(theirs), _end_to_end(own)
        shapes = tuple(each.shape for each in theirs), tuple(each.shape for each in own)
        views, earlier = list(_as_rows(*shapes)), self._of_lines.get((line, shapes))

        def orders() -> Iterator[Order]:
            return itertools.chain([earlier] if earlier else [], self._expected(views, hint), _rearranged(*shapes))

        best = _likeliest(x, y, orders())
        if best is not None and best.own.size < min(len(x), len(y)):
            whole = _likeliest(x, y, (order for order in orders() if order.own.size >= min(len(x), len(y))))
            is_a_guess = whole is not None and _distance_in(x, y, best) > tolerance and _distance_in(x, y, whole) < 1
            best = whole if is_a_guess else _completed(best, orders(), len(y))
        if best is None or _distance_in(x, y, best) > tolerance:
            exact = (each for each in _by_content(x, y, views, tolerance) if _distance_in(x, y, each) <= tolerance)
            best = next(exact, best)
        if best is None:
            return None
        places, distance = best.places(len(y)), _distance_in(x, y, best)
        for view in views if distance <= tolerance else ():
            self._remember(view, places)
        if len(self._of_lines) >= _MOST_LINES:
            del self._of_lines[next(iter(self._of_lines))]
        self._of_lines[line, shapes] = best
        return places

    def _remember(self, view: _Rows, places: Indices) -> None:
        if (rows := view.rows(places)) is not None:
            for key in filter(None, view.keys):
                others = (each for each in self._row_orders.get(key, ()) if not np.array_equal(each, rows))
                self._row_orders[key] = [rows, *others][:_MOST_REMEMBERED]

    def _expected(self, views: list[_Rows], hint: Order | None) -> Iterator[Order]:
        """The likeliest first."""
        seen = set()
        for keys in zip(*(view.keys for view in views)):
            for view, key in zip(views, keys):
                for rows in self._row_orders.get(key, ()):
                    yield from [] if (id(view), id(rows)) in seen else [view.order(rows)]
                    seen.add((id(view), id(rows)))
        yield from [hint] if hint else []
        yield from (Order(view.theirs, view.own) for view in views if len(view.theirs) == len(view.own))


def distance_between(theirs: NDArray[Any], own: NDArray[Any]) -> float:
    """Of elements that stand in the same order."""
    return _distance(_end_to_end([theirs]), _end_to_end([own]))


def magnitude_of(tensor: NDArray[Any]) -> float:
    return float(np.linalg.norm(np.nan_to_num(_end_to_end([tensor])))) / math.sqrt(tensor.size)


def _completed(partial: Order, orders: Iterator[Order], count: int) -> Order:
    """Rows that were matched because they agree leave out just those that a fault has changed."""
    for order in (order for order in orders if order.own.size > partial.own.size):
        if np.mean(order.places(count)[partial.own] == partial.theirs) > _MOSTLY:
            return order
    return partial


def _end_to_end(tensors: Tensors) -> NDArray[Any]:
    """Masks are built from any huge number, so all of those are one."""
    flat = np.concatenate([each.ravel() for each in tensors])
    flat = flat.astype(np.complex128 if flat.dtype.kind == "c" else np.float64)
    return np.where(abs(flat) <= HUGE, flat, np.nan)


def _distance(x: NDArray[Any], y: NDArray[Any]) -> float:
    if not np.array_equal(np.isnan(x), np.isnan(y)):
        return 1.0
    x, y = x[~np.isnan(x)], y[~np.isnan(y)]
    return float(np.linalg.norm(x - y) / (max(np.linalg.norm(x), np.linalg.norm(y)) or 1.0))


def _distance_in(x: NDArray[Any], y: NDArray[Any], order: Order) -> float:
    return _distance(x[order.theirs.ravel()], y[order.own.ravel()])


def _likeliest(x: NDArray[Any], y: NDArray[Any], orders: Iterator[Order]) -> Order | None:
    """Even a wrong value is usually like the right one. Where it is not, the earlier order stands."""
    best, to_beat = None, -math.inf
    for order in (order for order in orders if order.own.size):
        count = order.own.size
        sample = np.arange(count) if count <= _SAMPLE else np.random.default_rng(0).integers(count, size=_SAMPLE)
        here, there = (np.nan_to_num(values[places.flat[sample]].real) for values, places in zip((x, y), order))
        here, there = here - here.mean(), there - there.mean()
        correlation = here @ there / (np.linalg.norm(here) * np.linalg.norm(there) or 1.0)
        likeness = math.atanh(min(max(correlation, 0.0), 1 - 1e-12))
        if likeness > to_beat:
            best, to_beat = order, likeness + _BEYOND_CHANCE * math.sqrt(2 / len(sample))
    return best


def _numbered(shapes: _Shapes) -> list[Indices]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [np.arange(end - math.prod(shape), end).reshape(shape) for shape, end in zip(shapes, ends)]


def _as_rows(shapes_a: _Shapes, shapes_b: _Shapes) -> Iterator[_Rows]:
    """Features along an axis of equal length, or along the last few, as with heads. The widest rows first."""
    lengths_a, lengths_b = _common_axes(shapes_a), _common_axes(shapes_b)
    axes = [(i, j, n) for i, n in lengths_a.items() for j, m in lengths_b.items() if n == m]
    every_size = math.gcd(*map(math.prod, (*shapes_a, *shapes_b)))
    last = lengths_a.get(-1, 1), lengths_b.get(-1, 1)
    ends = sorted(_ends(shapes_a) | _ends(shapes_b))
    widths = (
        n for n in ends if n > 1 and not every_size % n and _is_nested([end for end in ends if end <= max(n, *last)])
    )
    axes[:0] = [(-1, -1, width) for width in itertools.islice(widths, _MOST_WIDTHS)][::-1]
    for i, j, width in dict.fromkeys(axes):
        theirs, own = (
            [np.moveaxis(each, axis, -1).reshape(-1, width) for each in _numbered(shapes)]
            for shapes, axis in ((shapes_a, i), (shapes_b, j))
        )
        counts = tuple(map(len, theirs)), tuple(map(len, own))
        # Whether samples or positions come first shows in the first axis, unless the two have been joined.
        first_a, first_b = (shapes[0][0] if len(shapes[0]) > 2 else None for shapes in (shapes_a, shapes_b))
        keys = [
            (counts, i, j, first_a, first_b),
            first_b and (counts, i, j, "b", first_b),
            first_a and (counts, i, j, "a", first_a),
            (counts, i, j),
            counts,
        ]
        yield _Rows(np.concatenate(theirs), np.concatenate(own), keys)


def _ends(shapes: _Shapes) -> set[int]:
    """The numbers of elements that some last axes hold in every call."""
    return set.intersection(*({math.prod(shape[n:]) for n in range(1, len(shape))} for shape in shapes))


def _is_nested(counts: Sequence[int]) -> bool:
    return not any(outer % inner for inner, outer in itertools.pairwise(counts) if inner)


def _common_axes(shapes: _Shapes) -> dict[int, int]:
    """Those that may hold features: the last, and the first after the samples."""
    axes = min(map(len, shapes))
    lengths = {axis: {shape[axis] for shape in shapes} for axis in (-1, 1 if axes > 2 else 0)[: min(axes, 2)]}
    return {axis: min(each) for axis, each in lengths.items() if len(each) == 1 and min(each) > 1}


def _rearranged(shapes_a: _Shapes, shapes_b: _Shapes) -> Iterator[Order]:
    """Each side's calls joined along any axis, and the axes of one side in any order."""
    count = sum(map(math.prod, shapes_a))
    if count != sum(map(math.prod, shapes_b)):
        return
    yield Order(np.arange(count), np.arange(count))
    for theirs, own in itertools.product(_joined(shapes_a), _joined(shapes_b)):
        yield from (Order(each, own) for each in _permuted(theirs, own))
        yield from (Order(theirs, each) for each in _permuted(own, theirs))


def _joined(shapes: _Shapes) -> list[Indices]:
    """A call on one position may have lost that axis, so all are read in the first one's shape."""
    parts, found = _numbered(shapes), []
    for axis in range(len(shapes[0])) if len(parts) > 1 else ():
        before, after = shapes[0][:axis], shapes[0][axis + 1 :]
        if (step := math.prod(before + after)) and not any(part.size % step for part in parts):
            found.append(np.concatenate([part.reshape(*before, -1, *after) for part in parts], axis))
    return found if len(parts) > 1 else parts


def _permuted(places: Indices, other: Indices) -> Iterator[Indices]:
    """Only so that its axes are the other's, joined or split. Anything else is what a wrong `reshape` does."""
    places, shape = places.squeeze(), other.squeeze().shape
    orders = itertools.permutations(range(places.ndim)) if places.ndim <= _MOST_PERMUTED_AXES else ()
    for each in map(places.transpose, orders):
        is_nested = _is_nested(sorted({*np.cumprod(each.shape), *np.cumprod(shape)}))
        if each.shape == shape or (is_nested and sorted(each.shape) != sorted(shape)):
            yield each


def _by_content(x: NDArray[Any], y: NDArray[Any], views: list[_Rows], tolerance: float) -> Iterator[Order]:
    """For tensors that agree in an order that no shape tells: row by row, or else element by element."""
    x, y = np.nan_to_num(x.real), np.nan_to_num(y.real)
    for view in views:
        weights = np.random.default_rng(0).standard_normal((view.own.shape[1], _ROW_SUMS))
        theirs, own = x[view.theirs] @ weights, y[view.own] @ weights
        rows, back = (_equal_rows(*sides, _ROW_SLACK * tolerance) for sides in ((theirs, own), (own, theirs)))
        # Both ways, since a fault may make many rows equal to one that is right.
        if 0 < min(np.count_nonzero(rows >= 0), np.count_nonzero(back >= 0)) == min(len(theirs), len(own)):
            yield view.order(rows)
    if len(x) == len(y) and math.isclose(np.linalg.norm(x), np.linalg.norm(y), rel_tol=tolerance):
        order = Order(np.argsort(x), np.argsort(y))
        # Among many elements sorting absorbs a small fault, except at the ends, where they lie far apart.
        ends = Order(*(np.concatenate([each[:_LARGEST], each[-_LARGEST:]]) for each in order))
        yield from [order] if _distance_in(x, y, ends) <= tolerance else []


def _equal_rows(theirs: NDArray[Any], own: NDArray[Any], tolerance: float) -> Indices:
    """For each of its own rows one of theirs, or -1."""
    if not len(theirs):
        return np.full(len(own), -1)
    order = np.argsort(theirs[:, 0])
    places = np.searchsorted(theirs[order, 0], own[:, 0])[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS)
    near = order[places.clip(0, len(order) - 1)]
    gaps = np.linalg.norm(theirs[near] - own[:, None], axis=2)
    nearest = near[np.arange(len(own)), gaps.argmin(1)]
    return np.where(gaps.min(1) <= tolerance * np.linalg.norm(own, axis=1), nearest, -1)
