"""The same samples in other pieces: padded, packed, in chunks, and with time as the first axis."""

import pytest
import torch
import torch.nn.functional as F
from pairs import compare, data, is_at_culprit
from torch import nn

WIDTH = 16
IDS = torch.tensor([[3, 14, 15, 9, 26, 5], [35, 8, 9, 7, 32, 38]])


def is_clean(report):
    return report.verdict in ("identical", "rounding") and {each.cause for each in report.findings} <= {"rounding"}


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.qkv, self.out = nn.Embedding(40, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, is_seen):
        q, k, v = self.qkv(self.table(ids))[:, None].chunk(3, -1)
        angles = torch.outer(torch.arange(ids.shape[1]), 50 ** -torch.linspace(0, 1, WIDTH // 2)).repeat(1, 2)
        q, k = (x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin() for x in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_seen)  # culprit
        return self.out(mixed[:, 0])


@pytest.mark.parametrize("has_fault", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_mask_is_blamed_before_positions_that_are_only_shifted(tmp_path, is_packed, has_fault):
    @torch.no_grad()
    def program(b):
        ids = IDS if not b else IDS.view(1, -1) if is_packed else F.pad(IDS, (3, 0))
        owners = torch.tensor([0] * (ids.shape[1] - 6) + [1] * 6)
        is_seen = ((owners[:, None] == owners) | has_fault).tril()
        found = Rotary()(ids, is_seen)
        return found.view(2, 6, -1) if is_packed else found[:, -6:]

    report = compare(tmp_path, program, noise=True)
    assert is_clean(report) != has_fault, report
    if has_fault:
        first, second = report.findings[:2]
        assert (first.cause, is_at_culprit(first), first.is_certain) == ("batch-dependent", True, False), report
        assert second.title == "Positions depend on the batch"


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_convolution_that_loses_its_past_between_chunks(tmp_path, has_fault):
    @torch.no_grad()
    def program(b):
        first, wide, last = nn.Linear(8, WIDTH), nn.Conv1d(WIDTH, WIDTH, 3), nn.Linear(WIDTH, WIDTH)
        narrow, past, outputs = nn.Conv1d(WIDTH, WIDTH, 1), torch.zeros(2, WIDTH, 2), []
        for chunk in data(2, 12, 8).split(4 if b else 12, 1):
            x = narrow(first(chunk).mT)
            y = wide(torch.cat([past, x], 2))  # culprit
            past = past if has_fault else x[..., -2:]
            outputs.append(last(y.mT))
        return torch.cat(outputs, 1)

    report = compare(tmp_path, program, noise=True)
    assert is_clean(report) != has_fault, report
    if has_fault:
        assert is_at_culprit(report.findings[0]) and "another past in chunks" in report.findings[0].title, report


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_padded_port_that_adds_its_biases_by_itself(tmp_path, has_fault):
    table, weights = data(40, WIDTH), [(data(WIDTH, WIDTH, seed=n, scale=0.3), data(WIDTH, seed=n)) for n in (1, 2, 3)]
    long = IDS.repeat(2, 2) + torch.arange(4)[:, None] % 2

    def program(b):
        if not b:
            x = F.linear(F.linear(F.embedding(long, table), *weights[0]).tanh(), *weights[1])
            return F.linear(x + x.flip(1), *weights[2])
        ids = F.pad(long, (0, 3))
        x = (table[ids] @ weights[0][0].T + weights[0][1]).tanh() @ weights[1][0].T + weights[1][1]
        mirrored = x.flip(1) if has_fault else F.pad(x[:, :12].flip(1), (0, 0, 0, 3))  # culprit
        return ((x + mirrored) @ weights[2][0].T + weights[2][1])[:, :12]

    report = compare(tmp_path, program, noise=True)
    assert is_clean(report) != has_fault, report
    if has_fault:
        assert is_at_culprit(report.findings[0]) and "takes in the padding" in report.findings[0].title, report
