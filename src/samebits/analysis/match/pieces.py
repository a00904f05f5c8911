"""Groups the calls of one line that handle the same samples in other pieces: batches, padding, a cache, or ranks."""

import bisect
import collections
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from samebits.analysis.match import tokens
from samebits.analysis.match.batching import Batching
from samebits.analysis.match.matching import Group, Matching
from samebits.analysis.trace import places
from samebits.analysis.trace.trace import Trace
from samebits.operators import MATRIX_PRODUCTS, SIZED_BY_DATA

Calls = tuple[list[int], list[int]]  # of one operation, in each run


class Piece(NamedTuple):
    """Passes through the model that cover the same samples."""

    passes_a: range
    passes_b: range
    batching: Batching


def pair_pieces(matching: Matching) -> None:
    a, b = matching.a, matching.b
    found_a, found_b = _tokens(matching)
    places_a, places_b = (
        tokens.occurrences(found_a, matching.side_a.partners),
        tokens.occurrences(found_b, matching.side_b.partners),
    )
    sized_a, sized_b = _sized_by_data(a), _sized_by_data(b)
    by_ratio: dict[Fraction, list[Calls]] = {}
    for token in sorted(
        places_a.keys() & places_b.keys(), key=lambda token: (len(places_a[token]), places_a[token][0])
    ):
        here, there = places_a[token], places_b[token]
        by_ratio.setdefault(Fraction(len(here), len(there)), []).append((here, there))
    found: list[Group] = []
    for ratio, candidates in by_ratio.items():
        chosen = [calls for calls in candidates if not (calls[0][0] in sized_a and calls[1][0] in sized_b)]
        pieces = pieces_of(a, b, chosen)
        groups = [
            group
            for calls in (_batched(a, b, sorted(candidates), pieces) if ratio == 1 else sorted(candidates))
            for group in groups_of(calls, pieces)
            if not (ratio == 1 and group.operations_a[0] in sized_a)
        ]
        for group in groups:
            has_outputs = all(trace.recording.values_at(i) for trace, calls in zip((a, b), group[:2]) for i in calls)
            if has_outputs and not a.recording.site_at(group.operations_a[0]).backward:
                group.batching.add_voter(first_outputs(a, group.operations_a), first_outputs(b, group.operations_b))
        is_exact = any(_pattern(_sizes(a, here), _sizes(b, there)) for here, there in chosen)
        found += groups if is_exact or any(piece.batching.tokens for piece in pieces) else []
    for group in _with_known_rows(found):
        index, partner = group.operations_a[0], group.operations_b[0]
        is_as_large = a.first_size(index) == b.first_size(partner) and not _is_repacked(a, index, b, partner)
        if _numbers(group) == (1, 1) and is_as_large:
            matching.pair(index, partner)
        else:
            matching.pair_group(group)


def _tokens(matching: Matching) -> list[list[int]]:
    """By line where both runs have the line, since a module's lines may run unequally often. Otherwise by module."""
    by_line, by_module = (tokens.tokens(matching, place) for place in (places.own_line, places.module_or_line))
    shared = set(by_line[0]).intersection(by_line[1])
    found = [[own if own in shared else ~other for own, other in zip(*each)] for each in zip(by_line, by_module)]
    # One line may apply several weights, as a recurrent layer does, and each as often as it likes.
    names = [_weight_names(trace) for trace in (matching.a, matching.b)]
    numbers, common = dict[tuple[int, str], int](), set(names[0].values()).intersection(names[1].values())
    for own, of_layers in zip(found, names):
        for index, name in of_layers.items():
            if name in common:
                own[index] = numbers.setdefault((own[index], name), len(found[0]) + len(found[1]) + len(numbers))
    return found


def _weight_names(trace: Trace) -> dict[int, str]:
    """For each product that applies a parameter."""
    recording, found = trace.recording, {}
    for index in trace.indices_where(lambda kind: kind.family in MATRIX_PRODUCTS):
        for weight in map(trace.origins.__getitem__, recording.reads_at(index)[-1:]):
            if name := trace.parameters.get(trace.weights.get(weight, weight)):
                found[index] = name
    return found


def _batched(a: Trace, b: Trace, candidates: list[Calls], pieces: list[Piece]) -> Iterator[Calls]:
    """Of lines that run equally often, those with other sizes, and what sums up each of several unequal batches."""
    are_several = any(len(piece.passes_a) > 1 for piece in pieces)
    members: set[int] = set()
    for here, there in candidates:
        producers = (a.recording.producers[value] for value in a.recording.reads_at(here[0]) if value >= 0)
        is_unlike = _sizes(a, here) != _sizes(b, there) or _is_repacked(a, here[0], b, there[0])
        if is_unlike or (are_several and not members.isdisjoint(producers)):
            members.add(here[0])
            yield here, there


def _is_repacked(a: Trace, index: int, b: Trace, partner: int) -> bool:
    """As many tokens in another number of sequences, as when a batch is packed into one row."""
    here, there = (
        tuple(n for value in trace.recording.values_at(each)[:1] for n in trace.recording.layout_of(value).shape)
        for trace, each in ((a, index), (b, partner))
    )
    is_alike = len(here) == len(there) > 2 and here[-1] == there[-1] and math.prod(here) == math.prod(there)
    return is_alike and here[0] != there[0] and 1 in (here[0], there[0])


