"""Numbers that are equal for operations of two runs that may be the same one."""

from collections.abc import Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from samebits.analysis.match.matching import Matching, MatchSide
from samebits.analysis.trace.places import Place
from samebits.analysis.trace.trace import column
from samebits.operators import Kind
from samebits.recording.records import WATCH


def _sort_of(kind: Kind) -> str:
    """A cast that only one run makes must not take the place of a clone beside it."""
    return kind.short_name.removeprefix("_foreach_") if kind.family == "copy" else kind.family


def tokens(matching: Matching, place: Place) -> tuple[list[int], list[int]]:
    numbers: dict[Hashable, int] = {}
    keeps_ranks = len(matching.a.job.ranks) == len(matching.b.job.ranks)

    def of_side(side: MatchSide) -> list[int]:
        trace, recording = side.trace, side.recording
        calls = column(recording.site_numbers) * len(recording.names) + column(recording.name_numbers)
        _, firsts, kinds = np.unique(calls, return_index=True, return_inverse=True)
        known = []
        for index in firsts.tolist():  # each process has sites of its own, so a site has one rank
            site, rank = recording.site_at(index), trace.rank_at(index) if keeps_ranks else None
            if side is matching.side_b and site.module in matching.renamed:
                site = replace(site, module=matching.renamed[site.module])
            key = (
                _sort_of(trace.kind_at(index)),
                site.backward,
                site.in_graph,
                trace.is_recomputed(index),
                rank,
                place(site),
            )
            known.append(numbers.setdefault(key, len(numbers)))
        found: list[int] = column(known)[kinds].tolist()
        for index in trace.watched:
            rank = trace.rank_at(index) if keeps_ranks else None
            found[index] = numbers.setdefault((WATCH, rank, str(recording[index].arguments.get("name"))), len(numbers))
        for index in side.skipped:
            found[index] = numbers.setdefault(None, len(numbers))
        return found

    return of_side(matching.side_a), of_side(matching.side_b)


def occurrences(found: list[int], partners: Sequence[int] | None = None) -> dict[int, list[int]]:
    """Where each token stands, leaving out operations that have a partner."""
    places: dict[int, list[int]] = {}
    for index, token in enumerate(found):
        if partners is None or partners[index] < 0:
            places.setdefault(token, []).append(index)
    return places
