"""Links differences across code that was not seen: Python, NumPy and native extensions.

A number that leaves PyTorch may come back as data or as an argument. Calling that a new cause would be wrong, so it
is taken to be inherited when an earlier difference is large enough to account for it. A finding that rests on such a
link says so.
"""

import collections
from collections.abc import Iterator, Sequence

from samebits.analysis.explain.differences import Difference, Input
from samebits.analysis.measure import State
from samebits.recording.fingerprint import MOST_KEPT_WHOLE

_MOST_GROWTH = 100
_REMEMBERED = 64
_LOOK_BACK = 16


class HiddenLinks:
    def __init__(self, differences: Sequence[Difference]) -> None:
        self._differences = differences
        self._exits: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._conditions: set[int] = set()
        self.latest_reshaped: int | None = None
        self.extra_draw: int | None = None  # the first difference that a draw on one side only made

    def left_pytorch(self, node: int, is_condition: bool) -> None:
        self._exits.append(node)
        if is_condition:
            self._conditions.add(node)

    def for_data(self, difference: Difference, relative: float) -> list[Input]:
        """For a tensor that enters PyTorch."""
        for node in reversed(self._exits):
            left = self._differences[node]
            could_make_it = (
                left.count > 1 or difference.count <= MOST_KEPT_WHOLE or (difference.is_discrete and left.is_discrete)
            )
            is_large_enough = difference.is_discrete and left.count > 1 and left.count >= difference.count
            if could_make_it and node not in self._conditions and (is_large_enough or _accounts_for(left, relative)):
                return [Input(node, left)]
        return []

    def for_arguments(self, relative: float) -> list[Input]:
        """For numbers, sizes and positions that were given to an operation."""
        return self._latest(node for node in reversed(self._exits) if _accounts_for(self._differences[node], relative))

    def for_control_flow(self) -> list[Input]:
        return self._latest(node for node in reversed(self._exits) if self._differences[node].is_discrete)

    def for_a_size(self) -> list[Input]:
        """A program reads a tensor's shape without any operation."""
        return self._link_to(self.latest_reshaped)

    def for_random_numbers(self) -> list[Input]:
        """One extra draw shifts all that follow, and they are no new cause."""
        return self._link_to(self.extra_draw)

    def for_a_metric(self) -> list[Input]:
        """For a number computed outside PyTorch, which may be a step function of anything that left it."""
        return [Input(node, self._differences[node]) for node in self._exits]

    def for_native_code(self, relative: float) -> list[Input]:
        """Its inputs are unknown, but are likely to be recent."""
        recent = range(len(self._differences) - 1, max(-1, len(self._differences) - 1 - _LOOK_BACK), -1)
        return self._latest(node for node in recent if _accounts_for(self._differences[node], 10 * relative))

    def _latest(self, numbers: Iterator[int]) -> list[Input]:
        return self._link_to(next(numbers, None))

    def _link_to(self, node: int | None) -> list[Input]:
        return [] if node is None else [Input(node, self._differences[node])]


def _accounts_for(earlier: Difference, relative: float) -> bool:
    return earlier.state is not State.MEASURED or earlier.relative * _MOST_GROWTH >= relative
