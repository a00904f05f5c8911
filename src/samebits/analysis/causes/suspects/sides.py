"""Whose code each side of a difference is."""

from collections.abc import Iterable

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.trace import places


def preferred(sides: Iterable[Side]) -> Side:
    """The user's own code before a library's, and then the longer way."""
    return max(sides, key=lambda side: (is_users(side), len(side.indices)))


def is_users(side: Side) -> bool:
    return not side.run.is_in_library((side.computations or [side.index])[-1])


def is_one_line(side: Side) -> bool:
    return len(side.lines_of(side.computations)) <= 1


def is_same_code(clue: Clue) -> bool:
    """Whether both sides are in one function, or in one module of one file, here."""
    here, there = (
        {places.own_line(side.recording.site_at(index))[1] for index in side.computations or [side.index]}
        for side in clue.sides
    )
    a, b = clue.a.site, clue.b.site
    files = ([frame.file for frame in site.frames[:1]] for site in (a, b))
    return bool(here & there) or (a.module is not None and a.module == b.module and next(files) == next(files))


def own_operations(clue: Clue, side: Side) -> list[int]:
    """Its computations that the same code of the other run does not have."""
    partners = clue.matching.sides[side is clue.b].partners
    return [index for index in side.computations if partners[index] < 0]
