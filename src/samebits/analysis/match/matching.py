"""What two runs have in common: partners among their operations, and matches among their values."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from samebits.analysis.match.batching import Batching
from samebits.analysis.match.modules import renamed_modules
from samebits.analysis.match.resumption import Resumption
from samebits.analysis.measure import Measure
from samebits.analysis.trace.trace import Trace, column


class Group(NamedTuple):
    """Calls of one operation that together handle the same samples, in other pieces on each side."""

    operations_a: tuple[int, ...]
    operations_b: tuple[int, ...]
    batching: Batching


@dataclass(eq=False)
class Match:
    """Values of each run that stand for the same thing. The outputs of two partners need no such object."""

    values_a: tuple[int, ...]
    values_b: tuple[int, ...]
    measure: Measure
    is_guess: bool = False  # neither the code nor agreement shows that they belong together
    batching: Batching | None = None
    link: int = -1


class MatchSide:
    """One run's part in a matching. A matched value has a link, which it shares with its counterparts."""

    def __init__(self, trace: Trace, skipped: Iterable[int]) -> None:
        self.trace = trace
        self.recording = trace.recording
        self.partners = array("q", [-1]) * len(trace.recording)
        self.links = array("q", [-1]) * (len(trace.recording.producers) + 1)  # the extra place is for the value -1
        self.skipped = frozenset(skipped)  # operations from before the other run began

    def through_copies(self, value: int) -> int:
        """Steps back over copies that only this run makes, such as moves to a device."""
        hashes = self.trace.hashes
        while value >= 0 and self.links[value] < 0 and self.trace.origins[value] != value:
            earlier = self.recording.reads_at(self.recording.producers[value])[0]
            if hashes[earlier] != hashes[value]:
                break
            value = earlier
        return value

    def link_of(self, value: int) -> int:
        return self.links[self.through_copies(value)]

    def unpaired(self) -> list[int]:
        is_free = (column(self.partners) < 0) & (np.frombuffer(self.trace.levels, np.uint8) > 0)
        return [index for index in np.flatnonzero(is_free).tolist() if index not in self.skipped]


