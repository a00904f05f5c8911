"""Experiments between two implementations."""

import pytest
import torch
import torch.nn.functional as F
from pairs import data, is_at_culprit

import samebits
from samebits.analysis.report import Obstacle
from samebits.reports.document import report_document

WIDTH = 16
LAYERS = [{name: data(WIDTH, WIDTH, seed=10 * i + n, scale=0.3) for n, name in enumerate("qkvo")} for i in range(3)]
TOKENS = data(3 * 7, WIDTH, seed=99).view(3, 7, WIDTH)


def reference():
    x = TOKENS
    for w in LAYERS:
        h = F.layer_norm(x, (WIDTH,))
        mixed = F.scaled_dot_product_attention(*(F.linear(h, w[name]) for name in "qkv"), is_causal=True)
        x = x + F.linear(mixed, w["o"])
    return x


def port(*faults, passes=(7,)):
    """Positions come before samples, q, k and v are one product, and there is a cache."""
    cache, outputs = [[] for _ in LAYERS], []
    fused = [torch.cat([w["q"], w["k"], w["v"]]) for w in LAYERS]
    for x in TOKENS.transpose(0, 1).contiguous().split(passes):
        for w, qkv, past in zip(LAYERS, fused, cache):
            centred = x - x.mean(-1, keepdim=True)
            h = centred * (centred.square().mean(-1, True) + (1e-3 if "eps" in faults else 1e-5)).rsqrt()  # eps
            q, k, v = (h @ qkv.T).chunk(3, -1)
            past.append(torch.stack([k, v]))
            k, v = torch.cat(past, 1)
            scores = torch.einsum("tbd,sbd->bts", q, k) / (WIDTH if "scale" in faults else WIDTH**0.5)  # scale
            future = torch.full(scores.shape[1:], -torch.inf).triu(1 + (len(k) - len(q)) * ("mask" not in faults))
            mixed = torch.einsum("bts,sbd->tbd", (scores + future).softmax(-1), v)  # mask
            x = x + mixed @ (w["o"] if "transposed" in faults else w["o"].T)  # transposed
        outputs.append(x)
    return torch.cat(outputs).transpose(0, 1)


def lines_of(finding):
    return [frame.source for side in finding.sides for frame in side.lines]


@pytest.mark.parametrize("passes", [(7,), (5, 1, 1)], ids=["whole", "cached"])
def test_a_correct_port_is_not_experimented_on(passes):
    report = samebits.compare(reference, lambda: port(passes=passes))
    assert (report.verdict, report.runs) == ("rounding", 2), report


@pytest.mark.parametrize(
    ("fault", "passes", "innocent"),
    [("scale", (7,), "eps"), ("transposed", (7,), "scale"), ("mask", (5, 1, 1), "eps"), ("eps", (5, 1, 1), "scale")],
)
@pytest.mark.parametrize("step", [1, -1], ids=["port second", "port first"])
def test_a_fault_is_confirmed_where_positions_come_before_samples(fault, passes, innocent, step):
    report = samebits.compare(*(reference, lambda: port(fault, passes=passes))[::step])
    first = report.findings[0]
    assert first.confirmed and first.experiment.left < first.experiment.whole / 30 and report.runs <= 7, report
    marks = {line.rpartition("# ")[2] for line in lines_of(first)}
    assert fault in marks and innocent not in marks, report


def test_a_slight_fault_gets_no_credit_for_erasing_a_gross_one():
    report = samebits.compare(reference, lambda: port("eps", "scale"))
    (confirmed,) = (finding for finding in report.findings if finding.confirmed)
    assert {"scale"} == {line.rpartition("# ")[2] for line in lines_of(confirmed)} & {"eps", "scale"}, report


def test_a_stretch_is_not_called_one_line():
    report = samebits.compare(reference, lambda: port("mask", passes=(5, 1, 1)))
    count = report_document(report)["findings"][0]["experiment"]["lines"]
    assert count > 1 and f"confirmed within {count} lines" in repr(report), report


