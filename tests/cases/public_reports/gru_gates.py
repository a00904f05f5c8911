"""A GRU stored with gates in update, reset, candidate order is loaded into nn.GRU."""

import sys

import numpy as np
import torch
from torch import nn

mode = sys.argv[1]
rng = np.random.default_rng(0)
FEATURES, UNITS = 6, 12
kernel, recurrent, bias, readout = (
    torch.from_numpy(rng.normal(0, 0.4, shape).astype("float32"))
    for shape in [(FEATURES, 3 * UNITS), (UNITS, 3 * UNITS), (2, 3 * UNITS), (UNITS, 1)]
)
sensors = torch.from_numpy(rng.normal(size=(4, 9, FEATURES)).astype("float32"))


def reference(x):
    h = x.new_zeros(len(x), UNITS)
    for frame in x.unbind(1):
        xz, xr, xn = (frame @ kernel + bias[0]).chunk(3, -1)  # culprit
        hz, hr, hn = (h @ recurrent + bias[1]).chunk(3, -1)  # culprit
        z = torch.sigmoid(xz + hz)  # culprit
        r = torch.sigmoid(xr + hr)  # culprit
        h = z * h + (1 - z) * torch.tanh(xn + r * hn)
    return h


def convert(w):
    if mode == "fixed":
        z, r, n = w.chunk(3, -1)
        w = torch.cat([r, z, n], -1)
    return w.t()  # culprit


def port(x):
    gru = nn.GRU(FEATURES, UNITS, batch_first=True)
    source = {"weight_ih_l0": kernel, "weight_hh_l0": recurrent, "bias_ih_l0": bias[0], "bias_hh_l0": bias[1]}
    gru.load_state_dict({name: convert(w) for name, w in source.items()})  # culprit
    _, h = gru(x)  # culprit
    return h[0]


with torch.no_grad():
    state = reference(sensors) if mode == "reference" else port(sensors)
    for i, value in enumerate((state @ readout).flatten().tolist()):
        print(f"machine {i} wear: {value:.5f}")
