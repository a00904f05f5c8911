"""A speech encoder masks padding in attention, and its depthwise convolution still reads it."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(d), nn.LayerNorm(d)
        self.attention = nn.MultiheadAttention(d, 2, batch_first=True)
        self.expand = nn.Conv1d(d, 2 * d, 1)
        self.depthwise = nn.Conv1d(d, d, 7, padding=3, groups=d)
        self.project = nn.Conv1d(d, d, 1)

    def forward(self, x, padding):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, key_padding_mask=padding, need_weights=False)[0]
        h = F.glu(self.expand(self.norm2(x).transpose(1, 2)), 1)
        if mode == "fixed":
            h = h.masked_fill(padding[:, None], 0)
        h = self.depthwise(h)  # culprit
        return x + self.project(F.silu(h)).transpose(1, 2)


front, head = nn.Linear(13, 16), nn.Linear(16, 9)
blocks = nn.ModuleList([Block(16), Block(16)]).eval()
utterances = [torch.randn(n, 13) for n in (18, 7, 12, 9)]


@torch.no_grad()
def recognise(batch):
    lengths = torch.tensor([len(u) for u in batch])
    x = front(nn.utils.rnn.pad_sequence(batch, batch_first=True))
    padding = torch.arange(x.size(1)) >= lengths[:, None]
    for block in blocks:
        x = block(x, padding)
    best = head(x).log_softmax(-1).amax(-1)
    return [row[:n].sum().item() for row, n in zip(best, lengths.tolist())]


size = 1 if mode == "single" else 4
for start in range(0, len(utterances), size):
    for i, score in enumerate(recognise(utterances[start : start + size]), start):
        print(f"utterance {i} log_prob: {score:.4f}")
