"""Three or more runs, grouped by agreement."""

import functools
import itertools
from collections.abc import Callable

from samebits.analysis.report import Groups, Report
from samebits.analysis.trace.trace import Trace
from samebits.machine.differences import MachineDifference, differences
from samebits.recording.records import Facts

_SEVERITY = ("identical", "rounding", "incomplete", "diverged")
_GROUPS_TRIED = 3


def compare_many(traces: list[Trace], compare: Callable[[Trace, Trace], Report]) -> Report:
    """Runs agree if they differ less than the worst pair does. The report is on a pair from the two largest groups."""
    if len(traces) == 2:
        return compare(*traces)
    labels, machines = [trace.label for trace in traces], [trace.recording.facts for trace in traces]
    digests = [hash(trace.hashes.tobytes()) for trace in traces]

    @functools.cache
    def report(first: int, second: int) -> Report:
        return compare(traces[first], traces[second])

    def grouped(agreeing: tuple[str, ...]) -> list[list[int]]:
        """A run is tried on the first member of a few groups, so that the work grows with the number of runs."""
        groups: list[list[int]] = []
        for index in range(len(traces)):
            likeliest = sorted(groups, key=lambda group: (digests[group[0]] != digests[index], -len(group)))
            home = next((g for g in likeliest[:_GROUPS_TRIED] if report(g[0], index).verdict in agreeing), None)
            if home is None:
                groups.append([index])
            else:
                home.append(index)
        return sorted(groups, key=len, reverse=True)

    groups = next((g for count in (3, 2, 1) if len(g := grouped(_SEVERITY[:count])) > 1), [list(range(len(traces)))])
    chosen = report(*sorted(group[0] for group in groups[:2])) if len(groups) > 1 else report(0, 1)
    chosen.groups = Groups(
        [[labels[index] for index in group] for group in groups],
        labels[groups[1][0]] if len(groups) == 2 and len(groups[1]) == 1 else None,
        _separating([[machines[index] for index in group] for group in groups[:2]]) if len(groups) > 1 else [],
    )
    return chosen


def _separating(groups: list[list[Facts]]) -> list[MachineDifference]:
    """Facts that differ between all members of the two groups. One that also varies within a group comes last."""
    # Each pair of machines is compared, and many runs come from few.
    groups = [list({frozenset(facts.items()): facts for facts in group}.values()) for group in groups]
    across = [differences(*pair) for pair in itertools.product(*groups)]
    within = {each.what for group in groups for pair in itertools.combinations(group, 2) for each in differences(*pair)}
    everywhere = [each for each in across[0] if all(each.what in {other.what for other in found} for found in across)]
    return sorted(everywhere, key=lambda each: each.what in within)
