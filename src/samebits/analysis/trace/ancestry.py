"""Walks back from values to what they were computed from. Writes to other parts of a buffer are passed over."""

from collections.abc import Callable, Iterable

from samebits.analysis.trace import views
from samebits.recording.reader import Recording

_Source = tuple[int, range | None]  # a value, and the memory that is read if it is of a buffer written in parts


def walk_back(
    recording: Recording, values: Iterable[int], goes_on: Callable[[int], bool], readers: Iterable[int] = ()
) -> None:
    """Starts at `values` and at the operands of `readers`. `goes_on` says whether to go behind a value."""
    waiting = [each for index in readers for each in _operands(recording, index)]
    waiting += ((value, None) for value in values)
    seen, is_open = set[_Source](), dict[int, bool]()
    for value, memory in waiting:
        if value < 0 or (value, memory) in seen:
            continue
        seen.add((value, memory))
        rest = recording.value_rests[value]
        written = views.extent_written(recording, value) if memory is not None and rest >= 0 else None
        if (
            written is not None
            and memory is not None
            and (written.stop <= memory.start or memory.stop <= written.start)
        ):
            waiting.append((rest, memory))
            continue
        if value not in is_open:
            is_open[value] = goes_on(value)
            waiting += _operands(recording, recording.producers[value]) if is_open[value] else ()
        is_covered = written is not None and written == memory and len(written) == recording.layout_of(value).size
        if is_open[value] and not is_covered:
            waiting.append((rest, memory))


def _operands(recording: Recording, index: int) -> list[_Source]:
    values = recording.reads_at(index)
    if all(value < 0 or recording.value_rests[value] < 0 for value in values):
        return [(value, None) for value in values]
    return [(read.value, views.extent(recording, read)) for read in recording[index].reads]
