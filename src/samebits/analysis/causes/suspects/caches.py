"""Hints from what one side keeps from call to call, where the other has all of a sequence at once."""

import collections

from samebits.analysis.causes.suspects.hints import NewestFirst, Overwrites, Picks, SharedCache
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


def written_in_one_place(stretch: Stretch) -> Picks | None:
    """One line's writes move along a cache from call to call, and another's keep to the same place."""
    for side in (each for each in stretch.clue.sides if each.end_of_earlier_calls >= 0):
        recording, lines = side.recording, collections.defaultdict(list)
        for index in sorted(side.indices):
            for value in recording.values_at(index)[:1]:
                if recording.value_rests[value] >= 0 and side.run.kind_at(index).family == "copy":
                    lines[recording.site_at(index).frames[:1]].append((recording.value_offsets[value], index))
        counts = {own[-1][1]: len({offset for offset, _ in own}) for own in lines.values() if len(own) > 1}
        if min(counts.values(), default=0) == 1 < max(counts.values()):
            return Picks({side: min(counts, key=counts.__getitem__)}, Overwrites(side))
    return None
