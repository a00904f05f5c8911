"""What replay measures, as plain data."""

import enum
from dataclasses import dataclass, field

from samebits.machine.differences import MachineDifference
from samebits.recording.records import Layout, Site

RECORDED, HERE = "recorded", "here"


class NotReplayed(Exception):
    """Says why, in words that follow the operator's name."""

    def __init__(self, reason: str, is_trouble: bool = False) -> None:
        super().__init__(reason, is_trouble)
        self.reason = reason
        self.is_trouble = is_trouble  # it should have been possible, so the replay as a whole is incomplete


@dataclass(frozen=True)
class Error:
    """How far a tensor is from another, over all its elements."""

    ulps: float  # the largest error; an element smaller than the tensor's average counts in units of that average
    elementwise_ulps: float  # the largest error, each element in its own units
    relative: float  # the norm of the error over the norm of the values


class Proof(enum.Enum):
    """What a cause rests on."""

    OTHER_OUTPUT = enum.auto()
    OTHER_TYPE = enum.auto()
    BOTH_FAR = enum.auto()
    APART = enum.auto()
    REPRODUCED = enum.auto()
    NOT_FINITE = enum.auto()
    FLUSHED = enum.auto()
    SIZE_OF_TF32 = enum.auto()
    SIZE_OF_NARROW_SUMS = enum.auto()
    LONG_SUM = enum.auto()
    BEYOND_ROUNDING = enum.auto()
    REPEATED_INDICES = enum.auto()
    EQUAL_VALUES = enum.auto()
    WHOLE_NUMBERS = enum.auto()
    RESIDUALS = enum.auto()

    def of(self, *figures: float | str) -> tuple["Proof", tuple[float | str, ...]]:
        return self, figures


@dataclass(frozen=True)
class Measurement:
    """One operation, by its worst output."""

    index: int
    output: int
    layout: Layout
    has_same_bits: bool  # in all outputs
    differing: int = 0  # elements
    gap: Error | None = None  # between the recording and this machine
    recorded: Error | None = None  # against float64
    here: Error | None = None
    cause: str = "rounding"
    guilty: tuple[str, ...] = ()  # RECORDED, HERE, both or neither
    proof: tuple[Proof, tuple[float | str, ...]] | None = None

    @property
    def severity(self) -> tuple[bool, bool, float]:
        errors = [error.relative for error in (self.gap, self.recorded, self.here) if error is not None]
        return self.cause != "rounding", self.differing > 0, max(errors, default=float(self.differing > 0))


@dataclass
class ReplayedLine:
    """The calls of one operator, on one line, that have one cause."""

    op: str
    site: Site
    worst: Measurement
    calls: int = 0
    modules: dict[str, None] = field(default_factory=dict)  # in the order of their first call


@dataclass
class OperatorSummary:
    name: str
    calls: int = 0
    differing: int = 0
    recorded_ulps: float | None = None  # the largest of any call
    here_ulps: float | None = None


@dataclass
class Replay:
    path: str
    device: str
    profile: str | None = None  # that was emulated
    verdict: str = "incomplete"
    replayed: int = 0
    differing: int = 0
    lines: list[ReplayedLine] = field(default_factory=list)  # the worst first
    operators: list[OperatorSummary] = field(default_factory=list)  # the least accurate first
    not_replayed: dict[str, dict[str, int]] = field(default_factory=dict)  # by reason, then by operator
    cut_short: str | None = None
    unseen: dict[str, int] = field(default_factory=dict)  # by the recorder
    outside_writes: int = 0
    machines: list[MachineDifference] = field(default_factory=list)
    worst: Measurement | None = None
    exported: list[str] = field(default_factory=list)
