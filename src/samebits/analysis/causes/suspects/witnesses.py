"""Clears the operations of a stretch whose values the other run has too, in any order, pieces or repetition.

Such values cannot be matched, since no distance between them is known. Their moments still agree to the last digits,
which they would not if anything before them were wrong.
"""

import bisect
import collections
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from samebits.analysis import measure
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.match.by_content import agrees
from samebits.analysis.trace import places
from samebits.numerics import CLEAR, tolerance_for
from samebits.operators import MOVES_ONLY
from samebits.recording.dtypes import FLOAT32_UNIT

_FEWEST_ELEMENTS = 8  # fewer have alike moments by chance


class _Series(NamedTuple):
    """What one operation gives in all of its calls."""

    values: list[int]
    outline: tuple[float, float]  # ratios of moments that no factor, repetition or padding with zeros changes
    largest: float

    def is_like(self, other: "_Series", precision: float) -> bool:
        return math.dist(self.outline, other.outline) <= precision


class Witnessed(NamedTuple):
    right: dict[Side, set[int]]
    right_but_for_a_factor: dict[Side, set[int]]  # these include the former
    factor: float | None = None  # b's output is this many times a's


def witnessed(clue: Clue) -> Witnessed:
    precision = max(clue.input_distance, clue.difference.unit, FLOAT32_UNIT) * CLEAR
    found = Witnessed({side: set() for side in clue.sides}, {side: set() for side in clue.sides})
    if precision > tolerance_for(FLOAT32_UNIT) * CLEAR or clue.relative < CLEAR * precision:
        return found
    given = [each for side in clue.sides for each in _series(side, _given(side))]
    made = {
        side: [each for each in _series(side, _made(side)) if not any(each.is_like(x, precision) for x in given)]
        for side in clue.sides
    }
    for side in clue.sides:
        # Operations whose outputs are right, and those of which only the operands are known to be.
        exact, scaled = (_going_into_matches(clue, side), list[int]()), (list[int](), list[int]())
        for own in made[side]:
            alike = [each.largest for each in made[clue.other(side)] if own.is_like(each, precision)]
            makers = [side.recording.producers[value] for value in own.values]
            # An operation is not cleared by one of its outputs, and the last one is known to be wrong.
            is_all = len(side.recording.values_at(makers[0])) == 1 and side.value not in own.values
            is_bare = side.run.kind_at(makers[0]).family in ("mm", "bmm")  # so that a factor is not its own
            if any(math.isclose(own.largest, each, rel_tol=precision) for each in alike):
                exact[not is_all].extend(makers)
            elif alike:
                scaled[not (is_all and is_bare)].extend(makers)
        found.right[side] = {*exact[0], *side.behind((), readers=exact[0] + exact[1])}
        found.right_but_for_a_factor[side] = {
            *found.right[side],
            *scaled[0],
            *side.behind((), readers=scaled[0] + scaled[1]),
        }
    here, there = (_series(side, side.pieces) for side in clue.sides)
    if len(here) == len(there) == 1 and here[0].is_like(there[0], precision):
        factor = there[0].largest / here[0].largest
        return found._replace(factor=factor if abs(factor - 1) > clue.relative / CLEAR else None)
    return found


def _going_into_matches(clue: Clue, side: Side) -> list[int]:
    """Such as one call's keys, which are matched once the last call has joined them to the rest."""
    links, matches = clue.matching.sides[side is clue.b].links, clue.matching.matches

    def gives_an_agreeing_value(index: int) -> bool:
        found = (matches.get(links[value]) for value in side.recording.values_at(index)[:1])
        is_a_join = side.run.kind_at(index).family in MOVES_ONLY
        return is_a_join and any(match and agrees(match.measure, clue.unit) for match in found)

    joined = (value for value in _made(side) if any(map(gives_an_agreeing_value, side.run.readers_of(value))))
    return [side.recording.producers[value] for value in joined]


def _made(side: Side) -> list[int]:
    return [value for index in side.computations for value in side.recording.values_at(index)]


def _given(side: Side) -> list[int]:
    inside = set(side.computations)
    reads = {value for index in inside for value in side.recording.reads_at(index) if value >= 0}
    return sorted(value for value in reads if side.recording.producers[side.run.origins[value]] not in inside)


def _series(side: Side, values: Iterable[int]) -> list[_Series]:
    calls: dict[Hashable, list[int]] = {}
    for value, role in _roles(side, [value for value in values if not side.run.is_discrete(value)]):
        calls.setdefault(role, []).append(value)
    found = []
    for own in map(list, dict.fromkeys(map(tuple, calls.values()))):
        moments = measure.moments_of(side.run, own)
        if moments is not None and moments[2] and moments[3] and sum(map(side.run.size_of, own)) >= _FEWEST_ELEMENTS:
            total, magnitudes, squares, largest = moments.tolist()
            found.append(_Series(own, (total / magnitudes, squares / magnitudes / largest), largest))
    return found


def _roles(side: Side, values: Iterable[int]) -> Iterator[tuple[int, Hashable]]:
    """Two for each: one that it shares with the other rounds of a loop, and one with the other passes of a model."""
    recording = side.recording
    ends, turns = sorted(recording.producers[value] for value in side.pieces), collections.Counter[Hashable]()
    for value in sorted(values):
        index = first = recording.producers[value]
        name, site = recording.name_numbers[index], recording.site_numbers[index]
        while first and recording.site_numbers[first - 1] == site:
            first -= 1
        yield (
            value,
            (site, name, recording.name_numbers[first:index].count(name), value - recording.first_values[index]),
        )
        # By its own line, since the first pass often has other callers than the rest.
        line, call = places.own_line(recording.site_at(index)), bisect.bisect_left(ends[:-1], index)
        yield value, (line, name, turns[line, name, call])
        turns[line, name, call] += 1
