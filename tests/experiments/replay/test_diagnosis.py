import math

import pytest
import torch
from support import OLD_CPU, ROOT, python
from torch import nn
from torch.nn import functional

import samebits
from samebits.experiments.replay.outcome import Proof
from samebits.experiments.replay.ulps import count_differing, errors
from samebits.recording.reader import read_recording
from samebits.reports.replay_findings import PROOFS, finding_of


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def faults(replay):
    return [(line.worst.cause, line.worst.guilty) for line in replay.lines if line.worst.cause != "rounding"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [0.0, 1.0, 1.5, 1000.0])
def test_the_next_number_is_one_ulp_away(dtype, value):
    true = torch.tensor([value], dtype=dtype)
    after = (true.view({2: torch.int16, 4: torch.int32}[dtype.itemsize]) + 3).view(dtype)
    assert errors(after, true, dtype)[:2] == (3, 3)
    assert errors(true, true, dtype) == (0, 0, 0)


def test_special_values():
    def measured(got, true):
        return errors(torch.tensor(got).half(), torch.tensor(true, dtype=torch.float64), torch.float16)[0]

    assert measured([math.nan, math.inf, -math.inf, 1.0], [math.nan, 1e6, -math.inf, 1.0]) == 0
    assert measured([math.inf], [6e4]) == measured([1.0], [math.nan]) == measured([math.inf], [-1e6]) == math.inf
    assert count_differing(torch.tensor([0.0, math.nan]), torch.tensor([-0.0, -math.nan])) == 1


def test_an_element_near_zero_counts_in_ulps_of_the_average():
    true = torch.tensor([2.0, 2**-20], dtype=torch.float64)
    assert errors(true + 2**-23, true, torch.float32)[:2] == (1, 2**20)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {}], ids=str)
