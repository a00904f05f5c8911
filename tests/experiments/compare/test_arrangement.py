import numpy as np
import pytest

from samebits.experiments.compare.arrangement import Arranger, distance_between

TOLERANCE = 1e-3


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def distance(theirs, own, arranger=None):
    places = (arranger or Arranger()).arrange(theirs, own, object(), None, TOLERANCE)
    x, y = (np.concatenate([each.ravel() for each in tensors]) for tensors in (theirs, own))
    return None if places is None else distance_between(x[places[places >= 0]], y[places >= 0])


LAYOUTS = {
    "positions first": lambda x: [x.transpose(1, 0, 2)],
    "channels first": lambda x: [x.transpose(0, 2, 1)],
    "a cache": lambda x: [x[:, :4], x[:, 4:5], x[:, 5:]],
    "padding": lambda x: [np.pad(x, ((0, 1), (2, 0), (0, 0)), constant_values=1)],
    "shuffled rows": lambda x: [x.reshape(-1, x.shape[-1])[np.random.default_rng(1).permutation(18)]],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_order_is_learnt_from_tensors_that_agree_and_kept_for_those_that_do_not(layout):
    arranger, sound, right, wrong = Arranger(), draw(3, 6, 8), draw(3, 6, 10, seed=1), draw(3, 6, 10, seed=2)
    assert distance([sound], layout(sound), arranger) == 0
    places = arranger.arrange([right], layout(wrong), "line", None, TOLERANCE)
    expected = np.concatenate([each.ravel() for each in layout(right)])
    assert np.count_nonzero(places >= 0) == right.size
    assert np.array_equal(right.ravel()[places[places >= 0]], expected[places >= 0])


def test_rows_that_a_fault_has_made_equal_to_a_right_one_do_not_agree():
    right = draw(9, 8)
    assert distance([right], [right[:6], right[6:]]) == 0
    assert distance([right], [right[:6], right[[0, 0, 0]]]) > 0.1


def test_sorting_does_not_hide_a_small_fault_among_many_elements():
    right, order = draw(100_000), np.random.default_rng(1).permutation(100_000)
    assert distance([right], [right[order]]) == 0
    assert distance([right], [(right + 1e-2 * draw(100_000, seed=2))[order]]) > TOLERANCE


def test_a_reshape_in_the_place_of_a_transpose_is_not_taken_for_the_order():
    features, positions = draw(2, 32, 14), 0.2 * draw(14, 32, seed=1)
    right, wrong = features.transpose(0, 2, 1) + positions, features.reshape(2, 14, 32) + positions
    assert np.array_equal(Arranger().arrange([right], [wrong], "line", None, TOLERANCE), np.arange(right.size))
