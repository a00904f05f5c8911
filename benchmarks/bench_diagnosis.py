"""Plants faults at random sites, on top of real instruction-set noise, and scores the first finding.

    python benchmarks/bench_diagnosis.py [--seed N] [--faults N] [--clean N] [--keep FOLDER]

One side runs natively and the other as an old CPU. The fault is on either side, by chance.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from faults import FAULTS, pattern
from torch import nn

import samebits
from samebits.machine.cpus import OLD_CPU


@functools.cache
def pretrained(name):
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForImageClassification if "resnet" in name else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name).eval()


def resnet(rng):
    model, image = pretrained("microsoft/resnet-50"), pattern(rng, 1, 3, 128, 128)
    return model, torch.no_grad()(lambda: samebits.watch("logits", model(image).logits))


def distilgpt2(rng):
    model, tokens = pretrained("distilbert/distilgpt2"), torch.from_numpy(rng.integers(0, 50_000, (1, 24)))
    return model, torch.no_grad()(lambda: samebits.watch("logits", model(tokens).logits.log_softmax(-1)))


def training(rng):
    blocks = [layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1))]
    model = nn.Sequential(nn.Linear(600, 128), *blocks, nn.Linear(128, 10))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(pattern(rng, *parameter.shape) * 0.05 + (parameter.dim() == 1) * parameter.round())
    batches = [(pattern(rng, 32, 600), torch.from_numpy(rng.integers(0, 10, 32))) for _ in range(8)]

    def train():
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for samples, labels in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(samples), labels).backward()
            optimiser.step()
        samebits.watch("predictions", model(batches[0][0]))

    return model, train


WORKLOADS = resnet, distilgpt2, training


def record_side(folder, side, options):
    """Both sides draw the same plan from the seed."""
    torch.set_num_threads(1)
    plan = []
    for number in range(options.faults + options.clean):
        rng = np.random.default_rng([options.seed, number])
        workload = WORKLOADS[number % len(WORKLOADS)]
        model, run = workload(rng)
        entry, planted = {"workload": workload.__name__, "fault": None}, contextlib.nullcontext()
        if number < options.faults:
            name = list(FAULTS)[number // len(WORKLOADS) % len(FAULTS)]
            cause, suits, plant = FAULTS[name]
            # GPT-2 hands its attention dropout to the fused kernel, and never calls that module.
            sites = [(path, m) for path, m in model.named_modules() if suits(m) and not path.endswith("attn_dropout")]
            path, module = sites[rng.integers(len(sites))]
            planted = plant(module, path, bool(rng.integers(2) == side), rng)
            entry |= {"fault": name, "cause": cause, "module": path}
        torch.manual_seed(number)
        with planted, samebits.record(folder / f"{number}-{side}.bits"):
            run()
        plan.append(entry)
    (folder / f"plan-{side}.json").write_text(json.dumps(plan))


def score(folder):
    tallies = collections.defaultdict(collections.Counter)
    for number, entry in enumerate(json.loads((folder / "plan-0.json").read_text())):
        report = samebits.diff(folder / f"{number}-0.bits", folder / f"{number}-1.bits")
        if entry["fault"] is None:
            has_changed = any(result.has_changed for result in report.results)
            is_false = not has_changed and any(finding.cause != "rounding" for finding in report.findings)
            is_noisy = report.verdict != "identical"
            tallies["clean"].update(pairs=1, noisy=int(is_noisy), changed=int(has_changed), false=int(is_false))
            if is_false:
                print(f"  false alarm {number}: {entry['workload']}", file=sys.stderr)
            continue
        marks = {"planted": 1}
        if report.verdict == "diverged":
            first = report.findings[0]
            marks |= {
                "counted": 1,
                "site": first.module == entry["module"],
                "cause": first.cause == entry["cause"],
                "first": report.first_difference.site.module == entry["module"],
            }
            if not (marks["site"] and marks["cause"]):
                print(f"  miss {number}: {entry} -> {first.cause} in {first.module}", file=sys.stderr)
        for key in ("all", entry["workload"], entry["cause"]):
            tallies[key].update(marks)
    return tallies


def print_table(tallies):
    clean = tallies.pop("clean", None)
    print("| | Planted | Changed the verdict | Right site | Right cause | First differing operation is the site |")
    print("|---|---|---|---|---|---|")
    leading = ["all", *(workload.__name__ for workload in WORKLOADS)]
    for key in [*leading, *sorted(tallies.keys() - leading)]:
        tally = tallies[key]
        shares = " | ".join(f"{tally[mark] / max(1, tally['counted']):.1%}" for mark in ("site", "cause", "first"))
        print(f"| {key} | {tally['planted']} | {tally['counted']} | {shares} |")
    if clean:
        print(
            f"\nNoise only: {clean['pairs']} pairs, of which {clean['noisy']} differ. A result changed in "
            f"{clean['changed']}. A cause other than rounding, with no result changed: {clean['false']}."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=4 * len(WORKLOADS) * len(FAULTS))
    parser.add_argument("--clean", type=int, default=51)
    parser.add_argument("--keep", type=Path, help="keep the recordings here, or score those that are there")
    parser.add_argument("--side", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side is not None:
        record_side(options.keep, options.side, options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for side, environment in enumerate(({}, OLD_CPU)):
            if not (folder / f"plan-{side}.json").exists():
                command = [sys.executable, *sys.argv, "--keep", str(folder), "--side", str(side)]
                subprocess.run(command, env=os.environ | environment, check=True)
        print_table(score(folder))


if __name__ == "__main__":
    main()
