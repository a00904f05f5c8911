"""Trains a tagger alone or under DDP, on the same global batches: `ddp.py [mean|shard|slice]`.

`mean` averages each rank's own labels, of which the ranks have unequal numbers. `shard` gives all the first shard.
So does `slice`, which runs no operation to do it. None changes a run of one process.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

fault = sys.argv[1] if len(sys.argv) > 1 else None
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))

torch.manual_seed(0)
model = trained = nn.Sequential(nn.Linear(24, 48), nn.LayerNorm(48), nn.GELU(), nn.Linear(48, 7))
features, tags = torch.randn(4, 16, 24), torch.randint(0, 7, (4, 16))
tags[:, [0, 1, 2, 4, 6, 8]] = -100
if ranks > 1:
    dist.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for batch, labels in zip(features[:3], tags[:3]):
    mine = torch.arange(0 if fault == "shard" else rank, len(batch), ranks)  # culprit: shard
    x, y = batch[mine], labels[mine]  # culprit: shard
    if fault == "slice":
        x, y = batch[: len(batch) // ranks], labels[: len(batch) // ranks]
    logits = trained(x)  # culprit: slice
    if fault == "mean":
        loss = F.cross_entropy(logits, y)  # culprit: mean
    else:
        loss = F.cross_entropy(logits, y, reduction="sum") * ranks / (labels >= 0).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with torch.no_grad():
    print(f"validation: {F.cross_entropy(model(features[3]), tags[3]).item():.6f}")
if ranks > 1:
    dist.destroy_process_group()
