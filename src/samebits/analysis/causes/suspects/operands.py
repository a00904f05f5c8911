"""Hints from what the two sides read: other weights, or other earlier values."""

from collections.abc import Iterable

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.hints import OtherStart, OtherWeight, Picks, TransposedWeight
from samebits.analysis.causes.suspects.sides import preferred
from samebits.analysis.causes.suspects.steps import without_the_weight
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.analysis.measure import Way
from samebits.analysis.trace import views
from samebits.operators import MATRIX_PRODUCTS


def transposed_weight(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    here, there = (_weights_in_products(clue, side) for side in clue.sides)
    for link in here.keys() & there.keys():
        (index, value, by_rows), (partner, other, by_rows_too) = here[link], there[link]
        match = clue.matching.matches.get(link)
        if by_rows != by_rows_too and (match is None or match.measure.way is Way.IN_ORDER):
            hint = TransposedWeight(clue.a if by_rows else clue.b, (value, other))
            return Picks({clue.a: index, clue.b: partner}, hint)
    return None


def _weights_in_products(clue: Clue, side: Side) -> dict[int, tuple[int, int, bool]]:
    """By link: the product, the weight, and whether it is summed along its rows."""
    found, links = {}, clue.matching.sides[side is clue.b]
    for index in (index for index in side.main_path if side.run.kind_at(index).family in MATRIX_PRODUCTS):
        for position, read in enumerate(side.recording[index].reads[-2:]):
            if read.value in side.run.matrices_at(index) and (link := links.link_of(read.value)) >= 0:
                found[link] = index, read.value, views.is_transposed(side.recording, read) == bool(position)
    return found


def other_weight(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    if clue.a.site.backward:
        return None
    lone = [_lone_weights(stretch, side) for side in clue.sides]
    if not all(lone):  # the other side may apply it just before or after
        lone = [[v for v in values if not _other_uses(clue, side, v)] for side, values in zip(clue.sides, lone)]
    names = [[name for v in values if (name := side.parameter_of(v))] for side, values in zip(clue.sides, lone)]
    readers = {side: _reader_of(side, values) for side, values in zip(clue.sides, lone)}
    picks = {side: index for side, index in readers.items() if index is not None}
    # A side may hold the other's weight in a form that was not recognised, such as fused with another.
    may_hide_it = any(side not in picks and side.has_unmatched_weights for side in clue.sides)
    if not any(names) or may_hide_it:
        return None
    found = without_the_weight(stretch, *picks.popitem()) if len(picks) == 1 else Picks(picks)
    return found._replace(hint=OtherWeight((names[0], names[1])))


def _lone_weights(stretch: Stretch, side: Side) -> list[int]:
    """Those that the other run applies elsewhere, and parameters that it has in no recognised form."""
    read = {v for i in set(side.computations) - stretch.right[side] for v in side.recording.reads_at(i) if v >= 0}
    read = set(map(side.run.origins.__getitem__, read))
    applied = {side.run.origins[v] for index in side.main_path for v in side.recording.reads_at(index) if v >= 0}
    unmatched = (part.value for part in side.parts() if side.parameter_of(part.value) and part.value in applied)
    unmatched = (value for value in unmatched if side.run.kind_of_value(value).family not in ("cat", "stack"))
    is_exposed = stretch.clue.other(side).has_unmatched_weights
    values = dict.fromkeys((*side.lone_starts, *(() if is_exposed else unmatched)))
    return [v for v in values if side.run.is_stored(v) and side.run.size_of(v) > 1 and side.run.origins[v] in read]


def _other_uses(clue: Clue, side: Side, value: int) -> bool:
    other, link = clue.other(side), clue.matching.sides[side is clue.b].link_of(value)
    match = clue.matching.matches.get(link)
    if match is None:
        twin = clue.matching.twins[link] if side is clue.a else link
    else:
        twin = (match.values_b if side is clue.a else match.values_a)[0]
    return link >= 0 and any(map(other.run.is_computation, other.run.readers_of(twin)))


def _reader_of(side: Side, values: Iterable[int]) -> int | None:
    """The step that brings them in, perhaps after they have been converted."""
    origins, readers = {side.run.origins[value] for value in values}, []
    for index in side.computations:
        if any(side.run.origins[value] in origins for value in side.recording.reads_at(index) if value >= 0):
            readers.append(index)
            origins.update(side.recording.values_at(index))
    return next((index for index in readers if index in side.main_path), next(iter(readers), None))


def other_start(stretch: Stretch) -> Picks | None:
    clue = stretch.clue
    lone = {side: [value for value in side.lone_starts if side.run.is_activation(value)] for side in clue.sides}
    readers = {side: index for side, values in lone.items() if (index := _reader_of(side, values)) is not None}
    # One that lies before the other side's starts only shows that a value in between could not be matched.
    if len(readers) < 2 or min(map(len, stretch.steps.values())) > 2:
        return None
    side = preferred(readers)
    return Picks(readers, OtherStart(side, lone[side][0]))
