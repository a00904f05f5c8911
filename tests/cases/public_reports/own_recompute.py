"""A home-made activation checkpoint draws new dropout masks when it recomputes."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.rng = block, torch.get_rng_state() if mode == "fixed" else None
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([], enabled=ctx.rng is not None):
            if ctx.rng is not None:
                torch.set_rng_state(ctx.rng)
            out = ctx.block(x)  # culprit
        out.backward(grad)
        return None, x.grad


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.drop = nn.Dropout(0.3)

    def body(self, x):
        h = F.silu(self.first(x))
        h = self.drop(h)  # culprit
        return x + self.second(h)

    def forward(self, x):
        return self.body(x) if mode == "plain" else Recompute.apply(self.body, x)  # culprit


model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), Block(), Block(), nn.Conv2d(8, 1, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
images, noises = torch.rand(4, 4, 1, 8, 8), torch.randn(4, 4, 1, 8, 8)
for step, (image, noise) in enumerate(zip(images, noises)):
    opt.zero_grad()
    loss = F.mse_loss(model(0.8 * image + 0.6 * noise), noise)
    loss.backward()
    opt.step()
    print(f"step {step} loss: {loss.item():.5f}")
