"""Which operations are a run's results, and which others matter."""

import copy

from samebits.analysis.trace.trace import DEAD, FEEDS_RESULTS, LIVE, Trace

_LONGEST_INITIALISER = 8  # operations


def with_results(*traces: Trace) -> list[Trace]:
    """The results are what was watched and what left PyTorch. Failing those on one side, what nothing reads again."""
    has_shown = all(trace.watched or not all(map(trace.is_condition, trace.exits)) for trace in traces)
    chosen = [copy.copy(trace) for trace in traces]
    for trace in chosen:
        if trace.replicated is not None:
            trace.results = sorted({trace.recording.producers[value] for value in trace.replicated})
        elif has_shown:
            # If a library's branch goes the other way and that matters, the values after it say so.
            exits = [i for i in trace.exits if not (trace.is_condition(i) and trace.is_in_library(i))]
            trace.results = sorted(trace.watched + exits)
        else:
            trace.results = sorted(trace.watched + trace.exits + trace.leaves)
        trace.levels = liveness(trace, trace.results)
    return chosen


def liveness(trace: Trace, results: list[int]) -> bytearray:
    """For each operation, whether it is DEAD, LIVE or FEEDS_RESULTS."""
    recording = trace.recording
    levels = bytearray(len(recording))
    for index in trace.leaves:
        levels[index] = DEAD if _is_unused_initialisation(trace, index) else LIVE
    for index in (*recording.exit_arguments, *trace.watched, *trace.collectives):
        levels[index] = DEAD if _is_spare_seed(trace, index) else LIVE
    for index in results:
        levels[index] = FEEDS_RESULTS
    for maker, user in trace.dataflow(step=-1):
        if levels[maker] < levels[user]:
            levels[maker] = levels[user]
    return levels


def _is_unused_initialisation(trace: Trace, leaf: int) -> bool:
    """Random numbers, perhaps scaled or clipped, that nothing reads: a parameter that was then replaced."""
    for _ in range(_LONGEST_INITIALISER):
        reads = trace.recording.reads_at(leaf)
        if len(reads) != 1 or reads[0] < 0:
            return not reads and bool(trace.draws_among([leaf]))
        leaf = trace.recording.producers[reads[0]]
    return False


def _is_spare_seed(trace: Trace, index: int) -> bool:
    """A DataLoader draws a seed whether or not anything will use it. If something does, that shows by itself."""
    is_drawn = any(
        trace.kind_of_value(value).family == "random" for value in trace.recording.reads_at(index) if value >= 0
    )
    return is_drawn and bool(trace.recording[index].arguments.get("internal"))
