import pytest
from cause_cases import before, case, near_miss
from pairs import compare, data


@case("unstable", "cancel")
def test_variance_from_raw_moments(b, fixed):
    x = data(50, 4000) + 300
    x = x - 300 if fixed else x
    return x.square().mean(1) - x.mean(1).square()  # culprit


@case("unstable", "operations on this line")
def test_chaotic_iteration(b, fixed):
    x = before(4).sigmoid()
    for _ in range(60):
        x = (2.8 if fixed else 3.9) * x * (1 - x)  # culprit
    return x


@near_miss("unstable", "rounding")
def test_cancellation_that_is_added_back(b):
    x = before() + 100
    small = x - x.mean()
    return small + 100


@pytest.mark.parametrize(("offset", "cause"), [(0, "unstable"), (1e-3, "code-path")])
def test_a_true_zero_by_two_formulas(tmp_path, offset, cause):
    def program(b):
        x = data(50, 40)
        if not b:
            return x.mean() - x.mean()
        return (x - x.mean() + offset).mean()

    report = compare(tmp_path, program)
    if report.verdict != "diverged" and not offset:
        pytest.skip("this machine's sum leaves no rounding")
    assert (report.verdict, report.findings[0].cause) == ("diverged", cause), report
