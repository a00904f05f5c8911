"""The graph that blame walks: a node for each match whose values differ."""

import enum
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from msgspec import Struct

from samebits.analysis.match.matching import Match
from samebits.analysis.measure import Reals, State, Way, whole_values
from samebits.analysis.trace.trace import Flags, Indices, Trace, column


class Span(NamedTuple):
    """The operations behind a difference, latest first, where they are not simply one of each run."""

    operations_a: tuple[int, ...]
    operations_b: tuple[int, ...]
    is_split: bool = False  # they are the calls of one operation, on other pieces of the data
    is_cut_off: bool = False  # the way back to matched values was too long to follow
    lone_starts: tuple[tuple[int, ...], tuple[int, ...]] = (), ()  # matched values that only this side starts from


class Difference(Struct, gc=False):
    value_a: int
    value_b: int
    gap: float  # root mean square of the difference
    magnitude: float  # and of the larger side
    state: State
    count: int  # elements
    is_discrete: bool
    span: Span | None = None
    match: Match | None = None  # unless the values are the outputs of partners in the same code
    relative: float = 0.0  # gap over magnitude; 1 where there is no such figure; an estimate if UNMEASURED
    factor: float = 1.0  # b's gradients are this many times a's, and `gap` is what is left besides
    # What the inputs explain, and what this operation's rounding does, on the scale of `gap`.
    inherited: float = 0.0
    own: float = 0.0
    inputs: tuple[int, ...] = ()  # other differences, by their place in the list
    shares: tuple[float, ...] = ()  # of each input; what is missing from 1 is this operation's rounding
    is_guessed: bool = False  # the link to its inputs leads through code that was not seen
    reads_other_values: bool = False  # in other views, or with no counterpart
    cause: str | None = None
    claim: float = 0.0  # the share that goes to the cause, before the inputs get theirs
    is_conditional: bool = False  # the cause counts only if a result really changed
    fault: float = 0.0  # how much of it comes from causes other than rounding
    of_formulas: float = 0.0  # how much from other formulas, which may cancel later
    unit: float = 0.0  # the coarsest precision that both runs used on the way here
    node: int = -1  # its own place in the list

    @property
    def is_only_in_b(self) -> bool:
        """Only b ran operations to get here, so b's is the one to name."""
        return self.span is not None and bool(self.span.operations_b) and not self.span.operations_a

    @property
    def has_size(self) -> bool:
        return self.state is State.MEASURED and not self.is_discrete

    @property
    def way(self) -> Way:
        return Way.IN_ORDER if self.match is None else self.match.measure.way

    @property
    def slack(self) -> float:
        return 1.0 if self.match is None else self.match.measure.slack

    def whole_values(self, a: Trace, b: Trace) -> tuple[Sequence[float], Sequence[float]]:
        """Empty unless both are small enough to be kept, and stand in the same order."""
        here, there = whole_values(a, self.value_a), whole_values(b, self.value_b)
        return ((), ()) if here is None or there is None or self.way is not Way.IN_ORDER else (here, there)


class Columns(NamedTuple):
    """Ordinary differences, a row for each. See `Difference` for the meanings."""

    values_a: Indices
    values_b: Indices
    counts: Indices
    gaps: Reals
    magnitudes: Reals
    relatives: Reals
    inherited: Reals
    own: Reals
    units: Reals
    first_inputs: Indices  # and one past the end, into the next two
    links: Indices
    shares: Reals


