"""The logistic map doubles a last bit every few passes."""

import numpy as np
import torch

samples = torch.from_numpy(np.random.default_rng(0).standard_normal((16, 900), dtype=np.float32))
x = samples.softmax(1).amax(1) * 10
for _ in range(60):
    x = 3.9 * x * (1 - x)  # culprit
print("mean:", x.mean().item())
