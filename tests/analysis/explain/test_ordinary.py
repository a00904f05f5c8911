"""Ordinary differences are worked out in batches. They must come out as they do one at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import asdict
from pairs import data, only_if, record_sides
from torch import nn

import samebits
from samebits.analysis.diff import analyse_files
from samebits.analysis.explain import graph
from samebits.analysis.explain.ordinary import Batches


def noisy(*shape, seed=0):
    return (data(shape[0], 300, seed=seed) @ data(300, shape[1], seed=seed + 1, scale=0.06)).tanh()


def training(b, loss_scale=1.0, rate=0.01):
    model = nn.Sequential(nn.Linear(96, 80), nn.LayerNorm(80), nn.GELU(), nn.Dropout(0.1), nn.Linear(80, 4))
    optimizer = torch.optim.Adam(model.parameters(), rate if b else 0.01)
    for step in range(3):
        loss = F.cross_entropy(model(noisy(8, 96, seed=step)), torch.arange(8) % 4)
        optimizer.zero_grad()
        (loss * (loss_scale if b else 1.0)).backward()
        optimizer.step()
        loss.item()
    return model[0].weight


def terms_and_factors(b):
    x, y = noisy(40, 96), noisy(40, 96, seed=2)
    with only_if(b, samebits.emulate("tf32")):
        coarse = x @ data(96, 96, scale=0.1)
    mixed = torch.addcmul(coarse, x, y) + torch.addcmul(x, coarse, y, value=1e-4) + torch.add(x, coarse, alpha=1e-3)
    return torch.cat([mixed.mean(0, keepdim=True), torch.lerp(x, y, 0.1), x * 0, x[:2] - x[:2]]).sum(0)


def masks_and_views(b):
    x = noisy(40, 96)
    scores = (x @ x.T).masked_fill(torch.ones(40, 40).triu(1).bool(), -torch.inf) / 10
    cache = torch.zeros(40, 96)
    for start in (0, 20):
        cache[start : start + 20] = x[start : start + 20].exp()
    part = x[2:10] if b else x[1:9]
    copied = x.clone() if b else x
    return (scores.softmax(1) @ cache)[:8] + part.sin() + copied[:8].cos() + x[x.sum(1).argmax()] + (x * 3).floor()[:8]


def other_types(b):
    x = noisy(40, 96)
    tiny, small = x.double() * 1e-170, x[0, :8].double().exp()
    narrow = (x.bfloat16().exp() * 3).float().sin()
    return (tiny * 2 * 1e170).sum() + small.sum() + narrow.sum() + torch.fft.fft(x[:2, :8]).exp().abs().sum()


def formulas_that_meet_again(b):
    x = noisy(40, 96)
    return ((x + (5.0 if b else 1.0)) * 2).softmax(1).sqrt()


PROGRAMS = [
    training,
    pytest.param(lambda b: training(b, loss_scale=1024.0), id="loss_scale"),
    pytest.param(lambda b: training(b, rate=0.03), id="other_rate"),
    terms_and_factors,
    masks_and_views,
    other_types,
    formulas_that_meet_again,
]


def figures(difference):
    fields = asdict(difference) | {"match": difference.match and difference.match.link}
    reals = [value for value in fields.values() if isinstance(value, float)] + list(fields.pop("shares"))
    return {name: value for name, value in fields.items() if not isinstance(value, float)}, reals


@pytest.mark.parametrize("program", PROGRAMS)
def test_batches_give_what_one_operation_at_a_time_gives(tmp_path, monkeypatch, program):
    paths = list(map(str, record_sides(tmp_path, program, noise=True)))
    monkeypatch.setattr(graph, "_BATCH", 50)
    batched = analyse_files(paths, None, None, ()).graph
    of = Batches.of
    monkeypatch.setattr(
        Batches, "of", lambda self, indices: of(self, indices)._replace(is_settled=np.zeros(len(indices), bool))
    )
    alone = analyse_files(paths, None, None, ()).graph

    assert len(batched.differences.examined) < len(alone.differences.examined) == len(batched.differences)
    assert batched.absorbed == alone.absorbed
    for (exact, reals), (wanted, wanted_reals) in zip(*(map(figures, each.differences) for each in (batched, alone))):
        assert exact == wanted
        assert reals == pytest.approx(wanted_reals, rel=1e-6, abs=0)
