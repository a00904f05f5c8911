"""What a report on two implementations, two versions or two lengths must say, and must not."""

import importlib
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pairs import compare, data, is_at_culprit, record_sides
from support import write_script
from torch import nn

import samebits
from samebits.reports.document import report_document


def flat(report):
    return " ".join(repr(report).split())


@pytest.mark.parametrize("has_fault", [False, True])
def test_the_sample_position_and_layer_are_named(tmp_path, has_fault):
    class Mixer(nn.Module):
        def forward(self, x, mask):
            return x + (x * mask).cumsum(1) @ data(48, 48, seed=2, scale=0.1)

    @torch.no_grad()
    def program(b):
        model = nn.ModuleDict({"table": nn.Embedding.from_pretrained(data(20, 48)), "mixer": Mixer()})
        ids = torch.tensor([[9, 8, 7, 6, 5, 4], [0, 0, 3, 1, 11, 2]] if b else [[3, 1, 11, 2]])
        mask = (ids >= (0 if has_fault else 1))[..., None]
        return model["mixer"](model["table"](ids), mask)[-1, -4:]

    report = compare(tmp_path, program, noise=True)
    assert (report.verdict, report.findings[0].cause) == (
        ("diverged", "batch-dependent") if has_fault else ("rounding", "rounding")
    ), report
    assert ("position 0 on a, which is sample 1, position 2 on b" in flat(report)) == has_fault, report
    assert "Same inputs" not in flat(report) or not has_fault


def test_runs_with_nothing_in_common_are_not_located(tmp_path):
    def program(b):
        x = data(8, 64)
        for layer in range(8):
            if b:
                x = torch.einsum("ti,io->to", x, torch.randn(64, 64) / 5).sin()
            else:
                x = F.linear(x, data(64, 64, seed=1 + layer, scale=0.2)).tanh()
        return x

    report = compare(tmp_path, program)
    first = report.findings[0]
    assert (first.cause, first.is_certain) == ("not-located", False), report
    assert "The last values that agree" in first.evidence and "Nearly all" not in flat(report)
    assert "apart from the stretch that could not be matched" in flat(report)


@pytest.mark.parametrize("is_through_numpy", [False, True])
def test_no_share_is_stated_across_a_guessed_link(tmp_path, is_through_numpy):
    def program(b):
        x = F.softplus(data(40, 40), beta=2 if b else 1)
        return (torch.from_numpy(x.numpy() * 2) if is_through_numpy else x * 2).sum(1)

    report = compare(tmp_path, program)
    assert report.findings[0].cause == "arguments"
    assert (report_document(report)["findings"][0]["share"] is None) == is_through_numpy
    assert ("Nearly all" in flat(report)) != is_through_numpy and "values matched" in flat(report)


@pytest.mark.parametrize("is_in_range", [False, True])
def test_a_small_value_is_blamed_where_it_left_its_range(tmp_path, is_in_range):
    def program(b):
        variances = data(2000).abs() + 0.5
        variances[7] = 1e-3 if is_in_range else 1e-9
        held = variances.half().float() if b else variances  # culprit
        scaled = held * 2
        return scaled.rsqrt().sum()

    first = compare(tmp_path, program).findings[0]
    assert (first.cause, is_at_culprit(first)) == ("low-precision" if is_in_range else "range", True), first


def install(folder, version, eps):
    site = folder / version / "site-packages"
    (site / f"shapes3d-{version}.dist-info").mkdir(parents=True)
    (site / f"shapes3d-{version}.dist-info" / "METADATA").write_text(f"Name: shapes3d\nVersion: {version}\n")
    (site / f"shapes3d-{version}.dist-info" / "top_level.txt").write_text("shapes3d\n")
    source = f"""
        __version__ = "{version}"
        def _unit(x):
            return x / (x.norm(dim=1, keepdim=True) + {eps})
        def get_matrix(x):
            return _unit(x) * 2
        def transform_points(x):
            return get_matrix(x).T
    """
    write_script(site, source, "shapes3d.py")
    return site


@pytest.mark.parametrize("new_eps", [1e-6, 0.5])
def test_an_upgrade_names_the_package_and_the_callers_up_to_the_users_line(tmp_path, new_eps):
    for version, eps in (("1.0", 1e-6), ("2.0", new_eps)):
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(install(tmp_path, version, eps))
            with samebits.record(tmp_path / f"{version}.bits"):
                samebits.watch("points", importlib.import_module("shapes3d").transform_points(data(30, 3)))
            del sys.modules["shapes3d"]
    report = samebits.diff(tmp_path / "1.0.bits", tmp_path / "2.0.bits")
    assert report.verdict == ("identical" if new_eps == 1e-6 else "diverged") and report.non_deterministic is None
    for words in (
        "shapes3d is 1.0 on 1.0 and 2.0 on 2.0",
        "through get_matrix, transform_points",
        "test_other_code.py",
    ):
        assert (words in flat(report)) == (report.verdict == "diverged"), report


