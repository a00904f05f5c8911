"""The operations of a stretch that are still in doubt."""

from functools import cached_property

from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.causes.suspects.precedents import unprecedented
from samebits.analysis.causes.suspects.sides import own_operations
from samebits.analysis.causes.suspects.witnesses import witnessed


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
        return [index for index in steps if index > side.end_of_earlier_calls] or steps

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
