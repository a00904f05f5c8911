"""Data differs as it enters PyTorch, or parameters differ, however they were filled."""

import enum

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import At, Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import sides
from samebits.analysis.trace import places
from samebits.numerics import NOTICEABLE
from samebits.recording.records import INPUT, OUTSIDE_WRITE


class Filling(enum.IntEnum):
    """How a parameter got its values. The likeliest place to look is lowest."""

    DRAWN = 0
    COMPUTED = 1
    COPIED_IN = 2
    LOADED = 3


class OtherData(Reason, tag="input"):
    pass


class PreparedOutside(Reason, tag="input"):
    side: Side  # the other computes it in PyTorch


class OtherParameter(Reason, tag="input"):
    fillings: tuple[Filling, Filling]


class OtherLayer(Reason, tag="code-path"):
    pass


class NotUpdated(Reason, tag="code-path"):
    name: str
    counts: tuple[int, int]  # of the operations that update it


def diagnose(clue: Clue) -> Diagnosis | None:
    if found := _not_updated(clue):
        return found
    if clue.parameter:
        return _parameter(clue)
    entrances = clue.operations_named(INPUT, OUTSIDE_WRITE)
    is_data = [side.recording.name_at(index) == INPUT or bool(side.detail("shared")) for side, index in entrances]
    if len(entrances) < 2 or not all(is_data) or clue.jump <= NOTICEABLE or clue.difference.is_guessed:
        return None
    if any(side.detail("unrecorded") for side in clue.sides) or _is_only_widened(clue) or _is_the_same_data(clue):
        return None
    if clue.is_stretch and all(any(side.run.kind_at(i).is_weighted for i in side.computations) for side in clue.sides):
        return None  # weights that could not be matched may only be laid out in another way
    if clue.is_stretch and all(map(_continues_a_model, clue.sides)):
        return _other_table(clue)
    finished, computing = sorted(clue.sides, key=lambda side: len(side.computations))
    if len(finished.computations) <= 1 and not sides.is_one_line(computing):
        pointer = Pointer(entrances[0], entrances[1], is_certain=False)
        return Diagnosis(PreparedOutside(finished), clue.excess, pointer)
    return Diagnosis(OtherData(), clue.excess, Pointer(entrances[0], entrances[1]))


def _continues_a_model(side: Side) -> bool:
    return any(v >= 0 and side.run.is_activation(v) for i in side.computations for v in side.recording.reads_at(i))


def _other_table(clue: Clue) -> Diagnosis | None:
    """Within a model each side may bring in tables of its own. Two count as one if they have one size and type."""
    here, there = (
        {
            (part.layout.size, part.element.unit): part
            for part in side.parts()
            if part.name == INPUT and (part.layout.size > 1 or sides.is_one_line(side))
        }
        for side in clue.sides
    )
    for key in sorted(here.keys() & there.keys(), reverse=True):
        if clue.a.run.hashes[here[key].value] != clue.b.run.hashes[there[key].value]:
            at = {clue.a: (clue.a, here[key].index), clue.b: (clue.b, there[key].index)}
            side = sides.preferred(clue.sides)
            is_certain = all(map(sides.is_one_line, clue.sides))
            return Diagnosis(OtherData(), clue.excess, Pointer(at[side], at[clue.other(side)], is_certain))
    return None


def _is_the_same_data(clue: Clue) -> bool:
    """Two formulas, or a compiled region, may each be the first to read weights that are equal on both sides."""
    if not clue.is_stretch:
        return False
    here, there = (
        {side.run.hashes[part.value] for part in side.parts() if part.name in (INPUT, OUTSIDE_WRITE)}
        for side in clue.sides
    )
    return here <= there or there <= here


def _is_only_widened(clue: Clue) -> bool:
    units = sorted(side.element.unit for side in clue.sides)
    return clue.is_measured and 0 < units[0] < units[1] and clue.relative <= 2 * units[1]


