"""The evidence about one difference, as the cause rules see it."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from samebits.analysis import measure
from samebits.analysis.arguments import Changes, changed_arguments, is_option
from samebits.analysis.explain.differences import Difference
from samebits.analysis.match.folded import norm_after
from samebits.analysis.match.matching import Match, Matching
from samebits.analysis.measure import State, Way
from samebits.analysis.trace.ancestry import walk_back
from samebits.analysis.trace.trace import Trace
from samebits.numerics import CLEAR, DECISIVE, GROSS, is_rounding
from samebits.operators import FUSED_PRODUCTS, MASKS, PRODUCTS, Kind
from samebits.recording.dtypes import ElementType
from samebits.recording.fingerprint import Summary
from samebits.recording.records import INPUT, Argument, Facts, Frame, Grade, Layout, Operation, Site

_MOSTLY = 0.5
_LONGEST_REORDERING = 40  # operations
_LEAST_CLAIM = 0.01
_UNWEIGHED_CLAIMS = 0.5, 0.9  # where there is no distance: after a fault, and otherwise
_SKETCH_SLACK = 8  # how far a sketch may understate a difference that sits in one element
_CLEAR_LEAD = 1.5  # grades come from a sample, so a smaller lead means nothing


class Side:
    def __init__(
        self,
        run: Trace,
        value: int,
        operations: tuple[int, ...] | None = None,
        lone_starts: tuple[int, ...] = (),
        pieces: tuple[int, ...] = (),
    ) -> None:
        self.pieces = pieces or (value,)  # all the values that are matched together
        self.lone_starts = lone_starts  # matched values that only this side uses here
        self.run = run
        self.recording = run.recording
        self.label = run.label
        self.value = value
        self.index = self.recording.producers[value]
        self.indices = (self.index,) if operations is None else operations
        self.kind: Kind = run.kind_at(self.index)
        self.name: str = self.recording.name_at(self.index)
        self.site: Site = self.recording.site_at(self.index)
        self.layout: Layout = self.recording.layout_of(value)
        self.element: ElementType = run.elements[self.recording.value_layouts[value]]
        self.grade: Grade | None = grade_at(run, self.index)

    @cached_property
    def operation(self) -> Operation:
        return self.recording[self.index]

    @cached_property
    def summary(self) -> Summary:
        return measure.summary(self.run, self.value)

    @cached_property
    def facts(self) -> Facts:
        return self.recording.facts_at(self.index)

    @property
    def is_first_output(self) -> bool:
        """The one that the operation's grade is of."""
        return self.value == self.recording.first_values[self.index]

    @property
    def input_layouts(self) -> list[Layout]:
        return [self.recording.layouts[read.layout] for read in self.operation.reads]

    @property
    def device_type(self) -> str:
        return self.layout.device.partition(":")[0]

    @property
    def masks(self) -> list[int]:
        return [index for index in self.computations if self.run.kind_at(index).family in MASKS]

    @property
    def opaque(self) -> int | None:
        """Its latest operation that stands for many, and may hold anything."""
        return next((index for index in self.indices if self.run.kind_at(index).is_opaque), None)

    def lines_of(self, indices: Iterable[int]) -> set[tuple[Frame, ...]]:
        return {self.recording.site_at(index).frames[:1] for index in indices}

    def site_of(self, value: int) -> Site:
        return self.recording.site_at(self.recording.producers[value])

    def parameter_of(self, value: int) -> str | None:
        return self.run.parameters.get(value) or self.run.parameters.get(self.run.origins[value])

    @cached_property
    def main_path(self) -> list[int]:
        """The computations that the activations or the data pass through, and not those on weights or masks."""
        run, recording, inside = self.run, self.recording, set(self.indices)
        found = [recording.producers[value] for value in self.pieces if recording.producers[value] in inside]
        for index in found:
            operands = [*recording.reads_at(index), *(recording.value_rests[v] for v in recording.values_at(index))]
            followed = [value for value in operands if value >= 0 and run.is_activation(value)]
            followed = followed or operands[run.kind_at(index).data_operand :][:1]
            makers = dict.fromkeys(recording.producers[value] for value in followed if value >= 0)
            found += [maker for maker in makers if maker in inside and maker not in found]
        return sorted(index for index in found if run.is_computation(index))

    @property
    def end_of_earlier_calls(self) -> int:
        """Where its value is in pieces from several calls, the operation that ended the last but one."""
        *earlier, last = (self.recording.producers[value] for value in self.pieces)
        return max((index for index in earlier if self.lines_of([index]) == self.lines_of([last])), default=-1)

    def behind(
        self, values: Iterable[int], passes: Callable[[int], bool] = lambda value: True, readers: Iterable[int] = ()
    ) -> set[int]:
        """Its operations that these values and the operands of `readers` come from, by way of values that pass."""
        inside, found = set(self.indices), set[int]()

        def goes_on(value: int) -> bool:
            is_open = self.recording.producers[value] in inside and passes(value)
            found.update([self.recording.producers[value]] if is_open else ())
            return is_open

        walk_back(self.recording, values, goes_on, readers)
        return found

    @cached_property
    def real_operations(self) -> set[int]:
        """Those whose real numbers reach its value, and not by way of an index or a truth value."""
        return self.behind(self.pieces, lambda value: not self.run.is_discrete(value))

    def is_from_tensors(self, value: int) -> bool:
        """Whether anything of more than one element went into it here."""
        reads = (each for index in self.behind([value]) for each in self.recording.reads_at(index) if each >= 0)
        return any(self.run.size_of(each) > 1 for each in reads)

    @property
    def reads_a_slice(self) -> bool:
        """The line that takes it runs no operation, and may be any since the value was made."""
        run, reads = self.run, (read for index in self.indices for read in self.recording[index].reads)
        return any(
            read.value >= 0 and run.is_activation(read.value) and run.sizes[read.layout] < run.size_of(read.value)
            for read in reads
        )

    @property
    def has_unmatched_weights(self) -> bool:
        return any(
            part.layout.size > 1 and part.element.unit and self.run.is_stored(part.value) for part in self.parts()
        )

    @cached_property
    def computations(self) -> list[int]:
        """Its operations that compute something, in the order in which they ran."""
        return [index for index in sorted(self.indices) if self.run.is_computation(index)]

    def detail(self, key: str) -> Argument:
        return (self.operation.details or {}).get(key)

    def site_in(self, index: int, key: str) -> Site | None:
        """The site that a detail of an operation names."""
        number, sites = (self.recording[index].details or {}).get(key), self.recording.sites
        return sites[number] if type(number) is int and 0 <= number < len(sites) else None

    def input_summary(self, position: int) -> Summary:
        value = self.operation.reads[position].value
        return measure.summary(self.run, value) if value >= 0 else measure.UNREADABLE

    def operation_named(self, *names: str) -> int | None:
        return next((index for index in self.indices if self.recording.name_at(index) in names), None)

    def parts(self) -> list["Side"]:
        """Each of its operations as a side of its own."""
        return [Side(self.run, value, None) for index in self.indices for value in self.recording.values_at(index)[:1]]


def grade_at(run: Trace, index: int) -> Grade | None:
    """A backward product that has no grade is taken to be computed like its forward one."""
    grade = run.recording.grades[index]
    if grade is not None:
        return grade
    family = run.kind_at(index).family
    if not family.endswith("_backward") or (family not in PRODUCTS and family not in FUSED_PRODUCTS):
        return None
    site = run.recording.site_at(index)
    return run.forward_grades.get((Site(site.frames, site.module), family.removesuffix("_backward")))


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
        if "batch_norm" in families or not other.has_unmatched_weights:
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
