"""Walks the matches from start to end, and makes a node for each whose values differ."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from samebits.analysis import measure
from samebits.analysis.arguments import changed_arguments, relative_change
from samebits.analysis.causes import diagnose
from samebits.analysis.causes.clue import Clue
from samebits.analysis.explain.attribution import attribute
from samebits.analysis.explain.differences import Difference, Differences, Input, Span, Weighted
from samebits.analysis.explain.hidden_links import HiddenLinks
from samebits.analysis.explain.memory import Buffers
from samebits.analysis.explain.ordinary import (
    Batch,
    Batches,
    is_ordinary_call,
    is_ordinary_gap,
    own_rounding,
    shared_unit,
)
from samebits.analysis.explain.reconvergence import OF_FORMULAS, without_cancelled
from samebits.analysis.explain.subgraphs import Reading, Subgraphs
from samebits.analysis.explain.vanishing import vanishing_side
from samebits.analysis.match.matching import Match, Matching
from samebits.analysis.match.order import in_order
from samebits.analysis.measure import State, Way
from samebits.analysis.trace.trace import FEEDS_RESULTS, Trace, column, places_by_number
from samebits.numerics import GROSS
from samebits.recording import records
from samebits.recording.dtypes import FLOAT32_UNIT
from samebits.recording.records import Operation, Site

_BATCH = 2048  # operations
_STRETCH_ERROR = 16  # roundings that other operations may add on their way to one value

Key = TypeVar("Key", bound=Hashable)


class Graph:
    def __init__(self, matching: Matching) -> None:
        self.matching = matching
        self.a, self.b = matching.a, matching.b
        self.differences = Differences()
        self.absorbed: set[int] = set()  # differences that fed a decision on the way to the results, and left it alone
        self._subgraphs = Subgraphs(matching, self.differences)
        self._buffers = Buffers(self.a, self.differences)
        self._hidden = HiddenLinks(self.differences)
        self._has_other_formulas = False
        self._has_factors = bool(matching.groups)  # or may have, with no stretch before them
        batches, order = Batches(matching), in_order(matching)
        while indices := list(itertools.islice(order, _BATCH)):
            self._visit_all(indices, batches.of(indices))

    @property
    def compared(self) -> int:
        """Operations of a."""
        recording, matched_again = self.a.recording, [v for v, each in self.matching.second_matches.items() if each]
        is_compared = np.isin(column(recording.first_values)[:-1], matched_again)
        is_compared[column(recording.producers)[column(self.matching.side_a.links)[:-1] >= 0]] = True
        return int(is_compared.sum())

    @property
    def differing(self) -> int:
        """Operations of a."""
        return int(np.count_nonzero(np.bincount(column(self.a.recording.producers)[self.differences.values_a])))

    def node_of(self, value_a: int) -> int:
        """The difference of this value's first match, or -1."""
        return self.node_of_link(self.matching.side_a.links[value_a])

    def node_of_link(self, link: int) -> int:
        return self._subgraphs.nodes[link]

    def nodes_behind(self, values_a: Iterable[int]) -> set[int]:
        """The differences of the nearest matched values that these unmatched ones are computed from."""
        return {source.node for value in values_a for source in self._subgraphs.behind(value)}

    def clue_of(self, difference: Difference) -> Clue:
        return Clue(self.matching, self.differences, difference)

    def site_of(self, difference: Difference) -> Site:
        if difference.span is not None and difference.is_only_in_b:
            return self.b.recording.site_at(difference.span.operations_b[0])
        site = self.a.recording.site_at(self.a.recording.producers[difference.value_a])
        if (
            site.in_graph
            and not (there := self.b.recording.site_at(self.b.recording.producers[difference.value_b])).in_graph
        ):
            return there
        return site

    def grouped(self, chosen: Weighted, key: Callable[[Difference], Key]) -> dict[Key, Weighted]:
        """Keeps their order. Ordinary differences with the same sites must have the same key."""
        differences, nodes = self.differences, chosen.nodes
        here, there = (
            np.asarray(trace.recording.site_numbers)[column(trace.recording.producers)[column(values)[nodes]]]
            for trace, values in ((self.a, differences.values_a), (self.b, differences.values_b))
        )
        sorts = np.where(differences.are_examined(nodes), ~nodes, column(here) * len(self.b.recording.sites) + there)
        distinct, firsts = np.unique(sorts, return_index=True)
        keys: dict[Key, int] = {}
        numbers = np.empty(len(distinct), np.int64)
        for sort in np.argsort(firsts).tolist():
            numbers[sort] = keys.setdefault(key(differences[nodes[firsts[sort]].item()]), len(keys))
        return dict(zip(keys, map(chosen.at, places_by_number(numbers[np.searchsorted(distinct, sorts)]))))

    def rank_of(self, difference: Difference) -> int | None:
        here = self.a.rank_at(self.a.recording.producers[difference.value_a])
        return self.b.rank_at(self.b.recording.producers[difference.value_b]) if here is None else here

    def _visit_all(self, indices: list[int], batch: Batch) -> None:
        nodes = column(self._subgraphs.nodes)
        for start, end in batch.runs():
            if not batch.is_settled[start] or (self._has_factors and batch.is_gross[start:end].any()):
                for index in indices[start:end]:
                    self._visit(index)
            elif batch.first_rows[start] < batch.first_rows[end]:
                self.differences.add_rows(batch.columns, batch.first_rows[start], batch.first_rows[end], nodes)

    def _visit(self, index: int) -> None:
        matching, recording, nodes = self.matching, self.a.recording, self._subgraphs.nodes
        links = matching.side_a.links
        values: Sequence[int] = recording.values_at(index)
        if len(values) > 1 and self.a.kind_at(index).is_opaque:  # one may be computed from another
            values = sorted(values, key=matching.twins.__getitem__)
        for value in values:
            if links[value] == value:
                other = matching.twins[value]
                nodes[value] = self._compare(value, other, matching.matches.get(value))
                rests = recording.value_rests[value], self.b.recording.value_rests[other]
                if rests[0] >= 0 and rests[1] >= 0:
                    before = self._subgraphs.node_of_memory(matching.common_link(*rests))
                    self._subgraphs.memory_nodes[value] = self._buffers.after_write(value, nodes[value], before)
            for match in matching.second_matches.get(value, ()):
                nodes[match.link] = self._compare(value, match.values_b[0], match)

    def _compare(self, value: int, other: int, match: Match | None) -> int:
        a, b = self.a, self.b
        index, partner = a.recording.producers[value], b.recording.producers[other]
        if match is not None:
            found = match.measure.distance
        else:
            found = None if a.hashes[value] == b.hashes[other] else measure.distance(a, value, b, other)
        if a.kind_at(index).is_result and match is None and _is_shaped_otherwise(a, value, b, other):
            found = measure.RESHAPED
        if found is None:
            is_decision = self.differences and a.is_discrete(value) and not a.kind_at(index).has_auxiliary_outputs
            if is_decision and a.levels[index] == FEEDS_RESULTS and self.matching.side_a.partners[index] >= 0:
                self.absorbed.update({*map(self.node_of, a.recording.reads_at(index))} - {-1})
            return -1
        is_discrete = a.is_discrete(value) and b.is_discrete(other)
        difference = Difference(value, other, *found, a.size_of(value), is_discrete, None, match)
        is_first_match = match is None or match.link == value
        is_of_some_pieces = match is not None and match.batching is None and index in self.matching.groups
        if not is_first_match or is_of_some_pieces or self.matching.side_a.partners[index] != partner:
            assert match is not None
            reading = self._subgraphs.of_stretch(match.values_a, match.values_b, is_first_match)
        elif match is not None and match.batching is not None:
            reading = self._subgraphs.of_group(match.values_a, match.values_b, match.batching.is_cached)
        else:
            reading = self._subgraphs.of_partners(index, partner)
        difference.span, difference.reads_other_values = reading.span, reading.reads_other_values
        if difference.gap > GROSS * difference.magnitude:
            self._take_out_a_factor(difference, reading)
        if reading.span is not None and not reading.span.is_split:
            return self._add_stretch(difference, reading.span, reading.inputs)
        return self._add_operation(difference, reading.inputs, index, partner)

    def _take_out_a_factor(self, difference: Difference, reading: Reading) -> None:
        """Loss scaling, and each rank's mean over its own samples, multiply all gradients until it is undone."""
        a, b, match = self.a, self.b, difference.match
        has_reason = reading.span is not None or any(source.difference.factor != 1 for source in reading.inputs)
        has_reason |= bool(self.matching.groups) and difference.count == 1  # the gradient of each piece's own loss
        if (
            has_reason
            and not difference.state
            and (a.is_backward(difference.value_a) or b.is_backward(difference.value_b))
        ):
            values = (
                ((difference.value_a,), (difference.value_b,)) if match is None else (match.values_a, match.values_b)
            )
            if (found := measure.factor_between(a, values[0], b, values[1])) is not None:
                difference.factor, difference.gap = found[0], found[1] * difference.magnitude
                self._has_factors = True

    def _add_operation(self, difference: Difference, inputs: list[Input], index: int, partner: int) -> int:
        a, b = self.a, self.b
        here, there, kind = a.recording[index], b.recording[partner], a.kind_at(index)
        rounding = own_rounding(a, index, b, partner)
        if _is_shifted_stream(here, there) and (earlier := self._hidden.for_random_numbers()):
            attribute(difference, earlier, None, {}, 0.0)
            return self._add(difference, earlier, 0.0, is_ordinary=True)
        if self._has_other_formulas:
            inputs = without_cancelled(inputs, difference, kind, rounding.coarser_unit, self.differences)
        is_regular = bool(here.reads) and not kind.is_source and here.arguments == there.arguments
        if not is_regular or difference.reads_other_values:
            hidden = self._hidden_inputs(difference, here, there)
            difference.is_guessed = bool(hidden)
            inputs = inputs + hidden
        attribute(difference, inputs, None if difference.is_guessed else kind, here.arguments, rounding.error)
        is_ordinary = (
            here.reads
            and inputs
            and rounding.is_ordinary
            and is_ordinary_call(here, there)
            and not (difference.state or difference.is_discrete or difference.span or difference.reads_other_values)
            and is_ordinary_gap(difference.gap, difference.inherited, difference.own)
        )
        node = self._add(difference, inputs, rounding.unit, bool(is_ordinary))
        if difference.state is State.RESHAPED:
            self._hidden.latest_reshaped = node
        if here.name == records.EXIT and here.reads:
            self._hidden.left_pytorch(node, a.is_condition(index))
        return node

    def _hidden_inputs(self, difference: Difference, here: Operation, there: Operation) -> list[Input]:
        relative = difference.gap / difference.magnitude if difference.magnitude and not difference.is_discrete else 1.0
        if here.name == records.WATCH and not here.reads:
            return self._hidden.for_a_metric()
        if here.name == there.name == records.INPUT:
            is_parameter = difference.value_a in self.a.parameters
            return [] if is_parameter else self._hidden.for_data(difference, relative)
        if here.name == there.name == records.OUTSIDE_WRITE:
            return self._hidden.for_native_code(relative)
        if difference.state is State.RESHAPED and not here.reads and (earlier := self._hidden.for_a_size()):
            return earlier
        if difference.reads_other_values:
            return self._hidden.for_control_flow()
        changes = changed_arguments(here, there)
        return self._hidden.for_arguments(relative_change(changes)) if changes else []

    def _add_stretch(self, difference: Difference, span: Span, inputs: list[Input]) -> int:
        hidden = self._hidden.for_control_flow()
        difference.is_guessed = bool(hidden)
        units = self.a.unit_of(difference.value_a), self.b.unit_of(difference.value_b)
        error = self._stretch_error(span, inputs, shared_unit(*units))
        if self._has_other_formulas:
            inputs = without_cancelled(inputs, difference, None, max(units), self.differences)
        error = max(error, max(units) / 2) if difference.way is Way.IN_ANY_ORDER else error
        if difference.gap > GROSS * difference.magnitude and vanishing_side(self.a, self.b, difference):
            error = difference.gap / difference.magnitude
        if difference.state is State.UNMEASURED:  # as after a cast of a slice, so the types must give the estimate
            error = max(error, self._coarsest_unit(span) / 2)
        attribute(difference, inputs + hidden, None, {}, error)
        node = self._add(difference, inputs + hidden, shared_unit(*units), is_ordinary=False)
        if self._hidden.extra_draw is None and difference.cause:
            draws = self.a.draws_among(span.operations_a), self.b.draws_among(span.operations_b)
            self._hidden.extra_draw = node if bool(draws[0]) != bool(draws[1]) else None
        return node

    def _coarsest_unit(self, span: Span) -> float:
        sides = (self.a, span.operations_a), (self.b, span.operations_b)
        units = (run.unit_of(value) for run, indices in sides for i in indices for value in run.recording.values_at(i))
        return max(units, default=0.0)

    def _stretch_error(self, span: Span, inputs: list[Input], unit: float) -> float:
        """What rounding may add on the way. Kernels for 16-bit types work in float32, and round once each."""
        if unit <= FLOAT32_UNIT or any(source.difference.state is State.UNMEASURED for source in inputs):
            return unit * _STRETCH_ERROR
        names = [*map(self.a.recording.name_at, span.operations_a), *map(self.b.recording.name_at, span.operations_b)]
        if records.COMPILED in names:  # it skips roundings, which the other side may have magnified
            return unit * _STRETCH_ERROR
        return unit * min(math.sqrt(1 + len(names)), _STRETCH_ERROR)

    def _add(self, difference: Difference, inputs: list[Input], unit: float, is_ordinary: bool) -> int:
        fault = of_formulas = 0.0
        for source, share in zip(inputs, difference.shares):
            fault += share * source.difference.fault
            of_formulas += share * source.difference.of_formulas
            if share and source.difference.unit > unit:
                unit = source.difference.unit
        difference.unit = unit
        diagnosis = None if is_ordinary else diagnose(self.clue_of(difference))
        if diagnosis is not None:
            difference.cause, difference.claim = diagnosis.cause, diagnosis.claim
            difference.is_conditional = diagnosis.is_conditional
            self._has_other_formulas |= diagnosis.cause in OF_FORMULAS
            inherited = sum(difference.shares)
            left = (1 - diagnosis.claim) / inherited if inherited else 0.0
            fault = diagnosis.claim + left * fault
            of_formulas = diagnosis.claim * (diagnosis.cause in OF_FORMULAS) + left * of_formulas
        difference.fault, difference.of_formulas = fault or 0.0, of_formulas or 0.0  # many can share one zero
        return self.differences.add(difference)


def _is_shaped_otherwise(a: Trace, value: int, b: Trace, other: int) -> bool:
    """Within a program equal elements may stand in any shape, but the shape of a result is part of it."""
    here, there = ([n for n in trace.recording.layout_of(v).shape if n != 1] for trace, v in ((a, value), (b, other)))
    return here != there and len(here) == len(there)


def _is_shifted_stream(here: Operation, there: Operation) -> bool:
    if not here.details or not there.details or "generator" not in here.details:
        return False
    is_same_seed = here.details.get("seed") == there.details.get("seed")
    return is_same_seed and here.details["generator"] != there.details.get("generator")
