"""Runs a program as other machines would, and compares each run with a plain one."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from samebits.analysis.diff import diff_jobs
from samebits.analysis.report import Report
from samebits.analysis.trace.jobs import Job
from samebits.capture import footprint
from samebits.errors import say
from samebits.experiments import crowding
from samebits.experiments.check_outcome import FAILED, NOT_TRIED, Check, Row
from samebits.experiments.trials import Setup, TrialFailed, TrialOutcome, Trials
from samebits.experiments.variations import Variation, variations_of
from samebits.recording.reader import Recording

_PLAIN = "this machine"
_COST_OF_A_ROW = 1.6  # over the plain run, on average: emulation is slower, and each row is then compared
_SECONDS_WORTH_A_WARNING = 90


def run_check(trials: Trials, folder: Path, tolerance: float | None, ignore: Sequence[str] = ()) -> Check:
    with crowding.measured(note := folder / "footprint.txt") as use:
        plain = trials.run(Setup("as it is", environment={footprint.VARIABLE: str(note)}), folder / f"{_PLAIN}.bits")
    if not len(_busiest(plain.recording)):
        raise trials.failure(Setup("as it is"), "ran no PyTorch operation")
    variations = _variations(plain.recording)
    tried = [variation for variation in variations if variation.obstacle is None]
    obstacle = crowding.collision(use, plain.recording) or ("reads its input from a file" * trials.reads_a_file or None)
    width = 1 if obstacle else min(len(tried), crowding.room_for(use, plain.recording))
    _announce(use.seconds, len(tried), width, obstacle)
    judge = _Judge(plain.recording, trials.metric, tolerance, ignore)
    found = {each.name: Row(each, NOT_TRIED, False, note=each.obstacle) for each in variations if each.obstacle}
    with contextlib.closing(_outcomes(tried, trials, folder, width)) as outcomes:
        for number, (variation, outcome) in enumerate(outcomes, 1):
            row = found[variation.name] = judge.row(variation, outcome)
            say(f"{number} of {len(tried)}, {variation.name}: {row.label}")
    rows = [found[variation.name] for variation in variations]
    unseen = [f"{what} ({count:,})" for what, count in plain.recording.unseen.items()]
    for row in rows:
        notes = row.report.unseen if row.report else []
        unseen += [note for note in notes if not any(what in note for what in plain.recording.unseen)]
    return Check(trials.program, trials.metric, tolerance, plain.value, rows, list(dict.fromkeys(unseen)))


def _busiest(recording: Recording) -> Recording:
    return max([recording, *recording.children], key=len)


def _facts(recording: Recording, name: str) -> set[str | None]:
    return {process.facts.get(name) for process in (recording, *recording.children)}


def _variations(plain: Recording) -> list[Variation]:
    """A variation is tried if it can do something in any of the program's processes."""
    processes = [process for process in (plain, *plain.children) if len(process)]
    possible = {each.name: each for process in processes for each in variations_of(process) if each.obstacle is None}
    return [possible.get(each.name, each) for each in variations_of(_busiest(plain))]


def _announce(seconds: float, count: int, width: int, obstacle: str | None) -> None:
    estimate = seconds * _COST_OF_A_ROW * math.ceil(count / width)
    if estimate >= _SECONDS_WORTH_A_WARNING:
        how = f"{width} at a time" if width > 1 else f"one at a time{f', since it {obstacle}' if obstacle else ''}"
        total = f"{estimate / 3600:.1f} hours" if estimate > 7200 else f"{estimate / 60:.0f} minutes"
        say(
            f"one recorded run took {seconds:,.0f} s. {count} more follow, {how}: about {total} in all. "
            "A shorter run usually shows the same"
        )


def _outcomes(
    variations: list[Variation], trials: Trials, folder: Path, width: int
) -> Generator[tuple[Variation, TrialOutcome | TrialFailed], None, None]:
    """As the runs end. One that fails beside others may have met them, so it gets another turn alone."""

    def run(variation: Variation, own: Trials) -> TrialOutcome | TrialFailed:
        try:
            return own.run(variation.setup, folder / f"{variation.name}.bits")
        except TrialFailed as failure:
            return failure

    alone = variations if width == 1 else []
    with ThreadPoolExecutor(width, "samebits") as pool:
        try:
            slowest_first = sorted(variations, key=lambda variation: not variation.is_emulated) if width > 1 else []
            futures = {pool.submit(run, each, trials.beside(folder / each.name)): each for each in slowest_first}
            for future in as_completed(futures):
                variation, outcome = futures.pop(future), future.result()
                if isinstance(outcome, TrialFailed):
                    alone.append(variation)
                else:
                    yield variation, outcome
        except BaseException:
            trials.stop()
            raise
    for variation in alone:
        yield variation, run(variation, trials)


class _Judge:
    def __init__(self, plain: Recording, metric: str | None, tolerance: float | None, ignore: Sequence[str]) -> None:
        self._plain, self._metric, self._tolerance, self._ignore = plain, metric, tolerance, ignore
        self._identical: tuple[object, Report] | None = None

    def row(self, variation: Variation, outcome: TrialOutcome | TrialFailed) -> Row:
        counts = variation.name != "tf32" or self._tolerance is not None  # no release turns TF32 on everywhere any more
        if isinstance(outcome, TrialFailed):
            return Row(variation, FAILED, counts, note=str(outcome))
        report, fact = self._report(variation.name, outcome.recording), variation.fact
        os.remove(outcome.recording.path)
        if fact and report.verdict == "identical" and _facts(outcome.recording, fact) == _facts(self._plain, fact):
            return Row(variation, NOT_TRIED, False, note=variation.if_unchanged)
        return Row(variation, report.verdict, counts, report, outcome.value)

    def _report(self, name: str, recording: Recording) -> Report:
        """Most rows of most programs have the same bits, and one analysis says so for them all."""
        content = None if recording.children or recording.unseen else _content(recording)
        if content is not None and self._identical is not None and self._identical[0] == content:
            return dataclasses.replace(self._identical[1], labels=(_PLAIN, name))
        jobs = [Job(_PLAIN, self._plain), Job(name, recording)]
        report = diff_jobs(jobs, self._metric, self._tolerance, self._ignore)
        if report.verdict == "identical" and not report.unseen:
            self._identical = content, report
        return report


def _content(recording: Recording) -> object:
    """Which operations ran where, on which values, with which outputs, and what was printed."""
    return (
        *(recording.names, recording.name_numbers, recording.sites, recording.site_numbers, recording.layouts),
        *(recording.read_values, recording.value_layouts, recording.value_hashes, recording.lines),
    )
