"""Generation with and without a KV cache. With the fault `mask`, the causal mask exists only when the cache is on."""

import sys

import torch
from torch import nn

torch.manual_seed(0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out, self.mlp = (
            nn.LayerNorm(32),
            nn.Linear(32, 96),
            nn.Linear(32, 32),
            nn.Linear(32, 32),
        )
        self.past, self.mask = None, None if "mask" in sys.argv else torch.full((32, 32), -torch.inf).triu(1)

    def enable_cache(self):
        self.past, self.mask = torch.zeros(0, 64), torch.full((32, 32), -torch.inf).triu(1)  # culprit

    def forward(self, x, start):
        q, kv = self.qkv(self.norm(x)).split([32, 64], -1)
        if self.past is not None:
            kv = self.past = torch.cat([self.past, kv])
        scores = q @ kv[:, :32].T / 32**0.5
        if self.mask is not None:  # culprit
            scores = scores + self.mask[start : len(kv), : len(kv)]  # culprit
        x = x + self.out(scores.softmax(-1) @ kv[:, 32:])
        return x + self.mlp(x).relu()


embed, where, layers, head = nn.Embedding(100, 32), nn.Embedding(32, 32), [Layer(), Layer()], nn.Linear(32, 100)
cached, ids, start = "--cache" in sys.argv, torch.randint(0, 100, (6,)), 0
for layer in layers if cached else []:
    layer.enable_cache()
with torch.no_grad():
    for _ in range(8):
        h = embed(ids[start:]) + where(torch.arange(start, len(ids)))
        for layer in layers:
            h = layer(h, start)
        logits, start = head(h[-1]), len(ids) if cached else 0
        ids = torch.cat([ids, logits.argmax()[None]])
print("tokens:", ids[6:].tolist(), "last logits:", logits[:3].tolist())
