"""Matches by content where the runs have other code and other batches too, as a cached port against a full pass."""

from collections.abc import Hashable

import numpy as np

from samebits.analysis import measure
from samebits.analysis.match import tokens
from samebits.analysis.match.batching import Batching, is_positional
from samebits.analysis.match.by_content import CLOSE, agrees
from samebits.analysis.match.by_dataflow import activation, layer_outputs
from samebits.analysis.match.matching import Group, Match, Matching, MatchSide
from samebits.analysis.match.nearest import nearest_pairs
from samebits.analysis.match.pieces import Calls, Piece, first_outputs, groups_of, pieces_of
from samebits.analysis.measure import Reals
from samebits.analysis.trace import places
from samebits.analysis.trace.trace import Trace
from samebits.operators import PRODUCTS

Series = tuple[int, ...]  # one operation's output in each pass

_MOST_ROWS = 64


def match_series(matching: Matching, layers: list[Calls]) -> None:
    """`layers` apply the same weight on both sides. They tell how many passes there are, and vote on the rows."""
    if not layers:
        return
    a, b = matching.a, matching.b
    counts = [(len(here), len(there)) for here, there in layers]
    usual = max(counts, key=counts.count)
    layers = [calls for calls, count in zip(layers, counts) if count == usual]
    pieces = pieces_of(a, b, layers[::-1])
    groups = [group for calls in layers for group in groups_of(calls, pieces)]
    guesses = [(group.batching, *values) for group in groups for values in _round(matching, group)]
    for batching, values_a, values_b in guesses:
        batching.add_voter(values_a, values_b)
    if not pieces:
        return
    found_a, found_b = tokens.tokens(matching, places.own_line)
    series_a, series_b = _series(matching.side_a, found_a, usual[0]), _series(matching.side_b, found_b, usual[1])
    for here, there in _nearest(matching, pieces[0], series_a, series_b):
        for piece in pieces:
            match = _add(matching, piece.batching, _part(here, piece.passes_a), _part(there, piece.passes_b))
            if match is not None and match.is_guess and not _may_be_one_value(matching, match):
                matching.withdraw(match)
    for batching, values_a, values_b in guesses:
        _add(matching, batching, values_a, values_b)
    for group in groups:
        outputs = first_outputs(a, group.operations_a), first_outputs(b, group.operations_b)
        is_alike = a.kind_of_value(outputs[0][0]).family == b.kind_of_value(outputs[1][0]).family
        if is_alike and matching.common_link(outputs[0][0], outputs[1][0]) >= 0:
            matching.pair_group(group)


def _part(series: Series, passes: range) -> Series:
    return series[passes.start : passes.stop]


def _round(matching: Matching, group: Group) -> list[tuple[Series, Series]]:
    """What goes into a layer, and what comes out."""
    operands = [[activation(side, index) for index in indices] for side, indices in zip(matching.sides, group[:2])]
    here, there = (tuple(value for value in values if value is not None) for values in operands)
    outputs = (
        tuple(layer_outputs(matching, index, group.operations_b[0])[0] for index in group.operations_a),
        tuple(layer_outputs(matching, group.operations_a[0], index)[1] for index in group.operations_b),
    )
    return [(here, there), outputs] if (len(here), len(there)) == tuple(map(len, outputs)) else [outputs]


def _add(matching: Matching, batching: Batching, values_a: Series, values_b: Series) -> Match | None:
    if any(side.links[value] >= 0 for side, values in zip(matching.sides, (values_a, values_b)) for value in values):
        return None
    match = matching.add_pieces(values_a, values_b, batching)
    if match is not None:
        match.is_guess = not agrees(
            match.measure, max(matching.a.unit_of(values_a[0]), matching.b.unit_of(values_b[0]))
        )
    return match


def _may_be_one_value(matching: Matching, match: Match) -> bool:
    """A few sums can come close by chance. And a product is close to itself with a bias added."""
    found, calls = match.measure.distance, set()
    for trace, values in ((matching.a, match.values_a), (matching.b, match.values_b)):
        index = trace.recording.producers[values[0]]
        calls.add(len(trace.recording.reads_at(index)) if trace.kind_at(index).family in PRODUCTS else None)
    return (found is None or found.gap <= CLOSE * found.magnitude) and (None in calls or len(calls) == 1)


def _series(side: MatchSide, found: list[int], passes: int) -> list[Series]:
    trace, calls = side.trace, {}  # type: ignore[var-annotated]
    for index in side.unpaired():
        if (
            trace.recording.values_at(index)
            and trace.is_computation(index)
            and not trace.recording.site_at(index).backward
        ):
            calls.setdefault(found[index], []).append(index)
    turns = [(indices, len(indices) // passes) for indices in calls.values() if not len(indices) % passes]
    series = (first_outputs(trace, indices[turn::count]) for indices, count in turns for turn in range(count))
    return sorted(each for each in series if not trace.is_discrete(each[0]) and _is_of_samples(trace, each))


def _is_of_samples(trace: Trace, series: Series) -> bool:
    """A token's row of a table may be taken by slicing, and then no layer lies behind it."""
    is_varied = len({trace.hashes[value] for value in series}) > 1
    return trace.is_activation(series[0]) or (is_varied and not is_positional(trace, series[0]))


def _nearest(matching: Matching, piece: Piece, *series: list[Series]) -> list[tuple[Series, Series]]:
    classes: list[dict[Hashable, dict[Series, Reals]]] = [{}, {}]
    maps = piece.batching.maps()
    for number, (side, passes) in enumerate(zip(matching.sides, piece[:2])):
        trace = side.trace
        for each in series[number]:
            values = _part(each, passes)
            widths = measure.row_widths(trace, values)
            for shape, rows in maps.items():
                if piece.batching.counts_of(trace, values) == shape[number] and len(set(widths.tolist())) == 1:
                    sums = measure.row_sums(trace, values)[rows[number][:: 1 + len(rows[number]) // _MOST_ROWS]]
                    if np.isfinite(sums).all():
                        classes[number].setdefault((shape, widths[0]), {})[each] = sums.ravel()
            if not trace.recording.header.private:
                waves = np.array(measure.joined_waves(trace, values)[0]).view(np.float64)
                classes[number].setdefault(sum(map(trace.size_of, values)), {})[each] = waves
    pairs = []
    for key in sorted(classes[0].keys() & classes[1].keys(), key=lambda key: isinstance(key, int)):
        here, there = classes[0][key], classes[1][key]
        names_a, names_b = list(here), list(there)
        found = nearest_pairs(np.array(list(here.values())), np.array(list(there.values())), CLOSE)
        pairs += [(names_a[row], names_b[column]) for row, column in found]
    return pairs
