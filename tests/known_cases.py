"""Runs the pairs that the files named cases.toml describe, and checks a report against the answer given there.

| Key | Meaning |
|---|---|
| `script`, `setup` | The program, by default NAME.py, here or in examples/; and one that runs first, unrecorded |
| `a`, `b` | A side's `script`, `args`, `env`, `options` for `record`, `old_cpu`, `ranks`, and expected `exit` |
| `diff` | Options for `diff` |
| `verdict` | One, or a list of acceptable ones |
| `causes` | The first finding has one of these, on a line marked `# culprit` or `# culprit: MARK`, or on `any_line` |
| `guilty` | In place of marks, which would give an example's answer away: the start of each such line |
| `says`, `never`, `nowhere` | Patterns for the first finding's text, and one that the whole report must not hold |

The answers are model-labelled.
"""

import contextlib
import functools
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from support import CASES, EXAMPLES, OLD_CPU, python, torchrun

import samebits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDERS = "other_code", "public_reports", "all_clear", "ranks", "inside", "causes"


def listed(value):
    return value if isinstance(value, list) else [value]


def cases_in(*folders):
    return [
        Case(name, CASES / folder, keys)
        for folder in folders
        for name, keys in tomllib.loads((CASES / folder / "cases.toml").read_text()).items()
        if "verdict" in keys
    ]


class Case:
    def __init__(self, name, folder, keys):
        self.name, self.keys = name, keys
        self.sides = [{"script": keys.get("script", f"{name}.py"), "args": [], **keys.get(side, {})} for side in "ab"]
        folders = [folder if (folder / side["script"]).exists() else EXAMPLES for side in self.sides]
        self.scripts = [folder / side["script"] for folder, side in zip(folders, self.sides)]

    @property
    def needs_processes(self):
        is_plain = all(
            side.keys() <= {"script", "args"} or "--emulate" in side.get("options", ()) for side in self.sides
        )
        return not is_plain or "setup" in self.keys or "subprocess" in self.scripts[0].read_text()

    def record(self, folder):
        """In real processes, as a user would."""
        if "setup" in self.keys:
            python(self.scripts[0].with_name(self.keys["setup"]), cwd=folder).check_returncode()
        paths = [folder / (name if "ranks" in side else f"{name}.bits") for name, side in zip("ab", self.sides)]
        for side, script, path in zip(self.sides, self.scripts, paths):
            environment = (OLD_CPU if side.get("old_cpu") else {}) | side.get("env", {})
            launch = functools.partial(torchrun, side["ranks"]) if "ranks" in side else python
            words = ["-m", "samebits", "record", "-o", path, *side.get("options", []), script, *side["args"]]
            done = launch(*words, env=environment, cwd=folder)
            assert done.returncode == side.get("exit", 0), done.stderr
        return paths

    def functions(self, folder):
        """Each runs a side in this process, which saves starting PyTorch."""

        def run(side, script):
            arithmetic = samebits.emulate(side["options"][1]) if "options" in side else contextlib.nullcontext()
            with pytest.MonkeyPatch.context() as patch, arithmetic:
                patch.chdir(folder)
                patch.setattr(sys, "argv", [os.fspath(script), *side["args"]])
                runpy.run_path(sys.argv[0], run_name="__main__")

        return [functools.partial(run, side, script) for side, script in zip(self.sides, self.scripts)]

    def record_here(self, folder):
        paths = [folder / "a.bits", folder / "b.bits"]
        for side, script, run, path in zip(self.sides, self.scripts, self.functions(folder), paths):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sys, "argv", [os.fspath(script), *side["args"]])  # which the recording notes
                with samebits.record(path):
                    run()
        return paths

    def diff(self, *paths):
        options = dict(zip(*[iter(self.keys.get("diff", []))] * 2))
        tolerance = float(options["--tolerance"]) if "--tolerance" in options else None
        return samebits.diff(*paths, metric=options.get("--metric"), tolerance=tolerance)

    def is_at_culprit(self, finding):
        marks = ("# culprit", f"# culprit: {self.keys.get('mark')}")
        frames = [frame for site in (finding.site, *(side.site for side in finding.sides)) for frame in site.frames[:1]]
        if self.keys.get("any_line"):
            return any(Path(frame.file).name == script.name for frame in frames for script in self.scripts)
        guilty = tuple(self.keys.get("guilty", ()))
        return any(frame.source.endswith(marks) or frame.source.startswith(guilty) for frame in frames)

    def check(self, report):
        keys = self.keys
        assert report.verdict in listed(keys["verdict"]), report
        assert "nowhere" not in keys or not re.search(keys["nowhere"], repr(report)), report
        if "causes" not in keys:
            assert "diverged" in listed(keys["verdict"]) or {f.cause for f in report.findings} <= {"rounding"}, report
            return
        first = report.findings[0]
        assert first.cause in keys["causes"] and self.is_at_culprit(first), report
        text = f"{first.title} {first.evidence} {first.advice}"
        assert re.search(keys.get("says", ""), text, re.IGNORECASE), report
        assert "never" not in keys or not re.search(keys["never"], text, re.IGNORECASE), report

    def check_both_ways(self, paths):
        report, mirrored = self.diff(*paths), self.diff(*paths[::-1])
        self.check(report)
        self.check(mirrored)
        assert mirrored.verdict == report.verdict
        if "causes" in self.keys:
            assert mirrored.findings[0].cause == report.findings[0].cause
        return report
