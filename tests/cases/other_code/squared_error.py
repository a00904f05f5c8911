"""The metric is an error that TF32 dominates, so the inputs of its mean differ wholly."""

import sys

import torch

torch.manual_seed(0)
torch.set_float32_matmul_precision("high")
device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
far, near = ((torch.rand(256, 256) + offset).to(device) for offset in (1500, 0))
turn = torch.linalg.qr(torch.rand(256, 256).double())[0]
truth = (far + near).cpu().double() @ turn
small = near @ turn.float().to(device)
large = far @ turn.float().to(device)  # culprit
print("miss:", ((small + large).cpu() - truth).square().mean().sqrt().item())
