"""What a rule answers: a reason, as data, and where to point. `reports/explanations/` has the words for each reason."""

from typing import NamedTuple

from msgspec import Struct

from samebits.analysis.causes.side import Side
from samebits.recording.records import Site

At = tuple[Side, int]  # one operation of one side


class Reason(Struct):
    """A subclass's tag is the cause that users see."""


class Pointer(NamedTuple):
    """The operations to name, where they are not the ones that made the value."""

    at: At | None = None
    at_other: At | None = None
    is_certain: bool = True  # False if the line is only the likeliest of a stretch
    site: Site | None = None  # the line to name, if it ran no operation


class Diagnosis(NamedTuple):
    reason: Reason
    claim: float = 1.0  # the share of the difference that goes to this reason, before the inputs get theirs
    pointer: Pointer = Pointer()
    is_conditional: bool = False  # it counts only if a result really changed
    is_despite_inputs: bool = False  # they differ widely, in a way that should not matter here
    is_symptom: bool = False  # what led to it was not seen, and any other cause may be that

    @property
    def cause(self) -> str:
        return str(self.reason.__struct_config__.tag)
