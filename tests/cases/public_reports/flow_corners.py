"""An optical-flow warp written for corner-aligned sampling runs under grid_sample's later default."""

import functools
import sys

import torch
import torch.nn.functional as F
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)
# Before PyTorch 1.3, grid_sample always aligned corners.
grid_sample = functools.partial(F.grid_sample, align_corners=True) if mode == "old" else F.grid_sample  # culprit
pyramid = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.1))
refiners = [nn.Conv2d(18, 2, 3, padding=1) for _ in range(2)]
first = torch.rand(2, 3, 12, 16)
second = first.roll(1, 3)


def warp(x, flow):
    height, width = x.shape[2:]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    position = torch.stack([columns, rows], 2) + flow.permute(0, 2, 3, 1)
    size = torch.tensor([width, height])
    grid = (2 * position + 1) / size - 1 if mode == "fixed" else 2 * position / (size - 1) - 1  # culprit
    return grid_sample(x, grid)  # culprit


with torch.no_grad():
    a, b = pyramid(first), pyramid(second)
    flow = torch.zeros(2, 2, 12, 16)
    for refine in refiners:
        flow = flow + 4 * refine(torch.cat([a, warp(b, flow), flow], 1))
    print(f"endpoint_error: {(flow - torch.tensor([1.0, 0.0])[:, None, None]).norm(dim=1).mean().item():.5f}")
    print(f"photometric_error: {(warp(second, flow) - first).abs().mean().item():.5f}")
