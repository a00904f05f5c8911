import pytest
import torch
import torch.nn.functional as F
from cause_cases import after, before, case, near_miss
from pairs import compare, data, is_at_culprit, only_if, other_kernel


@case("low-precision", "bfloat16")
def test_autocast_on_one_side(b, fixed):
    x = before()
    with torch.autocast("cpu", enabled=b and not fixed):
        y = F.linear(x, data(80, 96, scale=0.1))  # culprit
    return after(y)


@case("low-precision", "float16")
def test_weights_through_half(b, fixed):
    weight = data(96, 80, scale=0.1)
    weight = weight.to(torch.float16 if b and not fixed else torch.float32).float()  # culprit
    return before() @ weight


def _partly_overwritten(x):
    x[3, 4] = 1.0
    return x


@pytest.mark.parametrize("part", [lambda x: x[:10], lambda x: x[:, :48], _partly_overwritten])
def test_a_cast_of_what_has_no_fingerprint_of_its_own_is_sized_by_its_type(tmp_path, part):
    def program(b):
        x = part(before())
        return after(x.half().float() if b else x)  # culprit

    report = compare(tmp_path, program, noise=True)
    (finding,) = (each for each in report.findings if each.cause != "rounding")
    assert (finding.cause, is_at_culprit(finding), finding.share > 0.9) == ("low-precision", True, True), report
    assert "up to a relative 5e-4" in finding.evidence and "could not be measured" not in finding.evidence


def test_a_fault_after_the_cast_of_a_slice_still_comes_first(tmp_path):
    def program(b):
        x = before()[:10]
        x = x.half().float() if b else x
        return after(F.leaky_relu(x, 0.2 if b else 0.1))  # culprit

    first = compare(tmp_path, program).findings[0]
    assert (first.cause, is_at_culprit(first)) == ("arguments", True)


@case("low-precision", "reproduces")
def test_hidden_bfloat16(b, fixed):
    def kernel(call, proceed):
        return proceed(call.changed(tuple(x.bfloat16().float() for x in call.args), {}))

    x = before()
    with only_if(b and not fixed, other_kernel("mm", kernel)):
        return x @ data(96, 70)  # culprit


@case("low-precision", "partial sums")
def test_half_accumulation(b, fixed):
    def kernel(call, proceed):
        left, right = call.args
        total = torch.zeros(len(left), right.shape[1], dtype=left.dtype)
        for k in range(0, len(right), 4):
            total += left[:, k : k + 4] @ right[k : k + 4]
        return total

    with only_if(b and not fixed, other_kernel("mm", kernel)):
        return data(16, 2048).half() @ data(2048, 16, seed=1).half()  # culprit


@near_miss("low-precision", "rounding")
def test_float64_reference(b):
    dtype = torch.float64 if b else torch.float32
    return data(40, 600).to(dtype) @ data(600, 50, seed=1).to(dtype)


@near_miss("low-precision", "rounding")
def test_bfloat16_on_both_sides(b):
    x = before(400).bfloat16()
    return (x @ data(96, 50).bfloat16()).float()