def _with_known_rows(groups: list[Group]) -> Iterator[Group]:
    """A line that runs less often than the layers, as a training loss does, takes the rows of the nearest layer."""
    known = sorted((group for group in groups if group.batching.tokens), key=lambda group: group.operations_a[0])
    starts = [group.operations_a[0] for group in known]
    for group in groups:
        place = bisect.bisect(starts, group.operations_a[0])
        near = [each for each in known[max(0, place - 1) : place + 1] if _numbers(each) == _numbers(group)]
        if near and not group.batching.tokens:
            nearest = min(near, key=lambda each: abs(each.operations_a[0] - group.operations_a[0]))
            group = group._replace(batching=nearest.batching)
        yield group


def _numbers(group: Group) -> tuple[int, int]:
    return len(group.operations_a), len(group.operations_b)


def pieces_of(a: Trace, b: Trace, candidates: list[Calls]) -> list[Piece]:
    """The rarest operation that has other sizes runs once in each pass. `candidates` come rarest first."""
    for here, there in candidates:
        if pattern := _pattern(_sizes(a, here), _sizes(b, there)):
            return [Piece(*passes, Batching(a, b)) for passes in pattern]
    unlike = [calls for calls in candidates if _has_other_sizes(a, calls[0], b, calls[1])]
    unlike = (
        unlike
        if any(a.kind_at(here[0]).is_weighted for here, _ in unlike)
        else [calls for calls in candidates if _is_repacked(a, calls[0][0], b, calls[1][0])]
    )
    layer = next((calls for calls in unlike if a.kind_at(calls[0][0]).is_weighted), None)
    if layer is None:
        return []
    passes = len(unlike[0][0]), len(unlike[0][1])
    per_pass, left_over = divmod(len(layer[0]), passes[0])
    firsts = layer[0][::per_pass], layer[1][::per_pass]
    if passes[0] == passes[1] and not left_over and _is_generation(_sizes(a, firsts[0]), _sizes(b, firsts[1])):
        return [Piece(range(n, n + 1), range(n, n + 1), Batching(a, b, is_cached=True)) for n in range(passes[0])]
    steps = _by_step(a, firsts[0]), _by_step(b, firsts[1])
    if left_over or len(steps[0]) != len(steps[1]):
        steps = [range(passes[0])], [range(passes[1])]
    return [Piece(*each, Batching(a, b)) for each in zip(*steps)]


def _is_generation(here: list[int], there: list[int]) -> bool:
    """One run goes over a growing sequence again in each pass, and so covers all that the other's pass does."""
    few, many = sorted((here, there), key=sum)
    return all(map(operator.le, few, many)) and 2 * sum(map(operator.lt, many, many[1:])) >= len(many) > 1


def _has_other_sizes(a: Trace, here: list[int], b: Trace, there: list[int]) -> bool:
    """Not so if one run only does more of the same, as with a warm-up pass."""
    sizes_a, sizes_b = collections.Counter(_sizes(a, here)), collections.Counter(_sizes(b, there))
    return not (sizes_a <= sizes_b or sizes_b <= sizes_a)


def groups_of(calls: Calls, pieces: list[Piece]) -> list[Group]:
    here, there = calls
    if not pieces or len(here) % pieces[-1].passes_a.stop:
        return []
    per_pass = len(here) // pieces[-1].passes_a.stop
    return [
        Group(
            tuple(here[number * per_pass + turn] for number in piece.passes_a),
            tuple(there[number * per_pass + turn] for number in piece.passes_b),
            piece.batching,
        )
        for piece in pieces
        for turn in range(per_pass)
    ]


def first_outputs(trace: Trace, indices: Sequence[int]) -> tuple[int, ...]:
    return tuple(trace.recording.first_values[index] for index in indices)


def _sizes(trace: Trace, indices: list[int]) -> list[int]:
    return list(map(trace.first_size, indices))


def _by_step(trace: Trace, indices: list[int]) -> list[range]:
    """A layer's calls, cut wherever its weight has been updated."""
    origins = [[trace.origins[value] for value in trace.recording.reads_at(index) if value >= 0] for index in indices]
    updates = [{value for value in read if trace.weights.get(value, value) != value} for read in origins]
    cuts = [0, *(n for n in range(1, len(updates)) if updates[n] != updates[n - 1]), len(updates)]
    return list(map(range, cuts, cuts[1:]))


def _sized_by_data(trace: Trace) -> set[int]:
    """Operations whose sizes follow from a selection, such as boxes over a threshold. Other sizes are a result."""
    recording, found = trace.recording, set()
    if not any(kind.family in SIZED_BY_DATA or kind.family == "index" for kind in trace.kinds):
        return set()
    for index in range(len(recording)):
        reads, kind = [value for value in recording.reads_at(index) if value >= 0], trace.kind_at(index)
        by_mask = kind.family == "index" and any(recording.layout_of(value).dtype == "bool" for value in reads[1:])
        if (
            by_mask
            or kind.family in SIZED_BY_DATA
            or (not kind.is_weighted and reads and recording.producers[max(reads, key=trace.size_of)] in found)
        ):
            found.add(index)
    return found


def _pattern(here: list[int], there: list[int]) -> list[tuple[range, range]] | None:
    """Where both sides cover the same number of elements: the runs of calls that end together."""
    if here == there or sum(here) != sum(there) or 0 in here or 0 in there:
        return None
    if len(here) == len(there) and not (_is_batched(here) and _is_batched(there)):
        return None  # the same pieces in another order, as from shuffled data
    pattern = []
    i = j = start_i = start_j = lead = 0
    while i < len(here) or j < len(there):
        if lead <= 0 and i < len(here):
            lead, i = lead + here[i], i + 1
        else:
            lead, j = lead - there[j], j + 1
        if not lead:
            pattern.append((range(start_i, i), range(start_j, j)))
            start_i, start_j = i, j
    return pattern


def _is_batched(sizes: list[int]) -> bool:
    return len(set(sizes[:-1])) == 1 and sizes[-1] <= sizes[0]
