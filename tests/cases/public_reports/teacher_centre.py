"""Self-distillation moves its teacher and its centre after every micro-batch."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)
student = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.GELU(), nn.Flatten(), nn.Linear(72, 12))
teacher = copy.deepcopy(student).requires_grad_(False)
opt = torch.optim.SGD(student.parameters(), 0.02)
centre = torch.zeros(12)
images = torch.rand(4, 16, 3, 8, 8)
views = images + 0.1 * torch.randn_like(images)
parts = 1 if mode == "whole" else 4


@torch.no_grad()
def follow(teacher_logits):
    centre.lerp_(teacher_logits.mean(0), 0.1)  # culprit
    for slow, fast in zip(teacher.parameters(), student.parameters()):
        slow.lerp_(fast, 0.05)


for step, (first, second) in enumerate(zip(images, views)):
    total, seen = 0.0, []
    for a, b in zip(first.chunk(parts), second.chunk(parts)):
        teacher_logits = teacher(a)
        target = F.softmax((teacher_logits - centre) / 0.07, 1)  # culprit
        loss = F.cross_entropy(student(b) / 0.2, target) / parts
        loss.backward()
        total += loss.item()
        if mode == "fixed":
            seen.append(teacher_logits)
        else:
            follow(teacher_logits)  # culprit
    if seen:
        follow(torch.cat(seen))
    opt.step()
    opt.zero_grad()
    print(f"step {step} loss: {total:.5f}")
