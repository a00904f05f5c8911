"""The operations of a stretch that are still in doubt."""

from functools import cached_property

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects.precedents import unprecedented
from samebits.analysis.causes.suspects.sides import own_operations
from samebits.analysis.causes.suspects.witnesses import witnessed
from samebits.analysis.match.batching import is_positional
from samebits.numerics import is_rounding
from samebits.operators import REARRANGES


class Stretch:
    def __init__(self, clue: Clue) -> None:
        self.clue = clue
        self.right, self.cleared, self.factor = witnessed(clue)

    @cached_property
    def steps(self) -> dict[Side, list[int]]:
        """What each side does to its activations, from the last value that is known to be right."""
        return {side: self._steps(side) for side in self.clue.sides}

    def _steps(self, side: Side) -> list[int]:
        steps = side.main_path
        steps = [index for index in steps if index not in self.cleared[side]] or steps
        steps = [index for index in steps if not _only_counts(side, index)] or steps
        # The last of several calls does all that the others do, and takes up what they left.
        last = [index for index in steps if index > side.end_of_earlier_calls]
        return self._state_updates(side, steps) or last or steps

    def _state_updates(self, side: Side, steps: list[int]) -> list[int]:
        """In a recurrence whose first output agrees: the lines that only the later outputs depend on."""
        match = self.clue.difference.match
        gaps = match.measure.row_gaps if match else None
        if gaps is None or len(side.pieces) < 2 or not is_rounding(gaps[0], self.clue.unit):
            return []
        known = side.lines_of(side.behind(side.pieces[:1]))
        found = [index for index in steps if side.lines_of([index]).isdisjoint(known)]
        return found if any(side.run.kind_at(index).family not in REARRANGES for index in found) else []

    def steps_on_weights(self, side: Side) -> list[int]:
        """What it computes from weights on the side, such as a resized table, and is not known to be right."""
        run, aside = side.run, side.real_operations.difference(side.main_path, self.cleared[side])
        values = {index: side.recording.first_values[index] for index in sorted(aside) if run.is_computation(index)}
        return [i for i, value in values.items() if side.is_from_tensors(value) and not is_positional(run, value)]

    def likelier_steps(self, side: Side) -> list[int]:
        """Those that neither the other run nor an earlier layer has in the same form, where there are any."""
        steps = self.steps[side]
        for kept in (set(own_operations(self.clue, side)), unprecedented(self.clue, side)):
            steps = [index for index in steps if index in kept] or steps
        return steps


def _only_counts(side: Side, index: int) -> bool:
    run = side.run
    operands = [run.origins[value] for value in side.recording.reads_at(index) if value >= 0]
    return run.is_discrete(side.recording.first_values[index]) or all(map(run.is_discrete, operands))
