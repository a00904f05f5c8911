"""Named GPUs: the rule against measurements, the fast form against the rule, and each operator against the rule."""

import functools
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pairs import data
from torch import nn

import samebits
from samebits.arithmetic.emulation import _row_of_card
from samebits.arithmetic.gpus import GPUS, Adder
from samebits.arithmetic.tensor_cores import matrices
from samebits.arithmetic.tensor_cores.matrices import FORMATS, multiply

MEASURED_AS = {"V100": "v100", "A100": "a100", "A2": "A2", "Ada": "ada", "L40S": "L40S", "H100": "h100"}
MEASURED_AS |= {"H200": "H200", "B200": "b200"}
TYPES = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TYPES |= {"E4M3": torch.float8_e4m3fn, "E5M2": torch.float8_e5m2}
A100 = GPUS["a100"].adders


@pytest.fixture
def plain_form(monkeypatch):
    """Small tests would spend their time compiling."""
    monkeypatch.setattr(matrices, "fast_form", lambda: None)


@pytest.fixture
def tf32_allowed():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def same_bits(a, b):
    return torch.equal(*(tensor.float().nan_to_num(7).contiguous().view(torch.int32) for tensor in (a, b)))


def distance(value, truth):
    return ((value.double() - truth).norm() / truth.norm()).item()


def on_a100(left, right):
    return multiply(left[None], right[None], A100)[0]


@pytest.mark.skipif("SAMEBITS_TENSOR_CORE_ROWS" not in os.environ, reason="SAMEBITS_TENSOR_CORE_ROWS is not set")
@pytest.mark.parametrize("form", ["fast", "plain"])
@pytest.mark.parametrize("card", MEASURED_AS)
def test_every_measured_row_is_reproduced(card, form, request):
    """The file holds GPU/format/{a,b,c,d_fp32,d_fp16}, from Khattak and Mikaitis's measurements."""
    if form == "plain":
        request.getfixturevalue("plain_form")
    rows, adders = np.load(os.environ["SAMEBITS_TENSOR_CORE_ROWS"]), GPUS[_row_of_card(MEASURED_AS[card])].adders
    outputs = [key for key in rows if key.startswith(card + "/") and "/d_" in key]
    assert outputs
    for key in outputs:
        _, name, output = key.split("/")
        is_half, is_hopper_fp8 = output == "d_fp16", card in ("H100", "H200") and name.startswith("E")
        if adders[FORMATS[TYPES[name]]] is None or (is_hopper_fp8 and is_half):
            continue  # no rule is known
        a, b, c, d = (torch.from_numpy(rows[f"{card}/{name}/{part}"]) for part in ("a", "b", "c", output))
        start = None if is_hopper_fp8 else (c.half().float() if is_half else c).view(-1, 1, 1)  # measured without c
        found = multiply(a.to(TYPES[name])[:, None], b.to(TYPES[name])[:, :, None], adders, start, is_half)
        assert same_bits(found.flatten(), d), key


@pytest.mark.parametrize(
    ("gpu", "terms", "expected"),
    [
        ("v100", [1, 2**-24, 2**-24], 1),
        ("a100", [1, 2**-24, 2**-24], 1 + 2**-23),  # one more place survives the alignment
        ("a100", [1, *[2**-25] * 4], 1),
        ("h100", [1, *[2**-25] * 4], 1 + 2**-23),
        ("a100", [-1, -(2**-23), -(2**-24)], -1 - 2**-23),  # toward zero, where nearest even would go up
        ("a100", [1, 2**-24, *[0] * 6, 2**-24], 1),  # the halves fall in two blocks
        ("h100", [1, 2**-24, *[0] * 6, 2**-24], 1 + 2**-23),
    ],
)
def test_sums_worked_out_by_hand(plain_form, gpu, terms, expected):
    left = (torch.tensor([terms]) * 2**12).half()
    with samebits.emulate(gpu):
        assert torch.mm(left, torch.full((len(terms), 1), 2**-12).half(), out_dtype=torch.float32).item() == expected


def awkward_operands(dtype):
    x, y = data(2, 19, 77), data(2, 77, 37, seed=1)
    spread = torch.exp2(data(2, 19, 77, seed=2) * 3).clamp(max=64)
    yield from [(x, y), (x.relu() * spread, y.abs()), (x * 2**-13, y * 2**-5), (x, y[:, :, :3])]
    for sign in (1, -1):  # the largest sum that a block can have
        yield torch.full((1, 2, 96), sign * 1.999), torch.full((1, 96, 2), 1.999)
        yield F.pad(torch.full((1, 2, 16), sign * 1.999), (1, 15), value=sign * 0.125), torch.full((1, 32, 2), 1.999)
    if dtype.itemsize > 1:
        yield x.index_fill(1, torch.tensor(3), torch.inf), y.index_fill(2, torch.tensor(5), torch.nan)
    if dtype in (torch.float32, torch.bfloat16):
        yield from [(x * 1e-30, y * 1e-6), (x * 1e30, y * 1e3)]


