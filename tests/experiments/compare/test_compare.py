import json
import os
import random
import sys
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from known_cases import cases_in
from pairs import data, is_at_culprit, only_if, other_kernel
from support import CASES, cli, write_script

import samebits
from samebits.analysis.report import Obstacle
from samebits.experiments.compare import experiment
from samebits.quoting import command_line

WEIGHTS = [data(64, 64, seed=seed, scale=0.15) for seed in range(4)]


def network(eps=1e-5, x=None):
    x = data(12, 64, seed=9) if x is None else x
    for weight in WEIGHTS:
        x = x + F.layer_norm(x, (64,), eps=eps).tanh() @ weight  # culprit
    return x


def port(scale=1.0):
    x = data(12, 64, seed=9).T.contiguous()
    for weight in WEIGHTS:
        variance, mean = torch.var_mean(x, 0, correction=0)
        unit = (x - mean) / (variance + 1e-5).sqrt()
        x = x + weight.T @ (unit * scale).tanh()  # culprit
    return x.T


def test_a_correct_pair_costs_two_runs():
    report = samebits.compare(network, port)
    assert (report.verdict, report.runs, report.labels) == ("rounding", 2, ("network", "port")), report
    assert all(finding.confirmed is None for finding in report.findings)
    assert "2 calls of the two functions" in repr(report) and "<iframe" in report._repr_html_()


@pytest.mark.parametrize("other", [lambda: network(eps=0.1), lambda: port(scale=1.1)], ids=["same code", "port"])
def test_a_fault_in_every_layer_is_confirmed(other):
    before = [weight.clone() for weight in WEIGHTS]
    report = samebits.compare(network, other)
    first = report.findings[0]
    assert (first.confirmed, is_at_culprit(first)) == (True, True) and report.runs <= 6, report
    assert first.experiment.left < first.experiment.whole / 100
    assert all(map(torch.equal, before, WEIGHTS))


def test_a_weight_that_differs_is_swapped_without_being_changed():
    other = WEIGHTS[1] + 0.05
    kept = other.clone()
    report = samebits.compare(lambda: network() @ WEIGHTS[1].T, lambda: network() @ other.T)
    assert report.findings[0].confirmed and report.findings[0].experiment.left == 0, report
    assert torch.equal(other, kept)


def test_a_suspect_without_effect_on_a_numpy_metric_is_refuted_and_the_next_is_confirmed():
    def score(is_b):
        logged = data(50, 64) * (300 if is_b else 100)
        kept = network(eps=0.5 if is_b else 1e-5)
        return {"score": float(np.abs(kept.numpy()).mean() + 0 * logged.numpy().sum())}

    report = samebits.compare(lambda: score(False), lambda: score(True), metric="score")
    faults = [(finding.op, finding.confirmed) for finding in report.findings if finding.cause != "rounding"]
    assert faults == [("aten.native_layer_norm.default", True), ("aten.mul.Tensor", False)], report
    assert f"score is {score(False)['score']:.4g}" in " ".join(repr(report).split()).partition("taken from a")[2]
    assert "refuted 1 suspect" in repr(report)


def test_an_innocent_line_after_the_fault_gets_no_credit_for_erasing_it():
    def program(is_b):
        hidden = data(12, 64) + (0.3 if is_b else 0.0)  # culprit
        with only_if(is_b, samebits.emulate("tf32")):
            return hidden @ WEIGHTS[0]

    report = samebits.compare(lambda: program(False), lambda: program(True))
    assert [(is_at_culprit(f), f.cause) for f in report.findings if f.confirmed] == [(True, "arguments")], report


def test_samples_in_other_batches_are_swapped_by_their_rows():
    def run(size):
        batches = data(12, 64, seed=9).split(size)
        return torch.cat([network(x=batch - batch.mean(0) * 0.5 + 0) for batch in batches])

    first = samebits.compare(lambda: run(12), lambda: run(4)).findings[0]
    assert (first.cause, first.confirmed) == ("batch-dependent", True)


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_function_that_disagrees_with_itself(is_seeded):
    def sample():
        generator = torch.Generator().manual_seed(1 if is_seeded else random.getrandbits(60))
        return network(x=torch.randn(12, 64, generator=generator))  # culprit

    report = samebits.compare(sample, sample)
    if is_seeded:
        assert (report.verdict, report.runs) == ("identical", 2)
    else:
        first = report.findings[0]
        assert (first.cause, first.confirmed, is_at_culprit(first)) == ("random-stream", True, True), report


def test_noise_that_no_swap_removes_confirms_nothing():
    def noisy(eps):
        return {
            "score": network(eps).mean().item() + random.choice([-1, 1]) * random.uniform(1, 2) * 10 ** random.random()
        }

    random.seed(3)
    report = samebits.compare(lambda: noisy(1e-5), lambda: noisy(1e-2), metric="score")
    assert not any(finding.confirmed for finding in report.findings), report


