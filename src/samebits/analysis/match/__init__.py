"""Finds the values that two runs have in common.

Source lines and dataflow pair the operations of the same code, which is fast. Whatever is left is matched by content.
"""

from samebits.analysis.match.by_content import match_by_content
from samebits.analysis.match.by_dataflow import (
    match_folded,
    match_fused,
    pair_by_dataflow,
    pair_by_weights,
    withdraw_vanishing,
)
from samebits.analysis.match.by_site import pair_by_site, pair_data_by_content, pair_in_order
from samebits.analysis.match.matching import Matching
from samebits.analysis.match.operands import match_operands, match_parameters, match_results
from samebits.analysis.match.pieces import pair_pieces
from samebits.analysis.match.resumption import find_resumption
from samebits.analysis.match.series import match_series
from samebits.analysis.trace.trace import Trace


def match(a: Trace, b: Trace) -> Matching:
    matching = Matching(a, b, find_resumption(a, b))
    pair_in_order(matching)
    if matching.has_leftovers():
        pair_pieces(matching)
    pair_by_site(matching)
    pair_data_by_content(matching)
    matching.link_partners()
    if matching.has_leftovers():
        match_by_content(matching)
        match_series(matching, pair_by_weights(matching))
        match_folded(matching)
        match_fused(matching)
        pair_by_dataflow(matching)
    match_operands(matching)
    match_parameters(matching)
    match_results(matching)
    withdraw_vanishing(matching)
    return matching
