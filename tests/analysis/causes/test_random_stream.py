import pytest
import torch
import torch.nn.functional as F
from cause_cases import before, case, near_miss
from pairs import compare, data, is_at_culprit, record_sides
from torch import nn

import samebits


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


SETTERS = {
    "manual_seed": lambda start: torch.manual_seed(5),  # culprit
    "random.manual_seed": lambda start: torch.random.manual_seed(5),  # culprit
    "set_rng_state": lambda start: torch.set_rng_state(start),  # culprit
}


@pytest.mark.parametrize("name", SETTERS)
def test_the_line_that_sets_a_generator_again_is_named(tmp_path, name):
    def program(b):
        start = torch.default_generator.manual_seed(0).get_state()
        draws = []
        for step in range(4):
            if b and step == 2:
                SETTERS[name](start)
            draws.append(torch.randn(40, 96))
        return torch.cat(draws)

    paths = record_sides(tmp_path, program)
    for report in (samebits.diff(*paths), samebits.diff(*paths[::-1])):
        first = report.findings[0]
        assert (first.cause, is_at_culprit(first), first.is_certain) == ("random-stream", True, True), report
        assert ("the seed to 5" if "seed" in name else "the generator's state") in first.evidence


def forked():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        torch.rand(3)


def restored():
    state = torch.get_rng_state()
    torch.manual_seed(7)
    torch.set_rng_state(state)


def with_its_own_generator():
    torch.rand(3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("harmless", [forked, restored, with_its_own_generator])
def test_a_generator_that_is_put_back_does_not_take_the_blame_for_an_extra_draw(tmp_path, harmless):
    def program(b):
        first = torch.randn(40, 96)
        if b:
            harmless()
            torch.rand(5)  # culprit
        return first + torch.randn(40, 96)

    report = compare(tmp_path, program)
    assert is_at_culprit(report.findings[0]), report