def fast_cases():
    seen = set()
    for gpu, cores in GPUS.items():
        for dtype, name in FORMATS.items():
            for has_float16_total in (False, True)[: 1 + (dtype == torch.float16)]:
                if cores.adders.get(name) and (key := (cores.adders[name], dtype, has_float16_total)) not in seen:
                    seen.add(key)
                    is_quick = (gpu, dtype, has_float16_total) == ("h100", torch.float16, False)
                    yield pytest.param(gpu, dtype, has_float16_total, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("gpu", "dtype", "has_float16_total"), list(fast_cases()))
def test_the_fast_form_follows_the_rule(gpu, dtype, has_float16_total, monkeypatch):
    if matrices.fast_form() is None:
        pytest.skip("needs numba")
    run = functools.partial(multiply, adders=GPUS[gpu].adders, has_float16_total=has_float16_total)
    pairs = [(left.to(dtype), right.to(dtype)) for left, right in awkward_operands(dtype)]
    monkeypatch.setattr(matrices, "_LEAST_WORK_FOR_A_THREAD", 1)
    fast = [run(*pair) for pair in pairs]
    monkeypatch.setattr(matrices, "fast_form", lambda: None)
    for position, (found, pair) in enumerate(zip(fast, pairs)):
        assert same_bits(found, run(*pair)), position
        assert torch.equal(found.isfinite(), torch.bmm(*(operand.float() for operand in pair)).isfinite())


def test_a_long_positive_sum_comes_out_too_small(plain_form, tf32_allowed):
    torch.manual_seed(0)
    x, y = torch.rand(4, 4096), torch.rand(4096, 4)
    truth = x.double() @ y.double()
    errors = {}
    for profile in ("ampere", "a100", "v100"):
        with samebits.emulate(profile):
            errors[profile] = ((x @ y) / truth - 1).mean().item()
    assert abs(errors["v100"]) < 3e-6 and abs(errors["ampere"]) < 1e-5 and -6e-5 < errors["a100"] < -4e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_product_is_the_rule_with_a_float32_epilogue(plain_form, tf32_allowed, dtype):
    x, y, z = data(2, 5, 40).to(dtype), data(2, 40, 3, seed=1).to(dtype), data(5, 3, seed=2).to(dtype)
    first, second = on_a100(x[0], y[0]), on_a100(x[1], y[1])
    both, out = torch.stack([first, second]), z.clone()
    with samebits.emulate("a100"):
        pairs = [
            (x[0] @ y[0], first),
            (x @ y, both),
            (x[0] @ y[0, :, 0], first[:, 0]),
            (F.linear(x[0], y[0].T, z[0]), first + z[0]),
            (z.clone().addmm_(x[0], y[0], alpha=3, beta=0.5), first * 3 + z.float() * 0.5),
            (torch.addmm(out, x[0], y[0], out=out), first + z),
            (torch.addmm(z * torch.nan, x[0], y[0], beta=0), first),
            (torch.baddbmm(z, x, y), both + z),
            (torch.addbmm(z, x, y), (first + z).to(dtype) + second),
            (torch._addmm_activation(z, x[0], y[0]), (first + z).relu()),
        ]
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x[0] @ x[0]
        assert (x[0, :, :0] @ y[0, :0]).count_nonzero() == 0
    for position, (found, expected) in enumerate(pairs):
        assert found.dtype == dtype and same_bits(found, expected.to(dtype)), position


@pytest.mark.parametrize("profile", ["ampere", "a100", "tf32"])
def test_only_the_tf32_profile_rounds_dot(tf32_allowed, profile):
    x, y = data(300), data(300, seed=1)
    with samebits.emulate(profile):
        emulated = x @ y
    assert torch.equal(emulated, x @ y) == (profile != "tf32")


CONVOLUTIONS = [
    (lambda: nn.Conv2d(6, 4, (3, 2), stride=(2, 3), padding=(2, 0), dilation=(1, 2), groups=2), (3, 6, 8, 10)),
    (lambda: nn.Conv1d(5, 5, 4, stride=5, padding=6, groups=5, bias=False), (2, 5, 11)),
    (lambda: nn.Conv3d(2, 3, 2, stride=2), (1, 2, 5, 4, 3)),
    (lambda: nn.ConvTranspose2d(4, 6, 3, stride=3, padding=(3, 0), output_padding=2, groups=2), (2, 4, 5, 3)),
    (lambda: nn.Conv2d(8, 4, 1).to(memory_format=torch.channels_last), (2, 8, 3, 3)),
]


def both_passes(layer, x):
    x = x.clone().requires_grad_()
    out = layer(x)
    out = out[0] if isinstance(out, tuple) else out
    outer = (data(*out.shape, seed=9) * 4).round().to(out)
    return out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], outer)


