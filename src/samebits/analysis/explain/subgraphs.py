"""What lies between a match and the matches before it: each run's operations, and the differences that they read."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from samebits.analysis.explain.differences import Difference, Input, Span
from samebits.analysis.match.batching import Batching
from samebits.analysis.match.matching import Match, Matching, MatchSide
from samebits.analysis.match.operands import is_positional, operand_pairs
from samebits.analysis.measure import Way
from samebits.analysis.trace import views
from samebits.analysis.trace.ancestry import walk_back
from samebits.recording.records import Operation, Read

_LONGEST_STRETCH = 400  # operations, for each call that is matched


class Reading(NamedTuple):
    inputs: list[Input]
    span: Span | None = None
    reads_other_values: bool = False


class _Walk(NamedTuple):
    operations: tuple[int, ...]
    starts: dict[int, int]  # by link, a value that has it
    is_cut_off: bool


class Subgraphs:
    def __init__(self, matching: Matching, differences: Sequence[Difference]) -> None:
        self._matching = matching
        self._differences = differences
        self._has_batchings = bool(matching.groups or matching.batchings())
        self.nodes = array("q", [-1]) * (matching.link_count + 1)  # by link; the extra place is for the link -1
        self.memory_nodes: dict[int, int] = {}  # after a write to a part, the difference of all that memory

    def node_of_memory(self, link: int) -> int:
        return self.memory_nodes.get(link, self.nodes[link])

    def of_partners(self, index: int, partner: int) -> Reading:
        """One operation against one."""
        matching = self._matching
        a, b = matching.a.recording, matching.b.recording
        here, there, sizes = a[index], b[partner], matching.a.sizes
        is_alike = here.name == there.name and len(here.reads) == len(there.reads)
        if not is_alike and not is_positional(matching, index, partner):
            return self._of_unlike_operands(index, partner)
        inputs, reads_other_values = [], False
        for position, (read_a, read_b) in enumerate(zip(here.reads, there.reads)):
            value, other = read_a.value, read_b.value
            if value < 0 or other < 0:
                continue
            link = matching.common_link(value, other)
            if link < 0:
                return self.of_stretch(a.values_at(index)[:1], b.values_at(partner)[:1], is_first_match=True)
            count = sizes[read_a.layout]
            is_other_part = read_a.offset != a.value_offsets[value] or count != sizes[a.value_layouts[value]]
            node = self.node_of_memory(link) if is_other_part else self.nodes[link]
            if node >= 0:
                inputs.append(Input(node, self._differences[node], argument_name(here, position), count))
            match = matching.operands.get((value, other)) or matching.matches.get(link)
            if match is None or match.measure.way is Way.IN_ORDER:
                reads_other_values = reads_other_values or views.take_other_elements(a, read_a, b, read_b)
            elif match.batching is not None:
                reads_other_values = reads_other_values or self._begin_at_other_rows(match, read_a, read_b)
        return Reading(inputs, None, reads_other_values)

    def _begin_at_other_rows(self, match: Match, read_a: Read, read_b: Read) -> bool:
        """Each side takes a part of samples that were batched in other ways."""
        rows, firsts = match.measure.rows, []
        for side, values, read in zip(self._matching.sides, (match.values_a, match.values_b), (read_a, read_b)):
            counts = Batching.counts_of(side.trace, values)
            if rows is None or read.value not in values or not all(counts):
                return False
            call, offset = values.index(read.value), read.offset - side.recording.value_offsets[read.value]
            firsts.append(sum(counts[:call]) + offset * counts[call] // side.trace.size_of(read.value))
        assert rows is not None
        partners = rows.rows_b[rows.rows_a == firsts[0]]
        return len(partners) > 0 and firsts[1] not in partners

    def _of_unlike_operands(self, index: int, partner: int) -> Reading:
        matching = self._matching
        pairs = [(x.value, y.value) for x, y in operand_pairs(matching, index, partner)]
        links = {pair: link for pair in pairs if (link := matching.common_link(*pair)) >= 0}
        here, there = (
            _walk(side, (v for v in side.recording.reads_at(each) if v not in [pair[n] for pair in links]))
            for n, (side, each) in enumerate(zip(matching.sides, (index, partner)))
        )
        if self._has_batchings and (here.operations or there.operations):
            a, b = matching.a.recording, matching.b.recording
            return self.of_stretch(a.values_at(index)[:1], b.values_at(partner)[:1], is_first_match=True)
        is_unlike = bool(here.operations or there.operations or here.starts.keys() != there.starts.keys())
        return Reading(self._as_inputs({*links.values(), *here.starts, *there.starts}), None, is_unlike)

    def of_group(self, values_a: Sequence[int], values_b: Sequence[int], is_cached: bool) -> Reading:
        """The calls of one operation. What they read unmatched, such as a batch's mean, belongs to them."""
        matching = self._matching
        calls = [
            [side.recording.producers[v] for v in values] for side, values in zip(matching.sides, (values_a, values_b))
        ]
        reads = [[side.recording.reads_at(index) for index in each] for side, each in zip(matching.sides, calls)]
        links = [matching.common_link(x, y) for x, y in zip(reads[0][0], reads[1][0])]
        is_alike = len({len(each) for side in reads for each in side}) == 1
        here, there = (
            _walk(side, (v for each in own for n, v in enumerate(each) if not is_alike or links[n] < 0), made)
            for side, own, made in zip(matching.sides, reads, calls)
        )
        # What a cache holds stands for the rows that the other run computes again.
        cached = {*here.starts, *there.starts} if is_cached else set()
        found = self._between(here, there, cached | ({*links} - {-1} if is_alike else set()))
        assert found.span is not None
        is_split = not any(
            side.trace.is_computation(index)
            for side, walk, made in zip(matching.sides, (here, there), calls)
            for index in walk.operations
            if index not in made
        )
        return Reading(found.inputs, Span(tuple(calls[0]), tuple(calls[1]), is_split=True) if is_split else found.span)

    def of_stretch(self, values_a: Sequence[int], values_b: Sequence[int], is_first_match: bool) -> Reading:
        """Other operations on each side. A value that is in an earlier match too has none of its own."""
        walks = []
        for side, values in zip(self._matching.sides, (values_a, values_b)):
            recording = side.recording
            makers = [recording.producers[value] for value in values] if is_first_match else []
            rests = [recording.value_rests[value] for value in values]
            walks.append(_walk(side, rests if is_first_match else values, makers, makers))
        self._share_outputs_of_opaque_code(*walks)
        return self._between(walks[0], walks[1], set())

    def _share_outputs_of_opaque_code(self, here: _Walk, there: _Walk) -> None:
        """A fused kernel may compute one of its outputs from another, and then the other run starts from that."""
        matching = self._matching
        for side, own, other in ((matching.side_a, here, there), (matching.side_b, there, here)):
            for index in filter(lambda index: side.trace.kind_at(index).is_opaque, own.operations):
                outputs = {side.links[value]: value for value in side.recording.values_at(index)}
                own.starts.update((link, outputs[link]) for link in outputs.keys() & other.starts.keys())

    def behind(self, value_a: int) -> list[Input]:
        return self._as_inputs(set(_walk(self._matching.side_a, [value_a]).starts))

    def _between(self, here: _Walk, there: _Walk, links: set[int]) -> Reading:
        lone_a, lone_b = (
            {link: value for link, value in own.starts.items() if link not in other.starts and link not in links}
            for own, other in ((here, there), (there, here))
        )
        links = links | (here.starts.keys() & there.starts.keys())
        is_cut_off = here.is_cut_off or there.is_cut_off
        # How a value differs between the runs says nothing here if only one of them uses it.
        if is_cut_off or not links or (lone_a and lone_b):
            links |= {*lone_a, *lone_b}
        lone = tuple(lone_a.values()), tuple(lone_b.values())
        return Reading(self._as_inputs(links), Span(here.operations, there.operations, False, is_cut_off, lone))

    def _as_inputs(self, links: set[int]) -> list[Input]:
        nodes = set(map(self.node_of_memory, links)) - {-1}
        return [Input(node, self._differences[node]) for node in sorted(nodes)]


def _walk(side: MatchSide, values: Iterable[int], makers: Sequence[int] = (), readers: Sequence[int] = ()) -> _Walk:
    """Back from these values and from the operands of `readers`, through unmatched ones."""
    recording, limit, own = side.recording, _LONGEST_STRETCH * max(1, len(makers)), set(makers)
    operations, starts = set(makers), dict[int, int]()

    def goes_on(value: int) -> bool:
        producer = recording.producers[value]
        if producer in own:
            return False
        if side.links[value] >= 0:
            starts[side.links[value]] = value
        elif producer in operations or len(operations) < limit:
            operations.add(producer)
            return producer not in side.skipped
        return False

    walk_back(recording, values, goes_on, readers)
    return _Walk(tuple(sorted(operations, reverse=True)), starts, len(operations) >= limit)


def argument_name(operation: Operation, position: int) -> str:
    for name, value in operation.arguments.items():
        if type(value) is dict and value.get("tensor") == position:
            return name
    return ""