def test_one_fault_in_two_places_is_confirmed_in_both():
    w = LAYERS[0]

    def gated():
        h = F.layer_norm(TOKENS, (WIDTH,))
        return F.linear(F.linear(h, w["q"]) * F.linear(h, w["k"]).sigmoid(), w["o"])

    def without_the_norm():
        rows = TOKENS.flatten(0, 1) * 2
        up = rows @ w["q"].T  # culprit
        gate = rows @ w["k"].T  # culprit
        return ((up / (1 + (-gate).exp())) @ w["o"].T).view(TOKENS.shape)

    first = (report := samebits.compare(gated, without_the_norm)).findings[0]
    assert first.confirmed and first.experiment.left < 1e-5, report
    assert any(line.endswith("# culprit") or "* 2" in line for line in lines_of(first)), report


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_result_that_is_a_part_of_a_tensor_is_swapped_unless_it_is_only_picked(is_pooled):
    def run(x, rows):
        states = F.linear(F.linear(x, LAYERS[0]["q"]).tanh(), LAYERS[0]["o"])
        return states.mean(1)[0] if is_pooled else states[0, rows]  # culprit

    padded = F.pad(TOKENS, (0, 0, 0, 2), value=1.0)
    report = samebits.compare(lambda: run(TOKENS[:1], slice(7)), lambda: run(padded, slice(2, 9)))
    first = report.findings[0]
    if is_pooled:
        assert first.confirmed and is_at_culprit(first), report
    else:
        assert (first.confirmed, first.experiment.obstacle) == (None, Obstacle.ONLY_PICKS), report


def test_a_fault_in_every_layer_of_one_kind_is_confirmed_though_each_has_its_own_line():
    gain = data(WIDTH, seed=7).exp()

    def layers():
        x = TOKENS
        for name in "qkvoqk":
            x = F.layer_norm(F.linear(x, LAYERS[0][name]), (WIDTH,), gain, eps=1e-5).tanh()
        return F.linear(x, LAYERS[1]["o"])

    def written_out(eps):
        w, x = LAYERS[0], TOKENS.flatten(0, 1)
        x = F.layer_norm(x @ w["q"].T, (WIDTH,), gain, eps=eps).tanh()  # culprit
        x = F.layer_norm(x @ w["k"].T, (WIDTH,), gain, eps=eps).tanh()
        x = F.layer_norm(x @ w["v"].T, (WIDTH,), gain, eps=eps).tanh()
        x = F.layer_norm(x @ w["o"].T, (WIDTH,), gain, eps=eps).tanh()
        x = F.layer_norm(x @ w["q"].T, (WIDTH,), gain, eps=eps).tanh()
        x = F.layer_norm(x @ w["k"].T, (WIDTH,), gain, eps=eps).tanh()
        return (x @ LAYERS[1]["o"].T).view(TOKENS.shape)

    assert samebits.compare(layers, lambda: written_out(1e-5)).verdict in ("identical", "rounding")
    first = (report := samebits.compare(layers, lambda: written_out(0.1))).findings[0]
    assert first.confirmed and first.cause == "arguments" and first.experiment.left < 1e-5, report


def test_the_layer_that_drops_rows_is_tested_with_the_one_that_misses_them():
    image, narrow, wide = data(2, 4, 12, 12, seed=1), data(8, 4, 1, 1, seed=2), data(8, 8, 3, 3, seed=3)
    stem, head = data(4, 4, 3, 3, seed=4), data(5, 8, seed=5)

    def run(first_stride, second_stride):
        x = F.conv2d(image, stem, padding=1).relu()
        x = F.conv2d(x, narrow, stride=first_stride).relu()  # culprit
        return F.linear(F.conv2d(x, wide, stride=second_stride, padding=1).relu().mean((2, 3)), head)

    def other_code():
        x = torch.conv2d(image, stem.clone(), None, 1, 1).clamp(min=0)
        x = torch.conv2d(x, narrow.clone(), None, 2).clamp(min=0)  # culprit
        return torch.conv2d(x, wide.clone(), None, 1, 1).clamp(min=0).flatten(2).mean(2) @ head.T

    first = (report := samebits.compare(lambda: run(1, 2), other_code)).findings[0]
    assert first.confirmed and any(line.endswith("# culprit") for line in lines_of(first)), report
