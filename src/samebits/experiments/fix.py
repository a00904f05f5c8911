"""Finds by experiment a smallest, cheapest set of pins that brings a metric back."""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from samebits.analysis.report import Finding
from samebits.arithmetic.names import PRECISIONS
from samebits.arithmetic.pin_file import Pin
from samebits.errors import SamebitsError, say
from samebits.experiments.candidates import Candidates, Usage, import_roots, sites_under, usage_in
from samebits.experiments.measurements import Measurements
from samebits.experiments.noise import RUNS_TO_MEASURE_NOISE, is_within, mean
from samebits.experiments.plain_edits import Edit, plain_edit
from samebits.experiments.search import Search
from samebits.experiments.suspects import PinSuspects, may_be_narrow, suspects_in
from samebits.experiments.trials import Setup, TrialFailed
from samebits.intercept.launch import Program
from samebits.printed.metrics import metric_value
from samebits.recording.reader import Recording
from samebits.recording.records import Site

Status = Literal["fixed", "nothing-to-fix", "no-pins-suffice", "too-noisy", "unconfirmed"]
_WORTH_SPLITTING = 0.02  # a line with less of the arithmetic than this is not worth many runs to narrow


@dataclass(frozen=True)
class Question:
    program: Program
    metric: str
    tolerance: float
    profile: str | None = None
    against: Recording | None = None


@dataclass(frozen=True)
class FoundPin:
    pin: Pin
    site: Site  # one that it covers
    edit: Edit


@dataclass
class Fix:
    question: Question
    status: Status
    reference: float
    reference_source: str
    before: float
    after: float | None = None
    noise: float = 0.0
    pins: list[FoundPin] = field(default_factory=list)
    fast_share: float | None = None
    runs: int = 0
    resumed_runs: int = 0
    everything_pinned: dict[str, float | None] = field(default_factory=dict)  # by precision; None if it failed
    leads: list[Finding] = field(default_factory=list)  # what the diagnosis found that no pin can change
    unseen: list[str] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return self.status in ("fixed", "nothing-to-fix")


def find_fix(question: Question, measurements: Measurements) -> Fix:
    fix = _Finder(question, measurements).find()
    fix.noise, fix.runs, fix.resumed_runs = measurements.noise(), measurements.runs, measurements.resumed_runs
    return fix


