"""A stand-in for a device whose FFT is 5% too large. No own error is measured there, so nothing says which is right."""

import sys

import torch
from pairs import data, only_if, other_kernel

with only_if(sys.argv[1] == "wrong", other_kernel("_fft_r2c", lambda call, proceed: proceed(call) * 1.05)):
    spectrum = torch.fft.rfft(data(40, 96).tanh())  # culprit
print("level:", spectrum.abs().mean().item())
