"""What `diff` finds, as plain data."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.machine.differences import MachineDifference
from samebits.recording.records import Frame, Site


@dataclass(frozen=True)
class FindingSide:
    """One run's own operation and site."""

    recording: str
    op: str
    site: Site
    own_error: float | None = None
    lines: tuple[Frame, ...] = ()  # all that it ran between the values that agree and those that do not


class Obstacle(enum.Enum):
    """Why an experiment did not run, or did not decide."""

    NO_RESULT_MOVED = enum.auto()
    AMPLIFIER = enum.auto()
    OUTSIDE_PYTORCH = enum.auto()
    PARTLY_RECORDED = enum.auto()
    OTHER_PROCESSES = enum.auto()
    SHAPES = enum.auto()
    OUT_OF_REACH = enum.auto()
    TOO_LARGE = enum.auto()
    NOISE = enum.auto()
    NO_NEARER = enum.auto()
    ERASES_ANOTHER = enum.auto()
    OWN_BACKWARD = enum.auto()
    ONLY_PICKS = enum.auto()


@dataclass
class Experiment:
    """The distances are those of the leading result from the first run's."""

    is_confirmed: bool | None
    whole: float = 0.0  # with nothing swapped
    left: float = 0.0  # with the suspect's outputs swapped
    value: float | None = None  # of the result then, if it is one number and still differs
    with_inputs: float | None = None  # None if its inputs agree as they are
    noise: float = 0.0  # between two runs of one side
    obstacle: Obstacle | None = None
    # Between two implementations: each run's operations from values that were seen to agree to those that were swapped.
    tested: tuple[tuple[int, ...], tuple[int, ...]] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Finding:
    cause: str
    op: str
    site: Site
    title: str
    evidence: str
    advice: str
    sides: tuple[FindingSide, ...] = ()
    share: float = 0.0  # its part in the difference of the results
    reaches_results: bool = True
    nearer: str | None = None  # the recording that is nearer the truth at this operation, if one clearly is
    modules: tuple[str, ...] = ()  # all that this line does it in, most important first
    position: int = 0  # of the operation, in the first recording
    rank: int | None = None  # in a distributed job
    is_certain: bool = True  # False if the line is only the likeliest of its sides' lines
    is_share_known: bool = True  # False if its way to the results was not seen
    experiment: Experiment | None = None

    @property
    def confirmed(self) -> bool | None:
        """None unless an experiment decided."""
        return self.experiment.is_confirmed if self.experiment else None

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.site.frames

    @property
    def file(self) -> str | None:
        return self.frames[0].file if self.frames else None

    @property
    def line(self) -> int | None:
        return self.frames[0].line if self.frames else None

    @property
    def module(self) -> str | None:
        return self.site.module


@dataclass(frozen=True)
class Result:
    """A result that differs between the runs."""

    name: str
    site: Site
    labels: tuple[str, str]
    distance: float | None  # relative, or absolute for a metric with a tolerance; None if there is no such figure
    tolerance: float
    has_changed: bool  # beyond the tolerance
    values: tuple[float, float] | None = None  # if it is one number
    note: str | None = None  # how it differs, if a distance does not say
    is_metric: bool = False  # `--metric` can take its name
    is_printed: bool = False  # it is known only from the program's output
    is_absolute: bool = False  # the distance and the tolerance are not relative


@dataclass(frozen=True)
class Growth:
    """How the difference develops over the steps of a training loop."""

    steps: int  # how many there are; they count from 0
    first_step: int
    first: float
    last: float
    factor: float  # per step, jumps aside
    until_step: int  # where it levels off, or else the last
    jump_step: int | None = None
    jump_factor: float | None = None


@dataclass(frozen=True)
class Groups:
    """Three or more recordings, by agreement."""

    members: list[list[str]]  # largest first
    odd_one_out: str | None
    separated_by: list[MachineDifference]


FindingKey = tuple[str, int]  # a finding's cause and position


class Origin(NamedTuple):
    """The operation that an inherited difference leads back to."""

    op: str
    site: Site
    cause: str | None  # None for rounding
    finding: FindingKey | None


class Point(NamedTuple):
    """One operation whose outputs differ."""

    position: int
    op: str
    site: Site
    distance: float | None
    own_errors: tuple[float | None, float | None]
    cause: str | None
    has_size: bool = True  # False for indices, other shapes and a NaN on one side, whose distance counts as 1
    sites: tuple[Site, ...] = ()  # each run's own
    rank: int | None = None
    input_distance: float | None = None  # of the input that it inherits from, or else the largest
    finding: FindingKey | None = None  # that this operation is part of
    origin: Origin | None = None  # None if most of the difference is made here


class Stretch(NamedTuple):
    """Operations of one run, by position."""

    start: int
    stop: int
    is_matched: bool


@dataclass
class MatchedLines:
    """A line of each run, whose values stand for the same thing."""

    frames: tuple[Frame, Frame]
    # Relative distances of the values. A difference with no size counts as infinite.
    first: float
    largest: float = 0.0
    count: int = 0


class Overlap(NamedTuple):
    """Which parts of the runs were matched."""

    stretches: tuple[list[Stretch], list[Stretch]]
    lines: list[MatchedLines]  # none if the runs took the same lines


class StepPoint(NamedTuple):
    """Relative distances at one training step."""

    step: int
    loss: float
    gradients: float
    weights: float


@dataclass
class Report:
    verdict: str
    summary: str
    labels: tuple[str, str]
    findings: list[Finding] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)  # the worst first
    first_difference: Point | None = None
    operations: tuple[int, int] = (0, 0)
    compared: int = 0
    differing: int = 0
    machines: list[MachineDifference] = field(default_factory=list)  # those that bear on the findings
    growth: Growth | None = None
    non_deterministic: str | None = None
    groups: Groups | None = None
    blame: list[tuple[Site, float]] = field(default_factory=list, repr=False)  # every site that adds to the results
    points: Sequence[Point] = field(default=(), repr=False)  # thinned in a long run, keeping the peaks
    step_starts: Sequence[int] = field(default=(), repr=False)  # the position of each step that `growth` counts
    overlap: Overlap | None = field(default=None, repr=False)
    next_command: str | None = None
    left_out: list[str] = field(default_factory=list, repr=False)  # what an all-clear says that it does not cover
    coverage: str | None = None  # how much of the runs was compared
    parts_at_step: int | None = None  # the first training step, from 0, whose difference is more than rounding
    second_look: tuple[range, range] | None = None  # the steps to record in detail, as each run counts them
    runs: int = 0  # that `compare` made
    calls_functions: bool = False
    step_points: Sequence[StepPoint] = field(default=(), repr=False)  # thinned in a long run, keeping the peaks