class _Finder:
    def __init__(self, question: Question, measurements: Measurements) -> None:
        self.question = question
        self.measurements = measurements
        self.reference: list[float] = []
        if question.against is not None:
            self.reference = [metric_value(question.against, question.metric)]
            self._check_reference(question.against.path)
            if question.against.cut_short is not None:
                say(f"{question.against.path} is cut short, so its {question.metric} may not be the final one")
        self.unpinned = Setup(f"with {question.profile} emulated" if question.profile else "as it is", question.profile)
        self.recording = measurements.recording(self.unpinned)
        self.usages = usage_in(self.recording)
        self.failed: set[frozenset[Pin]] = set()
        self.is_narrow = may_be_narrow(question.profile, self.recording.facts, self.usages.values())

    def find(self) -> Fix:
        question, measurements = self.question, self.measurements
        repeats = self._measure_noise()
        if question.against is not None:
            precisions = list(PRECISIONS[0 if self.is_narrow else 1 :])
            reference, source = question.against, f"in {os.path.basename(question.against.path)}"
        else:
            # Where nothing runs narrower than float32, only float64 can tell how far off the metric is.
            precisions = ["float32" if self.is_narrow else "float64"]
            source = "in true float32" if self.is_narrow else "in float64"
            setup = Setup(source, pins=[Pin(precision=precisions[0], optional=True)])
            reference = measurements.recording(setup)
            self.reference = measurements.values(setup, repeats)
            self._check_reference(f"the run {source}")
        before = mean(measurements.values(self.unpinned))
        fix = Fix(question, "no-pins-suffice", mean(self.reference), source, before, unseen=list(self.recording.unseen))
        if measurements.noise() > question.tolerance:
            fix.status = "too-noisy"
        elif self._is_within(self.unpinned):
            fix.status, fix.after, fix.fast_share = "nothing-to-fix", before, 1.0
        else:
            suspects = suspects_in(reference, self.recording, self.usages, question.metric)
            self._search(fix, suspects, precisions)
            if fix.status == "unconfirmed" and measurements.noise() <= question.tolerance:
                say("the last run did not repeat its trial, so the metric is noisy: searching again with more runs")
                self._search(fix, suspects, precisions)
            fix.leads = suspects.leads if fix.status != "fixed" else []
        return fix

    def _check_reference(self, source: str) -> None:
        if not math.isfinite(mean(self.reference)):
            raise SamebitsError(
                f"{self.question.metric} is {mean(self.reference)} in {source}, so there is no value to return to. "
                "Give a recording of a good run with --against."
            )

    def _measure_noise(self) -> int:
        """Returns how many runs a mean needs."""
        self.measurements.values(self.unpinned, 2)
        if not self.measurements.noise():
            return 1
        self.measurements.values(self.unpinned, RUNS_TO_MEASURE_NOISE)
        say(
            f"{self.question.metric} is noisy: its standard deviation from run to run is "
            f"{self.measurements.noise():.2g}, so runs near the tolerance will be repeated"
        )
        return RUNS_TO_MEASURE_NOISE if self.measurements.noise() <= self.question.tolerance else 1

    def _search(self, fix: Fix, suspects: PinSuspects, precisions: list[str]) -> None:
        fix.status, fix.pins, fix.after, fix.fast_share = "no-pins-suffice", [], None, None
        for precision in precisions:
            ranked = [site for site in suspects.ranked if _is_changed_by(precision, self.usages[site])]
            if not ranked:
                continue
            # Sites that this precision cannot change may fall under a pin or not, so they never narrow one.
            candidates = Candidates(ranked, import_roots(self.question.program))
            everything = candidates.pins_for(frozenset(ranked), precision)
            # Our own reference was made with everything pinned, so that run would tell nothing new.
            if self.question.against is None or self._suffices(everything):
                groups = self._smallest(candidates, ranked, suspects, precision)
                if groups:
                    pins = [pin for group in groups for pin in candidates.pins_for(group, precision)]
                    self._confirm(fix, self._cheapest(pins, precisions))
                    return
            self._suffices(everything)
            values = self.measurements.values(self._trial(everything), 0)
            fix.everything_pinned[precision] = mean(values) if values else None

    def _smallest(
        self, candidates: Candidates, ranked: list[Site], suspects: PinSuspects, precision: str
    ) -> list[frozenset[Site]] | None:
        return Search(
            ranked,
            suspects.shares,
            lambda sites: self._suffices(candidates.pins_for(sites, precision)),
            functools.cache(candidates.scopes),
            lambda line: self._share_of(line) >= _WORTH_SPLITTING,
        ).smallest()

    def _cheapest(self, pins: list[Pin], precisions: list[str]) -> list[Pin]:
        for number, pin in enumerate(list(pins)):
            usages = [self.usages[site] for site in sites_under(pin, self.usages)]
            for precision in precisions[: precisions.index(pin.precision)]:
                cheaper = [*pins[:number], replace(pin, precision=precision), *pins[number + 1 :]]
                if any(_is_changed_by(precision, usage) for usage in usages) and self._suffices(cheaper):
                    pins = cheaper
                    break
        return pins

    def _confirm(self, fix: Fix, pins: list[Pin]) -> None:
        setup = Setup("to confirm the answer", self.question.profile, pins)
        sample = functools.partial(self.measurements.fresh_values, setup, self.measurements.count(setup))
        holds = is_within(sample, self.reference, self.question.tolerance, self.measurements.noise())
        fix.status, fix.after = "fixed" if holds else "unconfirmed", mean(sample(1))
        covered = {pin: sites_under(pin, self.usages) for pin in pins}
        fix.fast_share = 1 - self._share_of(frozenset[Site]().union(*covered.values()))
        for pin, sites in covered.items():
            fix.pins.append(FoundPin(pin, sites[0], plain_edit(pin, sites[0], [self.usages[site] for site in sites])))

    def _share_of(self, sites: frozenset[Site]) -> float:
        return sum(self.usages[site].work for site in sites) / (sum(u.work for u in self.usages.values()) or 1)

    def _trial(self, pins: list[Pin]) -> Setup:
        what = f"{pins[0]}" if len(pins) == 1 else f"{len(pins)} places"
        precisions = " and ".join(name for name in PRECISIONS if any(pin.precision == name for pin in pins))
        # A pin may send the program down another branch, where other pins match nothing.
        optional = [replace(pin, optional=True) for pin in pins]
        return Setup(f"with {what} pinned to {precisions}", self.question.profile, optional)

    def _is_within(self, setup: Setup) -> bool:
        sample = functools.partial(self.measurements.values, setup)
        return is_within(sample, self.reference, self.question.tolerance, self.measurements.noise())

    def _suffices(self, pins: list[Pin]) -> bool:
        if frozenset(pins) in self.failed:
            return False
        try:
            return self._is_within(self._trial(pins))
        except TrialFailed as failure:
            # Pins can break a program in two ways: an operation with no exact form, or float32 meeting a half type.
            has_halves = any(usage.has_halves for usage in self.usages.values())
            if not failure.has_crashed or not (has_halves or any(pin.precision == "exact" for pin in pins)):
                raise
            say(f"counting these pins as not enough: {failure}")
            self.failed.add(frozenset(pins))
            return False


def _is_changed_by(precision: str, usage: Usage) -> bool:
    return usage.has_products or usage.has_halves if precision == "float32" else usage.has_floats
