import torch
from cause_cases import after, before, case, near_miss
from pairs import data, only_if, other_kernel


@case("unknown", "not measured")
def test_operation_without_a_grade(b, fixed):
    x = before()
    with only_if(b and not fixed, other_kernel("_fft_r2c", lambda call, proceed: proceed(call) * 1.05)):
        return torch.fft.rfft(x).abs()  # culprit


@near_miss("unknown", "rounding")
def test_ungraded_operation_that_agrees(b):
    return torch.fft.rfft(before()).abs()


@case("unknown", "gives other results")
def test_a_ports_product_that_is_wrong_where_it_was_not_graded_is_not_called_unstable(b, fixed):
    def wrong_in_one_element(call, proceed):
        product = proceed(call)
        product[17, 31] += 50
        return product

    weight = data(96, 96, seed=5)
    if not b:
        return after(before().sigmoid() @ weight)  # culprit
    gate = (1 + (-before()).exp()).reciprocal()
    with only_if(not fixed, other_kernel("mm", wrong_in_one_element)):
        mixed = torch.mm(gate, weight)  # culprit
    return after(mixed)
