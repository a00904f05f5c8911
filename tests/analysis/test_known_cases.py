"""Pairs whose code, batches or length differ, and pairs built to hide a difference."""

import pytest
from known_cases import FOLDERS, cases_in
from support import OLD_CPU, ROOT, cli

import samebits

CASES = cases_in(*FOLDERS)
IN_EVERY_RUN = ("ddp_mean", "two_scripts")
HERE = [
    pytest.param(case, id=case.name, marks=pytest.mark.slow if case.name == "compiled" else ())
    for case in CASES
    if not case.needs_processes
]
IN_PROCESSES = [
    pytest.param(case, id=case.name, marks=() if case.name in IN_EVERY_RUN else pytest.mark.slow)
    for case in CASES
    if case.needs_processes
]


@pytest.mark.parametrize("case", HERE)
def test_a_pair_and_its_mirror(case, tmp_path):
    case.check_both_ways(case.record_here(tmp_path))


@pytest.mark.parametrize("case", IN_PROCESSES)
def test_a_pair_of_real_processes_and_its_mirror(case, tmp_path):
    paths = case.record(tmp_path)
    a, b = case.sides
    needs_noise = "env" in b or (b == a | {"old_cpu": True})
    if needs_noise and samebits.diff(*paths).verdict == "identical":
        pytest.skip("both sides compute alike on this machine")
    case.check_both_ways(paths)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = tmp_path_factory.mktemp("distilgpt2") / "reference.bits"
    cli("record", "-o", path, ROOT / "examples" / "reference_distilgpt2.py").check_returncode()
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "constant"),
    [
        (None, None),
        ("scale", "SCALE"),
        ("gelu", "GELU"),
        ("eps", "EPS"),
        ("mask", "DIAGONAL"),
        ("positions", "START"),
        ("transpose", "PROJECTION"),
    ],
)
def test_a_port_of_pretrained_distilgpt2(reference, tmp_path, bug, constant):
    port = [ROOT / "examples" / "port_distilgpt2.py", *(["--bug", bug] if bug else [])]
    cli("record", "-o", tmp_path / "port.bits", *port, env=OLD_CPU).check_returncode()
    report = samebits.diff(reference, tmp_path / "port.bits")
    assert len(repr(report).splitlines()) <= 30
    if bug is None:
        assert (report.verdict, {finding.cause for finding in report.findings}) == ("rounding", {"rounding"}), report
    else:
        assert report.verdict == "diverged" and constant in report.findings[0].frames[0].source, report
