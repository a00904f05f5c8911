"""The whole tensors that both sides kept: how their elements correspond, and whether they truly agree."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from samebits.analysis.explain.graph import Graph
from samebits.analysis.trace.trace import Indices, starts_of
from samebits.experiments.compare.arrangement import Arranger, Order, distance_between, magnitude_of
from samebits.experiments.compare.plan import COMPLEX, REAL, Swap, Tap, kept_file
from samebits.experiments.compare.taps import Exchange, Pair, Route, line_in_b
from samebits.numerics import CLEAR, NOTICEABLE, tolerance_for
from samebits.recording.rows import row_count


class Look(NamedTuple):
    """A pair in one run of b, before any swap."""

    distance: float  # relative, of the first of b's values that differs, or else of the furthest
    magnitude: float
    differing: list[tuple[int, int]]  # all such values, each after its counterpart in a
    is_moved: bool  # its elements have other places on each side
    is_reordered: bool  # and another order, within one of b's values
    is_partial: bool  # each side has rows that the other lacks
    is_uneven: bool  # one side has
    lone: tuple[set[int], set[int]]  # each side's values that have no counterpart at all


class Specimens:
    """Looks at a pair only when asked, since a model's tensors take long to read."""

    def __init__(self, graph: Graph, folder: Path, kept: Exchange) -> None:
        self._graph, self._folder, self._routes = graph, folder, kept.routes
        self.pairs = sorted(kept.routes, key=lambda pair: pair.values_b[0])
        self._arranger = Arranger()
        self._places: dict[Pair, str | None] = {}  # None for the order in which they stand
        self._looks: dict[Pair, Look | None] = {}
        self._drift = 0.0  # the largest distance so far that was rounding
        self._harmless = 0.0

    @property
    def own(self) -> dict[str, Tap]:
        """What b is to keep."""
        return {name: tap for pair, route in self._routes.items() for name, tap in route.own(pair).items()}

    def renew(self, start: int) -> None:
        """b ran again, and its values from this one on may have changed."""
        self._looks = {pair: look for pair, look in self._looks.items() if pair.values_b[-1] < start}

    def overlook(self, distance: float) -> None:
        """A difference of this size has proved to be without effect."""
        self._harmless = max(self._harmless, distance)
        self._looks = {pair: look for pair, look in self._looks.items() if look and not look.differing}

    def look(self, pair: Pair) -> Look | None:
        """None if it was not kept, or no order of its elements was found."""
        if pair not in self._looks:
            self._looks[pair] = self._examine(pair) if pair in self._routes else None
        return self._looks[pair]

    def _examine(self, pair: Pair) -> Look | None:
        route = self._routes[pair]
        theirs, own = self._read(route.theirs), self._read(route.own(pair))
        if theirs is None or own is None or len(own) < len(pair.values_b):
            return None
        x, y = (np.concatenate([each.ravel() for each in tensors]) for tensors in (theirs, own))
        tolerance, line = self._tolerance(pair), line_in_b(self._graph, pair)
        places = (
            np.arange(len(y))
            if pair.is_in_order
            else self._arranger.arrange(theirs, own, line, self._hint(pair), tolerance)
        )
        if places is None:
            return None
        self._places[pair] = self._stored(places)
        ends_a, ends_b = (np.cumsum([each.size for each in tensors]) for tensors in (theirs, own))
        pieces, is_taken = np.split(places, ends_b), np.zeros(len(x), bool)
        is_taken[places[places >= 0]] = True
        look = Look(
            distance=0.0,
            magnitude=0.0,
            differing=[],
            is_moved=self._places[pair] is not None,
            is_reordered=any((np.diff(at[at >= 0]) < 0).any() for at in pieces),
            is_partial=bool((places < 0).any() and not is_taken.all()),
            is_uneven=bool((places < 0).any() or not is_taken.all()),
            lone=(
                {value for value, taken in zip(pair.values_a, np.split(is_taken, ends_a)) if not taken.any()},
                {value for value, at in zip(pair.values_b, pieces) if (at < 0).all()},
            ),
        )
        for value, piece, at in zip(pair.values_b, np.split(y, ends_b), pieces):
            calls = np.where(at >= 0, np.searchsorted(ends_a, at, side="right"), -1)
            for call in np.flatnonzero(np.bincount(calls[calls >= 0])):
                part = piece[calls == call]
                distance = distance_between(x[at[calls == call]], part)
                if not look.differing and distance > look.distance:
                    look = look._replace(distance=distance, magnitude=magnitude_of(part))
                if distance > tolerance:
                    look.differing.append((pair.values_a[call], value))
        self._drift = self._drift if look.differing else max(self._drift, look.distance)
        return look

    def swaps(self, exchange: Exchange) -> list[Swap]:
        found = exchange.operand_swaps
        for pair, route in exchange.routes.items():
            found += self._swaps_of(pair, route)
        return found

    def _swaps_of(self, pair: Pair, route: Route) -> list[Swap]:
        starts = starts_of([*map(self._graph.b.size_of, pair.values_b)]).tolist()
        if pair not in self._places and not pair.is_in_order:
            self.look(pair)
        if pair not in self._places and (hint := self._hint(pair)) is not None:
            self._places[pair] = self._stored(hint.places(starts[-1]))
        if pair not in self._places and starts[-1] != sum(map(self._graph.a.size_of, pair.values_a)):
            return []
        places = self._places.get(pair)
        return [
            Swap(list(route.theirs), tap, start, places) for start, own in zip(starts, route.targets) for tap in own
        ]

    def _tolerance(self, pair: Pair) -> float:
        """Rounding grows from layer to layer, so a little more than the layers before had is still rounding."""
        graph = self._graph
        node = graph.node_of(pair.values_a[0])
        unit = graph.differences[node].unit if node >= 0 else 0.0
        most = tolerance_for(max(unit, min(graph.a.unit_of(pair.values_a[0]), graph.b.unit_of(pair.values_b[0]))))
        return max(most / CLEAR, min(NOTICEABLE * self._drift, most), CLEAR * self._harmless)

    def _hint(self, pair: Pair) -> Order | None:
        """The rows that the analysis took for the same samples or tokens."""
        rows = pair.match and pair.match.measure.rows
        if not rows:
            return None
        a, b = self._graph.a, self._graph.b
        sides = [*map(a.recording.layout_of, pair.values_a)], [*map(b.recording.layout_of, pair.values_b)]
        widths = {layout.size // max(1, row_count(layout)) for layouts in sides for layout in layouts}
        counts = (sum(map(row_count, layouts)) for layouts in sides)
        if a.is_discrete(pair.values_a[0]) or any(own.max() >= count for own, count in zip(rows, counts)):
            widths = {1}  # each element was taken for a row
        width, once = widths.pop(), np.unique(rows[1], return_index=True)[1]
        return None if widths else Order(*(own[once, None] * width + np.arange(width) for own in rows))

    def _stored(self, places: Indices) -> str | None:
        """Layers share their orders, and so the files."""
        if np.array_equal(places, np.arange(len(places))):
            return None
        name = f"places-{hashlib.sha256(places.tobytes()).hexdigest()[:16]}"
        if not (file := kept_file(self._folder, name)).exists():
            file.write_bytes(safetensors.numpy.save({REAL: places}))
        return name

    def _read(self, taps: dict[str, Tap]) -> list[NDArray[Any]] | None:
        files = [kept_file(self._folder, name) for name in taps]
        return list(map(_unpacked, files)) if all(file.exists() for file in files) else None


def _unpacked(file: Path) -> NDArray[Any]:
    kept = safetensors.numpy.load(file.read_bytes())
    return kept[COMPLEX][..., 0] + 1j * kept[COMPLEX][..., 1] if COMPLEX in kept else kept[REAL]
