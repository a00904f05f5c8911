"""Hints from the views through which the two sides read a value that they have in common."""

import itertools

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.hints import OtherPart, Picks
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.measure import Way
from samebits.analysis.trace import views
from samebits.recording.records import Read

_Reads = list[tuple[int, Read]]  # each with its operation
_MOST_READS = 16


def other_part(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    here, there = (_reads_by_link(clue, side) for side in clue.sides)
    for link in sorted(here.keys() & there.keys()):
        match = clue.matching.matches.get(link)
        is_alike = match is None or (match.measure.way is Way.IN_ORDER and match.batching is None)
        reads = here[link][:_MOST_READS], there[link][:_MOST_READS]
        if is_alike and (found := _cut_otherwise(clue, *reads) or _turned_otherwise(clue, *reads)):
            (index, read), (partner, other) = found
            readers = {side: _first_step_from(side, each) for side, each in zip(clue.sides, (index, partner))}
            return Picks(readers, OtherPart((read.value, other.value)))
    return None


def _reads_by_link(clue: Clue, side: Side) -> dict[int, _Reads]:
    links, found = clue.matching.sides[side is clue.b].links, dict[int, _Reads]()
    for index in sorted(side.indices):
        for read in side.recording[index].reads:
            if links[read.value] >= 0 and side.recording.value_rests[read.value] < 0:
                found.setdefault(links[read.value], []).append((index, read))
    return found


def _cut_otherwise(clue: Clue, here: _Reads, there: _Reads) -> _Reads | None:
    """Parts of one size that are not the same, and that no read of the other side could be on its way to."""
    parts = [
        [(each, taken) for each in own if (taken := views.elements_taken(side.recording, each[1])) is not None]
        for side, own in zip(clue.sides, (here, there))
    ]
    if (len(parts[0]), len(parts[1])) != (len(here), len(there)) or len({len(x) for own in parts for _, x in own}) > 1:
        return None
    lone = [
        [(each, x) for each, x in own if not any((x <= y).all() or (y <= x).all() for _, y in others)]
        for own, others in (parts, parts[::-1])
    ]
    return next(([first, second] for (first, x), (second, y) in itertools.product(*lone) if x.sum() == y.sum()), None)


def _turned_otherwise(clue: Clue, here: _Reads, there: _Reads) -> _Reads | None:
    """A table or a mask that each side reads once and in one shape. Activations have too many right arrangements."""
    if len(here) != 1 or len(there) != 1:
        return None
    reads, shapes, places = (here[0][1], there[0][1]), [], []
    for side, read in zip(clue.sides, reads):
        view = side.recording.layouts[read.layout]
        if not _is_a_table(side, read.value):
            return None
        shapes.append([n for n in view.shape if n > 1])
        places.append(views.places_in_value(side.recording, read, views.some_places(view.size)))
    return [here[0], there[0]] if shapes[0] == shapes[1] and all(places) and places[0] != places[1] else None


def _is_a_table(side: Side, value: int) -> bool:
    """Computed from counters and weights, and not from another layer's output."""
    operands = side.recording.reads_at(side.recording.producers[value])
    return not side.run.is_stored(value) and not any(each >= 0 and side.run.is_activation(each) for each in operands)


def _first_step_from(side: Side, index: int) -> int:
    """Itself, unless it only makes a copy for a later operation."""
    made = set(side.recording.values_at(index))
    readers = (each for each in side.computations if each == index or made.intersection(side.recording.reads_at(each)))
    return next(readers, index)
