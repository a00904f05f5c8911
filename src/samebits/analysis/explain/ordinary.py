"""The differences that no rule needs to look at, which in a long run are nearly all.

An ordinary difference is between two calls of one operator with the same arguments, on the same elements of matched
values, and is no larger than its inputs and its rounding explain. `Batches` works these out for thousands of
operations at a time. It leaves the rest to `Graph`, which would give the same answers for these too, as a test checks.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis import measure
from samebits.analysis.causes.side import grade_at
from samebits.analysis.explain.attribution import Operands, attribute_many, weight_as_a_term
from samebits.analysis.explain.differences import Columns
from samebits.analysis.explain.reconvergence import may_have_cancelled
from samebits.analysis.explain.subgraphs import argument_name
from samebits.analysis.match.matching import Matching
from samebits.analysis.measure import Reals
from samebits.analysis.trace import views
from samebits.analysis.trace.trace import Flags, Indices, Trace, column, ranges, starts_of
from samebits.numerics import GROSS
from samebits.operators import SELECTIONS, STEPS
from samebits.recording.dtypes import FLOAT32_UNIT
from samebits.recording.records import Operation

# Within these no rule would answer, so none is asked.
_ORDINARY_JUMP = 8
_ORDINARY_ERROR, _ORDINARY_NARROW_ERROR = 64, 2  # roundings


class OwnRounding(NamedTuple):
    error: float  # relative, of the two sides together
    unit: float  # the precision to expect of both
    coarser_unit: float
    is_ordinary: bool


def own_rounding(a: Trace, index: int, b: Trace, partner: int) -> OwnRounding:
    unit_a, unit_b = a.unit_of(a.recording.first_values[index]), b.unit_of(b.recording.first_values[partner])
    grade_a, grade_b, kind = grade_at(a, index), grade_at(b, partner), a.kind_at(index)
    error_a = grade_a.error if grade_a is not None and grade_a.error > unit_a / 2 else unit_a / 2
    error_b = grade_b.error if grade_b is not None and grade_b.error > unit_b / 2 else unit_b / 2
    if kind.family in SELECTIONS:
        error_a = error_b = 0.0
    most = (_ORDINARY_ERROR if unit_a <= FLOAT32_UNIT else _ORDINARY_NARROW_ERROR) * unit_a
    is_ordinary = unit_a == unit_b and max(error_a, error_b) <= most and not kind.is_source and kind.family not in STEPS
    return OwnRounding(math.hypot(error_a, error_b), shared_unit(unit_a, unit_b), max(unit_a, unit_b), is_ordinary)


@functools.cache
def shared_unit(unit_a: float, unit_b: float) -> float:
    """The precision to expect of both. A 16-bit type on one side is a cause, but float32 beside float64 is not."""
    return min(max(unit_a, unit_b), max(min(unit_a, unit_b), FLOAT32_UNIT))


def is_ordinary_call(here: Operation, there: Operation) -> bool:
    return here.arguments == there.arguments and not (here.details and "generator" in here.details)


def is_ordinary_gap(gap: Any, inherited: Any, own: Any) -> Any:
    """For numbers or arrays."""
    return gap <= _ORDINARY_JUMP * (inherited + own)


class Batch(NamedTuple):
    """A row for each output that differs. Only those of settled operations mean anything."""

    is_settled: Flags  # by operation: each of its outputs is equal, unmatched or an ordinary difference
    is_gross: Flags  # by operation: an output or an input differs so much that a factor might be taken out of it
    first_rows: list[int]  # by operation, and one past the end
    columns: Columns

    def runs(self) -> Iterator[tuple[int, int]]:
        """From where to where operations in a row are all settled, or all not."""
        changes = np.flatnonzero(np.diff(self.is_settled)) + 1
        return itertools.pairwise([0, *changes.tolist(), len(self.is_settled)])


class Batches:
    """NaN stands for whatever is not simple. It spreads to the figures that depend on it, which then pass no test."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self.a, self.b = a, b = matching.a, matching.b
        links, twins = column(matching.side_a.links)[:-1], column(matching.twins)[:-1]
        is_of_partners = (links == np.arange(len(links))) & (column(a.recording.value_rests) < 0)
        is_of_partners[[link for link in (*matching.matches, *matching.second_matches) if link < len(links)]] = False
        is_special = np.array([kind.is_result or kind.is_opaque for kind in a.kinds], bool)
        is_special = is_special[a.recording.name_numbers][a.recording.producers]
        values = np.flatnonzero(is_of_partners)
        is_equal = column(a.hashes)[values] == column(b.hashes)[twins[values]]
        is_real = a.are_real[values] & b.are_real[twins[values]]
        # By link. The extra place is for the link -1.
        self._is_equal, self._differs = np.zeros((2, matching.link_count + 1), bool)
        self._is_equal[values] = is_equal & (~is_special[values] | (a.sizes_of(values) == 1))  # a result has a shape
        self._differs[values] = ~is_equal & is_real & ~is_special[values]
        self._gaps, self._magnitudes = np.full((2, matching.link_count + 1), np.nan)
        # By value. Integers that are equal may be a decision that held.
        self._needs_nothing = links < 0
        self._needs_nothing[list(matching.second_matches)] = False
        self._needs_nothing[values] = self._is_equal[values] & is_real

    def of(self, indices: list[int]) -> Batch:
        """Batches must come in the order of comparison."""
        first_values = column(self.a.recording.first_values)
        output_counts = first_values[1:][indices] - first_values[indices]
        outputs, places = (
            ranges(first_values[indices], output_counts),
            np.repeat(np.arange(len(indices)), output_counts),
        )
        differs = self._differs[outputs]
        with np.errstate(all="ignore"):
            columns, is_ordinary, is_gross = self._rows(outputs[differs])
        is_done = self._needs_nothing[outputs]
        is_done[differs] = is_ordinary
        left, gross, rows = (
            np.bincount(each, minlength=len(indices))
            for each in (places[~is_done], places[differs][is_gross], places[differs])
        )
        return Batch(left == 0, gross > 0, starts_of(rows).tolist(), columns)

    def _rows(self, values: Indices) -> tuple[Columns, Flags, Flags]:
        a, b, others = self.a, self.b, column(self._matching.twins)[values]
        indices, partners = column(a.recording.producers)[values], column(b.recording.producers)[others]
        calls = a.recording.operations_at(indices), b.recording.operations_at(partners)
        counts = a.sizes_of(values)
        here, there = _fingerprints(a, values, indices, calls[0]), _fingerprints(b, others, partners, calls[1])
        gaps, magnitudes = measure.distances(a, values, here, b, others, there)
        self._gaps[values], self._magnitudes[values] = gaps, magnitudes
        errors, units, _, is_ordinary = self._own_rounding(indices, partners)
        relatives, own = _relative(gaps, magnitudes), errors * magnitudes
        rows, links, weights = self._operands(indices, counts, *calls)
        operands = Operands(rows, self._gaps[links], _relative(self._gaps[links], self._magnitudes[links]), weights)
        inherited, shares = attribute_many(gaps, magnitudes, own, operands)
        input_counts = np.bincount(rows, minlength=len(values))
        is_ordinary = (is_ordinary > 0) & (input_counts > 0) & is_ordinary_gap(gaps, inherited, own)
        is_ordinary[rows[may_have_cancelled(operands.relatives, relatives[rows])]] = False
        is_gross = gaps > GROSS * magnitudes
        is_gross[rows[operands.gaps > GROSS * self._magnitudes[links]]] = True
        figures = values, others, counts, gaps, magnitudes, relatives, inherited, own, units
        return Columns(*figures, starts_of(input_counts), links, shares), is_ordinary, is_gross

    def _own_rounding(self, indices: Indices, partners: Indices) -> Reals:
        """The fields of `OwnRounding` as rows. It is worked out once for calls that are alike."""
        firsts: dict[object, int] = {}
        keys = zip(*_what_rounding_depends_on(self.a, indices), *_what_rounding_depends_on(self.b, partners))
        alike = list(map(firsts.setdefault, keys, itertools.count()))
        found = np.empty((len(indices), len(OwnRounding._fields)))
        for row in firsts.values():
            found[row] = own_rounding(self.a, indices[row], self.b, partners[row])
        return found[alike].T

    def _operands(
        self, indices: Indices, counts: Indices, calls_a: list[Operation], calls_b: list[Operation]
    ) -> tuple[Indices, Indices, Reals]:
        """For each read that is not equal in the two runs: its row, its link, and its weight as a term."""
        a, b = self.a, self.b
        alike = [
            row
            for row, (here, there) in enumerate(zip(calls_a, calls_b))
            if here.name == there.name and len(here.reads) == len(there.reads) and is_ordinary_call(here, there)
        ]
        reads_a, reads_b = ([read for row in alike for read in calls[row].reads] for calls in (calls_a, calls_b))
        read_counts = column([len(calls_a[row].reads) for row in alike])
        rows, positions = np.repeat(column(alike), read_counts), ranges(0 * read_counts, read_counts)
        links = self._links(column([read.value for read in reads_a]), column([read.value for read in reads_b]))
        are_as_written = views.are_as_written(a.recording, reads_a) & views.are_as_written(b.recording, reads_b)
        for read in np.flatnonzero(~are_as_written & (links >= 0)).tolist():
            if views.take_other_elements(a.recording, reads_a[read], b.recording, reads_b[read]):
                links[read] = -1
        differing = np.flatnonzero(~self._is_equal[links])
        rows, names = rows[differing], np.asarray(a.recording.name_numbers)[indices]
        terms = np.flatnonzero(np.array([bool(kind.added) for kind in a.kinds], bool)[names[rows]])
        weights = np.full(len(rows), np.nan)
        weights[terms] = [
            weight_as_a_term(
                a.kinds[name],
                argument_name(calls_a[row], position),
                calls_a[row].arguments,
                a.sizes[reads_a[read].layout] or math.nan,
                count,
            )
            for row, read, position, name, count in zip(
                *(each[terms].tolist() for each in (rows, differing, positions[differing], names[rows], counts[rows]))
            )
        ]
        return rows, links[differing], weights

    def _links(self, values: Indices, others: Indices) -> Indices:
        matching = self._matching
        links = column(matching.side_a.links)[values]
        for read in np.flatnonzero((links < 0) | (links != column(matching.side_b.links)[others])).tolist():
            pair = values[read].item(), others[read].item()
            links[read] = -1 if pair in matching.operands else matching.common_link(*pair)
        return links


def _fingerprints(trace: Trace, values: Indices, indices: Indices, calls: list[Operation]) -> list[bytes]:
    places = values - column(trace.recording.first_values)[indices]
    return [call.writes[place].fingerprint for call, place in zip(calls, places.tolist())]


def _relative(gaps: Reals, magnitudes: Reals) -> Reals:
    return np.where(magnitudes == 0, 0.0, gaps / magnitudes)


def _what_rounding_depends_on(trace: Trace, indices: Indices) -> list[list[int]]:
    recording = trace.recording
    layouts = np.asarray(recording.value_layouts)[column(recording.first_values)[indices]]
    names, sites = np.asarray(recording.name_numbers)[indices], np.asarray(recording.site_numbers)[indices]
    return [layouts.tolist(), names.tolist(), sites.tolist(), [id(recording.grades[i]) for i in indices.tolist()]]
