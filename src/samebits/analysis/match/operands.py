"""Matches what two partners read in the same place, and the runs' last results, whether they agree or not."""

import itertools
from collections.abc import Iterator

import numpy as np

from samebits.analysis import measure
from samebits.analysis.match.by_content import guess_match
from samebits.analysis.match.matching import Group, Match, Matching, MatchSide
from samebits.analysis.measure import Measure, Way
from samebits.analysis.trace import views
from samebits.analysis.trace.trace import FEEDS_RESULTS, column
from samebits.recording.records import EXIT, WATCH, Read

_MOST_RETURNED = 64
_RELATED = 0.8  # a relative distance; unrelated tensors are 1 or more apart


def match_operands(matching: Matching) -> None:
    a, b = matching.a, matching.b
    has_batchings = bool(matching.groups) or bool(matching.batchings())
    for index in _reading_other_values(matching):
        partner = matching.side_a.partners[index]
        if index in matching.groups:
            if index == matching.groups[index].operations_a[0]:
                _match_for_group(matching, matching.groups[index])
            continue
        if not (a.levels[index] and b.levels[partner]):
            continue
        outputs = list(matching.outputs(index, partner))
        for value, other in outputs:
            rests = a.recording.value_rests[value], b.recording.value_rests[other]
            if min(rests) >= 0:
                _match(matching, *rests, has_batchings)
        if any(a.hashes[value] != b.hashes[other] for value, other in outputs):
            is_guess = any(value in matching.matches for value, _ in outputs)
            for read_a, read_b in operand_pairs(matching, index, partner):
                if not _match_rearranged(matching, read_a, read_b):
                    _match(matching, read_a.value, read_b.value, has_batchings, is_guess)


def match_parameters(matching: Matching) -> None:
    """By their names, where no partners read them: one run's layer may be fused, and the other's spelt out."""
    a, b = matching.a, matching.b
    if matching.resumption is not None or not matching.has_leftovers():
        return
    here, there = map(_applied_alone, matching.sides)
    for name in sorted(here.keys() & there.keys()):
        value, other = here[name], there[name]
        is_alike = a.recording.layout_of(value).shape == b.recording.layout_of(other).shape
        if is_alike and a.hashes[value] != b.hashes[other] and (match := _match(matching, value, other, False)):
            for side, own in zip(matching.sides, (value, other)):
                if side.links[own] < 0:
                    side.links[own] = match.link


def _applied_alone(side: MatchSide) -> dict[str, int]:
    """The first value of each parameter that an operation without a partner computes with."""
    trace, found = side.trace, {}  # type: ignore[var-annotated]
    for index in filter(trace.is_computation, side.unpaired()):
        for value in side.recording.reads_at(index):
            if value in side.recording.parameters and value in trace.parameters:
                found.setdefault(trace.parameters[value], side.through_copies(value))
    return found


def _reading_other_values(matching: Matching) -> list[int]:
    """The paired operations of a, without those whose operands are already matched in their places."""
    a, b = matching.a.recording, matching.b.recording
    partners = column(matching.side_a.partners)
    paired = np.flatnonzero(partners >= 0)
    starts_a, starts_b = column(a.first_reads), column(b.first_reads)
    counts = np.diff(starts_a)[paired]
    is_as_many = counts == np.diff(starts_b)[partners[paired]]
    alike, counts = paired[is_as_many], counts[is_as_many]
    readers = np.repeat(alike, counts)
    positions = np.arange(len(readers)) - np.repeat(np.cumsum(counts) - counts, counts)
    links_a = column(matching.side_a.links)[column(a.read_values)[starts_a[readers] + positions]]
    links_b = column(matching.side_b.links)[column(b.read_values)[starts_b[partners[readers]] + positions]]
    partly_written = column(a.producers)[column(a.value_rests) >= 0]
    others = (
        paired[~is_as_many],
        readers[(links_a != links_b) | (links_a < 0)],
        partly_written[partners[partly_written] >= 0],
    )
    return sorted({*np.concatenate(others).tolist(), *matching.groups})


def is_positional(matching: Matching, index: int, partner: int) -> bool:
    """Backward kernels for different devices take their arguments in different orders."""
    a, b = matching.a.recording, matching.b.recording
    may_order_otherwise = a.name_at(index) != b.name_at(partner) and matching.a.kind_at(index).family.endswith(
        "_backward"
    )
    return len(a.reads_at(index)) == len(b.reads_at(partner)) and not may_order_otherwise


