"""A stand-in for a device whose product reads a transposed operand as if it were contiguous."""

import sys

from pairs import data, only_if, other_kernel


def kernel(call, proceed):
    x = call.args[0]
    return proceed(call.changed((x.as_strided(x.shape, (x.shape[1], 1)), *call.args[1:]), call.kwargs))


features = data(40, 96).tanh()
with only_if(sys.argv[1] == "wrong", other_kernel("mm", kernel)):
    scores = features.T @ data(40, 30, seed=1)  # culprit
print("score:", scores.square().mean().item())
