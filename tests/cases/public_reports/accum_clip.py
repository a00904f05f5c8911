"""Gradients are clipped after every micro-batch rather than once, unless it is `right`."""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

mode = sys.argv[1]
torch.manual_seed(0)

X, Y = torch.randn(48, 10), torch.randint(0, 4, (48,))
model = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.3)
accum = int(mode)
for i, (x, y) in enumerate(zip(X.split(24 // accum), Y.split(24 // accum))):
    (F.cross_entropy(model(x), y) / accum).backward()
    if "right" not in sys.argv or (i + 1) % accum == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)  # culprit
    if (i + 1) % accum == 0:
        opt.step()
        opt.zero_grad()
with torch.no_grad():
    print("final loss:", F.cross_entropy(model(X), Y).item())
