"""Generation with and without a KV cache: right, or with one fault.

causal  `is_causal` with one query and cached keys lets it see only the first key.
table   The angles are memoised by length without the offset, so later steps reuse a stale position.
seen    Layer 0 advances the count of tokens, so upper layers get too large a rotary offset.
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

mode, fault = sys.argv[1:]
torch.manual_seed(0)


def rope(t, offset):
    T = t.shape[-2]
    if fault == "table":
        if T not in TABLES:
            TABLES[T] = torch.outer(torch.arange(offset, offset + T).float(), INV)  # culprit: table
        angle = TABLES[T]
    else:
        angle = torch.outer(torch.arange(offset, offset + T).float(), INV)  # culprit: seen
    a, b = t.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


INV, TABLES = 1 / 100 ** (torch.arange(4) / 4), {}


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.norm, self.qkv, self.out = index, nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, cache):
        q, k, v = self.qkv(self.norm(x)).view(1, -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        past = cache[self.index][0].shape[2] if self.index in cache else 0
        if fault == "seen":
            past = cache["seen"] if self.index in cache else 0
            if self.index == 0:
                cache["seen"] = past + x.shape[1]
        q, k = rope(q, past), rope(k, past)
        if self.index in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self.index], (k, v)))
        cache[self.index] = k, v
        y = F.scaled_dot_product_attention(q, k, v, is_causal=fault == "causal" or q.shape[2] > 1)  # culprit: causal
        return x + self.out(y.transpose(1, 2).flatten(2))


emb, blocks, head = nn.Embedding(40, 16), nn.ModuleList([Block(0), Block(1)]), nn.Linear(16, 40)
tokens, cache = [3, 17, 8, 25], {}
with torch.no_grad():
    for _step in range(4):
        if mode == "nocache":
            cache = {}
        x = emb(torch.tensor([tokens[-1:] if cache else tokens]))
        for block in blocks:
            x = block(x, cache)
        logp, token = head(x[0, -1]).log_softmax(-1).max(-1)
        tokens.append(token.item())
        print("token", tokens[-1], "logprob", logp.item())