def _filling(side: Side) -> tuple[Filling, int]:
    if draws := side.run.draws_among(side.indices or (side.index,)):
        return Filling.DRAWN, draws[0]
    loaded = side.operation_named(INPUT) if side.indices else side.index if side.name == INPUT else None
    if loaded is None:
        return Filling.COMPUTED, side.index
    return Filling.LOADED if side.index == loaded else Filling.COPIED_IN, loaded


def _parameter(clue: Clue) -> Diagnosis | None:
    was_loaded = len(clue.operations_named(INPUT)) == 2 and not _is_only_widened(clue)
    if clue.jump <= NOTICEABLE or not (clue.is_beyond_rounding or was_loaded):
        return None
    if _are_mixed_up(clue) and (at_uses := _uses(clue)):
        return Diagnosis(OtherLayer(), clue.excess, Pointer(*at_uses))
    (how_a, index_a), (how_b, index_b) = map(_filling, clue.sides)
    at = (clue.a, index_a) if how_a <= how_b else (clue.b, index_b)
    pointer = Pointer(at)
    if min(how_a, how_b) > Filling.DRAWN and (uses := _uses(clue)) and _have_other_code(uses):
        pointer = Pointer(*uses)  # one line loads them all, so the layer says more
    return Diagnosis(OtherParameter((how_a, how_b)), clue.excess, pointer)


def _not_updated(clue: Clue) -> Diagnosis | None:
    """An optimiser passes over a parameter: it keeps its first value, or the line meets another in its place."""
    firsts = [side.run.weights.get(side.value, side.value) for side in clue.sides]
    names = [side.parameter_of(first) for side, first in zip(clue.sides, firsts)]
    is_left = [side.value == first for side, first in zip(clue.sides, firsts)].count(True) == 1
    if names[0] == names[1] and not (is_left and clue.matching.resumption is None and clue.is_fault):
        return None
    if not all(name in side.run.parameters.values() for side in clue.sides for name in names):
        return None
    for side, name, value in zip(clue.sides, names, firsts):
        here, there = (_count_updates(each, name) for each in clue.sides)
        use = next(filter(side.run.is_computation, side.run.readers_of(value)), None)
        if name and here != there and use is not None and (names[0] != names[1] or 0 in (here, there)):
            pointer = Pointer((side, use), is_certain=False)
            return Diagnosis(NotUpdated(name, (here, there)), clue.excess, pointer, is_symptom=True)
    return None


def _count_updates(side: Side, name: str | None) -> int:
    """What is written before the first backward pass only loads it."""
    run, start = side.run, len(side.recording) if side.run.first_backward is None else side.run.first_backward
    return sum(
        run.parameters.get(first) == name and side.recording.producers[v] > start for v, first in run.weights.items()
    )


def _are_mixed_up(clue: Clue) -> bool:
    """Each of the two parameters has a twin of its own, which is equal to it."""
    a, b, matching = clue.a, clue.b, clue.matching
    link, other_link = matching.side_a.links[a.value], matching.side_b.links[b.value]
    if link == other_link or min(link, other_link) < 0 or max(link, other_link) >= len(a.run.hashes):
        return False
    return (
        a.run.hashes[a.value] == b.run.hashes[matching.twins[link]]
        and a.run.hashes[other_link] == b.run.hashes[b.value]
    )


def _uses(clue: Clue) -> tuple[At, At] | None:
    """The layer that applies it on each side, the user's own first."""
    a, b, partners = clue.a, clue.b, clue.matching.side_a.partners
    here, there = (list(filter(side.run.is_computation, side.run.readers_of(side.value))) for side in clue.sides)
    if not (here and there):
        return None
    index, partner = next(((i, partners[i]) for i in here if partners[i] in there), (here[0], there[0]))
    uses = (a, index), (b, partner)
    return uses[::-1] if a.run.is_in_library(index) else uses


def _have_other_code(uses: tuple[At, At]) -> bool:
    return len({places.own_line(side.recording.site_at(index)) for side, index in uses}) > 1
