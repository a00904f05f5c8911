"""What the program's own code writes to a file is a result. Its settings, timings and scratch files are not."""

import builtins
import contextlib
import csv
import json
import logging
import os
import pickle
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from pairs import compare, data, record_sides

import samebits
from samebits.analysis.inspection import inspect
from samebits.capture import written
from samebits.recording.reader import read_recording
from samebits.reports.show import inspection_document


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(write, sides=(1, 2), **options):
        def program(n):
            write(n, (data(3, 4) * 2).sum().item())

        return samebits.diff(*record_sides(tmp_path, program, sides), **options)

    return run


def dump(value, name="metrics.json", mode="w"):
    with open(name, mode) as file:
        pickle.dump(value, file) if "b" in mode else json.dump(value, file)


def table(*rows):
    with open("predictions.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def log(text):
    with contextlib.closing(logging.FileHandler("train.log")) as handler:  # it appends
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        handler.emit(logging.makeLogRecord({"msg": text, "levelname": "INFO"}))


def sound(n):
    with wave.open("speech.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes([n] * 64))


def renamed(n):
    Path("out.txt.tmp").write_text(f"gap {n}")
    os.replace("out.txt.tmp", "out.txt")


def redirected(n):
    with open("out.txt", "w") as file, contextlib.redirect_stdout(file):
        print("gap", n)


RESULTS = {
    "acc in metrics.json is '0.25' on a, '0.5' on b": lambda n, _: dump({"acc": n / 4, "runtime": n}),
    "predictions.csv is": lambda n, _: table(["id", "label"], [1, "cat" * n]),
    "score in predictions.csv": lambda n, _: table(["id", "score"], ["x", 0], [1000, 100 + n / 40]),
    "only b wrote 'dog' to labels.txt": lambda n, _: Path("labels.txt").write_text("cat\n" + "dog" * (n - 1)),
    "loss in train.log": lambda n, _: log(f"loss {n / 4}"),
    "gap in out.txt is '1'": lambda n, _: renamed(n),
    "gap in out.txt is '1' on a": lambda n, _: redirected(n),
    "gap in out1.json": lambda n, _: dump({"gap": n}, f"out{n}.json"),
    "out.bin differs": lambda n, x: np.full(9, n * x).tofile("out.bin"),
    "speech.wav differs": lambda n, _: sound(n),
    "long.csv differs": lambda n, _: Path("long.csv").write_text("0.5\n" * written.LARGEST_TEXT + str(n)),
    "boxes in out.pkl": lambda n, _: dump({"boxes": np.ones(3) * n}, "out.pkl", "wb"),
    "out.pkl differs": lambda n, _: dump(np.ones(5000) * n, "out.pkl", "wb"),
    "best_acc in model.pt": lambda n, _: torch.save({"w": torch.ones(2), "best_acc": n / 4}, "model.pt"),
    "model.pt differs": lambda n, _: torch.save({f"layer{n}": torch.ones(2)}, f="model.pt"),
}
HARMLESS = {
    "timings": lambda n, x: dump({"acc": x, "runtime": n / 4, "date": f"2026-01-0{n}"}),
    "a column of timings": lambda n, x: table(["epoch", "loss", "seconds"], [1, x, n / 4]),
    "a log that grows": lambda n, x: log(f"loss {x}, took {n} s"),
    "settings": lambda n, _: dump({"api_key": n}, "config.json"),
    "a scratch file": lambda n, _: (dump(n), os.remove("metrics.json")),
    "another name": lambda n, x: dump({"gap": x}, f"out{n}.json"),
    "a checkpoint's extras": lambda n, _: torch.save(
        {"module." * n + "w": torch.ones(2), "saved_at": 1.7e9 + n, "numpy": np.random.RandomState(n).get_state()}
        | {"args": {"lr": n}},
        "pytorch_model.bin",
    ),
}


@pytest.mark.parametrize("says", RESULTS)
def test_a_written_result_counts(judge, says):
    report = judge(RESULTS[says])
    assert report.verdict == "diverged" and says in report.summary
    assert says.startswith("only") or report.findings[0].cause == "outside-pytorch"
    same = judge(RESULTS[says], sides=(2, 2))
    assert same.verdict == "identical" and "Not compared" not in same.summary


@pytest.mark.parametrize("name", HARMLESS)
def test_the_rest_does_not(judge, name):
    assert judge(HARMLESS[name]).verdict == "identical"


@pytest.mark.parametrize("ignore", ["acc", "acc in metrics.json", "metrics.json", "*.json"])
def test_a_value_or_a_file_can_be_ignored(judge, ignore):
    def write(n, _):
        dump({"acc": n / 4})

    assert "A written file alone decides the verdict" in judge(write, ignore=["loss"]).coverage
    report = judge(write, ignore=[ignore])
    assert report.verdict == "identical" and "Not compared: the ignored" in report.summary


def test_a_file_that_one_run_alone_writes_may_be_a_cache(judge):
    report = judge(lambda n, x: n == 1 and dump(x, "features.json"))
    assert report.verdict == "identical" and report.summary.endswith("what was written to features.json")


@pytest.mark.parametrize(("shift", "verdict"), [(0, "rounding"), (0.1, "diverged")])
def test_rounding_in_a_file_is_rounding(tmp_path, shift, verdict):
    def program(side):
        x = data(16, 512)
        scores = x @ x.T
        scores = (scores - scores.round(decimals=3)[0, 1]).numpy()  # which leaves one element near zero
        dump((scores + shift * side).tolist(), tmp_path / "scores.json")
        scores.tofile(tmp_path / "scores.bin")

    report = compare(tmp_path, program, noise=True)
    assert report.verdict == verdict and ("scores.json" if shift else "written to scores.bin") in report.summary


def test_a_private_recording_keeps_no_file_and_its_headline_says_so(tmp_path):
    def program(side):
        dump({"name": "Kim", "sum": data(3).sum().item()}, tmp_path / "out.json")

    for private in (False, True):
        a, b = record_sides(tmp_path, program, private=private)
        assert bool(read_recording(a).written) != private
        held = inspection_document(inspect(read_recording(a)))["private_data"]
        assert ("what the program wrote to out.json" in held) != private
        assert ("Not compared: printed output" in samebits.diff(a, b).summary) == private


def test_open_is_still_a_plain_picklable_function(tmp_path):
    before = builtins.open
    with samebits.record(tmp_path / "a.bits"):
        holder = type("Holder", (), {"opener": open})()
        unclosed = holder.opener(tmp_path / "out.txt", mode="w")
        unclosed.write("gap 1")
        assert pickle.loads(pickle.dumps(open)) is open
    unclosed.close()
    assert builtins.open is before and read_recording(tmp_path / "a.bits").written[0].lines == ["gap 1"]


def test_a_watched_text_is_quoted_where_it_parts(tmp_path):
    report = compare(tmp_path, lambda side: "la " * 99 + ("dog" if side else "cat"))
    assert "la cat' on a" in report.summary and len(report.summary) < 100
