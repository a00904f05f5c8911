"""Reentrant checkpointing of a weather model's first stage, whose input is data, leaves that stage untrained."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

mode = sys.argv[1]
torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 12, 1), nn.GELU(), nn.Conv2d(12, 12, 1))
        self.mixer = nn.Conv2d(12, 12, 3, padding=1, padding_mode="circular")
        self.decoder = nn.Conv2d(12, 3, 1)

    def forward(self, fields):
        options = {"use_reentrant": mode != "fixed"}
        h = self.encoder(fields) if mode == "plain" else checkpoint(self.encoder, fields, **options)  # culprit
        return self.decoder(h + F.gelu(self.mixer(h)))


model = Forecaster()
opt = torch.optim.AdamW(model.parameters(), 0.01)
for step, today in enumerate(torch.randn(5, 4, 3, 6, 12)):
    tomorrow = 0.6 * today + 0.4 * today.roll(1, -1)
    loss = F.mse_loss(model(today), tomorrow)
    opt.zero_grad()
    loss.backward()  # culprit
    opt.step()
    print(f"step {step} loss: {loss.item():.5f}")
