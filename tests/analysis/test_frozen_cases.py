"""Stored recordings with known answers, which no change to the analysis may lose."""

import re

import pytest
from frozen_cases import FOLDER, NOWHERE, frozen_cases, thaw
from support import ROOT

from samebits.recording.reader import read_recording

CASES = frozen_cases()
MOST_BYTES = 3_000_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("frozen")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_stored_pair_and_its_mirror(case, folder):
    case.check_both_ways(thaw(case, folder))


def test_every_cause_has_a_pair():
    documented = set(re.findall(r"^\| `([a-z0-9-]+)` \|", (ROOT / "docs" / "causes.md").read_text(), re.MULTILINE))
    assert documented == {
        cause for case in CASES if len(causes := case.keys.get("causes", ())) == 1 for cause in causes
    }


def test_the_pairs_are_small_and_name_no_real_folder(folder):
    assert sum(archive.stat().st_size for archive in FOLDER.iterdir()) < MOST_BYTES
    for case in CASES:
        thaw(case, folder)
    recordings = [read_recording(path) for path in folder.rglob("*.bits")]
    paths = {frame.file for recording in recordings for site in recording.sites for frame in site.frames}
    paths |= {word for recording in recordings for word in (recording.header.folder, *recording.header.program)}
    assert {f"/{path.split('/')[1]}" for path in paths if path.startswith("/")} == {NOWHERE}
