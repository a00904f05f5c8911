"""Recognises a run that starts from weights which the other reached by training."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from samebits.analysis import measure
from samebits.analysis.trace import places
from samebits.analysis.trace.trace import Trace
from samebits.numerics import GROSS, NOTICEABLE
from samebits.recording.records import INPUT

_WEIGHTS_TRIED = 4
_SMALLEST_WEIGHT = 16  # elements


class Resumption(NamedTuple):
    unbroken: Trace
    resumed: Trace
    step: int  # how many updates the weights had had
    skipped: frozenset[int]  # the operations of the unbroken run that led there


def find_resumption(a: Trace, b: Trace) -> Resumption | None:
    if a.first_backward is None or b.first_backward is None:
        return None
    here, there = _histories(a), _histories(b)
    return _resumption(a, here, b, there) or _resumption(b, there, a, here)


def _resumption(
    unbroken: Trace, histories: dict[int, list[int]], resumed: Trace, trained: Iterable[int]
) -> Resumption | None:
    recording = resumed.recording
    loaded = [value for value in trained if recording.name_at(recording.producers[resumed.origins[value]]) == INPUT]
    for value in sorted(loaded, key=resumed.size_of, reverse=True)[:_WEIGHTS_TRIED]:
        if (found := _nearest_version(unbroken, histories, resumed, value)) is not None:
            return Resumption(unbroken, resumed, found[0], _before(unbroken, found[1]))
    return None


def _histories(trace: Trace) -> dict[int, list[int]]:
    """For each tensor that training changes in place, by its first value: the values that a forward pass then reads."""
    recording, first_backward = trace.recording, trace.first_backward or 0
    is_used = trace.are_read_by(lambda kind: not kind.short_name.endswith("_"))
    histories: dict[int, list[int]] = {}
    for value, root in trace.weights.items():
        if is_used[value] and recording.producers[value] > first_backward and trace.size_of(value) >= _SMALLEST_WEIGHT:
            histories.setdefault(root, []).append(value)
    return histories


def _nearest_version(
    unbroken: Trace, histories: dict[int, list[int]], resumed: Trace, value: int
) -> tuple[int, int] | None:
    """The step and the value, if this weight is much nearer to a trained version than to any untrained one."""
    wanted = measure.sketch_of(resumed, value)

    def gap(version: int) -> float:
        sketch = measure.sketch_of(unbroken, version)
        if unbroken.hashes[version] == resumed.hashes[value]:
            return 0.0
        if wanted is None or sketch is None or sketch.shape != wanted.shape or not wanted.any():
            return np.inf
        return float(np.linalg.norm(sketch - wanted) / np.linalg.norm(wanted))

    alike = {root: history for root, history in histories.items() if unbroken.size_of(root) == resumed.size_of(value)}
    untrained = min(map(gap, alike), default=0.0)
    if not untrained:
        return None
    nearest, step, version = min((gap(v), n, v) for history in alike.values() for n, v in enumerate(history, 1))
    return (step, version) if nearest < min(GROSS, untrained / NOTICEABLE) else None


def _before(trace: Trace, version: int) -> frozenset[int]:
    """The training loop's operations up to the end of the update that wrote `version`, and what only looks at those."""
    recording = trace.recording
    written = recording.producers[version]
    following = (
        i for i in range(written, len(recording)) if trace.kind_at(i).is_weighted or recording.site_at(i).backward
    )
    next_pass = next(following, len(recording))
    end = max(i for i in range(written, next_pass) if any(value in trace.weights for value in recording.values_at(i)))
    lines = [places.own_line(site) for site in recording.sites]
    later = {lines[site] for site in set(recording.site_numbers[end + 1 :])}
    skipped = {index for index in range(end + 1) if lines[recording.site_numbers[index]] in later}
    for index in (index for index in trace.exits if index > end):
        if all(recording.producers[value] in skipped for value in recording.reads_at(index)):
            skipped.add(index)
    return frozenset(skipped)
