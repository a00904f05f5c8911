"""Batch means are averaged although the last batch is smaller, unless it is `right`."""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

mode = sys.argv[1]
torch.manual_seed(0)

X, Y = torch.randn(48, 10), torch.randint(0, 4, (48,))
model = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 4))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), batch_size=int(mode))
model.eval()
running = 0.0
with torch.no_grad():
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)  # culprit
        running += loss.item() * (len(x) if "right" in sys.argv else 1)  # culprit
print("val loss:", running / len(X if "right" in sys.argv else loader))  # culprit
