"""The checkpoint lacks the scheduler, so a resumed run has another learning rate, unless it is `right`."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 10)
y = x.sin().sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 1))
opt = torch.optim.AdamW(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda e: min((e + 1) / 3, 0.7 ** (e - 2)))  # culprit
first = 0
if "--resume" in sys.argv:
    state = torch.load("epoch3.pt")
    model.load_state_dict(state["model"])
    opt.load_state_dict(state["opt"])  # culprit
    if "right" in sys.argv:
        schedule.load_state_dict(state["schedule"])
    first = state["epoch"] + 1
for epoch in range(first, 8):
    for xb, yb in zip(x.split(32), y.split(32)):
        opt.zero_grad()
        loss = nn.functional.mse_loss(model(xb), yb)
        loss.backward()
        opt.step()  # culprit
    schedule.step()  # culprit
    print(f"epoch {epoch} loss: {loss.item():.5f}")
    if epoch == 3:
        state = {"model": model.state_dict(), "opt": opt.state_dict(), "epoch": epoch}
        torch.save(state | ({"schedule": schedule.state_dict()} if "right" in sys.argv else {}), "epoch3.pt")
