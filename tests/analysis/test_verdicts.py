import pytest
import torch
from pairs import compare, data, only_if, other_kernel, record_sides

import samebits


def product(b):
    return data(30, 700) @ data(700, 20, seed=1)


def tf32_on_b(b):
    with only_if(b, samebits.emulate("tf32")):
        return product(b)


def test_equal_runs_are_identical_and_reordered_ones_are_not(tmp_path):
    same = compare(tmp_path, product)
    assert (same.verdict, same.findings, same.first_difference) == ("identical", [], None)
    reordered = compare(tmp_path, product, noise=True)
    assert (reordered.verdict, reordered.findings[0].cause, reordered.findings[0].op) == (
        "rounding",
        "rounding",
        "aten.mm.default",
    )
    assert all(1e-8 < side.own_error < 1e-6 for side in reordered.findings[0].sides)


def test_a_fault_within_tolerance_diverges_unless_a_tolerance_is_given(tmp_path):
    paths = record_sides(tmp_path, lambda b: tf32_on_b(b) + 1000)
    assert samebits.diff(*paths).verdict == "diverged"
    assert not samebits.diff(*paths).results[0].has_changed
    assert samebits.diff(*paths, tolerance=1e-4).verdict == "rounding"
    assert samebits.diff(*paths, tolerance=1e-7).verdict == "diverged"


def test_a_tolerance_finer_than_rounding_does_not_invent_an_instability(tmp_path):
    report = compare(tmp_path, product, noise=True, tolerance=0)
    assert (report.verdict, [finding.cause for finding in report.findings]) == ("diverged", ["rounding"])


def test_rounding_that_piles_up_beyond_a_given_tolerance_is_unstable(tmp_path):
    def program(b):
        total = torch.zeros((), dtype=torch.float64 if b else torch.float32)
        for _ in range(1000):
            total += 0.1
        return total

    report = compare(tmp_path, program, tolerance=1e-6)
    assert (report.verdict, report.findings[0].cause) == ("diverged", "unstable")
    assert report.results[0].distance < 1e-4


def test_a_fault_behind_a_decision_that_held_is_still_reported(tmp_path):
    report = compare(tmp_path, lambda b: tf32_on_b(b).argmax(1))
    assert (report.verdict, report.results, report.findings[0].cause) == ("diverged", [], "tf32")


def test_a_fault_that_is_masked_out_does_not_diverge(tmp_path):
    report = compare(tmp_path, lambda b: torch.where(torch.zeros(30, 20) > 0, tf32_on_b(b), product(b)))
    assert report.verdict == "rounding"
    assert [(finding.cause, finding.reaches_results) for finding in report.findings] == [("tf32", False)]


@pytest.mark.parametrize("way_out", ["tolist", "numpy", "print", "save", "item", "none"])
def test_results_are_found_without_watch(tmp_path, way_out):
    def program(b):
        value = (product(b) * (1.01 if b else 1.0)).sum(1)
        bool(torch.ones(3).all())  # as libraries do; it must not pass for the program's result
        {
            "tolist": value.tolist,
            "numpy": value.numpy,
            "print": lambda: print(value),
            "save": lambda: torch.save({"value": value}, tmp_path / "saved.pt"),
            "item": value[0].item,
            "none": lambda: None,
        }[way_out]()

    report = compare(tmp_path, program)
    assert (report.verdict, report.findings[0].cause) == ("diverged", "arguments")
    assert report.results[0].distance == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize(("has_parameters", "verdict"), [(True, "rounding"), (False, "diverged")])
def test_a_checkpoint_is_one_result_but_other_saved_tensors_are_not(tmp_path, has_parameters, verdict):
    def program(b):
        model = torch.nn.Sequential(torch.nn.Linear(700, 64), torch.nn.BatchNorm1d(64))
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-5)
        (model(data(30, 700)) * data(30, 64)).sum().backward()
        optimiser.step()
        # The first bias has a true gradient of zero, so its moments are pure noise.
        saved = {"optimiser": optimiser.state_dict()} | ({"model": model.state_dict()} if has_parameters else {})
        torch.save(saved, tmp_path / "saved.pt")

    report = compare(tmp_path, program, noise=True)
    assert (report.verdict, "the checkpoint saved at" in report.summary) == (verdict, has_parameters), report


@pytest.mark.parametrize(("shift", "verdict"), [(0, "identical"), (1, "diverged")])
def test_a_watched_value_does_not_hide_a_printed_one(tmp_path, shift, verdict):
    def program(b):
        print(product(b) + b * shift)
        return product(b)

    assert compare(tmp_path, program).verdict == verdict


def test_tensors_of_zeros_with_other_sizes_differ(tmp_path):
    assert compare(tmp_path, lambda b: torch.zeros(200 if b else 100)).verdict == "diverged"


def test_nans_with_other_payloads_are_alike(tmp_path):
    def program(b):
        return torch.tensor([0x7FC00000 + b, 0], dtype=torch.int32).view(torch.float32).isnan()

    assert not compare(tmp_path, program).results


def test_a_recording_that_is_cut_short_is_never_identical(tmp_path):
    whole, other = record_sides(tmp_path, product)
    with pytest.raises(ZeroDivisionError), samebits.record(other):
        product(False)
        _ = 1 / 0
    report = samebits.diff(whole, other)
    assert report.verdict == "incomplete"
    assert "cut short" in report.unseen[0]


def test_a_divergence_before_the_cut_is_reported(tmp_path):
    def program(b):
        print(tf32_on_b(b))
        if b:
            raise MemoryError
        print(product(b))

    with pytest.raises(MemoryError):
        record_sides(tmp_path, program)
    report = samebits.diff(tmp_path / "a.bits", tmp_path / "b.bits")
    assert (report.verdict, report.findings[0].cause) == ("diverged", "tf32")


