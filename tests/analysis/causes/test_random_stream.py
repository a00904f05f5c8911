import pytest
import torch
import torch.nn.functional as F
from cause_cases import before, case, near_miss
from pairs import compare, data, is_at_culprit
from torch import nn


@case("random-stream", "seed is")
def test_another_seed(b, fixed):
    torch.manual_seed(3 if b and not fixed else 4)
    return before() + 0.1 * torch.randn(40, 96)  # culprit


@case("random-stream", "drew more", "Only b runs rand")
def test_an_extra_draw_earlier(b, fixed):
    if b:
        torch.rand(5)  # culprit
    if fixed:
        torch.manual_seed(1)
    order = torch.randperm(40)
    return before()[order]


@case("random-stream")
def test_dropout_while_training(b, fixed):
    torch.manual_seed(int(b and not fixed))
    weight = data(96, 30).requires_grad_()
    hidden = F.dropout(before(), 0.2)  # culprit
    (hidden @ weight).square().mean().backward()
    return weight.grad


@near_miss("random-stream", "arguments")
def test_same_stream_at_another_scale(b):
    return before() + torch.empty(40, 96).normal_(0, 2.0 if b else 1.0)


@near_miss("random-stream", "rounding")
def test_random_numbers_that_are_overwritten(b):
    torch.manual_seed(int(b))
    layer = nn.Linear(96, 70)
    nn.init.trunc_normal_(layer.weight)
    layer.load_state_dict({"weight": data(70, 96), "bias": data(70)})
    return layer(before()).detach()


@pytest.mark.parametrize("module", [torch, torch.random])
def test_the_line_that_seeds_again_is_named_under_either_spelling(tmp_path, module):
    def program(b):
        torch.manual_seed(0)
        first = torch.randn(40, 96)
        if b:
            module.manual_seed(5)  # culprit
        return first + torch.randn(40, 96)

    assert is_at_culprit(compare(tmp_path, program).findings[0])
