import concurrent.futures
import time

import pytest
import torch
import torch.nn.functional as F
from pairs import compare, data, is_at_culprit, only_if, other_kernel, record_sides
from support import cli, write_script
from torch import nn

import samebits


def network():
    torch.manual_seed(1)
    shared = nn.ReLU()
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), shared, nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), shared, nn.Flatten(), nn.Linear(512, 70)
    )


def test_runs_from_other_folders_with_edited_scripts_are_aligned(tmp_path):
    body = """
        import torch
        {extra}
        torch.manual_seed(0)
        x = torch.randn(50, 80)
        {name} = torch.nn.functional.layer_norm(x, (80,), eps={eps})
        print({name}.tanh().sum().item())
    """
    versions = {"extra": "", "name": "y", "eps": 1e-5}, {"extra": "print(torch.ones(2) * 2)", "name": "z", "eps": 0.1}
    for number, version in enumerate(versions):
        (tmp_path / str(number)).mkdir()
        script = write_script(tmp_path / str(number), body.format(**version), f"version{number}.py")
        assert cli("record", "-o", script.with_name("run.bits"), script).returncode == 0
    report = samebits.diff(tmp_path / "0/run.bits", tmp_path / "1/run.bits")
    assert (report.labels, report.findings[0].cause, report.findings[0].line) == (("0/run", "1/run"), "arguments", 5)


@pytest.mark.parametrize("has_fault", [False, True])
def test_runs_rejoin_after_a_stretch_that_does_not_match(tmp_path, has_fault):
    def program(b):
        x = data(40, 96)
        for step in range(6):
            x = x.tanh() @ data(96, 96, seed=step, scale=0.1)
            for _ in range(200 if b and step == 2 else 3):
                x.abs().max()
        return F.softplus(x, beta=2 if b and has_fault else 1)  # culprit

    report = compare(tmp_path, program, noise=True)
    assert report.verdict == ("diverged" if has_fault else "rounding")
    assert is_at_culprit(report.findings[0]) == has_fault
    assert any("394 operations ran only on b" in note for note in report.unseen)


def test_a_warm_up_pass_on_one_side_is_passed_over(tmp_path):
    def program(b):
        model = network()
        for seed in (7, 0) if b else (0,):
            out = model(data(4, 3, 12, 12, seed=seed))
        return out

    report = compare(tmp_path, program, noise=True)
    assert (report.verdict, report.findings[0].cause) == ("rounding", "rounding")


def test_a_loop_that_runs_longer_is_a_divergence(tmp_path):
    def program(b):
        x = data(100)
        for _ in range(5 if b else 3):
            x = x.cos()  # culprit
            print(x.sum().item())

    first = compare(tmp_path, program).findings[0]
    assert (first.cause, is_at_culprit(first)) == ("code-path", True)
    assert "b has 2 more results" in first.evidence


@pytest.mark.parametrize("sizes", [(16, 4), (1, 16), (5, 4), (7, 3)])
@pytest.mark.parametrize("has_fault", [False, True])
def test_the_same_samples_in_other_batches(tmp_path, sizes, has_fault):
    def program(b):
        model = network()
        model[3].eps = 0.1 if b and has_fault else 1e-5
        with torch.no_grad():
            return torch.cat([model(batch) for batch in data(16, 3, 12, 12).split(sizes[b])])

    report = compare(tmp_path, program, noise=True)
    first = report.findings[0]
    if has_fault:
        assert (report.verdict, first.cause, first.module) == ("diverged", "arguments", "3"), report
    else:
        assert (report.verdict, first.cause) == ("rounding", "rounding"), report
        assert "batches differ" in first.evidence


def test_batches_from_a_data_loader_with_results_taken_per_batch(tmp_path):
    def program(b):
        model, samples = network(), torch.utils.data.TensorDataset(data(12, 3, 12, 12))
        for (batch,) in torch.utils.data.DataLoader(samples, batch_size=3 if b else 12):
            out = model(batch)
            print(out.tolist(), out.mean().item())

    assert compare(tmp_path, program, noise=True).verdict == "rounding"


