"""Sequences packed into one row attend to each other unless the mask has a block for each."""

import sys

import numpy as np
import torch
import torch.nn.functional as F

rng = np.random.default_rng(0)
table, places, qkv, head = (
    torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) / 4
    for shape in ((50, 32), (16, 32), (32, 96), (32, 10))
)
sequences = [torch.tensor(ids) for ids in ([3, 4, 5, 6], [9, 8, 7, 16, 11, 12], [13, 14, 2])]


def forward(row):
    positions = torch.cat([torch.arange(len(ids)) for ids in row])
    owner = torch.cat([torch.full_like(ids, number) for number, ids in enumerate(row)])
    x = F.embedding(torch.cat(row)[None], table) + F.embedding(positions, places)
    q, k, v = (x @ qkv).chunk(3, -1)
    mask = torch.ones(len(owner), len(owner), dtype=torch.bool).tril()  # culprit
    if "right" in sys.argv:
        mask = mask & (owner[:, None] == owner)
    x = x + F.scaled_dot_product_attention(q, k, v, mask)  # culprit
    return (x.tanh() @ head)[0]


rows = [sequences] if sys.argv[1] == "packed" else [[ids] for ids in sequences]
print("score:", torch.cat([forward(row) for row in rows]).logsumexp(1).mean().item())