class Matching:
    def __init__(self, a: Trace, b: Trace, resumption: Resumption | None) -> None:
        self.a, self.b = a, b
        self.resumption = resumption
        self.renamed = renamed_modules(a, b)
        self.side_a, self.side_b = self.sides = tuple(
            MatchSide(trace, resumption.skipped if resumption and resumption.unbroken is trace else ())
            for trace in (a, b)
        )
        self.groups: dict[int, Group] = {}  # by each of their operations in a
        # A link is the number of its first value in a. A value's second match gets a number beyond all values.
        self.twins = array("q", self.side_a.links)  # by link, the first value in b
        self.matches: dict[int, Match] = {}  # by link
        self.second_matches: dict[int, list[Match]] = {}  # by the first value in a
        self.operands: dict[tuple[int, int], Match] = {}  # by the values that two partners read in the same place
        self.ends: dict[int, int] = {}  # results that the runs reach by other operations, by the one in a
        self.link_count = len(self.twins)

    def pair(self, index: int, partner: int) -> None:
        self.side_a.partners[index], self.side_b.partners[partner] = partner, index

    def pair_group(self, group: Group) -> None:
        for side, own, other in zip(self.sides, group[:2], group[1::-1]):
            for index in own:
                side.partners[index] = other[0]
        self.groups.update(dict.fromkeys(group.operations_a, group))

    def add(self, match: Match) -> Match:
        links_a, links_b = self.side_a.links, self.side_b.links
        if any(links_a[value] >= 0 for value in match.values_a) or any(links_b[value] >= 0 for value in match.values_b):
            match.link, self.link_count = self.link_count, self.link_count + 1
            self.second_matches.setdefault(match.values_a[0], []).append(match)
        else:
            match.link = match.values_a[0]
            self._set_links(match, match.link)
            self.twins[match.link] = match.values_b[0]
        self.matches[match.link] = match
        return match

    def withdraw(self, match: Match) -> None:
        del self.matches[match.link]
        if match.link == match.values_a[0]:
            self._set_links(match, -1)
        else:
            self.second_matches[match.values_a[0]].remove(match)
        match.link = -1

    def _set_links(self, match: Match, link: int) -> None:
        for side, values in zip(self.sides, (match.values_a, match.values_b)):
            for value in values:
                side.links[value] = link

    def link_partners(self) -> None:
        """Links the outputs of all partners that matter on both sides."""
        a, b, links_a, links_b = self.a, self.b, self.side_a.links, self.side_b.links
        for index in self._link_in_bulk():
            partner = self.side_a.partners[index]
            if a.levels[index] and b.levels[partner] and index not in self.groups:
                for value, other in self.outputs(index, partner):
                    if self.groups and a.size_of(value) != b.size_of(other):
                        continue  # a counter or a mask for other batches
                    links_a[value] = links_b[other] = value
                    self.twins[value] = other
        for index, group in self.groups.items():
            if index == group.operations_a[0] and any(a.levels[member] for member in group.operations_a):
                outputs_a = zip(*map(a.recording.values_at, group.operations_a))
                for values_a, values_b in zip(outputs_a, zip(*map(b.recording.values_at, group.operations_b))):
                    is_matched = self.add_pieces(values_a, values_b, group.batching) is not None
                    if not is_matched and a.kind_at(index).has_auxiliary_outputs:
                        break

    def _link_in_bulk(self) -> list[int]:
        """Partners with one output each, which nearly all are. Returns the operations of a that are left to link."""
        a, b, partners = self.a, self.b, column(self.side_a.partners)
        paired = np.flatnonzero(partners >= 0)
        if self.groups:
            return list(paired.tolist())
        starts_a, starts_b = column(a.recording.first_values), column(b.recording.first_values)
        is_single = (np.diff(starts_a)[paired] == 1) & (np.diff(starts_b)[partners[paired]] == 1)
        levels_a, levels_b = (np.frombuffer(trace.levels, np.uint8) for trace in (a, b))
        chosen = paired[is_single & (levels_a[paired] > 0) & (levels_b[partners[paired]] > 0)]
        values, others = starts_a[chosen], starts_b[partners[chosen]]
        links_a, links_b, twins = (
            np.frombuffer(x, np.int64) for x in (self.side_a.links, self.side_b.links, self.twins)
        )
        links_a[values], links_b[others], twins[values] = values, values, others
        return list(paired[~is_single].tolist())

    def add_pieces(
        self, values_a: Sequence[int], values_b: Sequence[int], batching: Batching, is_guess: bool = False
    ) -> Match | None:
        """Values that cannot be compared, such as each batch's own mean, stay unmatched."""
        found = batching.measure(values_a, values_b)
        return found and self.add(Match(tuple(values_a), tuple(values_b), found, is_guess, batching))

    def outputs(self, index: int, partner: int) -> Iterable[tuple[int, int]]:
        """Kernels for other devices return extra scratch tensors among their outputs, so those are paired by size."""
        here, there = self.a.recording.values_at(index), self.b.recording.values_at(partner)
        if len(here) == len(there) or not here or not there:
            return zip(here, there)
        # A backward kernel leaves out the gradients that nothing needs, which may be the first.
        start = self.a.size_of(here[0]) == self.b.size_of(there[0]) or not self.a.is_backward(here[0])
        pairs, free = [(here[0], there[0])][:start], list(there[start:])
        for value in here[start:]:
            other = next((each for each in free if self.b.size_of(each) == self.a.size_of(value)), None)
            if other is not None:
                pairs.append((value, other))
                free.remove(other)
        return pairs

    def count(self) -> int:
        links = column(self.side_a.links)
        return int(np.count_nonzero(links == np.arange(len(links))))

    def has_leftovers(self) -> bool:
        return all(side.unpaired() for side in self.sides)

    def common_link(self, value_a: int, value_b: int) -> int:
        """The match that these two values are in together, or -1."""
        link = self.side_a.links[value_a]
        if link >= 0 and link == self.side_b.links[value_b]:
            return link
        if (value_a, value_b) in self.operands:
            return self.operands[value_a, value_b].link
        link = self.side_a.link_of(value_a)
        return link if link == self.side_b.link_of(value_b) else -1

    @cached_property
    def batch_loops(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """For each side, from the first to the last of the calls that together stand for a call of the other."""
        matches = {match.batching: match for match in self.matches.values() if match.batching}
        here, there = (
            [(recording.producers[own[0]], recording.producers[own[-1]]) for own in values]
            for recording, values in (
                (self.a.recording, [match.values_a for match in matches.values()]),
                (self.b.recording, [match.values_b for match in matches.values()]),
            )
        )
        return here, there

    def batchings(self) -> list[Batching]:
        return list(dict.fromkeys(match.batching for match in self.matches.values() if match.batching))
