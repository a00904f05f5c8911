"""How much of two runs was compared, and what only one of them did."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.analysis.explain.results import Outcome
from samebits.analysis.match.matching import Matching, MatchSide
from samebits.analysis.programs import is_same_program, is_same_source
from samebits.analysis.trace.places import own_line, whole_stack
from samebits.analysis.trace.trace import Trace, column
from samebits.recording.records import EXIT, WATCH


class Parting(NamedTuple):
    """One run has results that the other should have too."""

    trace: Trace
    other: Trace
    first: int  # of the operations that only it ran
    missed: list[int]  # those results; none if the runs have no result in common


@dataclass
class Coverage:
    shares: list[float] = field(default_factory=list)  # of each run's operations, those that lead to a matched value
    lone_results: int = 0  # that the runs were not meant to share, as with two scripts
    beside: list[list[int]] = field(default_factory=list)  # each run's operations that lead to no matched value
    parting: Parting | None = None


def coverage_of(matching: Matching, outcome: Outcome) -> Coverage:
    found = Coverage()
    ends = set(matching.ends), set(matching.ends.values())
    for side, other, own_ends in zip(matching.sides, (matching.b, matching.a), ends):
        trace, end = side.trace, len(side.partners)
        if other.is_partial or not len(other.recording):
            end = max((index for index, partner in enumerate(side.partners) if partner >= 0), default=0)
        alone = [i for i in side.unpaired() if i < end and i not in own_ends and not _is_plumbing(trace, i)]
        beside = _beside_all_matches(matching, side, alone)
        found.shares.append(1 - len(beside) / max(1, len(trace.levels) - trace.levels.count(0)))
        found.beside.append(beside)
    strays = [_results_among(side.trace, beside) for side, beside in zip(matching.sides, found.beside)]
    for side, other, beside, stray in zip(matching.sides, (matching.b, matching.a), found.beside, strays):
        if not beside:
            continue
        trace = side.trace
        is_added = outcome.has_shown and not all(strays) and _is_asked_for(side, other, stray)
        missed = _missed(matching, trace, other, stray, is_added)
        found.lone_results += sum(not trace.is_in_library(i) and not trace.is_condition(i) for i in stray) - len(missed)
        has_none_in_common = not (outcome.compared or outcome.uncompared or trace.is_partial or other.is_partial)
        if found.parting is None and (missed or has_none_in_common):
            found.parting = Parting(trace, other, beside[0], [] if has_none_in_common else missed)
    return found


def _results_among(trace: Trace, indices: list[int]) -> list[int]:
    results = set(trace.results) if indices else ()
    return [index for index in indices if index in results and trace.kind_at(index).is_result]


def _is_asked_for(side: MatchSide, other: Trace, stray: list[int]) -> bool:
    """Whether the arguments explain these further results, as a flag for validation does.

    A number that differs in its last bit may have crossed a threshold, so none may have left PyTorch before them.
    """
    trace = side.trace
    if not stray or trace.recording.header.program[1:] == other.recording.header.program[1:]:
        return False
    return all(
        [trace.hashes[value] for value in trace.recording.values_at(index)]
        == [other.hashes[value] for value in other.recording.values_at(side.partners[index])]
        for index in trace.exits
        if index < stray[-1] and side.partners[index] >= 0
    )


def _is_plumbing(trace: Trace, index: int) -> bool:
    """Moving data in or about changes no value; a cast that does shows where its output is read."""
    kind = trace.kind_at(index)
    is_internal = trace.recording.name_at(index) == EXIT and not _is_among(trace.exits, index)
    return kind.is_source or kind.family == "copy" or is_internal or _is_a_check_of_indices(trace, index)


def _is_among(ordered: list[int], index: int) -> bool:
    place = bisect.bisect_left(ordered, index)
    return ordered[place : place + 1] == [index]


def _is_a_check_of_indices(trace: Trace, index: int) -> bool:
    """`one_hot` and its like read the least and the largest index, on the user's line."""
    reads = [value for value in trace.recording.reads_at(index) if value >= 0]
    is_extreme = bool(reads) and trace.kind_of_value(reads[0]).family in ("min", "max", "aminmax")
    return trace.recording.name_at(index) == EXIT and is_extreme and not trace.is_activation(reads[0])


def _beside_all_matches(matching: Matching, side: MatchSide, alone: list[int]) -> list[int]:
    """Those of the operations whose outputs lead to no value that was compared."""
    if not alone:
        return []
    recording, number = side.recording, matching.sides.index(side)
    in_second_matches = {
        v for matches in matching.second_matches.values() for m in matches for v in (m.values_a, m.values_b)[number]
    }
    producers = column(recording.producers)
    is_compared = column(side.partners) >= 0
    is_compared[producers[column(side.links)[:-1] >= 0]] = is_compared[producers[list(in_second_matches)]] = True
    leads = bytearray(is_compared.data)
    for maker, user in side.trace.dataflow(step=-1):
        if not leads[maker]:
            leads[maker] = leads[user]
    return [index for index in alone if not leads[index] and not side.trace.kind_at(index).is_collective]


def _missed(matching: Matching, trace: Trace, other: Trace, stray: list[int], is_added: bool) -> list[int]:
    """One program should reach the same results. Two scripts, other batches or an added pass may show other things."""
    place = whole_stack if is_added else own_line
    lines = {place(other.recording.site_at(index)) for index in other.exits}
    has_other_shape = bool(matching.groups or matching.resumption) or len(trace.job.ranks) != len(other.job.ranks)
    is_one_program = is_same_source(trace, other) and not has_other_shape and trace.has_graphs == other.has_graphs
    side = matching.side_a if trace is matching.a else matching.side_b
    cut = max(side.skipped, default=-1)
    # What the unbroken run does between its checkpoint and its next step, such as saving, the resumed one never does.
    resumed_at = next((i for i in range(cut, len(side.partners)) if side.partners[i] >= 0), cut) if side.skipped else -1
    return [
        index
        for index in stray
        if trace.recording.name_at(index) == WATCH
        or (
            not trace.is_condition(index)
            and index > resumed_at
            and (
                place(trace.recording.site_at(index)) in lines
                or (is_one_program and not is_added and not trace.is_in_library(index) and not _steers(trace, index))
            )
        )
    ]


def _steers(trace: Trace, index: int) -> bool:
    """Counts or indices that are read on the way to a later result, which shows any effect that they have."""
    return index < trace.results[-1] and all(map(trace.is_discrete, trace.recording.values_at(index)))


def lone_lines_count(matching: Matching) -> bool:
    """Whether a printed result that only one run has is a divergence."""
    return is_same_program(matching.a, matching.b) and not (
        matching.groups or matching.resumption or matching.a.is_partial or matching.b.is_partial
    )