def test_bisection_finds_a_line_that_no_rule_blames():
    def program(is_b):
        logged = data(50, 64) * (3 if is_b else 1)
        with only_if(is_b, samebits.emulate("reorder")):
            hidden = network()
        with only_if(is_b, other_kernel("_fft_r2c", lambda call, proceed: proceed(call) * 1.05)):
            spectrum = torch.fft.rfft(hidden * (1.001 if is_b else 1))  # culprit
        return {"score": float(spectrum.abs().numpy().mean() + 0 * logged.numpy().sum())}

    report = samebits.compare(lambda: program(False), lambda: program(True), metric="score")
    assert (report.findings[0].confirmed, report.findings[0].op) == (True, "aten._fft_r2c.default"), report


def test_what_cannot_be_tested_says_why(monkeypatch):
    monkeypatch.setattr(experiment, "MOST_KEPT_BYTES", 100)
    first = (report := samebits.compare(network, lambda: network(eps=0.1))).findings[0]
    assert (first.confirmed, first.experiment.obstacle, report.runs) == (None, Obstacle.TOO_LARGE, 2)
    assert "Not tested by experiment" in repr(report)


def test_values_in_the_place_of_functions_are_refused():
    with pytest.raises(samebits.SamebitsError, match="lambda"):
        samebits.compare(network(), network)


def test_a_function_that_raises_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ZeroDivisionError):
        samebits.compare(network, lambda: 1 / 0)
    assert not list(tmp_path.iterdir())


def python_command(*words):
    return command_line(sys.executable, *map(str, words))


def compared(*commands, folder):
    (scratch := folder / "scratch").mkdir()
    done = cli("compare", "--json", *commands, cwd=folder, env={"TMPDIR": str(scratch)}, timeout=900)
    assert not [name for name in os.listdir(scratch) if name.startswith("samebits")]
    return done.returncode, json.loads(done.stdout)


def test_the_command_confirms_the_product_that_costs_a_numpy_metric(tmp_path):
    script = CASES / "other_code" / "shared_rotation.py"
    commands = python_command(script), python_command("-m", "samebits", "run", "--emulate", "tf32", script)
    status, report = compared(*commands, folder=tmp_path)
    first = report["findings"][0]
    assert (status, first["cause"], first["confirmed"]) == (1, "tf32", True) and report["runs"] <= 6
    assert "# culprit" in first["frames"][0]["source"]


@pytest.mark.slow
def test_one_command_finds_the_order_of_a_set(tmp_path):
    source = """
        import torch
        words = {f"word{n}" for n in range(40)}
        ids = torch.tensor([int(word[4:]) for word in words])
        print("score:", (ids * torch.arange(40)).sum().item())
    """
    status, report = compared(python_command(write_script(tmp_path, source)), folder=tmp_path)
    assert (status, *map(report["findings"][0].get, ("cause", "line", "confirmed"))) == (1, "input", 3, True)


FAULTY = [case for case in cases_in("other_code") if "causes" in case.keys and not case.needs_processes]
UNTESTABLE = {"mean_of_means"}  # a value that Python averages is no tensor


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name)
def test_the_known_cases_are_confirmed(case, tmp_path, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))  # one of them turns TF32 on
    first = (report := samebits.compare(*case.functions(tmp_path))).findings[0]
    assert case.is_at_culprit(first) and first.confirmed is (None if case.name in UNTESTABLE else True), report


@pytest.mark.parametrize(
    ("words", "advice"),
    [(["python", "eval.py"], "in quotes"), (["a.bits", "b.bits"], "samebits diff"), (["eval.py"], "put `python`")],
)
def test_a_mistaken_command_line_names_the_way_out(words, advice):
    done = cli("compare", *words)
    assert done.returncode == 2 and advice in done.stderr


def test_a_command_that_cannot_run_shows_its_output():
    done = cli("compare", python_command("-c", "import no_such_module"))
    assert done.returncode == 2 and "No module named 'no_such_module'" in done.stderr


def test_a_line_whose_effect_lies_in_its_own_gradient_is_not_refuted():
    def sensitivity(solve):
        def predict(scale):
            points = torch.linspace(0, 3, 10)
            apart = points[:, None] - points
            kernel = torch.exp(-(apart**2) / scale + 1.5j * apart) + 0.1 * torch.eye(10)
            return (kernel[:4] @ solve(kernel, torch.exp(2j * points)[:, None])).abs()

        samebits.watch("amplitude", predict(torch.tensor(0.7)).mean())
        return torch.func.jacrev(predict)(torch.tensor(0.7)).norm()

    def by_halves(kernel, target):
        lower = torch.linalg.cholesky(kernel)
        half = torch.linalg.solve_triangular(lower, target, upper=False)
        return torch.linalg.solve_triangular(lower.mT, half, upper=True)

    report = samebits.compare(lambda: sensitivity(torch.linalg.solve), lambda: sensitivity(by_halves))
    assert report.findings[0].confirmed is None and "still ran as before" in " ".join(repr(report).split()), report