def operand_pairs(matching: Matching, index: int, partner: int) -> Iterator[tuple[Read, Read]]:
    """By their place, or else by their matches and then their sizes."""
    here, there = matching.a.recording[index].reads, matching.b.recording[partner].reads
    if is_positional(matching, index, partner):
        yield from ((x, y) for x, y in zip(here, there) if x.value >= 0 and y.value >= 0)
        return
    side_a, side_b = matching.sides
    common = {side_a.link_of(read.value) for read in here} & {side_b.link_of(read.value) for read in there} - {-1}
    left = [read for read in there if read.value >= 0 and side_b.link_of(read.value) not in common]
    for read in (read for read in here if read.value >= 0 and side_a.link_of(read.value) not in common):
        other = next((each for each in left if matching.b.size_of(each.value) == matching.a.size_of(read.value)), None)
        if other is not None:
            left.remove(other)
            yield read, other


def _match(matching: Matching, value: int, other: int, has_batchings: bool, is_guess: bool = False) -> Match | None:
    a, b = matching.a, matching.b
    if matching.common_link(value, other) >= 0 or (has_batchings and a.size_of(value) != b.size_of(other)):
        return None
    is_whole = a.recording.value_rests[value] < 0 and b.recording.value_rests[other] < 0
    found = Measure(None if is_whole and a.hashes[value] == b.hashes[other] else measure.distance(a, value, b, other))
    if is_guess or any(
        link in matching.matches for link in (matching.side_a.links[value], matching.side_b.links[other])
    ):
        found = measure.in_the_best_order(a, value, b, other)
    match = matching.operands[value, other] = matching.add(Match((value,), (other,), found))
    return match


def _match_for_group(matching: Matching, group: Group) -> None:
    reads = [[side.recording.reads_at(index) for index in indices] for side, indices in zip(matching.sides, group[:2])]
    if len({len(each) for calls in reads for each in calls}) > 1:
        return
    for operand_a, operand_b in zip(zip(*reads[0]), zip(*reads[1])):
        values_a, values_b = (
            tuple(dict.fromkeys(map(side.through_copies, values)))
            for side, values in zip(matching.sides, (operand_a, operand_b))
        )
        if min(*values_a, *values_b) < 0 or matching.common_link(values_a[0], values_b[0]) >= 0:
            continue
        # What one call leaves for the next, such as a running mean, is no operand of them all.
        if not any(matching.a.recording.producers[value] in group.operations_a for value in values_a) and not any(
            matching.b.recording.producers[value] in group.operations_b for value in values_b
        ):
            match = matching.add_pieces(values_a, values_b, group.batching)
            if match is not None:
                matching.operands[values_a[0], values_b[0]] = match


def _match_rearranged(matching: Matching, read_a: Read, read_b: Read) -> bool:
    """One side may copy a transposed view that the other reads as it is. The two sketches then say nothing."""
    a, b, values = matching.a, matching.b, (read_a.value, read_b.value)
    count, links = a.sizes[read_a.layout], (matching.side_a.links[values[0]], matching.side_b.links[values[1]])
    if links[0] == links[1] >= 0 or values in matching.operands or count != b.sizes[read_b.layout]:
        return False
    if views.is_as_written(a.recording, read_a) and views.is_as_written(b.recording, read_b):
        return False
    some = views.some_places(count)
    own_a, own_b = views.places_in_value(a.recording, read_a, some), views.places_in_value(b.recording, read_b, some)
    if own_a is None or own_b is None or (own_a == own_b and a.size_of(values[0]) == b.size_of(values[1])):
        return False
    if a.hashes[values[0]] == b.hashes[values[1]] and count < a.size_of(values[0]):
        return False  # other slices of the same data
    (source_a, places_a, is_narrowed_a), (source_b, places_b, is_narrowed_b) = map(
        _source, matching.sides, (read_a, read_b), (some, some)
    )
    link = matching.side_a.links[source_a]
    if link >= 0 and link == matching.side_b.links[source_b]:
        if places_a is None or places_a != places_b:
            return False
        if not is_narrowed_a and not is_narrowed_b:
            matching.operands[values] = Match(values[:1], values[1:], Measure(None, Way.IN_ANY_ORDER), link=link)
            return True
    elif not measure.could_be_rearranged(a, values[0], b, values[1]):
        return False
    found = measure.in_any_order(a, values[:1], b, values[1:]) or Measure(measure.UNMEASURED, Way.IN_ANY_ORDER)
    matching.operands[values] = matching.add(Match(values[:1], values[1:], found))
    return True


