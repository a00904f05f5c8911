"""The evidence about one difference, as the cause rules see it."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property

from samebits.analysis.arguments import Changes, changed_arguments, is_option
from samebits.analysis.causes.side import Side
from samebits.analysis.explain.differences import Difference
from samebits.analysis.match.folded import norm_after
from samebits.analysis.match.matching import Match, Matching
from samebits.analysis.measure import State, Way
from samebits.numerics import CLEAR, DECISIVE, GROSS, is_rounding
from samebits.recording.records import INPUT, Grade

_MOSTLY = 0.5
_LONGEST_REORDERING = 40  # operations
_LEAST_CLAIM = 0.01
_UNWEIGHED_CLAIMS = 0.5, 0.9  # where there is no distance: after a fault, and otherwise
_SKETCH_SLACK = 8  # how far a sketch may understate a difference that sits in one element
_CLEAR_LEAD = 1.5  # grades come from a sample, so a smaller lead means nothing


class Clue:
    def __init__(self, matching: Matching, differences: Sequence[Difference], difference: Difference) -> None:
        self.matching = matching
        self._differences = differences
        span = difference.span
        self.difference = difference
        self.inputs = [differences[node] for node in difference.inputs]
        match, lone = difference.match, span.lone_starts if span else ((), ())
        self.a = Side(
            matching.a, difference.value_a, span and span.operations_a, lone[0], match.values_a if match else ()
        )
        self.b = Side(
            matching.b, difference.value_b, span and span.operations_b, lone[1], match.values_b if match else ()
        )
        self.sides = self.a, self.b
        self.relative = difference.relative
        self.is_split = span is not None and span.is_split
        self.batching = match.batching if match else None  # the runs have this data in other pieces
        self.is_joined = difference.way is not Way.IN_ORDER  # so that elements cannot be compared one by one
        self.is_stretch = span is not None and not span.is_split  # the runs reached this value by other operations
        self.is_measured = difference.state is State.MEASURED
        self.family = None if self.is_stretch else self.a.kind.family

    def before(self, source: Difference) -> "Clue":
        return Clue(self.matching, self._differences, source)

    def first_faults(self, limit: int) -> list["Clue"]:
        """The nearest differences with a cause that this one inherits from. Empty if more than `limit` lie between."""
        nodes, found = list(self.difference.inputs), []
        for node in nodes:
            source = self._differences[node]
            if len(nodes) > limit:
                return []
            if source.cause:
                found.append(self.before(source))
            elif source.fault > _MOSTLY:
                nodes += [each for each in source.inputs if each not in nodes]
        return found

    def other(self, side: Side) -> Side:
        return self.b if side is self.a else self.a

    def reordering_at(self, side: Side, index: int) -> Match | None:
        """The match of this operation's output, if that agrees only in any order."""
        link = self.matching.sides[side is self.b].links[side.recording.first_values[index]]
        match = self.matching.matches.get(link)
        return match if match is not None and match.measure.way is Way.IN_ANY_ORDER else None

    def before_reordering(self, side: Side, among: Collection[int] | None = None) -> list[int]:
        """The operations behind inputs that agree only in another order, which may be the wrong one."""
        links, recording = self.matching.sides[side is self.b], side.recording
        readers = side.indices if among is None else among
        found, inside = list(readers), {*side.indices, *readers}
        for index in found:
            for value in (value for value in recording.reads_at(index) if value >= 0):
                link, producer = links.links[value], recording.producers[value]
                match = self.matching.matches.get(link)
                is_open = (link < 0 and index not in side.indices) or (match and match.measure.way is Way.IN_ANY_ORDER)
                if is_open and producer not in inside and len(found) < len(readers) + _LONGEST_REORDERING:
                    inside.add(producer)
                    found.append(producer)
        behind = found[len(readers) :]
        return [i for i in behind if side.run.is_computation(i) or side.run.is_activation(recording.first_values[i])]

    def folded_norms(self, side: Side) -> set[int]:
        """Its batch norms that the other side has only in the weights of the layer before."""
        other = self.other(side)
        families = {other.run.kind_at(index).family for index in other.indices}
        has_its_own = "batch_norm" in families or any(norm_after(other.run, i) is not None for i in other.indices)
        if has_its_own or not other.has_unmatched_weights:
            return set()
        return {norm for index in side.indices if (norm := norm_after(side.run, index)) is not None}

    def operations_named(self, *names: str) -> list[tuple[Side, int]]:
        """The latest on each side that has one."""
        return [(side, index) for side in self.sides if (index := side.operation_named(*names)) is not None]

    @property
    def unit(self) -> float:
        return max(self.a.element.unit, self.b.element.unit)

    @cached_property
    def changes(self) -> Changes:
        changes = {} if self.is_stretch else changed_arguments(self.a.operation, self.b.operation)
        dims, rank = changes.get("dim"), max((len(layout.shape) for layout in self.a.input_layouts[:1]), default=0)
        if dims and isinstance(dims[0], int) and isinstance(dims[1], int) and abs(dims[0] - dims[1]) == rank:
            del changes["dim"]  # one counts from the end
        # Other batches bring other sizes with them.
        return {key: pair for key, pair in changes.items() if not self.is_split or is_option(*pair)}

    @property
    def parameter(self) -> str | None:
        """None also where one side only computes something from it, as an optimiser or a dropout does."""
        here, there = (side.run.parameters.get(side.value) for side in self.sides)
        if self.is_stretch and not (here and there):
            other = self.b if here else self.a
            if other.operation_named(INPUT) is None and other.recording.reads_at(other.index):
                return None
        return here or there

    @property
    def has_same_inputs(self) -> bool:
        return not self.inputs and not self.difference.reads_other_values

    @property
    def input_distance(self) -> float:
        return max((source.relative for source in self.inputs), default=0.0)

    @property
    def has_faulty_inputs(self) -> bool:
        return sum(source.fault * share for source, share in zip(self.inputs, self.difference.shares)) > _MOSTLY

    @cached_property
    def jump(self) -> float:
        """How many times larger the difference is than its inputs and its own rounding explain."""
        difference = self.difference
        if difference.state is State.UNMEASURED and (self.inputs or self.is_split or self.a.grade or self.b.grade):
            return 1.0
        if difference.is_discrete or difference.state:
            return 1.0 if any(map(self._could_cause_it, self.inputs)) else math.inf
        explained = math.hypot(difference.inherited, difference.own)
        explained *= self._slack
        return difference.gap / explained if explained else math.inf if difference.gap else 1.0

    @property
    def _slack(self) -> float:
        """Estimates that ignore order are allowed for rounding, but overstate a fault that shifts or scales."""
        is_after_a_fault = not is_rounding(self.input_distance, self.difference.unit)
        return max(
            each.slack if is_after_a_fault or each.way is not Way.IN_ANY_ORDER else 1.0
            for each in (self.difference, *self.inputs)
        )

    def _could_cause_it(self, source: Difference) -> bool:
        """For an output that has no distance: a choice, another size, or values that are not finite."""
        if source.state or source.is_discrete or self.difference.is_guessed:
            return True
        if not self.difference.is_discrete:
            return source.fault > _MOSTLY and source.relative > GROSS
        # No element can have moved by more than the whole difference.
        return min(self.margins, default=0.0) <= _SKETCH_SLACK * source.gap * math.sqrt(source.count)

    @property
    def margins(self) -> list[float]:
        return [margin for side in self.sides if isinstance(margin := side.detail("margin"), float)]

    @property
    def is_beyond_rounding(self) -> bool:
        """Larger than another kernel of the same precision would make it."""
        if self.difference.state is State.UNMEASURED:
            # Equal generators give equal integers, which processors then round to floats in their own ways.
            states = self.a.detail("generator"), self.b.detail("generator")
            is_same_draw = states[0] == states[1] and self.a.layout.device == self.b.layout.device and not self.changes
            is_same_draw = is_same_draw and self.a.summary.zeros == self.b.summary.zeros
            return self.difference.is_discrete or (states != (None, None) and not is_same_draw)
        return not self.is_measured or self.difference.is_discrete or not is_rounding(self.relative, self.unit)

    @property
    def is_fault(self) -> bool:
        """Clearly more than the inputs and rounding explain. A long way may well magnify a fault that it is given."""
        level = (
            CLEAR
            if is_rounding(self.input_distance, self.difference.unit) or self.difference.match is None
            else DECISIVE
        )
        return self.is_beyond_rounding and self.jump > level

    @property
    def excess(self) -> float:
        """The share that the inputs do not explain. A cause that is plainly present always gets a little."""
        difference = self.difference
        if not self.inputs or self.jump == math.inf:
            return 1.0
        if not self.is_measured or difference.is_discrete or not difference.gap:
            return _UNWEIGHED_CLAIMS[not self.has_faulty_inputs]
        return max(_LEAST_CLAIM, 1 - (difference.inherited / difference.gap) ** 2)

    def share_of_error(self, error: float) -> float:
        """The share of an own error of this relative size, beside what was inherited."""
        own = error * self.difference.magnitude
        return 1.0 if not self.difference.inherited else (own / math.hypot(own, self.difference.inherited)) ** 2

    @property
    def nearer_side(self) -> Side | None:
        """The one that is clearly nearer the truth at this operation."""
        ranked = self.worse_and_better()
        if ranked is None or ranked[1].grade is None:
            return None
        return ranked[1] if _CLEAR_LEAD * ranked[1].grade.error < ranked[2].error else None

    def worse_and_better(self) -> tuple[Side, Side, Grade] | None:
        """The sides by own error, with the worse one's grade."""
        graded = [(side.grade.error, side is self.b, side.grade) for side in self.sides if side.grade is not None]
        if self.is_stretch or not graded:
            return None
        _, is_b, grade = max(graded, key=lambda entry: entry[:2])
        return (self.b, self.a, grade) if is_b else (self.a, self.b, grade)
