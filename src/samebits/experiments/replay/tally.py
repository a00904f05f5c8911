"""Sums up the measurements of a replay: one entry for each cause at each line, and one row for each operator."""

from samebits.experiments.replay.outcome import Error, Measurement, NotReplayed, OperatorSummary, Replay, ReplayedLine
from samebits.machine.differences import differences
from samebits.operators import kind_of
from samebits.recording.reader import Recording
from samebits.recording.records import OUTSIDE_WRITE, Facts


class Tally:
    def __init__(self, recording: Recording, replay: Replay) -> None:
        self._recording = recording
        self._replay = replay
        self._has_trouble = False
        self._operators: dict[str, OperatorSummary] = {}
        self._lines: dict[object, ReplayedLine] = {}

    def add(self, index: int, answer: Measurement | NotReplayed) -> None:
        replay, op, site = self._replay, self._recording.name_at(index), self._recording.site_at(index)
        name = kind_of(op).short_name
        if isinstance(answer, NotReplayed):
            counts = replay.not_replayed.setdefault(answer.reason, {})
            counts[name] = counts.get(name, 0) + 1
            self._has_trouble |= answer.is_trouble
            return
        row = self._operators.setdefault(name, OperatorSummary(name))
        row.calls += 1
        row.differing += not answer.has_same_bits
        row.recorded_ulps = _larger(row.recorded_ulps, answer.recorded)
        row.here_ulps = _larger(row.here_ulps, answer.here)
        if replay.worst is None or answer.severity > replay.worst.severity:
            replay.worst = answer
        if answer.cause != "rounding" or not answer.has_same_bits:
            key = answer.cause, answer.guilty, name, site.frames[:1], site.backward
            line = self._lines.setdefault(key, ReplayedLine(op, site, answer))
            if answer.severity > line.worst.severity:
                line.op, line.site, line.worst = op, site, answer
            line.calls += 1
            line.modules.update({site.module: None} if site.module else {})

    def finish(self, facts_here: Facts) -> Replay:
        replay, recording = self._replay, self._recording
        rows = self._operators.values()
        replay.operators = sorted(
            rows, key=lambda row: (not row.differing, -max(row.recorded_ulps or 0, row.here_ulps or 0))
        )
        replay.replayed, replay.differing = sum(row.calls for row in rows), sum(row.differing for row in rows)
        replay.lines = sorted(self._lines.values(), key=lambda line: line.worst.severity, reverse=True)
        causes = {line.worst.cause for line in replay.lines}
        replay.machines = [each for each in differences(recording.facts, facts_here) if each.causes & causes]
        replay.cut_short, replay.unseen = recording.cut_short, dict(recording.unseen)
        replay.outside_writes = len(recording.indices_named(OUTSIDE_WRITE))
        if causes - {"rounding"}:
            replay.verdict = "diverged"
        elif replay.replayed and not self._has_trouble and not recording.cut_short:
            replay.verdict = "rounding" if replay.differing else "identical"
        return replay


def _larger(ulps: float | None, error: Error | None) -> float | None:
    return ulps if error is None else max(ulps or 0.0, error.ulps)
