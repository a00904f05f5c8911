"""A port without modules keeps its heads in another order, and scales its scores by the wrong width."""

import sys

import numpy as np
import torch
from torch import nn

rng = np.random.default_rng(0)
x, qkv, out, head = (
    torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) * scale
    for shape, scale in (((10, 64), 1), ((192, 64), 0.15), ((64, 64), 0.15), ((64, 7), 0.15))
)

if sys.argv[1] == "reference":
    attention = nn.MultiheadAttention(64, 4, bias=False).eval().requires_grad_(False)
    attention.load_state_dict({"in_proj_weight": qkv, "out_proj.weight": out})
    y = attention(x, x, x, need_weights=False)[0]
else:
    order = [2, 0, 3, 1]
    q, k, v = (torch.einsum("ti,hdi->htd", x, weight[order]) for weight in qkv.view(3, 4, 16, 64))
    scores = q @ k.mT / (4 if "right" in sys.argv else 8)  # culprit
    y = torch.einsum("htd,ohd->to", scores.softmax(-1) @ v, out.view(64, 4, 16)[:, order])
print("score:", ((x + y).tanh() @ head).logsumexp(1).mean().item())