def test_recordings_without_operations_are_incomplete(tmp_path):
    assert compare(tmp_path, lambda b: None).verdict == "incomplete"


def test_unrelated_programs_diverge(tmp_path):
    report = compare(
        tmp_path, lambda b: print(torch.ones(3).exp()) if b else torch.zeros(80).cos().numpy() is None or None
    )
    assert report.verdict == "diverged"


def test_a_metric_is_judged_by_its_absolute_tolerance(tmp_path):
    def program(b):
        print(f"train loss: 7, val loss = {float(tf32_on_b(b).numpy().std()):.6f}")

    paths = record_sides(tmp_path, program)
    assert samebits.diff(*paths, metric="val loss", tolerance=0.1).verdict == "rounding"
    report = samebits.diff(*paths, metric="val loss", tolerance=1e-6)
    assert (report.verdict, report.findings[0].cause) == ("diverged", "tf32")
    with pytest.raises(samebits.SamebitsError, match=r"'accuracy' \(it has 'val loss' and 'train loss'\)"):
        samebits.diff(*paths, metric="accuracy")


def test_a_metric_that_differs_outside_pytorch_is_not_blamed_on_it(tmp_path):
    report = compare(tmp_path, lambda b: print(product(b).sum(), "score:", 2 + b), metric="score")
    assert (report.verdict, report.findings[0].cause) == ("diverged", "outside-pytorch")


def test_a_metric_that_magnifies_rounding_outside_pytorch_is_unstable(tmp_path):
    def program(b):
        print("score:", (data(200, 900).softmax(1).sum(1).numpy() >= 1).mean())

    report = compare(tmp_path, program, noise=True, metric="score")
    assert (report.verdict, report.findings[0].cause) == ("diverged", "unstable")


@pytest.mark.parametrize("tolerance", [-1, float("nan"), float("inf")])
def test_a_senseless_tolerance_is_refused(tmp_path, tolerance):
    with pytest.raises(samebits.SamebitsError, match="tolerance"):
        compare(tmp_path, product, tolerance=tolerance)


@pytest.mark.parametrize("private_sides", ["ab", "b"])
def test_private_recordings_still_locate_the_cause(tmp_path, private_sides):
    for name in "ab":
        with samebits.record(tmp_path / f"{name}.bits", private=name in private_sides):
            samebits.watch("result", tf32_on_b(name == "b").tanh())
    report = samebits.diff(tmp_path / "a.bits", tmp_path / "b.bits")
    assert (report.verdict, report.findings[0].cause, report.findings[0].op) == ("diverged", "tf32", "aten.mm.default")
    assert any("could not be measured" in note for note in report.unseen)


@pytest.mark.parametrize(("seed", "cause"), [(0, "rounding"), (1, "input")])
def test_private_recordings_tell_a_draw_that_rounds_otherwise_from_another_seed(tmp_path, seed, cause):
    def last_bit(call, proceed):
        return proceed(call).mul_(1 + 2**-23)

    def program(b):
        torch.manual_seed(seed * b)
        with only_if(b, other_kernel("uniform_", last_bit)):
            layer = torch.nn.Linear(700, 20)
        return layer(data(30, 700)).detach()

    report = samebits.diff(*record_sides(tmp_path, program, private=True))
    assert report.findings[0].cause == cause, report


def test_private_recordings_tell_rounding_from_other_data(tmp_path):
    def causes(program):
        report = samebits.diff(*record_sides(tmp_path, program, noise=True, private=True))
        return {finding.cause for finding in report.findings[:1]}

    assert causes(lambda b: product(b).softmax(1).cumsum(0)) == {"rounding"}
    assert causes(lambda b: product(b) + data(20, seed=b)) == {"input"}
    assert samebits.diff(*record_sides(tmp_path, product, private=True)).verdict == "identical"


@pytest.mark.parametrize(("shape", "verdict"), [((1, 5, 3), "identical"), ((3, 5), "diverged")])
def test_a_results_shape_is_part_of_it(tmp_path, shape, verdict):
    assert compare(tmp_path, lambda b: data(15).exp().reshape(shape if b else (5, 3))).verdict == verdict


def training_with(b, extra):
    layer = torch.nn.Linear(300, 4)
    optimiser = torch.optim.SGD(layer.parameters(), 0.01)
    for step in range(4):
        optimiser.zero_grad()
        loss = layer(data(16, 300, seed=step)).square().mean()
        loss.backward()
        optimiser.step()
        print("loss", loss.item())
        if b and step % 2:
            print("validation", layer(data(16, 300, seed=9)).square().mean().item())
            extra(layer)


@pytest.mark.parametrize(
    ("flags", "noise", "extra", "verdict"),
    [
        (["--validate"], False, lambda layer: None, "rounding"),
        (["--validate"], False, lambda layer: layer.bias.data.add_(0.1), "diverged"),
        (["--validate"], True, lambda layer: None, "diverged"),  # a loss may have crossed a threshold
        ([], False, lambda layer: None, "diverged"),
    ],
    ids=["asked for", "with an effect", "after other numbers", "not asked for"],
)
def test_an_added_validation_pass(tmp_path, monkeypatch, flags, noise, extra, verdict):
    paths = tmp_path / "a.bits", tmp_path / "b.bits"
    for b, path in enumerate(paths):
        monkeypatch.setattr("sys.argv", ["train.py", *flags * b])
        torch.manual_seed(0)
        with samebits.record(path), only_if(b and noise, samebits.emulate("reorder")):
            training_with(b, extra)
    for report in samebits.diff(*paths), samebits.diff(*paths[::-1]):
        assert report.verdict == verdict, report
        assert verdict == "diverged" or "2 results that only one run has" in report.summary