@pytest.mark.parametrize(("make", "shape"), CONVOLUTIONS)
def test_convolutions_of_small_integers_are_exact_in_both_passes(plain_form, make, shape):
    layer, x = make(), (data(*shape) * 4).round()
    for weight in layer.parameters():
        weight.data.copy_((data(*weight.shape, seed=1) * 4).round())
    with samebits.emulate("h100"):
        exact, rounded = both_passes(layer, x), both_passes(layer, x + 2**-14 * x.sign())
    for found, also, expected in zip(exact, rounded, both_passes(layer, x)):
        assert torch.equal(found, expected) and torch.equal(also, expected) and found.stride() == expected.stride()


def test_a_convolution_adds_channel_by_channel_within_each_tap(plain_form):
    x, weight = data(1, 12, 3, 3).abs(), data(5, 12, 3, 3, seed=1).abs()
    with samebits.emulate("a100"):
        found = F.conv2d(x, weight).flatten()
    assert same_bits(found, on_a100(weight.movedim(1, -1).flatten(1), x.movedim(1, -1).flatten(1).T)[:, 0])
    assert not same_bits(found, on_a100(weight.flatten(1), x.flatten(1).T)[:, 0])


def test_float32_follows_the_flags_and_pins(plain_form):
    x = data(1, 64, 8)
    functions = {"product": lambda: x @ x.mT, "convolution": lambda: F.conv1d(x, x)}

    def narrowed(gpu, inner=lambda function: function):
        emulated = {name: samebits.emulate(gpu)(inner(function))() for name, function in functions.items()}
        return {name for name, function in functions.items() if not torch.equal(emulated[name], function())}

    assert narrowed("h100") == {"convolution"}
    assert narrowed("v100") == narrowed("h100", samebits.pin("float32")) == set()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert narrowed("h100") == set()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the flag came in 2.7")
def test_float16_totals_follow_their_flag(plain_form):
    x, y = torch.full((1, 4096), 1.0).half(), torch.full((4096, 1), 1.03).half()
    with samebits.emulate("a100"):
        wide = (x @ y).item()
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        try:
            narrow = (x @ y).item()
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
    total = np.float16(0)
    for _ in range(4096 // 8):
        total = np.float16(float(total) + 8 * y[0].item())
    assert (wide, narrow) == (4096 * y[0].item(), total) and wide != narrow


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(2), x.flip(3), is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("make", "shape"), [(Attention, (1, 2, 9, 16)), (lambda: nn.LSTM(16, 8), (3, 2, 16))])
def test_fused_layers_are_opened(plain_form, tf32_allowed, monkeypatch, make, shape, dtype):
    torch.manual_seed(0)
    layer, x = make().to(dtype), data(*shape).to(dtype)
    with samebits.emulate("a100"):
        emulated = both_passes(layer, x)
        monkeypatch.setitem(A100, FORMATS[dtype], Adder(8, 3))
        crude = both_passes(layer, x)
    truth = both_passes(layer.double(), x.double())
    limit = 3e-3 if dtype == torch.float32 else 3e-2
    assert max(map(distance, emulated, truth)) < limit < min(map(distance, crude[:2], truth))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="FP8 products came to the CPU in 2.8")
def test_fp8_products(plain_form, capfd):
    x, y = data(16, 2048).abs().to(torch.float8_e4m3fn), data(16, 2048, seed=1).abs().to(torch.float8_e4m3fn).T
    truth = x.double() @ y.double() * 6
    product = functools.partial(torch._scaled_mm, x, y, torch.tensor(2.0), torch.tensor(3.0), out_dtype=torch.float32)
    with samebits.emulate("h100"):
        fast, promoted = product(use_fast_accum=True), product()
    assert same_bits(fast, multiply(x[None], y[None], GPUS["h100"].adders)[0] * 6)
    assert 1e-5 < distance(promoted, truth) < distance(fast, truth) / 10
    with samebits.emulate("b200"):
        assert distance(product(), truth) < 1e-5
    assert "not known" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("card", "row", "note"),
    [
        ("NVIDIA GeForce RTX 3090", "a100", ""),
        ("sm_90", "h100", ""),
        ("Tesla T4", "v100", "no measurements"),
        ("RTX 5090", "b200", "no measurements"),
        ("GTX 1080 Ti", None, "no tensor cores"),
    ],
)
def test_cards_go_by_their_compute_capability(plain_form, capfd, card, row, note):
    x = data(6, 300).abs().half()

    def product(profile):
        with samebits.emulate(profile):
            return F.conv1d(x[None].float(), x[None].float()), x @ x.T

    assert all(map(same_bits, product(card), product(row) if row else (F.conv1d(*[x[None].float()] * 2), x @ x.T)))
    said = capfd.readouterr().err
    assert note in said and bool(said) == bool(note)


@pytest.mark.parametrize("name", ["Radeon RX 7900", "a1000000", "", None])
def test_an_unknown_card_is_refused(name):
    with pytest.raises(samebits.SamebitsError, match=r"a100.*RTX 3090"):
        samebits.emulate(name)
