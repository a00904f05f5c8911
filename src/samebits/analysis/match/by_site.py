"""Pairs the operations that the same code ran, by their source lines and their dataflow."""

import bisect
from collections.abc import Hashable
from functools import cached_property

from samebits.analysis.arguments import changed_arguments
from samebits.analysis.match import tokens
from samebits.analysis.match.in_order import pairs_in_order
from samebits.analysis.match.matching import Matching
from samebits.analysis.match.updates import SEVERAL, parameters_served
from samebits.analysis.trace import places
from samebits.analysis.trace.trace import Trace
from samebits.recording.records import INPUT

_MOST_BEFORE_A_CALL = 32  # entries of data, and casts of it
_LOOK_AHEAD = 8  # calls of one line


def pair_in_order(matching: Matching) -> None:
    """The usual case: the runs do the same things in the same order, apart from extras."""
    a, b = matching.a, matching.b
    found = None if _has_threads(matching) else pairs_in_order(a, b, *tokens.tokens(matching, places.whole_stack))
    if found is not None:
        matching.side_a.partners, matching.side_b.partners = found


def pair_by_site(matching: Matching) -> None:
    for place in (places.whole_stack, places.own_line):
        if all(-1 in side.partners for side in matching.sides):
            _Pairing(matching).pair_all(*tokens.tokens(matching, place))


def pair_data_by_content(matching: Matching) -> None:
    """Two implementations may load their weights on one line, and first read them in another order."""
    a, b, partners = matching.a, matching.b, matching.side_a.partners

    def content(run: Trace, index: int) -> Hashable:
        return run.hashes[run.recording.first_values[index]], run.first_size(index)

    here = [i for i in a.recording.indices_named(INPUT) if partners[i] >= 0 and i not in matching.groups]
    here = [i for i in here if content(a, i) != content(b, partners[i])]
    here = [i for i in here if all(partners[reader] < 0 for reader in a.readers_of(a.recording.first_values[i]))]
    there = [partners[index] for index in here]
    by_content = {content(b, partner): partner for partner in there}
    twins = {index: by_content.pop(content(a, index)) for index in here if content(a, index) in by_content}
    taken = set(twins.values())
    others = (partner for partner in there if partner not in taken)
    for index in here:
        matching.pair(index, twins[index] if index in twins else next(others))


def _has_threads(matching: Matching) -> bool:
    return any(any(side.recording.threads) for side in matching.sides)


