"""Every basis is an eigenbasis of the identity, and rounding picks one."""

import numpy as np
import torch

signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(12)] for row in range(512)])
basis = signs * torch.from_numpy(np.random.default_rng(1).random(512, dtype=np.float32)).mul(1e-6).add(0.7)[:, None]
vectors = torch.linalg.eigh(basis.T @ basis).eigenvectors  # culprit
print("first axis:", vectors[:, 0].tolist())
