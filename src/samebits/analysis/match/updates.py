"""Which parameter each operation of an optimizer works for."""

from samebits.analysis.trace.trace import Trace

SEVERAL = -1


def parameters_served(run: Trace) -> dict[int, int]:
    """The parameter's first value, by operation: its updates, and what the same line computes for them."""
    recording, served = run.recording, dict[int, int]()
    for value, root in run.weights.items():
        update = recording.producers[value]
        waiting = [update] if run.first_backward is not None and update > run.first_backward and value != root else []
        for index in waiting:
            if index in served:
                served[index] = root if served[index] == root else SEVERAL
                continue
            served[index] = root
            makers = (recording.producers[read] for read in recording.reads_at(index) if read >= 0)
            waiting += [each for each in makers if recording.site_numbers[each] == recording.site_numbers[update]]
    return served
