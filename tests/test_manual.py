"""The manual's commands and examples run, and still say what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import EXAMPLES, ROOT, python

from samebits.commands import VERBS

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# What does not depend on the machine: the verdict and the first finding.
GIST = re.compile(r"^(?:DIVERGED|ROUNDING|IDENTICAL|FIXED)\b|^1\. .*\[[a-z0-9-]+\](?:  confirmed.*)?$", re.MULTILINE)


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_transcripts(text, folder):
    """Yields each command with the output that the page shows and the real one. Shell variables carry over."""
    shutil.copytree(EXAMPLES, here := folder / "examples")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "COLUMNS": "110",
    }
    variables = ""
    for block in blocks(text, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            if re.fullmatch(r'\w+=".*"', command):
                variables += f"{command}\n"
                continue
            done = subprocess.run(
                variables + command,
                shell=True,
                cwd=here,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode in (0, 1) and "Traceback" not in done.stderr, (command, done.stderr)
            yield command, shown, done.stdout


SECTIONS = [each for each in (ROOT / "docs" / "walkthrough.md").read_text().split("\n## ") if blocks(each, "console")]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_the_walkthrough(section, tmp_path):
    transcript = list(run_transcripts(section, tmp_path))
    assert transcript
    for command, shown, real in transcript:
        if real.startswith("IDENTICAL") and "--emulate" not in section and not shown.startswith("IDENTICAL"):
            pytest.skip("both sides compute alike on this machine")
        assert GIST.findall(real) == GIST.findall(shown), (command, real)
        assert bool(real) == bool(shown), (command, real)


def test_the_readme_opens_with_the_walkthroughs_real_output():
    opening = blocks((ROOT / "README.md").read_text(), "console")[0]
    assert "DIVERGED" in opening
    assert set(opening.splitlines()) - {"..."} <= set(blocks(SECTIONS[0], "console")[0].splitlines())


def test_the_python_example(tmp_path):
    (example,) = blocks((ROOT / "docs" / "commands.md").read_text(), "python")
    done = python("-c", example, cwd=tmp_path)
    assert done.stdout.startswith("DIVERGED"), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("verb", VERBS)
def test_every_documented_flag_exists(verb):
    lines = (line for page in PAGES for line in re.findall(rf"(?:samebits |\| `){verb} ([^`|\n]*)", page.read_text()))
    flags = {flag for line in lines for flag in re.findall(r"--[a-z-]+", re.split(r"\S+\.py\b|(?<!\S)-- ", line)[0])}
    usage = python("-m", "samebits", verb, "--help").stdout
    assert usage.startswith(f"usage: samebits {verb}")
    assert flags <= set(re.findall(r"--[a-z-]+", usage))