@pytest.mark.parametrize(
    ("shuffle", "eps", "causes"), [(False, 0, []), (False, 0.1, ["arguments"]), (True, 0, ["random-stream"])]
)
def test_the_seed_that_a_data_loader_draws_matters_only_if_it_is_used(tmp_path, shuffle, eps, causes):
    def program(b):
        torch.manual_seed(int(b))
        batches = torch.utils.data.DataLoader(data(12, 80), batch_size=4, shuffle=shuffle)
        return torch.cat([F.layer_norm(batch, (80,), eps=1e-5 + b * eps) for batch in batches])

    report = compare(tmp_path, program)
    assert [finding.cause for finding in report.findings if finding.cause != "rounding"] == causes, report
    assert (report.verdict == "identical") == (not causes)


@pytest.mark.parametrize("has_fault", [False, True])
def test_samples_prepared_and_read_one_by_one_round_a_batched_model(tmp_path, has_fault):
    def program(b):
        model = network()
        for seeds in [range(4)] if b else [[0], [1], [2], [3]]:
            samples = [data(3, 12, 12, seed=seed + 9 * (b and has_fault and seed == 2)).tanh() for seed in seeds]
            for row in model(torch.stack(samples)):
                print(row.softmax(0).tolist())

    report = compare(tmp_path, program, noise=True)
    assert report.findings[0].cause == ("input" if has_fault else "rounding"), report
    assert "To get here" not in repr(report)


def test_batches_that_are_not_the_outermost_dimension(tmp_path):
    def program(b):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(32, 4, 64).eval()
        return torch.cat([layer(batch) for batch in data(10, 8, 32).split(2 if b else 8, dim=1)], 1)

    assert compare(tmp_path, program, noise=True).verdict == "rounding"


@pytest.mark.parametrize("forgets_to_scale", [False, True])
def test_gradient_accumulation_against_one_batch(tmp_path, forgets_to_scale):
    def program(b):
        model, parts = network(), 4 if b else 1
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in data(16, 3, 12, 12).chunk(parts):
            (model(batch).square().mean() / (1 if forgets_to_scale else parts)).backward()
        optimiser.step()
        return model[0].weight

    assert compare(tmp_path, program, noise=True).verdict == ("diverged" if forgets_to_scale else "rounding")


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_gpu_style_run_with_copies_and_foreach_aligns_with_a_plain_one(tmp_path, has_fault):
    """A GPU run moves every tensor first, and its optimiser updates all parameters in each call."""

    def program(b):
        model = network()
        if b:
            for parameter in model.parameters():
                parameter.data = parameter.data.to("cpu", copy=True)
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-3, foreach=b)
        for step in range(3):
            batch = data(4, 3, 12, 12, seed=step)
            optimiser.zero_grad()
            with only_if(b and has_fault, other_kernel("addmm", lambda call, proceed: proceed(call) * 1.01)):
                loss = model(batch.to("cpu", copy=b)).square().mean()
            loss.backward()
            optimiser.step()
        return model[0].weight.to("cpu", copy=b)

    report = compare(tmp_path, program, noise=True)
    assert report.findings[0].cause == ("wrong-kernel" if has_fault else "rounding"), report
    assert not any("ran only" in note for note in report.unseen), report


def test_copies_on_one_side_leave_runs_identical(tmp_path):
    assert compare(tmp_path, lambda b: data(100).to("cpu", copy=b).exp().to("cpu", copy=b)).verdict == "identical"


def test_threads_that_interleave_differently_are_identical(tmp_path):
    def program(b):
        def work(seed):
            time.sleep(0.02 * (3 - seed if b else seed))
            return data(100, seed=seed).exp().cumsum(0)

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return torch.stack(list(pool.map(work, range(4))))

    assert compare(tmp_path, program).verdict == "identical"


def test_batches_in_another_order_are_not_aligned_away(tmp_path):
    def program(b):
        for seed in (2, 1, 0) if b else (0, 1, 2):
            print(data(100, seed=seed).exp())

    report = compare(tmp_path, program)
    assert (report.verdict, report.findings[0].cause) == ("diverged", "input")


