"""One run's part in a difference: a value, and the operations since the matches before it."""

from collections.abc import Callable, Iterable
from functools import cached_property

from samebits.analysis import measure
from samebits.analysis.trace.ancestry import walk_back
from samebits.analysis.trace.trace import Trace
from samebits.operators import FUSED_PRODUCTS, MASKS, PRODUCTS, Kind
from samebits.recording.dtypes import ElementType
from samebits.recording.fingerprint import Summary
from samebits.recording.records import Argument, Facts, Frame, Grade, Layout, Operation, Site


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

    def detail_at(self, index: int, key: str) -> Argument:
        return (self.recording[index].details or {}).get(key)

    def site_in(self, index: int, key: str) -> Site | None:
        """The site that a detail of an operation names."""
        number, sites = self.detail_at(index, key), self.recording.sites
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