class _Pairing:
    def __init__(self, matching: Matching) -> None:
        self.a, self.b = matching.a, matching.b
        self.partners_a, self.partners_b = matching.side_a.partners, matching.side_b.partners
        self._has_threads = _has_threads(matching)
        self._skipped = matching.side_a.skipped, matching.side_b.skipped

    def pair_all(self, found_a: list[int], found_b: list[int]) -> None:
        """An operation goes with the one that has its token and its inputs; failing that, with the next in order."""
        places_a, places_b = tokens.occurrences(found_a, self.partners_a), tokens.occurrences(found_b, self.partners_b)
        shared = places_a.keys() & places_b.keys()
        by_inputs: dict[Hashable, list[int]] = {}
        for token in shared:
            for index in reversed(places_b[token]):
                by_inputs.setdefault(self._signature_in_b(token, index), []).append(index)
        candidates = sorted(index for token in shared for index in places_a[token])
        next_places = dict.fromkeys(shared, 0)
        as_used_b = {token: _as_used(self.b, places_b[token]) for token in shared}

        for index in _as_used(self.a, candidates):
            token = found_a[index]
            if self.partners_a[index] >= 0:
                continue
            is_regular = len(places_a[token]) == len(places_b[token])
            # Data that comes in, or results that go out, in another order are a difference, not a misalignment.
            goes_by_order = is_regular and not self._has_threads and self._is_at_the_edge(index)
            partner = -1 if goes_by_order else self._with_same_inputs(by_inputs, token, index)
            if partner < 0 and is_regular:
                calls = as_used_b[token]
                while next_places[token] < len(calls) and self.partners_b[calls[next_places[token]]] >= 0:
                    next_places[token] += 1
                partner = self._next_of(calls[next_places[token] : next_places[token] + _LOOK_AHEAD], index)
            if partner >= 0:
                self._pair(index, partner)

        following = self._following_partners()
        cursor, scanned = -1, 0
        for index in candidates:
            cursor = next(
                (self.partners_a[i] for i in range(index - 1, scanned - 1, -1) if self.partners_a[i] >= 0), cursor
            )
            scanned = index
            if self.partners_a[index] < 0:
                partner = self._with_same_inputs(by_inputs, found_a[index], index)
                if partner < 0:
                    partner = self._next_between(places_b[found_a[index]], cursor, following[index], index)
                if partner >= 0:
                    self._pair(index, partner)

    def _next_of(self, calls: list[int], index: int) -> int:
        """Parameters go by name, since kernels take them in different orders: MPS's `linear` has its bias last."""
        if calls and self.a.kind_at(index).is_source and (name := _parameter_at(self.a, index)):
            namesakes = (i for i in calls if self.partners_b[i] < 0 and _parameter_at(self.b, i) == name)
            return next(namesakes, calls[0])
        return calls[0] if calls else -1

    def _for_the_same_parameter(self, calls: list[int], index: int) -> list[int]:
        """An optimizer skips parameters without a gradient, so its next update may be another parameter's."""
        a, b = self.a, self.b
        root = self._served[0].get(index, SEVERAL) if calls else SEVERAL
        if root not in a.parameters or b.parameters.get(twin := self._twin(root)) != a.parameters[root]:
            return calls
        return [partner for partner in calls if self._served[1].get(partner, SEVERAL) in (twin, SEVERAL)]

    @cached_property
    def _served(self) -> tuple[dict[int, int], dict[int, int]]:
        return parameters_served(self.a), parameters_served(self.b)

    def _is_at_the_edge(self, index: int) -> bool:
        return self.a.kind_at(index).is_result or not self.a.recording.reads_at(index)

    def _following_partners(self) -> list[int]:
        following, latest = [0] * len(self.partners_a), len(self.partners_b)
        for index in reversed(range(len(following))):
            following[index] = latest = self.partners_a[index] if self.partners_a[index] >= 0 else latest
        return following

    def _next_between(self, calls: list[int], low: int, high: int, index: int) -> int:
        start = bisect.bisect_right(calls, low)
        free = [
            partner for partner in calls[start : start + _LOOK_AHEAD] if partner < high and self.partners_b[partner] < 0
        ]
        free = self._for_the_same_parameter(free, index)
        if self._skipped[0] or self._skipped[1]:  # state that is lost leaves one side's optimizer with fewer steps
            is_update = self.a.recording.first_values[index] in self.a.weights
            free = [each for each in free if (self.b.recording.first_values[each] in self.b.weights) == is_update]
        alike = [partner for partner in free if self.a.first_size(index) == self.b.first_size(partner)]
        # Arithmetic on another size and with another constant is another step of the line, as in two optimisers.
        own = self.a.recording[index]
        if self.a.kind_at(index).is_arithmetic:
            others = ((partner, self.b.recording[partner]) for partner in free)
            free = [
                partner for partner, other in others if own.name == other.name and not changed_arguments(own, other)
            ]
        choices = alike or free
        if len(choices) > 1:
            return max(choices, key=lambda partner: self._likeness(index, partner))
        return choices[0] if choices else -1

    def _likeness(self, index: int, partner: int) -> tuple[int, bool]:
        """For a line that calls one operator more often on one side: the inputs in common, then equal arguments."""
        a, b = self.a, self.b
        reads = zip(a.recording.reads_at(index), b.recording.reads_at(partner))
        common = sum(min(x, y) >= 0 and self._twin(a.origins[x]) == b.origins[y] for x, y in reads)
        return common, not changed_arguments(a.recording[index], b.recording[partner])

    def _signature_in_b(self, token: int, index: int) -> Hashable:
        reads = [self.b.origins[value] for value in self.b.recording.reads_at(index) if value >= 0]
        return _signature(self.b, token, index, reads)

    def _with_same_inputs(self, by_inputs: dict[Hashable, list[int]], token: int, index: int) -> int:
        reads = [self._twin(self.a.origins[value]) for value in self.a.recording.reads_at(index) if value >= 0]
        waiting = by_inputs.get(_signature(self.a, token, index, reads))
        while waiting:
            if self.partners_b[partner := waiting.pop()] < 0:
                return partner
        return -1

    def _twin(self, value: int) -> int:
        recording = self.a.recording
        producer = recording.producers[value]
        partner = self.partners_a[producer]
        return self.b.recording.first_values[partner] + value - recording.first_values[producer] if partner >= 0 else -1

    def _pair(self, index: int, partner: int) -> None:
        self.partners_a[index], self.partners_b[partner] = partner, index
        # Data is first read at `.to(device)` on one side and at its use on the other, so it is paired by its reader.
        a, b = self.a, self.b
        for value, other in zip(a.recording.reads_at(index), b.recording.reads_at(partner)):
            if value >= 0 and other >= 0:
                source, twin = a.recording.producers[a.origins[value]], b.recording.producers[b.origins[other]]
                is_skipped = source in self._skipped[0] or twin in self._skipped[1]
                if self.partners_a[source] < 0 and self.partners_b[twin] < 0 and not is_skipped:
                    kind = a.kind_at(source)
                    if kind.is_source and kind.family == b.kind_at(twin).family:
                        self.partners_a[source], self.partners_b[twin] = twin, source


def _parameter_at(run: Trace, index: int) -> str | None:
    return run.parameters.get(run.recording.first_values[index])


def _as_used(run: Trace, indices: list[int]) -> list[int]:
    """In order, except that a call's new data goes by argument: autocast reads the arguments from last to first."""
    recording = run.recording

    def place(index: int) -> tuple[int, int]:
        sites = set()
        for reader in range(index + 1, min(index + _MOST_BEFORE_A_CALL, len(recording))):
            if recording.name_at(reader) == INPUT:
                continue
            sites.add(recording.site_numbers[reader])
            if len(sites) > 1:
                break
            if run.kind_at(reader).family != "copy":
                sources = [run.origins[value] for value in recording.reads_at(reader) if value >= 0]
                if run.kind_at(reader).family == "linear":  # MPS's, where other devices run addmm with its bias first
                    sources = sources[2:] + sources[:2]
                return reader, [*sources, recording.first_values[index]].index(recording.first_values[index])
        return index, 0

    data = iter(sorted((index for index in indices if recording.name_at(index) == INPUT), key=place))
    return [next(data) if recording.name_at(index) == INPUT else index for index in indices]


def _signature(run: Trace, token: int, index: int, reads: list[int]) -> Hashable:
    """An operation without inputs is known by its values. It is hashed to keep a million of them small."""
    if reads:
        return hash((token, run.first_size(index), *reads))
    return hash((token, None, *(run.hashes[value] for value in run.recording.values_at(index))))