def _source(side: MatchSide, read: Read, places: views.Places) -> tuple[int, views.Places | None, bool]:
    """Follows elements back over copies that only this run makes: to which value, where, and if one narrowed."""
    trace, recording, is_narrowed = side.trace, side.recording, False
    found = views.places_in_value(recording, read, places)
    while found is not None and side.links[read.value] < 0 and trace.origins[read.value] != read.value:
        earlier = recording[recording.producers[read.value]].reads[0]
        if trace.sizes[earlier.layout] != trace.size_of(read.value) or recording.value_rests[read.value] >= 0:
            break  # it was broadcast, or copied into a part
        before, after = trace.elements[earlier.layout].unit, trace.elements[read.layout].unit
        is_narrowed |= after > before or (before > 0 and after == 0)  # integers have no unit
        read, found = earlier, views.places_in_value(recording, earlier, found)
    return read.value, found, is_narrowed


def match_results(matching: Matching) -> None:
    """Results without a partner are paired by what they show, and then from the last backwards while they compare."""
    a, b = matching.a, matching.b
    if a.is_partial or b.is_partial:
        return
    alone_a, alone_b = _lone_results(matching.side_a, b.results), _lone_results(matching.side_b, a.results)
    _match_by_what_they_show(matching, alone_a, alone_b)
    for in_libraries in (True, False):
        here, there = (
            [index for index in alone if index not in taken and (in_libraries or not trace.is_in_library(index))]
            for trace, alone, taken in ((a, alone_a, matching.ends), (b, alone_b, set(matching.ends.values())))
        )
        pairs = zip(here, there)
        matching.ends.update(itertools.takewhile(lambda pair: _match_result(matching, *pair), pairs))
    for step in (1, -1):
        _match_returned(matching, step)


def _match_returned(matching: Matching, step: int) -> None:
    """An exported model's output goes with the nearest value of its shape that the other run goes on from.

    It may be too far off to be matched by content, and NumPy hides its way to the results.
    """
    side, other = matching.sides[::step]
    ends = set(matching.ends if step > 0 else matching.ends.values())
    alone = (index for index in side.trace.returned if side.partners[index] < 0 and index not in ends)
    values = [v for index in alone for v in side.recording.reads_at(index) if side.links[v] < 0]
    free: dict[tuple[int, ...], list[int]] = {}
    for index in other.unpaired() if values else ():
        if other.trace.levels[index] == FEEDS_RESULTS and not other.trace.kind_at(index).is_result:
            for each in filter(other.trace.is_activation, other.recording.values_at(index)[:1]):
                free.setdefault(other.recording.layout_of(each).shape, []).append(each)
    for value in values[-_MOST_RETURNED:]:
        candidates = [each for each in free.get(side.recording.layout_of(value).shape, ()) if other.links[each] < 0]
        gaps = {each: measure.distance(side.trace, value, other.trace, each) for each in candidates[::-1]}
        relative = {each: found.gap / found.magnitude for each, found in gaps.items() if found and found.magnitude}
        if relative:
            nearest = min(relative, key=relative.__getitem__)
            guess_match(matching, *(value, nearest if relative[nearest] < _RELATED else candidates[-1])[::step])


def _match_by_what_they_show(matching: Matching, alone_a: list[int], alone_b: list[int]) -> None:
    def shown(side: MatchSide, index: int) -> tuple[int, int] | None:
        reads = side.recording.reads_at(index)
        link = side.link_of(reads[0]) if len(reads) == 1 and side.recording.name_at(index) == EXIT else -1
        is_whole = link >= 0 and side.trace.first_size(index) == side.trace.size_of(reads[0])
        return (link, side.trace.first_size(index)) if is_whole else None

    partners = {shown(matching.side_b, index): index for index in reversed(alone_b)}
    for index in alone_a:
        key = shown(matching.side_a, index)
        if key is not None and key in partners and _match_result(matching, index, partner := partners.pop(key)):
            matching.ends[index] = partner


def _lone_results(side: MatchSide, others: list[int]) -> list[int]:
    trace, paired = side.trace, set(others)
    return [
        index
        for index in reversed(trace.results)
        if side.partners[index] not in paired
        and index not in side.skipped
        and trace.recording.values_at(index)
        and not trace.is_condition(index)
    ]


def _match_result(matching: Matching, index: int, partner: int) -> bool:
    a, b = matching.a, matching.b
    value, other = a.recording.first_values[index], b.recording.first_values[partner]
    if a.recording.name_at(index) == b.recording.name_at(partner) == WATCH:
        return False  # they have other names, or they would be partners
    if matching.common_link(value, other) >= 0:
        return True
    if a.size_of(value) == b.size_of(other):
        return _match(matching, value, other, has_batchings=False) is not None
    for batching in matching.batchings()[-1:]:
        if (match := matching.add_pieces((value,), (other,), batching)) is not None:
            matching.operands[value, other] = match
            return True
    return False