class Differences(Sequence[Difference]):
    """All of a graph's, each after its inputs. An ordinary one is a row, and becomes an object when it is asked for.

    A million objects would take 0.6 GB. So what goes through all differences reads the columns.
    """

    def __init__(self) -> None:
        self.examined: dict[int, Difference] = {}  # the others, by node
        self._are_examined = bytearray()
        self.values_a, self.values_b, self._counts = (array("q") for _ in range(3))
        self._gaps, self._magnitudes, self.relatives, self._inherited, self._own = (array("d") for _ in range(5))
        self.units, self.faults, self._of_formulas = (array("d") for _ in range(3))
        self.first_inputs, self.inputs, self.shares = array("q", [0]), array("q"), array("d")
        self._figures: tuple[array[Any], ...] = (  # in the order of `Columns`
            *(self.values_a, self.values_b, self._counts, self._gaps, self._magnitudes),
            *(self.relatives, self._inherited, self._own, self.units),
        )

    def __len__(self) -> int:
        return len(self.values_a)

    @overload
    def __getitem__(self, node: int) -> Difference: ...
    @overload
    def __getitem__(self, node: slice) -> Sequence[Difference]: ...
    def __getitem__(self, node: int | slice) -> Difference | Sequence[Difference]:
        if isinstance(node, slice):
            return self.at(range(len(self))[node])
        return self.examined.get(node) or self._of_row(node if node >= 0 else range(len(self))[node])

    def at(self, nodes: Sequence[int]) -> Sequence[Difference]:
        return _Chosen(self, nodes)

    def _of_row(self, node: int) -> Difference:
        start, end = self.first_inputs[node], self.first_inputs[node + 1]
        return Difference(
            self.values_a[node],
            self.values_b[node],
            self._gaps[node],
            self._magnitudes[node],
            State.MEASURED,
            self._counts[node],
            is_discrete=False,
            relative=self.relatives[node],
            inherited=self._inherited[node],
            own=self._own[node],
            inputs=tuple(self.inputs[start:end]),
            shares=tuple(self.shares[start:end]),
            fault=self.faults[node],
            of_formulas=self._of_formulas[node],
            unit=self.units[node],
            node=node,
        )

    def add(self, new: Difference) -> int:
        """It must be complete."""
        new.node = len(self)
        self.examined[new.node] = new
        self._are_examined.append(True)
        figures = new.value_a, new.value_b, new.count, new.gap, new.magnitude, new.relative, new.inherited, new.own
        for stored, figure in zip(self._figures, (*figures, new.unit)):
            stored.append(figure)
        self.faults.append(new.fault)
        self._of_formulas.append(new.of_formulas)
        self.inputs.extend(new.inputs)
        self.shares.extend(new.shares)
        self.first_inputs.append(len(self.inputs))
        return new.node

    def add_rows(self, columns: Columns, start: int, end: int, nodes: Indices) -> None:
        """`nodes` are by link, and get these rows' too."""
        first, first_inputs = len(self), columns.first_inputs[start : end + 1]
        inputs = slice(first_inputs[0], first_inputs[-1])
        nodes[columns.values_a[start:end]] = np.arange(first, first + end - start)
        self._are_examined += bytes(end - start)
        for stored, figures in zip(self._figures, columns):
            stored.frombytes(figures[start:end].tobytes())
        self.first_inputs.frombytes((first_inputs[1:] - first_inputs[0] + len(self.inputs)).tobytes())
        self.inputs.frombytes(nodes[columns.links[inputs]].tobytes())
        self.shares.frombytes(columns.shares[inputs].tobytes())
        faults, of_formulas, units = self.faults, self._of_formulas, self.units
        for stored in (faults, of_formulas):
            stored.frombytes(bytes(stored.itemsize * (end - start)))
        for node, source, share in self.edges(first, len(self)):
            if faults[source]:
                faults[node] += share * faults[source]
                of_formulas[node] += share * of_formulas[source]
            if units[source] > units[node] and share:
                units[node] = units[source]

    def edges(self, start: int, end: int) -> Iterator[tuple[int, int, float]]:
        """Each of these nodes with each of its inputs, and that one's share."""
        first_inputs = column(self.first_inputs[start : end + 1])
        inputs = slice(first_inputs[0], first_inputs[-1])
        return zip(
            np.repeat(np.arange(start, end), np.diff(first_inputs)).data, self.inputs[inputs], self.shares[inputs]
        )

    def inputs_of(self, node: int) -> tuple[Sequence[int], Sequence[float]]:
        """And their shares."""
        start, end = self.first_inputs[node], self.first_inputs[node + 1]
        return self.inputs[start:end], self.shares[start:end]

    def are_examined(self, nodes: Indices) -> Flags:
        return np.frombuffer(self._are_examined, bool)[nodes]

    def have_spans(self, nodes: Indices) -> Flags:
        found = self.are_examined(nodes)
        found[found] = [self.examined[node].span is not None for node in nodes[found].tolist()]
        return found

    def thinned(self, most: int, wanted: Iterable[Difference]) -> Sequence[Difference]:
        """Each stretch is represented by those wanted, its smallest and largest distance, and its first cause."""
        stride, relatives = max(1, 3 * len(self) // most) if len(self) > most else 1, np.asarray(self.relatives)
        picks: list[list[int]] = [[] for _ in range(0, len(self), stride)]
        for node in sorted({difference.node for difference in wanted} - {-1}):
            picks[node // stride].append(node)
        first_causes = {node // stride: node for node, each in reversed(self.examined.items()) if each.cause}
        for number, start in enumerate(range(0, len(self), stride)):
            stretch = relatives[start : start + stride]
            picks[number] += [start + int(stretch.argmin()), start + int(stretch.argmax())]
            picks[number] += [first_causes[number]] if number in first_causes else []
        return self.at([node for nodes in picks for node in dict.fromkeys(nodes)])


class _Chosen(Sequence[Difference]):
    def __init__(self, differences: Differences, nodes: Sequence[int]) -> None:
        self._differences, self._nodes = differences, nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Difference]:
        return map(self._differences.__getitem__, self._nodes)

    def __getitem__(self, place: Any) -> Any:
        nodes = self._nodes[place]
        return _Chosen(self._differences, nodes) if isinstance(place, slice) else self._differences[nodes]


class Weighted(NamedTuple):
    """Some differences, each with a weight."""

    nodes: Indices
    weights: Reals

    @staticmethod
    def of(weights: dict[int, float]) -> "Weighted":
        return Weighted(column(list(weights)), np.array(list(weights.values()), np.float64))

    @property
    def total(self) -> float:
        return sum(self.weights.data, 0.0)

    def at(self, places: Indices) -> "Weighted":
        return Weighted(self.nodes[places], self.weights[places])

    def heaviest_first(self) -> "Weighted":
        return self.at(np.lexsort((self.nodes, -self.weights)))


class Form(enum.Enum):
    TENSOR = enum.auto()
    CHECKPOINT = enum.auto()
    PRINTED = enum.auto()
    WRITTEN = enum.auto()  # to a file
    METRIC = enum.auto()
    ABSOLUTE_METRIC = enum.auto()  # its distance and tolerance are not relative


class Moved(NamedTuple):
    """A result that differs between the runs."""

    form: Form
    name: str | None  # that it was watched or printed under
    distance: float | None
    tolerance: float
    has_changed: bool  # beyond the tolerance
    values: tuple[float, float] | None  # if it is one number
    position: int | None = None  # of its operation, in a
    difference: Difference | None = None
    texts: tuple[str | None, str | None] = None, None

    @property
    def is_metric(self) -> bool:
        return self.name is not None and self.values is not None


class Input(NamedTuple):
    node: int
    difference: Difference
    argument: str = ""
    read_count: int = 0  # elements that were read; 0 if unknown


class Seed(NamedTuple):
    """Where blame starts."""

    node: int
    weight: float
    has_changed: bool
