"""Runs `samebits.compare` on the faults that bench_ports.py plants, and counts what it confirms.

    python benchmarks/bench_compare.py [--held-out] [--only PATTERN]

An experiment tests all the lines between two matched values, so a place is right if the guilty line is among those.
The table also says how many lines those are, and how often the one that the finding names is guilty.
"""

import argparse
import collections
import fnmatch
import functools
import importlib
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from bench_ports import judge
from ports import HELD_OUT, TUNING
from ports.planting import make_job, plant

import samebits
from samebits.reports.document import report_document


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held-out", action="store_true", help="the architectures that no rule is tuned on")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'gpt2/*' or '*/cached*'")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    tally, runs, lines, named = collections.Counter(), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in HELD_OUT if options.held_out else TUNING:
            architecture = importlib.import_module(f"ports.{name}")
            job = make_job(architecture)
            for fault in architecture.FAULTS:
                if not fnmatch.fnmatch(label := f"{name}/{fault.form}-{fault.name}", options.only):
                    continue
                faulty, places = plant(architecture, fault, job.model, Path(folder, label, f"{name}.py"))
                report = samebits.compare(*(functools.partial(f, job) for f in (architecture.reference, faulty)))
                first, pair = report.findings[0], places | {"guilty": list(map(list, places["guilty"]))}
                marks = judge(document := report_document(report), pair)
                is_right = marks.get("stretch")
                outcome = "Not confirmed" if not first.confirmed else "Right place" if is_right else "Wrong place"
                tally[outcome] += 1
                if first.confirmed:
                    runs.append(report.runs)
                    lines.append(document["findings"][0]["experiment"]["lines"])
                    named.append(bool(marks.get("first")))
                if outcome != "Right place":
                    print(f"  {label}: {outcome}, {first.cause} at {first.line}, {first.experiment}", file=sys.stderr)
    columns = {"Faults": tally.total()}
    columns |= {key: f"{tally[key] / tally.total():.1%}" for key in ("Right place", "Wrong place", "Not confirmed")}
    if runs:
        columns["Median runs"] = f"{statistics.median(runs):g}"
        columns["At most six runs"] = f"{statistics.fmean(count <= 6 for count in runs):.1%}"
        columns["Median lines"], columns["Most lines"] = f"{statistics.median(lines):g}", max(lines)
        columns["Named line guilty"] = f"{statistics.fmean(named):.1%}"
    for row in (columns, ["---"] * len(columns), columns.values()):
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
