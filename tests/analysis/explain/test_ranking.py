import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pairs import compare, data, only_if, other_kernel, record_sides

import samebits
from samebits.recording.reader import read_recording


def test_independent_causes_come_once_each_in_order_of_effect(tmp_path):
    def program(b):
        x = (data(40, 600) @ data(600, 96, scale=0.05)).tanh()
        with only_if(b, samebits.emulate("tf32")):
            slight = sum(x @ data(96, 96, seed=seed, scale=0.1) for seed in range(3))
        large = x + data(96, seed=5 + b)
        middling = F.leaky_relu(x, 0.03 if b else 0.01)
        return slight + large + middling

    report = compare(tmp_path, program, noise=True)
    assert [finding.cause for finding in report.findings if finding.cause != "rounding"] == [
        "input",
        "arguments",
        "tf32",
    ]
    assert report.first_difference.op == "aten.mm.default"
    assert report.first_difference.distance < 1e-5


def test_the_larger_absolute_difference_wins_over_the_larger_relative_one(tmp_path):
    def program(b):
        small = F.leaky_relu(data(500), 0.5 if b else 0.1) * 1e-6
        large = F.softplus(data(500), beta=1.01 if b else 1.0)
        return small + large

    assert [finding.op for finding in compare(tmp_path, program).findings[:2]] == [
        "aten.softplus.default",
        "aten.leaky_relu.default",
    ]


def test_diagnosis_never_reads_the_emulation_label(tmp_path):
    def program(b):
        with only_if(b, samebits.emulate("tf32")):
            return data(30, 64) @ data(64, 30)

    paths = record_sides(tmp_path, program)
    assert read_recording(paths[1]).header.arithmetic is None
    assert samebits.diff(*paths).findings[0].cause == "tf32"


def train(b, rate, bad_step=None):
    weight = data(300, 20, scale=0.05).requires_grad_()
    for step in range(20):
        samples = data(32, 300, seed=99 if b and step == bad_step else 1)
        (samples @ weight).square().mean().backward()
        with torch.no_grad():
            weight -= rate * weight.grad
        weight.grad = None
    return weight


def test_a_jump_in_training_is_dated(tmp_path):
    report = compare(tmp_path, lambda b: train(b, 0.05, bad_step=12), noise=True)
    assert (report.growth.steps, report.findings[0].cause) == (20, "input")
    assert report.growth.jump_step == report.parts_at_step == 12
    assert re.search(r"at step 0 to \S+ at step 19, .* jumps \S+ at step 12", " ".join(repr(report).split())), report


def test_a_step_is_an_update_however_many_backward_passes_it_has(tmp_path):
    def program(b):
        layer = torch.nn.Linear(300, 20)
        optimiser = torch.optim.SGD(layer.parameters(), 0.01)
        for step in range(6):
            optimiser.zero_grad()
            for piece in data(32, 300, seed=int(b and step == 4)).chunk(2):
                layer(piece).square().mean().backward()
            optimiser.step()
        return layer.weight

    report = compare(tmp_path, program, noise=True)
    assert (report.growth.steps, report.growth.jump_step, report.parts_at_step) == (6, 4, 4)


def test_steady_growth_is_measured_per_step(tmp_path):
    def program(b):
        x = (data(8, 600) @ data(600, 50, scale=0.05)).detach().requires_grad_()
        for _ in range(12):
            (gradient,) = torch.autograd.grad(x.sin().sum(), x)
            x = (2 * x + 0 * gradient).remainder(1000).detach().requires_grad_()
        return x.sin()

    calm = compare(tmp_path, lambda b: train(b, 0.05), noise=True).growth
    assert calm.jump_step is None
    assert calm.factor == pytest.approx(1, abs=0.15)
    assert compare(tmp_path, program, noise=True).growth.factor > 1.2


def test_no_growth_is_claimed_without_training(tmp_path):
    assert compare(tmp_path, lambda b: data(9, 600) @ data(600, 9), noise=True).growth is None


def test_three_recordings_name_the_odd_one_and_what_separates_it(tmp_path):
    def program(flush):
        torch.set_flush_denormal(flush)
        return data(500) * 1e-20 * 1e-20 * 1e30

    try:
        paths = record_sides(tmp_path, program, sides=(False, True, False, False), noise=True)
    finally:
        torch.set_flush_denormal(False)
    report = samebits.diff(*paths)
    assert (report.groups.members, report.groups.odd_one_out) == ([["a", "c", "d"], ["b"]], "b")
    assert any("flush" in fact.what for fact in report.groups.separated_by)
    assert (report.verdict, report.findings[0].cause) == ("diverged", "range")


def test_three_recordings_that_agree_have_no_odd_one(tmp_path):
    report = samebits.diff(*record_sides(tmp_path, lambda side: data(500).exp(), sides=(0, 1, 2)))
    assert (report.verdict, report.groups.members, report.groups.odd_one_out) == ("identical", [["a", "b", "c"]], None)


def test_two_runs_of_one_machine_that_differ_are_non_deterministic(tmp_path):
    def in_any_order(call, proceed):
        target, dim, index, source = call.args
        order = torch.from_numpy(np.random.default_rng().permutation(len(index)))
        return proceed(call.changed((target, dim, index[order], source[order]), call.kwargs))

    def program(b):
        with other_kernel("index_add", in_any_order):
            return torch.zeros(4).index_add(0, torch.arange(4000) % 4, data(4000).exp()).log()

    assert "non-deterministic: index_add at test_ranking.py" in compare(tmp_path, program).non_deterministic


def test_a_block_of_other_arithmetic_is_not_called_non_deterministic(tmp_path):
    report = compare(tmp_path, lambda b: data(9, 600) @ data(600, 9), noise=True)
    assert (report.verdict, report.non_deterministic) == ("rounding", None)
    assert "`--exact`" in report.findings[0].advice


def test_runs_with_other_settings_are_not_called_non_deterministic(tmp_path):
    def program(b):
        torch.set_num_threads(2 if b else 1)
        return data(9, 600) @ data(600, 9)

    threads = torch.get_num_threads()
    try:
        report = compare(tmp_path, program, noise=True)
    finally:
        torch.set_num_threads(threads)
    assert (report.verdict, report.non_deterministic) == ("rounding", None)
    assert "threads (1 against 2)" in report.findings[0].evidence
