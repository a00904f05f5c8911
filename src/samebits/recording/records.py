"""What a recording holds, field by field. docs/file-format.md describes the file around it.

Records are arrays on disk, so a field may only be appended, with a default; readers skip what they do not know.
"""

import math
import re
from typing import Annotated

from msgspec import Meta, Struct

MOST_DIMENSIONS = 256
LIBRARY_FOLDER = re.compile(r"[/\\](?:site|dist)-packages[/\\]")  # in a frame's file
Index = Annotated[int, Meta(ge=0, le=2**62)]
Facts = dict[str, str]
# A dict stands for a tensor: {"tensor": position in reads}, or {"blank": layout} if its values were not read.
# It is {"parts": position} if the tensor is sparse or nested, and {"packed": position} for a quantised layer's weight.
_Scalar = None | bool | int | float | str | dict[str, int]
Argument = _Scalar | list[_Scalar | list[_Scalar]]


class Frame(Struct, array_like=True, frozen=True, gc=False):
    file: str
    line: int
    function: str
    source: str


class Site(Struct, array_like=True, frozen=True, gc=False, cache_hash=True, tag=1):
    """Where an operation comes from. A backward operation has the frames of its forward one."""

    frames: tuple[Frame, ...]  # innermost first, without PyTorch's and samebits' own
    module: str | None = None
    backward: bool = False
    in_graph: bool = False  # a step of a compiled or exported graph, which the frames only call


class Layout(Struct, array_like=True, frozen=True, gc=False, cache_hash=True, tag=2):
    dtype: str
    shape: Annotated[tuple[Index, ...], Meta(max_length=MOST_DIMENSIONS)]
    strides: Annotated[tuple[int, ...], Meta(max_length=MOST_DIMENSIONS)]
    device: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Read(Struct, array_like=True, gc=False):
    """A tensor argument: a view of the value that last wrote its memory."""

    value: Annotated[int, Meta(ge=-1)]  # values count the writes in file order; -1 if it could not be read
    layout: Index
    offset: int = 0  # in elements


class Write(Struct, array_like=True, gc=False):
    """A tensor that an operation made or changed."""

    layout: Index
    fingerprint: bytes  # see recording/fingerprint.py; empty for scratch space, or if it could not be read
    offset: int = 0
    rest: Annotated[int, Meta(ge=-1)] = -1  # after a write to part of a tensor, the value that the rest still holds
    discards: Annotated[int, Meta(ge=-1)] = -1  # a value that this one replaced before anything had read it
    rows: bytes = b""  # see recording/rows.py; they may stop before the last row


class Grade(Struct, array_like=True, gc=False):
    """An operation's own error, from a sample of its first output recomputed in float64."""

    error: float  # relative to the true values
    cancellation: float = 1.0  # size of the terms over size of their sum, or how much a last bit is magnified
    # "tf32" or "bfloat16" if operands rounded to that format reproduce the output. "tensor-cores" if they were narrow
    # already, and the error is the bias with which tensor cores add.
    operands: str | None = None


class Operation(Struct, array_like=True, gc=False, tag=3):
    name: str  # "aten.addmm.default", or one of the names below
    site: Index
    arguments: dict[str, Argument]  # by schema name
    reads: tuple[Read, ...]
    writes: tuple[Write, ...]
    thread: Index = 0
    grade: Grade | None = None
    details: dict[str, Argument] | None = None  # see below


# The keys of `Operation.details`:
#   margin, margins, choices     How close a comparison or selection was: overall, and by row with the best two places.
#   duplicates                   How many indices of a write that does not accumulate repeat an earlier one.
#   generator, seed, seeded_at   The CRC-32 of the generator's state before a draw, its seed, and the site that has
#                                just set it.
#   collective, output           A name for an exchange, equal on all its ranks. The call has no writes: each output
#                                follows as an operation of its own when it is first read.
#   read_at, shared, unrecorded  For `SOURCES`: the site that read it, that NumPy shares it, and why its writer was not
#                                recorded.
#   overwritten                  Uninitialised memory was first read by a scatter or masked write, so it has no
#                                fingerprint.
#   unfilled                     For a selection from memory that is only partly written: the site that allocated it.
#   kernel, graph                The name of a compiled kernel; that a compiled region is a CUDA graph's replay.
#   in_flight                    A copy had not landed when it was read.
#   text                         The start of a watched text.
#   kept_reads, kept_writes      In a full recording, the key of each tensor's data in hexadecimal: empty if it has
#                                none, None if it was not kept.
SITE_DETAILS = frozenset({"read_at", "unfilled", "seeded_at"})  # the details that are numbers of sites

# Values that no operation was seen to compute.
INPUT = "samebits.input"  # data that entered without an operation, at its first read
UNINITIALISED = "samebits.uninitialised"  # memory from `empty` that was read before anything wrote it
OUTSIDE_WRITE = "samebits.outside_write"  # memory that changed with no operation writing it
SOURCES = frozenset({INPUT, UNINITIALISED, OUTSIDE_WRITE})
# A fused kernel of torch.compile, or a region that runs as a whole. Its arguments are `inputs`, and for a backward
# region `saved`, the forward one's reads.
COMPILED = "samebits.compiled"
# An ONNX node is named like "onnx.MatMul". Its first frame has the model's file, the node's number and its name.
# A run of an ONNX Runtime session whose nodes were not seen, and the step from its nodes' result to the one it gave.
SESSION = "samebits.session"
OPTIMISED = "samebits.optimised"
# An array on its way into or out of ONNX Runtime.
HANDOVER = "samebits.handover"
# Values that the program showed an interest in. A watch has the argument `name`. An exit is a value that left PyTorch.
# It has `how`, `internal` if PyTorch itself read it, and `window` for the weights that a window of steps leaves.
WATCH = "samebits.watch"
EXIT = "samebits.exit"
# In a report, stands for a whole step of a light recording.
STEP = "samebits.step"