def test_training_replays_with_the_same_bits(recorded, replayed, options):
    torch.manual_seed(0)
    convolutional = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(2))
    model = nn.Sequential(
        convolutional, nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), nn.Flatten()
    )
    images, labels = normal(4, 3, 10, 10).to(memory_format=torch.channels_last), torch.arange(4)
    optimiser = torch.optim.AdamW(model.parameters(), **options)

    def step():
        functional.cross_entropy(model(images), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        with torch.no_grad():
            model.eval()(images)

    replay = replayed(recorded(step, full=True))
    assert (replay.verdict, replay.not_replayed) == ("identical", {})
    assert {"convolution_backward", "_transformer_encoder_layer_fwd"} <= {row.name for row in replay.operators}


def test_odd_layouts_and_arguments_replay_with_the_same_bits(recorded, replayed):
    x = normal(40, 700)

    def program():
        x[3:, 5::2].sum(1), x.T.softmax(0), x[0].expand(9, -1) * 2, x.unfold(1, 8, 3).mean(-1), x[:0] + 1
        torch.add(x, x, alpha=0.3, out=torch.empty(0)), x.clone()[::2].mul_(1.1), torch.fft.rfft(x).conj() * 2j
        x.div(0.1, rounding_mode="floor"), x[x > 1], x.half().nan_to_num(), x.clamp(max=math.inf), x.double().exp()
        torch.linspace(0, 1, 77), torch.arange(5) / 3, torch.linalg.svd(x[:, :30]), x[None, [1, 2], :].sort()

    replay = replayed(recorded(program, full=True))
    assert (replay.verdict, replay.not_replayed) == ("identical", {})


PRODUCTS = {
    "mm": lambda: normal(16, 600) @ normal(600, 8, seed=1),
    "convolution": lambda: functional.conv2d(normal(2, 8, 9, 9), normal(4, 8, 3, 3, seed=1), normal(4)),
    "attention": lambda: functional.scaled_dot_product_attention(*normal(3, 2, 2, 16, 8)),
}


@pytest.mark.parametrize("program", PRODUCTS.values(), ids=PRODUCTS)
def test_tf32_is_named_on_the_side_that_has_it(recorded, replayed, program):
    plain, narrow = recorded(program, full=True), recorded(samebits.emulate("tf32")(program), full=True)
    assert faults(replayed(plain)) == faults(replayed(plain, "reorder")) == []
    assert faults(replayed(narrow)) == [("tf32", ("recorded",))]
    assert faults(replayed(plain, "tf32")) == [("tf32", ("here",))]
    both = replayed(narrow, "tf32")
    assert (faults(both), both.differing) == ([("tf32", ("recorded", "here"))], 0)


@pytest.mark.parametrize("gpu", ["h100", pytest.param("a100", marks=pytest.mark.slow)])
def test_the_bias_of_tensor_cores_on_a_long_sum_is_tf32(recorded, replayed, gpu):
    program = samebits.emulate(gpu)(lambda: functional.conv1d(normal(1, 4096, 6).abs(), normal(3, 4096, 4).abs()))
    assert faults(replayed(recorded(program, full=True))) == [("tf32", ("recorded",))]


def test_a_macs_own_kernels_are_replayed_and_never_called_tf32(craft, replayed):
    x, weight = normal(2, 5, 40), normal(7, 40, seed=1)
    for factor, expected in ((1, []), (1.0003, [("wrong-kernel", ("recorded",))])):
        output = functional.linear(x, weight) * factor
        recording = craft().add("aten.linear.default", [output], {"input": x, "weight": weight}, "mps:0").finished()
        assert faults(replay := replayed(recording)) == expected and replay.replayed == 1


def test_autocast_here_is_low_precision(recorded, replayed):
    assert faults(replayed(recorded(PRODUCTS["mm"], full=True), "bf16")) == [("low-precision", ("here",))]


A, B, TIED = normal(300, 400), normal(400, 300, seed=1), torch.tensor([1.0, 5, 5, 2])
U, S, VH = torch.linalg.svd(A[:6, :6])
CENTRED = A.flatten() - A.double().mean().float()
ONES = torch.full((1_000_000,), 0.1)
TWICE = {"self": torch.zeros(3), "dim": 0, "index": torch.tensor([1, 1]), "src": torch.tensor([4.0, 7])}


def spoilt(tensor, by=0.01):
    """One element of many."""
    tensor = tensor.clone()
    tensor.view(-1)[-7] += by
    return tensor


CASES = {
    "one bad element": ("mm.default", [spoilt(A @ B, 0.1)], {"self": A, "mat2": B}, "wrong-kernel"),
    "another order": ("mm.default", [A.flip(1) @ B.flip(0)], {"self": A, "mat2": B}, "rounding"),
    "hidden bfloat16": (
        "mm.default",
        [A.bfloat16().float() @ B.bfloat16().float()],
        {"self": A, "mat2": B},
        "low-precision",
    ),
    "another formula": ("gelu.default", [functional.gelu(A, approximate="tanh")], {"self": A}, "wrong-kernel"),
    "cancellation": ("sum.default", [CENTRED.flip(0).view(300, -1).sum(0).sum()], {"self": CENTRED}, "rounding"),
    "running sum": ("sum.default", [torch.tensor(ONES.numpy().cumsum()[-1])], {"self": ONES}, "unstable"),
    "short wrong sum": ("sum.default", [TIED.sum() + 0.01], {"self": TIED}, "wrong-kernel"),
    "nan": ("exp.default", [spoilt(A.exp(), math.nan)], {"self": A}, "range"),
    "flushed": ("mul.Tensor", [TIED * 0], {"self": TIED * 1e-30, "other": 1e-10}, "range"),
    "tie": ("argmax.default", [torch.tensor(2)], {"self": TIED}, "tie"),
    "no tie": ("argmax.default", [torch.tensor(3)], {"self": TIED}, "unknown"),
    "outside": ("argmax.default", [torch.tensor(99)], {"self": TIED}, "unknown"),
    "tie in sort": ("sort.default", [TIED.sort()[0], torch.tensor([0, 3, 2, 1])], {"self": TIED}, "tie"),
    "repeated index": ("scatter.src", [torch.tensor([0.0, 4, 0])], TWICE, "tie"),
    "distinct indices": (
        "scatter.src",
        [torch.tensor([0.0, 4, 0])],
        TWICE | {"index": torch.tensor([1, 2])},
        "wrong-kernel",
    ),
    "signs": ("_linalg_svd.default", [-U, S, -VH], {"A": A[:6, :6]}, "non-unique"),
    "half the signs": ("_linalg_svd.default", [-U, S, VH], {"A": A[:6, :6]}, "wrong-kernel"),
    "float64": ("exp.default", [spoilt(A.double().exp(), 1e-9)], {"self": A.double()}, "unknown"),
    "another shape": ("nonzero.default", [torch.zeros(2, 1, dtype=torch.int64)], {"self": TIED}, "unknown"),
}


@pytest.mark.parametrize(("name", "outputs", "arguments", "cause"), CASES.values(), ids=CASES)
def test_what_another_machine_gave_is_explained(craft, replayed, name, outputs, arguments, cause):
    replay = replayed(craft().add(f"aten.{name}", outputs, arguments).finished())
    (line,) = replay.lines
    finding, worst = finding_of(line), line.worst
    assert (finding.cause, replay.verdict) == (cause, "rounding" if cause == "rounding" else "diverged")
    assert worst.guilty == (("recorded",) if cause in ("wrong-kernel", "low-precision", "unstable", "range") else ())


def test_every_proof_has_words():
    assert PROOFS.keys() == set(Proof)


def test_a_formula_that_loses_digits_on_both_sides_is_unstable(craft, replayed):
    points = normal(40, 30)
    elsewhere = torch.cdist(*[points.flip(1)] * 2)  # the same distances, summed in another order
    recording = craft().add("aten._euclidean_dist.default", [elsewhere], {"x1": points, "x2": points}).finished()
    assert faults(replayed(recording)) == [("unstable", ())]


def test_kernels_that_only_a_gpu_has_are_replayed_as_their_layer(craft, replayed):
    """The recording is made up: it has a GPU's operator names, and the CPU's values."""
    q, k, v = normal(3, 1, 2, 8, 16)
    x, (weight, bias, mean, variance) = normal(2, 3, 4, 4), normal(4, 3).abs()
    attention = {"query": q, "key": k, "value": v, "attn_bias": None, "compute_log_sumexp": False, "is_causal": True}
    norm = {"input": x, "weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    recording = craft()
    for is_causal in (True, False):
        output = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        recording.add("aten._scaled_dot_product_efficient_attention.default", [output], attention, "cuda:0")
    options = {"training": False, "exponential_average_factor": 0.1, "epsilon": 0.01}
    output = functional.batch_norm(x, mean, variance, weight, bias, eps=0.01)
    replay = replayed(recording.add("aten.cudnn_batch_norm.default", [output], norm | options, "cuda:0").finished())
    assert (replay.replayed, replay.differing, replay.worst.index) == (3, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_operator_is_accused_of_what_an_older_cpu_does(tmp_path, replayed, dtype):
    program = python(
        ROOT / "tests" / "experiments" / "replay" / "operator_samples.py",
        dtype,
        tmp_path / "a.bits",
        env=OLD_CPU,
        timeout=900,
    )
    assert program.returncode == 0, program.stderr
    replay = replayed(read_recording(tmp_path / "a.bits"))
    assert replay.replayed > 4000
    assert [finding_of(line).evidence for line in replay.lines if line.worst.cause != "rounding"] == []
    assert [reason for reason in replay.not_replayed if "fails" in reason] == []
