"""Probabilities sum to 1 only within rounding."""

import numpy as np
import torch

logits = torch.from_numpy(np.random.default_rng(0).standard_normal((200, 900), dtype=np.float32))
totals = logits.softmax(1).sum(1)
is_complete = totals >= 1  # culprit
print("complete:", is_complete.sum().item())
