"""Walks back from the results that differ, along the inputs that carry the difference, to where it is made."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from samebits.analysis.explain.differences import Difference, Differences, Seed, Weighted

_FAINTEST = 1e-200  # a share that keeps shrinking must not vanish: reaching the results at all decides the verdict


class Blame(NamedTuple):
    causes: dict[int, float]  # by node
    rounding: Weighted  # which may be all the nodes
    magnified: float  # how much of the rounding ends up in results that changed


def blame(differences: Differences, seeds: Iterable[Seed]) -> Blame:
    changed, unchanged, rounding = (array("d", [0.0]) * len(differences) for _ in range(3))
    for seed in seeds:
        (changed if seed.has_changed else unchanged)[seed.node] += seed.weight or _FAINTEST
    causes: dict[int, float] = {}
    magnified = 0.0
    for node in reversed(range(len(differences))):
        bad, mild = changed[node], unchanged[node]
        if not bad and not mild:
            continue
        difference, (inputs, shares) = differences.examined.get(node), differences.inputs_of(node)
        inherited = sum(shares)
        if difference is not None and difference.cause is not None and (bad or not difference.is_conditional):
            claim = difference.claim if inherited else 1.0
            causes[node] = max(_FAINTEST, claim * (bad if difference.is_conditional else bad + mild))
            bad *= (1 - claim) / (inherited or 1)
            if not difference.is_conditional:
                mild *= (1 - claim) / (inherited or 1)
            rounding[node] = mild * (1 - inherited) if difference.is_conditional else 0.0
        else:
            rounding[node] = (bad + mild) * (1 - inherited)
            magnified += bad * (1 - inherited)
        for source, share in zip(inputs, shares):
            if share and bad:
                changed[source] += max(bad * share, _FAINTEST)
            if share and mild:
                unchanged[source] += max(mild * share, _FAINTEST)
    nodes = np.flatnonzero(np.asarray(rounding) > 0)[::-1]
    return Blame(causes, Weighted(nodes, np.asarray(rounding)[nodes]), magnified)


def rounding_path(differences: Differences, start: int) -> Sequence[Difference]:
    """From a difference back to the rounding that most of it began as."""
    path, faults, relatives = array("q", [start]), differences.faults, differences.relatives
    while True:
        inputs, shares = differences.inputs_of(path[-1])
        share, node = max([(share * (1 - faults[n]), n) for n, share in zip(inputs, shares)], default=(0.0, -1))
        if not share or (share < 1 - sum(shares) and relatives[path[-1]] > 10 * relatives[node]):  # it is made here
            return differences.at(path)
        path.append(node)


def heaviest_path(differences: Differences, start: int, end: int) -> list[int]:
    """From one difference back to an earlier one, by the inputs that carry most of the earlier one's part."""
    if start < end:
        return []
    carried = array("d", [0.0]) * (start + 1)
    carried[end] = 1.0
    for node, source, share in differences.edges(end + 1, start + 1):
        if part := carried[source] * share:
            carried[node] = max(carried[node] + part, _FAINTEST)
    path = [start] if carried[start] else []
    while path and path[-1] != end:
        path.append(max([(carried[n] * share, n) for n, share in zip(*differences.inputs_of(path[-1]))])[1])
    return path
