"""Activation checkpointing draws new dropout masks when it recomputes, unless it is `right`."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(32, 64), nn.Dropout(0.2), nn.Linear(64, 32)

    def forward(self, x):
        h = self.drop(self.up(x).relu())  # culprit
        return x + self.down(h)


stem, blocks, head = nn.Linear(10, 32), nn.ModuleList([Block(), Block()]), nn.Linear(32, 1)
opt = torch.optim.SGD(nn.ModuleList([stem, blocks, head]).parameters(), 0.05)
x = torch.randn(64, 10)
y = x[:, :2].prod(1, keepdim=True)
for step in range(5):
    h = stem(x)
    for block in blocks:
        if "--save-memory" in sys.argv:
            h = checkpoint(block, h, use_reentrant=False, preserve_rng_state="right" in sys.argv)  # culprit
        else:
            h = block(h)
    loss = nn.functional.mse_loss(head(h), y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"step {step} loss: {loss.item():.5f}")