def test_kernels_with_extra_outputs_and_other_argument_orders_are_aligned(tmp_path):
    """As cuDNN's batch normalisation does, this variant returns a scratch tensor before the running statistics."""

    def program(b):
        x = (data(8, 600) @ data(600, 96)).view(8, 6, 4, 4).requires_grad_()
        weight, bias, mean, variance = data(6).requires_grad_(), data(6), torch.zeros(6), torch.ones(6)
        kernel = torch.ops.aten._batch_norm_with_update if b else torch.ops.aten._native_batch_norm_legit
        kernel(x, weight, bias, mean, variance, *([] if b else [True]), 0.1, 1e-5)[0].sin().sum().backward()
        return [mean, variance, x.grad, weight.grad]

    report = compare(tmp_path, program, noise=True)
    assert (report.verdict, {finding.cause for finding in report.findings}) == ("rounding", {"rounding"}), report


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda b, parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=b),
        lambda b, parameters: torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1 * b),
        lambda b, parameters: (torch.optim.AdamW if b else torch.optim.Adam)(parameters, lr=0.01, weight_decay=0.1),
    ],
)
def test_an_optimiser_with_an_extra_operation_is_another_path_and_not_other_parameters(tmp_path, optimiser):
    def program(b):
        model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 10))
        chosen = optimiser(b, model.parameters())
        for step in range(5):
            chosen.zero_grad()
            model(data(16, 32, seed=step)).square().mean().backward()
            chosen.step()  # culprit
        return model(data(4, 32))

    report = compare(tmp_path, program)
    assert {finding.cause for finding in report.findings} == {"code-path", "rounding"}, report
    assert report.findings[0].cause == "code-path" and is_at_culprit(report.findings[0]), report


def test_what_only_one_side_computes_is_the_first_difference_and_not_chance(tmp_path):
    def program(b):
        convolution, norm, image = nn.Conv2d(3, 8, 3).eval(), nn.BatchNorm2d(8).eval(), data(1, 3, 12, 12)
        norm.running_var.copy_(data(8).abs() + 0.5)
        with torch.no_grad():
            folded = torch.nn.utils.fusion.fuse_conv_bn_eval(convolution, norm) if b else None
            return (folded(image) if b else norm(convolution(image))).relu().mean((2, 3))

    report = compare(tmp_path, program)
    assert (report.verdict, report.non_deterministic) == ("rounding", None), report
    assert "uniform" not in report.first_difference.op, report


def test_an_unseeded_initialisation_that_is_replaced_is_not_compared(tmp_path):
    def program(b):
        torch.manual_seed(int(b))
        layer = nn.Linear(96, 70, bias=False)
        layer.weight = nn.Parameter(torch.randn(70, 96) * 0.02)
        layer.weight.data = data(70, 96)
        layer(data(4, 96)).sum().backward()
        return layer.weight.grad

    assert compare(tmp_path, program).verdict == "identical"


@pytest.mark.parametrize("is_used_as_a_value", [False, True])
def test_positions_that_start_anew_in_each_batch_count_only_if_a_result_changes(tmp_path, is_used_as_a_value):
    def program(b):
        parts = []
        for batch in data(8, 200).split(4 if b else 8):
            positions = torch.arange(len(batch))  # culprit
            parts.append(batch + positions[:, None] if is_used_as_a_value else batch[positions].sin())
        return torch.cat(parts)

    report = compare(tmp_path, program)
    faults = [is_at_culprit(finding) for finding in report.findings if finding.cause != "rounding"]
    assert (report.verdict, faults) == (("diverged", [True]) if is_used_as_a_value else ("rounding", [])), report


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizer_that_skips_a_layer_is_matched_parameter_by_parameter(tmp_path, optimizer):
    def program(b):
        model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), data(8, 16)
        steps = optimizer(model.parameters(), 1e-3)
        model[1].requires_grad_(not b)
        for _ in range(3):
            steps.zero_grad()
            model(x).square().mean().backward()
            steps.step()  # culprit
        return model(x).detach()

    paths = record_sides(tmp_path, program)
    for report in (samebits.diff(*paths), samebits.diff(*paths[::-1])):
        # Tensors of two different layers would be about 1.4 apart.
        assert report.verdict == "diverged" and max(point.distance for point in report.points) < 0.5, report
        assert is_at_culprit(report.first_difference.site), report


def test_equal_weights_that_are_applied_in_another_order_are_not_the_first_difference(tmp_path):
    def program(b):
        layers, x = [nn.Linear(16, 16) for _ in range(3)], data(8, 16)
        for number in (0, 2, 1) if b else (0, 1, 2):
            x = layers[number](x).tanh()  # culprit
        return x.detach()

    report = compare(tmp_path, program)
    assert is_at_culprit(report.first_difference.site) and is_at_culprit(report.findings[0]), report
    assert report.findings[0].title == "Another layer's parameter is applied" and not report.non_deterministic
