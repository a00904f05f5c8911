"""What tells one line of a stretch from the others. `reports/explanations/code.py` has the words for each."""

from typing import NamedTuple

from msgspec import Struct

from samebits.analysis.causes.side import Side


class Hint(Struct):
    pass


class OtherWeight(Hint):
    names: tuple[list[str], list[str]]  # of the parameters that only each side applies here


class TransposedWeight(Hint):
    side: Side  # that sums over the weight's last axis
    values: tuple[int, int]


class OtherStart(Hint):
    """An earlier value that only one side uses, as with a residual from the wrong place."""

    side: Side
    value: int


class OtherPart(Hint):
    """A value that both have, of which they take other elements, or the same in another order."""

    values: tuple[int, int]


class NewestFirst(Hint):
    """What an earlier call left is joined behind this call's part, and not before it."""

    side: Side


class Overwrites(Hint):
    side: Side


class SharedCache(Hint):
    side: Side
    write: int  # the operation


class ChangesNothing(Hint):
    """An operation that gives back its operand, where the other side does something."""

    side: Side
    index: int


class OtherMask(Hint):
    visible: tuple[int, int]  # pairs of a query and a key


class OtherAxis(Hint):
    """A softmax that does not run over the axis that the next product sums."""

    side: Side


class Scrambled(Hint):
    """The same elements in the same shape, and in other places."""

    values: tuple[int, int]


class OtherRows(Hint):
    pass


class RightElsewhere(Hint):
    """A step that goes wrong for this layer's output, and not for another's."""

    side: Side
    index: int


class OtherCount(Hint):
    counts: tuple[int, int]  # of the values that a mean is taken over


class OtherScale(Hint):
    factor: float  # b's output is this many times a's


class LoneFunction(Hint):
    side: Side
    index: int


class Picks(NamedTuple):
    operations: dict[Side, int]
    hint: Hint | None = None
    lacking: Side | None = None  # this side leaves a step out, just before its operation
