"""Two models share their input and nothing else, so no line can be blamed."""

import sys

import torch
import torch.nn.functional as F
from pairs import data

x = data(8, 64)
for layer in range(8):
    if sys.argv[1] == "one":
        x = F.linear(x, data(64, 64, seed=1 + layer, scale=0.2)).tanh()
    else:
        x = torch.einsum("ti,io->to", x, torch.linspace(-1, 1 + layer, 4096).cos().view(64, 64) / 5).sin()
print("score:", x.square().mean().item())
