"""How fast the difference grows from one training step to the next, and whether it jumps."""

import bisect
import itertools
import math
import statistics
from itertools import takewhile

import numpy as np

from samebits.analysis.explain.differences import Differences
from samebits.analysis.report import Growth
from samebits.analysis.trace.trace import Trace, column, places_by_number

_FEWEST_STEPS = 3
_LEVELLED_OFF = 0.1
_JUMP = 30


def growth(run: Trace, differences: Differences, first_step: int) -> Growth | None:
    """A step's distance is the median over the gradients that differ. `first_step` is the number of the run's first."""
    starts = step_starts(run)
    if len(starts) < _FEWEST_STEPS:
        return None
    indices, relatives = column(run.recording.producers)[differences.values_a], np.asarray(differences.relatives)
    counts = run.are_backward[indices] & (relatives != 0)
    counts[[node for node, difference in differences.examined.items() if not difference.has_size]] = False
    numbers = first_step + np.maximum(0, np.searchsorted(starts, indices[counts], "right") - 1)
    steps, relatives = np.unique(numbers).tolist(), relatives[counts]
    if len(steps) < 2:
        return None
    levels = [statistics.median(relatives[places].tolist()) for places in places_by_number(numbers)]
    end = next((position for position, level in enumerate(levels) if level > _LEVELLED_OFF), len(levels) - 1)
    rises = [math.log(after / before) for before, after in itertools.pairwise(levels[: end + 1])]
    jump = max(range(len(rises)), key=rises.__getitem__, default=None)
    # A jump lasts, and stands out from the steps round it; a spike or steady fast growth is neither.
    if jump is not None and (
        rises[jump] - statistics.median(rises[:jump] + rises[jump + 1 :] or [0.0]) < math.log(_JUMP)
        or statistics.median(levels[jump + 1 : jump + 6]) < 10 * statistics.median(levels[max(0, jump - 4) : jump + 1])
    ):
        jump = None
    steady = [rise for position, rise in enumerate(rises) if position != jump]
    factor = math.exp(statistics.fmean(steady)) if steady else 1.0
    jumped = (None, None) if jump is None else (steps[jump + 1], math.exp(rises[jump]))
    return Growth(first_step + len(starts), steps[0], levels[0], levels[-1], factor, steps[end], *jumped)


def parts_at_step(trace: Trace, differences: Differences, first_step: int) -> int | None:
    """The number of updates that the weights had had when a cause first showed."""
    first = next((each for each in differences.examined.values() if each.cause and each.factor == 1), None)
    if first is None or trace.first_backward is None:
        return None
    recording, index = trace.recording, trace.recording.producers[first.value_a]
    updates = set(_updates(trace))
    steps, state = first_step, "forward"
    for position, backward in enumerate(trace.are_backward[: index + 1].tolist()):
        if backward:
            state = "backward"
        elif state == "backward" and position in updates:
            state = "update"
        elif state == "update" and trace.kind_at(position).is_weighted:
            steps, state = steps + 1, "forward"
    if state == "update":  # the next step begins with its data, ahead of its first layer
        ahead = takewhile(lambda at: not trace.kind_at(at).is_weighted, range(index, len(recording)))
        steps += updates.isdisjoint(ahead)
    return steps


def step_starts(run: Trace) -> list[int]:
    """The first backward pass after each update of the weights. Where none is seen, every pass is a step."""
    passes = backward_passes(run)
    updates = [index for index in _updates(run) if index > passes[0]] if passes else []
    first_after = {bisect.bisect_left(updates, start): start for start in reversed(passes)}
    return sorted(first_after.values()) if updates else passes


def _updates(run: Trace) -> list[int]:
    """Without the counters of batch norms, which every forward pass advances."""
    changed = (value for value, root in run.weights.items() if value != root and not run.is_discrete(value))
    return sorted(run.recording.producers[value] for value in changed)


def backward_passes(run: Trace) -> list[int]:
    """Each begins with the gradient of ones that `backward()` makes, which checkpointing's recomputations do not."""
    entries = (np.flatnonzero(run.are_backward[1:] & ~run.are_backward[:-1]) + 1).tolist()
    return [index for index in entries if run.kind_at(index - 1).family == "ones_like"] or entries
