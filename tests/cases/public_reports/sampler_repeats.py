"""A recommender's sharded evaluation counts the users that the sampler repeats to fill its ranks."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

mode = sys.argv[1]
torch.manual_seed(0)
USERS, ITEMS = 21, 30
world = 1 if mode == "single" else 4
user_vectors, item_vectors = nn.Embedding(USERS, 8), nn.Embedding(ITEMS, 8)
held_out = TensorDataset(torch.arange(USERS), torch.randint(ITEMS, (USERS,)))


@torch.no_grad()
def evaluate(rank):
    sampler = DistributedSampler(held_out, world, rank, shuffle=False)  # culprit
    gains = []
    for users, items in DataLoader(held_out, batch_size=4, sampler=sampler):  # culprit
        scores = user_vectors(users) @ item_vectors.weight.T
        place = (scores > scores.gather(1, items[:, None])).sum(1)
        gains.append(1 / torch.log2(place + 2.0))
    return torch.cat(gains)


gains = torch.stack([evaluate(rank) for rank in range(world)], 1).flatten()  # culprit
if mode == "fixed":
    gains = gains[: len(held_out)]
print(f"ndcg: {gains.mean().item():.5f}")  # culprit