@pytest.mark.parametrize("lost", [None, "momentum", "generator", "statistics"])
def test_a_resumed_run_names_the_state_that_was_not_restored(tmp_path, lost):
    saved = {}

    def program(b):
        model = nn.Sequential(nn.Linear(20, 40), nn.BatchNorm1d(40), nn.Dropout(0.2), nn.Linear(40, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        if b:
            state = torch.load(tmp_path / "state.pt")
            kept = {k: v for k, v in state["model"].items() if lost != "statistics" or "running" not in k}
            model.load_state_dict(kept, strict=False)
            for name, restore in (("momentum", optimizer.load_state_dict), ("generator", torch.set_rng_state)):
                if name != lost:
                    restore(state[name])
        for step in range(3 if b else 0, 6):
            optimizer.zero_grad()
            model(data(16, 20, seed=step)).square().mean().backward()
            optimizer.step()
            if step == 2:
                saved.update(model=model.state_dict(), momentum=optimizer.state_dict(), generator=torch.get_rng_state())
                torch.save(saved, tmp_path / "state.pt")
        with torch.no_grad():
            return model.eval()(data(4, 20))

    report = compare(tmp_path, program)
    expected = {"momentum": "optimizer's state", "generator": "generator's state", "statistics": "running_"}
    if lost is None:
        assert report.verdict in ("identical", "rounding") and "from step 3 on" in report.summary, report
    else:
        first = report.findings[0]
        assert report.verdict == "diverged" and expected[lost] in f"{first.title} {first.evidence}", report


@pytest.mark.parametrize("has_fault", [False, True])
def test_an_option_without_effect_does_not_take_the_blame_for_an_earlier_fault(tmp_path, has_fault):
    def program(b):
        x = data(4, 8, 6, 6, scale=4)
        x = x.clamp(0, 7 if b and has_fault else 6)  # culprit
        for layer in range(12):
            x = F.batch_norm(x, data(8, seed=layer), torch.ones(8), momentum=0.9 if b else 0.1)
        return x.mean((-2, -1), keepdim=True) if b else x.mean((2, 3))

    report = compare(tmp_path, program, noise=True)
    assert (report.verdict == "diverged") == has_fault, report
    assert [is_at_culprit(each) for each in report.findings if each.cause != "rounding"] == [True] * has_fault, report


@pytest.mark.parametrize("has_fault", [False, True])
def test_experts_that_sort_their_tokens_in_another_order(tmp_path, has_fault):
    def one_way(tokens, chosen, experts):
        order = chosen.sort(stable=True).indices
        parts = [tokens[order][chosen[order] == n] @ expert for n, expert in enumerate(experts)]
        return torch.empty(40, 16).index_put_((order,), torch.cat(parts))

    def other_way(tokens, chosen, experts):
        order, out = 39 - chosen.flip(0).sort(stable=True).indices, torch.zeros(40, 16)
        for expert, rows in zip(experts, order.split(chosen.bincount().tolist())):
            out[rows] = tokens[rows] @ (expert.T if has_fault else expert)  # culprit
        return out

    def program(b):
        tokens = data(40, 16) @ data(16, 16, seed=1)
        return (other_way if b else one_way)(tokens, tokens[:, :3].argmax(1), data(3, 16, 16, seed=2)).tanh()

    report = compare(tmp_path, program)
    assert (report.verdict == "diverged") == has_fault, report
    assert not {"tie", "uninitialised"} & {each.cause for each in report.findings}, report


@pytest.mark.parametrize("are_swapped", [False, True])
def test_two_calls_against_the_halves_of_one(tmp_path, are_swapped):
    def program(b):
        first, second = data(3, 24), data(3, 24, seed=1)
        layers = [data(24, 24, seed=seed, scale=0.2) for seed in (2, 3)]
        batches = [torch.cat([second, first] if are_swapped else [first, second])] if b else [first, second]
        outputs = [F.linear(F.linear(batch, layers[0]).tanh(), layers[1]) for batch in batches]
        plain, guided = outputs[0].chunk(2) if b else outputs
        return guided - plain  # culprit

    report = compare(tmp_path, program, noise=True)
    assert report.findings[0].cause == ("arguments" if are_swapped else "rounding"), report
    assert is_at_culprit(report.findings[0]) or not are_swapped


@pytest.mark.parametrize("is_unbiased", [False, True])
def test_a_formula_in_numpy_against_one_in_pytorch(tmp_path, is_unbiased):
    def program(b):
        rewards = np.linspace(0, 3, 12, dtype=np.float32) ** 2
        if not b:
            return torch.from_numpy((rewards - rewards.mean()) / rewards.std()).tanh()
        values = torch.from_numpy(rewards)
        spread = values.std(unbiased=is_unbiased)
        return ((values - values.mean()) / spread).tanh()

    report = compare(tmp_path, program)
    assert (report.verdict == "diverged") == is_unbiased == ("as in NumPy, is not seen" in flat(report)), report


@pytest.mark.parametrize("is_packed", [True, False])
def test_a_padded_batch_through_an_lstm(tmp_path, is_packed):
    sequences = [torch.tensor(ids) for ids in ([3, 4, 5], [9, 8, 7, 6, 11, 12], [13, 14], [20, 21, 22, 23])]

    @torch.no_grad()
    def program(b):
        table, head = nn.Embedding.from_pretrained(data(30, 24)), nn.Linear(64, 5)
        lstm, scores = nn.LSTM(24, 32, batch_first=True, bidirectional=True), []
        for batch in [sequences] if b else [[each] for each in sequences]:
            x = table(nn.utils.rnn.pad_sequence(batch, batch_first=True))
            if is_packed:
                x = nn.utils.rnn.pack_padded_sequence(x, list(map(len, batch)), batch_first=True, enforce_sorted=False)
            _, (last, _) = lstm(x)  # culprit
            scores.append(head(torch.cat([last[0], last[1]], 1)))
        return torch.cat(scores)

    report = compare(tmp_path, program, noise=True)
    if is_packed:
        assert (report.verdict, {finding.cause for finding in report.findings}) == ("rounding", {"rounding"}), report
    else:
        assert report.verdict == "diverged" and is_at_culprit(report.findings[0]), report


def test_the_line_that_zeroes_a_gradient_between_micro_batches_is_named(tmp_path):
    def program(b):
        model = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 4))
        optimizer, pieces = torch.optim.SGD(model.parameters(), 0.1), 1 + b
        for x in data(16, 10).chunk(pieces):
            optimizer.zero_grad(set_to_none=False)  # culprit
            (model(x).square().mean() / pieces).backward()
        optimizer.step()
        return model(data(8, 10, seed=1)).detach()

    first = compare(tmp_path, program).findings[0]
    assert (first.cause, is_at_culprit(first)) == ("batch-dependent", True), first


