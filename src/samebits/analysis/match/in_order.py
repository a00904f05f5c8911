"""The usual case of alignment, on whole arrays: the runs do the same things in the same order, apart from extras."""

from array import array

import numpy as np
from numpy.typing import NDArray

from samebits.analysis.trace.trace import Trace

Indices = NDArray[np.int64]


def pairs_in_order(
    a: Trace, b: Trace, tokens_a: list[int], tokens_b: list[int]
) -> "tuple[array[int], array[int]] | None":
    """Each run's partners, if the operations with tokens that both have agree in order, sizes and dataflow."""
    found_a, found_b = np.array(tokens_a, np.int64), np.array(tokens_b, np.int64)
    here, there = np.flatnonzero(np.isin(found_a, found_b)), np.flatnonzero(np.isin(found_b, found_a))
    if not np.array_equal(found_a[here], found_b[there]):
        return None
    if not all(np.array_equal(x, y) for x, y in zip(_outline(a, here), _outline(b, there))):
        return None
    partners_a, partners_b = np.full(len(found_a), -1, np.int64), np.full(len(found_b), -1, np.int64)
    partners_a[here], partners_b[there] = there, here
    return array("q", partners_a.tobytes()), array("q", partners_b.tobytes())


def _outline(run: Trace, shared: Indices) -> tuple[Indices, Indices]:
    """The sizes of these operations' outputs, and for each of their reads, which of them made it, or -1."""
    recording = run.recording
    places = np.full(len(recording) + 1, -1)  # the extra place is for the value -1
    places[shared] = np.arange(len(shared))
    producers = np.append(np.asarray(recording.producers, np.int64), -1)
    sizes = np.asarray(run.sizes, np.int64)[np.asarray(recording.value_layouts, np.int64)]
    readers = np.repeat(places[:-1], np.diff(np.asarray(recording.first_reads)).astype(np.int64))
    read_values = np.asarray(recording.read_values, np.int64)[readers >= 0]
    return sizes[places[producers[:-1]] >= 0], places[producers[read_values]]
