"""A new version of a library has another epsilon. The program and its command stay the same."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np
import torch

version = os.environ["SHAPES"]
site = Path.cwd() / version / "site-packages"
(site / f"shapes-{version}.dist-info").mkdir(parents=True)
(site / f"shapes-{version}.dist-info" / "METADATA").write_text(f"Name: shapes\nVersion: {version}\n")
(site / "shapes.py").write_text(
    f"""__version__ = "{version}"
def unit(x):
    return x / (x.norm(dim=1, keepdim=True) + {1e-6 if version == "1.0" else 0.1})  # culprit
"""
)
sys.path.insert(0, str(site))

points = torch.from_numpy(np.random.default_rng(0).standard_normal((30, 300), dtype=np.float32))
directions = importlib.import_module("shapes").unit(points.softmax(1))
print("spread:", directions.std().item())
