"""A streaming keyword spotter carries a fixed tail between chunks, which moves its frames off the grid."""

import sys

import torch
from torch import nn

mode = sys.argv[1]
torch.manual_seed(0)
WINDOW, HOP, CHUNK = 100, 40, 640
time = torch.arange(4 * CHUNK) / 4000
audio = torch.sin(6.283 * (200 + 900 * time) * time) + 0.2 * torch.randn(len(time))
taper = torch.hann_window(WINDOW)
rnn, head = nn.GRU(WINDOW // 2 + 1, 16), nn.Linear(16, 3)


def features(samples):
    frames = samples.unfold(0, WINDOW, HOP) * taper  # culprit
    return torch.fft.rfft(frames).abs().square().add(1e-2).log()


class Stream:
    def __init__(self):
        self.tail, self.state = torch.zeros(0), None

    def feed(self, chunk):
        samples = torch.cat([self.tail, chunk])  # culprit
        x = features(samples)
        if mode == "fixed":
            self.tail = samples[len(x) * HOP :]
        else:
            self.tail = samples[-(WINDOW - HOP) :]  # culprit
        out, self.state = rnn(x, self.state)
        return out


with torch.no_grad():
    if mode == "full":
        encoded, _ = rnn(features(audio))
    else:
        stream = Stream()
        encoded = torch.cat([stream.feed(chunk) for chunk in audio.split(CHUNK)])
    posterior = head(encoded).softmax(-1).mean(0)
for word, p in zip(["yes", "no", "other"], posterior.tolist()):
    print(f"{word}: {p:.5f}")
