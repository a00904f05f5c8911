"""What `check` finds: a row for each variation, and the verdict that they add up to."""

from dataclasses import dataclass

from samebits.analysis.report import Finding, Report
from samebits.experiments.variations import Variation
from samebits.intercept.launch import Program

NOT_TRIED, FAILED, HARMLESS = "not tried", "failed", "in tolerance"
_PARTINGS = ("code-path", "unknown", "not-located", "outside-pytorch")  # results may then have no counterpart
_FROM_BEST_TO_WORST = ("identical", "rounding", "incomplete", "diverged")


@dataclass(frozen=True)
class Row:
    variation: Variation
    verdict: str  # that of its report, NOT_TRIED or FAILED
    counts: bool  # towards the verdict of the whole check
    report: Report | None = None
    value: float | None = None  # of the metric
    note: str | None = None  # why there is no report

    @property
    def label(self) -> str:
        """The verdict as it is shown. A what-if that adds more than rounding and moves no result is no alarm."""
        return HARMLESS if self.verdict == "diverged" and not (self.counts or self.has_moved) else self.verdict

    @property
    def has_moved(self) -> bool:
        """Whether a result is beyond its tolerance. A row can also diverge by its cause alone."""
        if self.report is None or self.verdict != "diverged":
            return False
        is_parted = any(finding.cause in _PARTINGS for finding in self.report.findings[:1])
        return is_parted or not self.report.findings or any(result.has_changed for result in self.report.results)


@dataclass(frozen=True)
class Check:
    program: Program
    metric: str | None
    tolerance: float | None
    value: float | None  # of the metric in the plain run
    rows: list[Row]
    unseen: list[str]

    @property
    def verdict(self) -> str:
        return max((_severity(row) for row in self.rows if row.counts), key=_FROM_BEST_TO_WORST.index)

    @property
    def findings(self) -> list[tuple[Finding, list[Row]]]:
        """The worst row's first, each once with all the rows that found it. A what-if explains only a divergence."""
        found: dict[object, tuple[Finding, list[Row]]] = {}
        is_diverged = self.verdict == "diverged"
        for row in sorted(self.rows, key=_importance):
            for finding in (
                row.report.findings if row.report and (row.counts or (row.has_moved and is_diverged)) else ()
            ):
                _, rows = found.setdefault((finding.cause, finding.file, finding.line), (finding, []))
                if not any(row is other for other in rows):
                    rows.append(row)
        return list(found.values())


def _severity(row: Row) -> str:
    return "incomplete" if row.verdict == FAILED else row.verdict


def _importance(row: Row) -> tuple[int, bool, bool, bool, float]:
    """A program that disagrees with its own rerun comes first: every other row inherits that."""
    if row.report is None:
        return 1, True, True, True, 0
    distance = row.report.results[0].distance if row.report.results else 0
    size = 1 if distance is None else distance
    return (
        -_FROM_BEST_TO_WORST.index(row.verdict),
        row.variation.name != "rerun",
        not row.has_moved,
        not row.counts,
        -size,
    )
