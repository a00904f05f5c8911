"""Plants faults in one of two implementations of a model, and scores the first finding.

    python benchmarks/bench_ports.py [--held-out] [--only PATTERN] [--keep FOLDER] [--show]

A transformers model is compared with a port of it, and with padded, packed, cached and split forms: see `ports/`.
One side runs natively and the other as an old CPU. The architectures take turns at which, and the pairs at their order.
"""

import argparse
import collections
import fnmatch
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ports import HELD_OUT, TUNING

import samebits
from samebits.machine.cpus import OLD_CPU
from samebits.reports.document import report_document

MOST_NOISE = 1e-5  # a correct form is this near the reference
LEAST_EFFECT = 1e-4  # and a faulty one is beyond the default tolerance
FAULT_COLUMNS = {
    "first": "Right place first",
    "stretch": "Within the stretch",
    "certain": "Wrong place, stated as certain",
    "cleared": "False all-clear",
}


def record(form, job, path):
    with samebits.record(path):
        results = form(job)
        for name, value in results.items():
            samebits.watch(name, value)
    return results


def record_forms(architecture, job, folder):
    from ports.planting import plant

    expected, pairs = architecture.reference(job), {}

    def distance(name, form):
        results = record(form, job, folder / f"{name}.bits")
        return max(((results[key] - value).norm() / value.norm()).item() for key, value in expected.items())

    for form in architecture.FORMS:
        noise = distance(form.__name__, form)
        assert noise < MOST_NOISE, f"{folder.name}/{form.__name__} is {noise:.0e} from the reference"
        pairs[form.__name__] = {"distance": noise}
    for fault in architecture.FAULTS:
        name = f"{fault.form}-{fault.name}"
        faulty, places = plant(architecture, fault, job.model, folder / "sources" / name / f"{folder.name}.py")
        effect = distance(name, faulty)
        assert effect > LEAST_EFFECT, f"{folder.name}/{name} is only {effect:.0e} from the reference"
        pairs[name] = {"distance": effect, **places}
    (folder / "pairs.json").write_text(json.dumps(pairs, indent=1))


def record_side(folder, side, architectures):
    import torch
    from ports.planting import make_job

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in architectures:
        architecture = importlib.import_module(f"ports.{name}")
        job = make_job(architecture)
        (folder / name).mkdir(parents=True, exist_ok=True)
        if (TUNING + HELD_OUT).index(name) % 2 == side:
            record(architecture.reference, job, folder / name / "reference.bits")
        else:
            record_forms(architecture, job, folder / name)


def is_guilty(frames, pair):
    """The innermost frame decides, or its caller if it is one of the port's small helpers."""
    for frame in frames:
        if [frame["file"], frame["line"]] in pair["guilty"]:
            return True
        if frame.get("function") not in pair["helpers"]:
            break
    return False


def judge(report, pair):
    is_clear = report["verdict"] in ("identical", "rounding")
    if "guilty" not in pair:
        return {"correct": 1, "false": not is_clear or any(f["cause"] != "rounding" for f in report["findings"])}
    if is_clear or not report["findings"]:
        return {"faults": 1, "cleared": is_clear}
    first = report["findings"][0]
    is_right = any(is_guilty(place["frames"], pair) for place in (first, *first["sides"]))
    is_within = is_right or any(is_guilty([line], pair) for side in first["sides"] for line in side.get("lines", ()))
    is_certain = first.get("certain", True) and first["cause"] != "not-located"
    return {"faults": 1, "first": is_right, "stretch": is_within, "certain": is_certain and not is_right}


def print_miss(label, pair, marks, report, paths, show):
    def place(file, line):
        return f"{Path(file or '?').name}:{line}"

    found = report["verdict"]
    for first in report["findings"][:1]:
        found = f"{first['cause']} at " + ", ".join(place(at["file"], at["line"]) for at in first["sides"] or [first])
    guilty = ", ".join(place(*at) for at in pair.get("guilty", ())) or "nothing"
    notes = "".join(f" [{mark}]" for mark in ("stretch", "certain", "cleared") if marks.get(mark))
    print(f"  miss {label} ({pair['distance']:.0e}): {found}; guilty is {guilty}{notes}", file=sys.stderr, flush=True)
    if show:
        subprocess.run([sys.executable, "-m", "samebits", "diff", *paths], stdout=sys.stderr)


def score(folder, architectures, pattern, show):
    tallies = collections.defaultdict(collections.Counter)
    for architecture in architectures:
        pairs = json.loads((folder / architecture / "pairs.json").read_text())
        for number, (name, pair) in enumerate(pairs.items()):
            if not fnmatch.fnmatch(label := f"{architecture}/{name}", pattern):
                continue
            paths = [folder / architecture / f"{side}.bits" for side in ("reference", name)][:: -1 if number % 2 else 1]
            report = report_document(samebits.diff(*paths))
            marks = {mark: int(value) for mark, value in judge(report, pair).items()}
            if marks.get("false", not marks.get("first")):
                print_miss(label, pair, marks, report, paths, show)
            for row in ("all", architecture, f"form: {name.partition('-')[0]}"):
                tallies[row].update(marks)
    return tallies


def print_table(title, tallies):
    print(f"| {title} | Faults | {' | '.join(FAULT_COLUMNS.values())} | Correct pairs | With a false cause |")
    print("|---" * (len(FAULT_COLUMNS) + 4) + "|")
    for row in sorted(tallies, key=lambda row: row.startswith("form")):
        tally = tallies[row]
        shares = " | ".join(f"{tally[mark] / max(1, tally['faults']):.1%}" for mark in FAULT_COLUMNS)
        print(f"| {row} | {tally['faults']} | {shares} | {tally['correct']} | {tally['false']} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held-out", action="store_true", help="the architectures that no rule is tuned on")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as gpt2, '*/cached*' or llama/port-eps")
    parser.add_argument("--keep", type=Path, help="keep the recordings here, or score those that are there")
    parser.add_argument("--show", action="store_true", help="print the report of each miss")
    parser.add_argument("--record", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        record_side(options.keep, int(options.record[0]), options.record[1:])
        return
    pattern = options.only if "/" in options.only else f"{options.only}/*"
    title, choices = ("Held out", HELD_OUT) if options.held_out else ("Tuning", TUNING)
    architectures = fnmatch.filter(choices, pattern.partition("/")[0])
    if not architectures:
        parser.error(f"--only {options.only} matches none of {', '.join(choices)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        needed = "reference.bits", "pairs.json"
        if missing := [name for name in architectures if not all((folder / name / file).exists() for file in needed)]:
            for side, environment in enumerate(({}, OLD_CPU)):
                command = [sys.executable, __file__, "--keep", folder, "--record", str(side), *missing]
                subprocess.run(command, env=os.environ | environment, check=True)
        print_table(title, score(folder, architectures, pattern, options.show))


if __name__ == "__main__":
    main()
