"""The stages of matching, each by itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pairs import data, record_sides

from samebits.analysis import measure
from samebits.analysis.match import match
from samebits.analysis.match.nearest import nearest_pairs
from samebits.analysis.match.order import in_order
from samebits.analysis.measure import Way
from samebits.analysis.trace.jobs import open_jobs
from samebits.analysis.trace.results import with_results
from samebits.analysis.trace.trace import Trace


def traces(folder, program, noise=False):
    return with_results(*map(Trace, open_jobs(list(map(str, record_sides(folder, program, noise=noise))))))


def output_of(trace, family, call=0):
    indices = [index for index in range(len(trace.recording)) if trace.kind_at(index).family == family]
    return trace.recording.first_values[indices[call]]


@pytest.mark.parametrize("count", [7, 3000])
def test_nearest_pairs_finds_the_noisy_copies_and_leaves_strangers(count):
    rng = np.random.default_rng(count)
    here = rng.standard_normal((count, 32))
    there = here + 1e-3 * rng.standard_normal(here.shape)
    there[::3] = rng.standard_normal(there[::3].shape)
    assert sorted(nearest_pairs(here, there, 0.2)) == [(n, n) for n in range(count) if n % 3]


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_the_dataflow_is_the_same_in_pieces_of_any_length(tmp_path, monkeypatch, at_once):
    def program(b):
        x, buffer = data(8, 4), torch.zeros(2, 8, 4)
        buffer[0], buffer[1] = x.exp(), x.sin() * x
        return buffer.sum()

    monkeypatch.setattr("samebits.analysis.trace.trace._OPERATIONS_AT_ONCE", at_once)
    trace = traces(tmp_path, program)[0]
    uses = [
        (trace.recording.producers[value], index)
        for index, operation in enumerate(trace.recording)
        for value in [*(read.value for read in operation.reads), *(write.rest for write in operation.writes)]
        if value >= 0
    ]
    assert max(trace.recording.value_rests) >= 0
    assert list(trace.dataflow()) == uses == list(trace.dataflow(step=-1))[::-1]


@pytest.mark.parametrize("size", [8, 500])
@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float16, 1e-6), (torch.float32, 1e-40), (torch.float64, 1e-310)])
def test_subnormals_are_seen_in_small_and_large_tensors(tmp_path, size, dtype, tiny):
    runs = traces(tmp_path, lambda b: torch.tensor([0.0] * size + [tiny if b else 1.0], dtype=dtype).neg())
    assert [measure.has_subnormals(run, output_of(run, "neg")) for run in runs] == [False, True]


def test_equal_vectors_are_paired_in_order():
    assert sorted(nearest_pairs(np.ones((3, 4)), np.ones((3, 4)), 0.2)) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("size", [1e-5, 1e-3, 0.1])
def test_a_distance_is_estimated_within_a_factor_of_two(tmp_path, size):
    a, b = traces(tmp_path, lambda b: (data(50, 90) + b * size * data(50, 90, seed=1)).neg())
    found = measure.distance(a, output_of(a, "neg"), b, output_of(b, "neg"))
    assert size / 2 < found.gap / found.magnitude < 2 * size


@pytest.mark.parametrize(("seed", "way"), [(0, Way.IN_ANY_ORDER), (1, Way.IN_ORDER)])
def test_a_transposed_tensor_is_the_same_in_another_order_and_another_is_not(tmp_path, seed, way):
    a, b = traces(tmp_path, lambda b: (data(50, 90, seed=seed).T.contiguous() if b else data(50, 90)).neg())
    found = measure.in_the_best_order(a, output_of(a, "neg"), b, output_of(b, "neg"))
    assert (found.way, found.distance is None) == (way, seed == 0)


def two_implementations(is_b, scale=1.0):
    x, first, second = data(9, 48), data(80, 48, seed=1), data(80, 30, seed=2)
    if is_b:
        wide = torch.einsum("ti,oi->to", x, first)
        return (wide * torch.sigmoid(scale * wide)) @ second
    return F.linear(F.silu(F.linear(x, first)), second.T)


def test_other_code_is_matched_by_content_and_its_inner_values_are_not(tmp_path):
    a, b = traces(tmp_path, two_implementations, noise=True)
    matching = match(a, b)
    assert matching.common_link(output_of(a, "silu"), output_of(b, "mul", -1)) >= 0
    assert matching.side_b.links[output_of(b, "sigmoid")] < 0


def test_after_a_gross_fault_the_weights_carry_the_matching(tmp_path):
    a, b = traces(tmp_path, lambda b: two_implementations(b, scale=-1.0))
    matching = match(a, b)
    found = matching.matches[matching.common_link(output_of(a, "silu"), output_of(b, "mul", -1))]
    assert found.is_guess and found.measure.distance.gap > found.measure.distance.magnitude / 2


def test_a_prompts_tokens_are_found_in_a_padded_batch(tmp_path):
    def program(b):
        ids = torch.tensor([[9, 8, 7, 6, 5, 4], [0, 0, 3, 1, 3, 2]] if b else [[3, 1, 3, 2]])
        return F.embedding(ids, data(10, 40)).cumsum(-1) @ data(40, 40, seed=1)

    (batching,) = match(*traces(tmp_path, program)).batchings()
    assert [rows.tolist() for rows in batching.tokens.rows] == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert batching.spare_rows == (0, 2)


def test_what_a_later_batch_reads_is_compared_before_the_batches(tmp_path):
    def program(b):
        weight = data(100, 70, seed=9)
        for seeds in [[0, 1]] if b else [[0], [1]]:
            print((torch.stack([data(100, seed=seed).tanh() for seed in seeds]) @ weight).tolist())

    a, b = traces(tmp_path, program)
    order, producers = list(in_order(match(a, b))), a.recording.producers
    assert sorted(order) == list(range(len(a.recording)))
    assert order.index(producers[output_of(a, "tanh", 1)]) < order.index(producers[output_of(a, "mm")])
