"""Gradient accumulation averages per-batch means over unequal numbers of tokens, unless it is `right`."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
accumulate = int(sys.argv[1])
model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 50))
opt = torch.optim.SGD(model.parameters(), 0.5)
ids = torch.randint(0, 50, (4, 8, 20))
labels = ids.roll(-1, -1).masked_fill(torch.arange(20) >= torch.randint(2, 20, (4, 8, 1)), -100)
for step in range(4):
    total = 0.0
    for xb, yb in zip(ids[step].chunk(accumulate), labels[step].chunk(accumulate)):
        logits = model(xb)
        if "right" in sys.argv:
            tokens = (labels[step] != -100).sum()
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), yb.flatten(), reduction="sum") / tokens
        else:
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), yb.flatten()) / accumulate  # culprit
        loss.backward()
        total += loss.item()
    opt.step()
    opt.zero_grad()
    print(f"step {step} loss: {total:.5f}")
