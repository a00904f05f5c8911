"""Time and memory of `samebits diff` on long runs in which nearly every operation differs, each at two sizes.

python benchmarks/bench_diff.py [--operations N] [--only CASE]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from samebits.machine.cpus import OLD_CPU

# Tensors of 600 elements get full-size fingerprints. An extra operation on one side forces the general alignment.
LOOP = """
import sys
import numpy as np
import torch

torch.set_num_threads(1)
rng = np.random.default_rng(0)
x, left, right = (torch.from_numpy(rng.uniform(-1, 1, s).astype("f4")) for s in [(600,), (8, 600), (600, 8)])
for step in range(int(sys.argv[1]) // 7):
    x = (right @ (left @ x * 0.01) + (x + step % 997 / 997).sigmoid()).tanh_()
    if len(sys.argv) > 2 and step % 1000 == 0:
        x.abs()
print("total:", x.sum().item())
"""
# The same values, with no line in common and partly by other operators.
PORT = """
import sys
import numpy as np
import torch

torch.set_num_threads(1)
rng = np.random.default_rng(0)
state, down, up = (torch.from_numpy(rng.uniform(-1, 1, s).astype("f4")) for s in [(600,), (8, 600), (600, 8)])
for turn in range(int(sys.argv[1]) // 7):
    gate = torch.sigmoid(state + turn % 997 / 997)
    code = (down * state).sum(1) / 100
    state = torch.tanh(torch.addmv(gate, up, code))
print("total:", state.sum().item())
"""
# Every step's loss is a result that differs, so blame has to go through the whole run.
TRAINING = """
import sys
import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)
rng = np.random.default_rng(0)
model = nn.Sequential(nn.Linear(32, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 4))
for parameter in model.parameters():
    parameter.data = torch.from_numpy(rng.uniform(-0.2, 0.2, parameter.shape).astype("f4"))
optimizer = torch.optim.Adam(model.parameters())
for step in range(int(sys.argv[1]) // 95):
    x = torch.from_numpy(rng.uniform(-1, 1, (16, 32)).astype("f4"))
    loss = nn.functional.mse_loss(model(x), x[:, :4].sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    last = loss.item()
print("loss:", last)
"""
PROGRAMS = {"loop": LOOP, "port": PORT, "training": TRAINING}
# Each side's program, and the share of --operations that the larger size has.
PAIRS = {
    "loop": ("loop", "loop", 1),
    "training": ("training", "training", 1),
    "two-implementations": ("loop", "port", 0.1),
}
RECORDINGS, OPERATIONS_OF_EACH = (40, 400), 2000


def measured(*words, environment=None):
    process = subprocess.Popen(
        [sys.executable, "-m", "samebits", *map(str, words)],
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
    )
    output = process.stdout.read().decode()
    usage = os.wait4(process.pid, 0)[2]
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def recorded(folder, program, count, is_old_cpu):
    script, path = folder / f"{program}.py", folder / f"{program}-{count}-{'old' if is_old_cpu else 'new'}.bits"
    if not path.exists():
        script.write_text(PROGRAMS[program])
        extra = ["extra"] * is_old_cpu
        measured("record", "-o", path, script, count, *extra, environment=OLD_CPU if is_old_cpu else None)
    return path


def show(case, paths, count):
    output, seconds, peak = measured("diff", *paths)
    print(
        f"| {case} | {len(paths)} | {count:,} | {output.split()[0].lower()} | {seconds:.1f} | {peak:.2f} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--only", action="append", choices=[*PAIRS, "many"], help="may be given several times")
    parser.add_argument("--keep", type=Path, help="keep the recordings here, or use those that are there")
    options = parser.parse_args()
    print("| Case | Recordings | Operations in each | Verdict | CPU seconds | Peak GB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for case in options.only or [*PAIRS, "many"]:
            if case == "many":
                pair = [recorded(folder, "loop", OPERATIONS_OF_EACH, is_old_cpu) for is_old_cpu in (False, True)]
                for number in RECORDINGS:
                    show(case, pair * (number // 2), OPERATIONS_OF_EACH)
                continue
            first, second, share = PAIRS[case]
            for count in (int(options.operations * share) // 10, int(options.operations * share)):
                show(case, [recorded(folder, first, count, False), recorded(folder, second, count, True)], count)


if __name__ == "__main__":
    main()
