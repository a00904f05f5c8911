"""Code that has run before, on the way to values that agree, is less suspect than code that runs here first."""

from collections.abc import Hashable

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.trace import places
from samebits.numerics import is_rounding
from samebits.recording.records import Argument

_LOOK_BACK = 2000  # operations, which is many layers
_JUST_BEFORE = 40


def unprecedented(clue: Clue, side: Side) -> set[int]:
    """Operations that their line never ran in this way: with these options, on what these lines gave."""
    if not side.main_path or not is_rounding(clue.input_distance, clue.difference.unit):
        return set()
    recording, first = side.recording, side.computations[0]
    stacks = {recording.site_at(index).frames for index in side.computations}
    earlier = [i for i in range(max(0, first - _LOOK_BACK), first) if recording.site_at(i).frames in stacks]
    ran = {recording.site_at(index).frames for index in earlier}
    known = {_manner_of(side, index) for index in earlier}
    new = {index for index in side.computations if _manner_of(side, index) not in known}
    # A step is new too if what it takes in from the side is, on a line that has run before.
    aside = {
        v for i in new.difference(side.main_path) if recording.site_at(i).frames in ran for v in recording.values_at(i)
    }
    return new | {index for index in side.main_path if aside.intersection(recording.reads_at(index))}


def is_right_elsewhere(side: Side, index: int, doubted: list[int]) -> bool:
    """Whether its line has just done the same to another activation, as to the queries, which is in no doubt."""
    run, recording = side.run, side.recording

    def formula(each: int) -> tuple[Hashable, int, list[int]]:
        tables = [run.hashes[v] for v in recording.reads_at(each) if v >= 0 and not run.is_activation(v)]
        return places.own_line(recording.site_at(each)), recording.name_numbers[each], tables

    steps = [
        each
        for each in doubted
        if places.own_line(recording.site_at(each)) == places.own_line(recording.site_at(index))
    ]
    earlier = [formula(each) for each in range(max(0, index - _JUST_BEFORE), index) if each not in side.indices]
    return any(tables for *_, tables in map(formula, steps)) and all(formula(each) in earlier for each in steps)


def _manner_of(side: Side, index: int) -> Hashable:
    recording = side.recording
    options = [(key, given) for key, given in recording[index].arguments.items() if _is_an_option(given)]
    operands = (side.run.origins[value] for value in recording.reads_at(index) if value >= 0)
    makers = [recording.producers[value] for value in operands if not side.run.is_stored(value)]
    calls = [(recording.site_at(i).frames, recording.name_numbers[i]) for i in (index, *makers)]
    return *calls, len(recording.reads_at(index)), repr(options)


def _is_an_option(given: Argument) -> bool:
    return not any(isinstance(each, dict) for each in (given if isinstance(given, list) else [given]))