def test_a_step_that_only_one_side_has(tmp_path):
    def program(b):
        x = (data(50, 40) @ data(40, 40)).tanh()
        return (x.relu() if b else x) @ data(40, 8)

    assert "On the way here only b ran relu." in compare(tmp_path, program).findings[0].evidence


@pytest.mark.parametrize("has_fault", [False, True])
def test_the_last_state_of_a_padded_batch_in_a_batch_first_lstm(tmp_path, has_fault):
    sequences = [torch.tensor(ids) for ids in ([3, 4, 5], [9, 8, 7, 6, 11, 12], [13, 14], [20, 21, 22, 23])]

    @torch.no_grad()
    def program(b):
        table, head, scores = nn.Embedding.from_pretrained(data(30, 24)), nn.Linear(32, 5), []
        lstm = nn.LSTM(24, 32, batch_first=True)
        for batch in [sequences] if b else [[each] for each in sequences]:
            states, _ = lstm(table(nn.utils.rnn.pad_sequence(batch, batch_first=True)))
            ends = torch.arange(len(batch)), torch.tensor([len(each) - 1 for each in batch])
            scores.append(head(states[:, -1] if has_fault else states[ends]))  # culprit
        return torch.cat(scores)

    paths = record_sides(tmp_path, program)
    for report in samebits.diff(*paths), samebits.diff(*paths[::-1]):
        causes = [finding.cause for finding in report.findings if finding.cause != "rounding"]
        assert causes == ["batch-dependent"] * has_fault and (report.verdict == "diverged") == has_fault, report
        assert not has_fault or is_at_culprit(report.findings[0]), report


@pytest.mark.parametrize("scale", [1, 1.5])
def test_weights_from_one_line_that_are_first_read_in_another_order(tmp_path, scale):
    def program(b):
        gate, up, x = (data(32, 32, seed=seed, scale=0.3) for seed in range(3))
        if not b:
            return F.silu(F.linear(x, gate)) * F.linear(x, up)
        second, first = (x @ torch.cat([up, gate]).T).chunk(2, -1)
        return first * (scale * first).sigmoid() * second  # culprit

    report = compare(tmp_path, program, noise=True)
    faults = [finding for finding in report.findings if finding.cause != "rounding"]
    assert list(map(is_at_culprit, faults)) == [True] * (scale != 1), report


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_resumed_run_that_starts_its_data_anew(tmp_path, has_fault):
    def program(b):
        model, samples = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 2)), data(64, 20)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if b:
            model.load_state_dict(torch.load(tmp_path / "state.pt"))
        for count, step in enumerate(range(3 * b, 7)):
            batch = samples.split(8)[count if has_fault else step] * 2  # culprit
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            if step == 2:
                torch.save(model.state_dict(), tmp_path / "state.pt")
        return model(data(4, 20)).detach()

    report = compare(tmp_path, program)
    assert (report.verdict == "diverged") == has_fault, report
    assert not has_fault or (is_at_culprit(report.findings[0]) and "place in the data" in flat(report)), report
