"""Attribution and blame on a graph that is written out by hand. It is the example of docs/architecture.md."""

import pytest

from samebits.analysis.explain.attribution import attribute
from samebits.analysis.explain.blame import blame, heaviest_path
from samebits.analysis.explain.differences import Difference, Differences, Input, Seed
from samebits.analysis.measure import State
from samebits.operators import kind_of


def node(gap, inputs=(), operator="aten.mul.Tensor", error=1e-7):
    difference = Difference(0, 0, gap, 1.0, State.MEASURED, 100, False)
    attribute(difference, [Input(*each) for each in inputs], kind_of(operator), {}, error)
    return difference


def graph():
    noise, fault = node(3e-7), node(4e-4, error=4e-4)
    fault.cause, fault.claim = "tf32", 1.0
    other = node(3e-4, error=3e-4)
    differences = Differences()
    for each in (noise, fault, other, node(5e-4, [(0, noise), (1, fault), (2, other)], "aten.add.Tensor")):
        differences.add(each)
    return differences


def test_a_sums_difference_is_shared_by_the_squares_of_its_terms():
    total = graph()[3]
    assert total.inherited == pytest.approx(5e-4, rel=1e-3)
    assert total.shares == pytest.approx((0.0, 0.64, 0.36), abs=1e-3)


def test_blame_stops_at_a_cause_and_the_rest_ends_as_rounding():
    found = blame(graph(), [Seed(3, 1.0, True)])
    assert found.causes == pytest.approx({1: 0.64}, abs=1e-3)
    assert dict(zip(*found.rounding))[2] == pytest.approx(0.36, abs=1e-3)
    assert sum(found.causes.values()) + found.rounding.total == pytest.approx(1)


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_conditional_cause_counts_only_if_a_result_changed(has_changed):
    differences = graph()
    differences[1].is_conditional = True
    assert bool(blame(differences, [Seed(3, 1.0, has_changed)]).causes) == has_changed


def test_a_cause_beside_the_results_gets_no_blame():
    differences = graph()
    assert not blame(differences, [Seed(2, 1.0, True)]).causes
    assert (heaviest_path(differences, 3, 1), heaviest_path(differences, 2, 1)) == ([3, 1], [])
