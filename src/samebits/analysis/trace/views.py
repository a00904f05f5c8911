"""Which elements of a value a read takes. Fingerprints compare only values whose elements stand in the same order."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from samebits.recording.reader import Recording
from samebits.recording.records import Read

Places = list[int]

_SAMPLES = 12
_MOST_MARKED = 2**24  # elements
_GOLDEN_SECTION = (5**0.5 - 1) / 2


def some_places(count: int) -> Places:
    return [int(number * _GOLDEN_SECTION % 1 * count) for number in range(_SAMPLES)] + [count - 1]


def places_in_value(recording: Recording, read: Read, places: Places) -> Places | None:
    """Where these elements of a read stand in the value that it reads, both in logical order. None if not in it.

    If that value is a write to a part of the memory, the places are those in the memory.
    """
    view, whole = recording.layouts[read.layout], recording.layout_of(read.value)
    if view.dtype != whole.dtype or not view.size:
        return None
    steps = [math.prod(whole.shape[dim + 1 :]) for dim in range(len(whole.shape))]
    dims = sorted((dim for dim in zip(whole.strides, whole.shape, steps) if dim[0] > 0 and dim[1] > 1), reverse=True)
    start = recording.value_offsets[read.value]
    if recording.value_rests[read.value] >= 0:
        dims, start = [(1, 2**63, 1)], 0
    found = []
    for place in places:
        offset = read.offset - start
        for length, stride in zip(reversed(view.shape), reversed(view.strides)):
            place, index = divmod(place, length)
            offset += index * stride
        place = 0
        for stride, length, step in dims:
            index, offset = divmod(offset, stride)
            if not 0 <= index < length:
                return None
            place += index * step
        if offset:
            return None
        found.append(place)
    return found


def is_as_written(recording: Recording, read: Read) -> bool:
    return read.layout == recording.value_layouts[read.value] and read.offset == recording.value_offsets[read.value]


def are_as_written(recording: Recording, reads: list[Read]) -> NDArray[np.bool_]:
    values = [read.value for read in reads]
    layouts, offsets = (np.asarray(each)[values] for each in (recording.value_layouts, recording.value_offsets))
    return np.asarray((layouts == [read.layout for read in reads]) & (offsets == [read.offset for read in reads]), bool)


def take_other_elements(a: Recording, read_a: Read, b: Recording, read_b: Read) -> bool:
    """Whether two reads take other elements of values whose elements stand in the same order."""
    if is_as_written(a, read_a) and is_as_written(b, read_b):
        return False
    view_a, view_b = a.layouts[read_a.layout], b.layouts[read_b.layout]
    start_a, start_b = read_a.offset - a.value_offsets[read_a.value], read_b.offset - b.value_offsets[read_b.value]
    whole_a, whole_b = a.layout_of(read_a.value), b.layout_of(read_b.value)
    if (whole_a.shape, whole_a.strides) != (whole_b.shape, whole_b.strides):
        if whole_a.size != whole_b.size or view_a.size != view_b.size or a.value_rests[read_a.value] >= 0:
            return False
        places = some_places(view_a.size)
        here, there = places_in_value(a, read_a, places), places_in_value(b, read_b, places)
        return here is not None and there is not None and here != there
    steps_a, steps_b = ([step for step in zip(view.shape, view.strides) if step[0] > 1] for view in (view_a, view_b))
    if start_a == start_b and steps_a != steps_b and view_a.size == view_b.size:  # perhaps the same, reshaped
        places = some_places(view_a.size)
        return places_in_value(a, read_a, places) != places_in_value(b, read_b, places)
    return start_a != start_b or steps_a != steps_b


def is_transposed(recording: Recording, read: Read) -> bool:
    """Whether a matrix is read with its two axes swapped. A flat value is taken to hold one row after another."""
    view, whole = recording.layouts[read.layout], recording.layout_of(read.value)
    is_by_columns = len(whole.shape) > 1 and whole.strides[-2] < whole.strides[-1]
    return len(view.shape) > 1 and min(view.shape[-2:]) > 1 and (view.strides[-2] < view.strides[-1]) != is_by_columns


def axes_along(recording: Recording, read: Read, axis: int) -> list[int]:
    """The axes of a value that one step along this axis of a read moves on."""
    view, whole = recording.layouts[read.layout], recording.layout_of(read.value)
    steps = enumerate(zip(whole.strides, whole.shape))
    return [
        dim
        for dim, (stride, length) in steps
        if length > 1 and (stride, length) == (view.strides[axis], view.shape[axis])
    ]


def extent(recording: Recording, read: Read) -> range:
    """From the first to the last element of the memory that it takes."""
    view = recording.layouts[read.layout]
    return range(read.offset, read.offset + 1 + sum((n - 1) * stride for n, stride in zip(view.shape, view.strides)))


def extent_written(recording: Recording, value: int) -> range:
    return extent(recording, Read(value, recording.value_layouts[value], recording.value_offsets[value]))


def elements_taken(recording: Recording, read: Read) -> NDArray[np.bool_] | None:
    """For each element of the value, in logical order, whether the read takes it. None if that is not known."""
    view, whole = recording.layouts[read.layout], recording.layout_of(read.value)
    memory, own = extent_written(recording, read.value), extent(recording, read)
    is_inside = memory.start <= own.start and own.stop <= memory.stop and len(memory) <= _MOST_MARKED
    if view.dtype != whole.dtype or not view.size or not is_inside:
        return None
    marks = np.zeros(len(memory), bool)
    as_strided(marks[own.start - memory.start :], view.shape, view.strides)[...] = True
    return as_strided(marks, whole.shape, whole.strides).flatten()
