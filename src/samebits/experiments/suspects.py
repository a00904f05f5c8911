"""Orders the sites that `fix` tries, by what the diagnosis of two recordings blames."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from samebits.analysis.diff import diff
from samebits.analysis.report import Finding
from samebits.arithmetic.names import narrows
from samebits.experiments.candidates import Usage, forward_site
from samebits.machine.precision import cpu_narrowing
from samebits.recording.reader import Recording
from samebits.recording.records import Facts, Site

_MOST_LEADS = 3
_CAUSES_OF_PRECISION = frozenset({"rounding", "tf32", "low-precision", "range", "unstable", "decision", "unknown"})


@dataclass(frozen=True)
class PinSuspects:
    ranked: list[Site]  # every site that a pin can name, most suspect first
    shares: dict[Site, float]
    leads: list[Finding]  # findings that no pin can change


def suspects_in(reference: Recording, suspect: Recording, usages: dict[Site, Usage], metric: str) -> PinSuspects:
    report = diff(suspect.path, reference.path, metric=metric)  # blame names the first recording's sites
    shares: dict[Site, float] = defaultdict(float)
    for site, share in report.blame:
        shares[forward_site(site)] += share
    # Among sites that blame cannot tell apart, the cheapest to pin goes first.
    ranked = sorted((site for site in usages if site.frames), key=lambda site: (-shares[site], usages[site].work))
    leads = [each for each in report.findings if each.reaches_results and each.cause not in _CAUSES_OF_PRECISION]
    return PinSuspects(ranked, dict(shares), leads[:_MOST_LEADS])


def may_be_narrow(profile: str | None, facts: Facts, usages: Collection[Usage]) -> bool:
    """Whether anything in this run may have been computed in less than float32."""
    if narrows(profile):
        return True
    if any(usage.has_halves or (usage.has_products and usage.device != "cpu") for usage in usages):
        return True
    expectations = [cpu_narrowing(facts, f"flag.mkldnn.{kind}") for kind in ("matmul", "conv", "rnn")]
    return any(expectation and expectation.narrow for expectation in expectations)