class Parameter(Struct, array_like=True, gc=False, tag=4):
    """Names the value that a parameter or buffer held when its module first used it."""

    value: Index
    name: str


class Settings(Struct, array_like=True, tag=5):
    """Facts about the machine that hold from the next operation on."""

    facts: Facts


ARITHMETIC = "arithmetic"  # a fact: the blocks that the program entered. Like the header's, no finding reads it


class Printed(Struct, array_like=True, tag=6):
    """The last number printed after each name. Format 1 has these in place of `Lines`."""

    numbers: dict[str, float]


class Unseen(Struct, array_like=True, tag=7):
    """Something that was not recorded, or that recording may have changed. A later count replaces an earlier one."""

    what: str
    count: int


AFTER_THE_LIMIT = "operations after the first"
NOT_CHOSEN = "outside the chosen modules"
NO_STEPS = (
    "no optimizer of torch.optim took one. For inference, or a loop that updates its weights itself, record without "
    "--light and --steps, and limit a long run with --first N or --only MODULE"
)
UNFOLLOWED_CHILD = "child processes that could not be followed, and may have run PyTorch"


class End(Struct, array_like=True, tag=8):
    cut_short: str | None = None  # why, if the program did not reach its end
    status: int | None = None  # the program's exit status; None for a block of code


class Line(Struct, array_like=True, gc=False):
    position: Index  # how many operations had been recorded when it was printed
    is_stderr: bool
    text: str


class Lines(Struct, array_like=True, tag=9):
    """What the program printed since the last such record."""

    lines: list[Line]


class Written(Struct, array_like=True, tag=13):
    """A file that the program's own code wrote."""

    name: str  # without its folder
    lines: list[str]  # its text, or the plain values of a pickle
    digest: bytes = b""  # of what the lines leave out


class Packages(Struct, array_like=True, tag=10):
    """The version of each package that the program imported."""

    versions: dict[str, str]


class Optimizer(Struct, array_like=True, tag=11):
    """What an optimizer trains, and how its steps' digests are laid out. They are numbered in file order."""

    kind: str
    names: list[str]  # of its parameters, in the model's order
    sizes: list[Index]  # of whole parameters, where this process has only shards
    group_starts: list[Index]  # neighbouring parameters share a sketch: the first of each group
    sums: Index  # in each sketch
    dtype: str  # the narrowest of its parameters'
    precision: str  # the narrower of that and autocast's
    is_sharded: bool
    data_site: Index  # the first call of a module,
    loss_site: Index  # of `backward`,
    step_site: Index  # and of `step`


class Step(Struct, array_like=True, gc=False):
    """The digest of one optimizer's step. recording/steps.py lays out the bytes. Steps have blocks of their own."""

    number: Index  # optimizers that take turns share one
    optimizer: Index
    data: bytes = b""  # sums over what the outermost modules were given
    losses: list[float] = []  # what `backward` was called on, without the loss scale; from the 16th on, added up
    gradients: bytes = b""  # a sketch
    weights: bytes = b""  # a sketch, after the step
    weights_before: bytes = b""  # unless they were as the last step left them
    checksums: bytes = b""  # over every element of the weights after the step
    rates: list[float] = []  # the learning rates of the parameter groups
    settings: dict[str, str] | None = None  # the other hyperparameters, when they have changed
    generators: int = 0  # CRC-32s of the default generators' states: the device's in the upper half, then the CPU's
    evaluating: int = 0  # how many of the outermost modules were in eval mode
    loss_scale: float = 1.0
    age: int = 0  # the step count in the optimizer's state before the step, or else whether it had any state
    is_skipped: bool = False  # by a gradient scaler
    hashes: list[int] = []  # in a private recording, in place of the values: see `steps.STAGES`


class Shown(Struct, array_like=True, gc=False, tag=12):
    """In a recording of steps, a value that was watched or saved."""

    step: Index  # how many had ended
    name: str | None  # None if it was saved
    site: Index
    write: Write


class Header(Struct):
    samebits: str
    fingerprint: str
    program: list[str] = []
    folder: str = ""
    started: str = ""
    arithmetic: str | None = None  # for people only: a diagnosis never reads it
    full: bool = False
    private: bool = False
    rank: int | None = None
    process: str = ""  # of a child process: the same for the corresponding child of another run
    light: bool = False  # it has a digest of each step, and operations only in `window`
    window: tuple[Index, Index] | None = None  # the first step in detail, and the first after those


Record = (
    Site
    | Layout
    | Operation
    | Parameter
    | Settings
    | Printed
    | Unseen
    | End
    | Lines
    | Packages
    | Optimizer
    | Shown
    | Written
)


def encodable(text: str) -> str:
    """Escapes the lone surrogates that stand for undecodable bytes in paths and arguments."""
    return text.encode(errors="backslashreplace").decode()
