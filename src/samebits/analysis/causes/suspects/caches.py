"""Hints from what one side keeps from call to call, where the other has all of a sequence at once."""

import collections

from samebits.analysis.causes.suspects.hints import NewestFirst, Picks, SharedCache
from samebits.analysis.causes.suspects.stretch import Stretch
from samebits.operators import SCATTERS


def newest_first(stretch: Stretch) -> Picks | None:
    for side in stretch.clue.sides:
        makers = (side.recording.producers[v] for i in side.indices for v in side.recording.reads_at(i) if v >= 0)
        for index in sorted(each for each in makers if side.run.kind_at(each).family == "cat"):
            parts = [v for v in side.recording.reads_at(index) if v >= 0 and side.run.is_activation(v)]
            are_older = [side.recording.producers[value] <= side.end_of_earlier_calls for value in parts]
            if are_older != sorted(are_older, reverse=True):
                return Picks({side: index}, NewestFirst(side))
    return None


def shared_by_layers(stretch: Stretch) -> Picks | None:
    """One line has written into the cache several times between two calls of this layer."""
    for side in (each for each in stretch.clue.sides if each.end_of_earlier_calls >= 0):
        run, recording = side.run, side.recording
        writes = collections.defaultdict(list)
        for index in sorted(each for each in side.indices if each > side.end_of_earlier_calls):
            if run.kind_at(index).family in SCATTERS | {"copy"} and run.kind_at(index).is_in_place:
                writes[recording.site_at(index).frames].append(index)
        for *earlier, last in (own for own in writes.values() if len(own) > 1):
            is_same_memory = len({recording.value_offsets[recording.first_values[i]] for i in (earlier[-1], last)}) == 1
            is_between_layers = any(
                run.kind_at(index).is_weighted and run.matrices_at(index) for index in range(earlier[-1], last)
            )
            readers = (i for i in side.computations if i > last and last in side.behind((), readers=[i]))
            reader = next((index for index in readers if not run.kind_at(index).is_in_place), None)
            if is_same_memory and is_between_layers and reader is not None:
                return Picks({side: reader}, SharedCache(side, last))
    return None
