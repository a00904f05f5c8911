"""Pairs whose code, batches or length differ, and pairs built to hide a difference."""

import pytest
from known_cases import cases_in
from support import OLD_CPU, ROOT, cli

import samebits

CASES = cases_in("other_code", "public_reports", "all_clear", "ranks", "inside")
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


def check_both_ways(case, paths):
    report, mirrored = case.diff(*paths), case.diff(*paths[::-1])
    case.check(report)
    case.check(mirrored)
    assert mirrored.verdict == report.verdict
    if "causes" in case.keys:
        assert mirrored.findings[0].cause == report.findings[0].cause


@pytest.mark.parametrize("case", HERE)
def test_a_pair_and_its_mirror(case, tmp_path):
    check_both_ways(case, case.record_here(tmp_path))


@pytest.mark.parametrize("case", IN_PROCESSES)
def test_a_pair_of_real_processes_and_its_mirror(case, tmp_path):
    paths = case.record(tmp_path)
    if "env" in case.sides[1] and samebits.diff(*paths).verdict == "identical":
        pytest.skip("both sides compute alike on this machine")
    check_both_ways(case, paths)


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
