"""What a rerun is to keep or to replace. It is written by `compare`, and read inside the program."""

import hashlib
from pathlib import Path

import msgspec

from samebits.recording.records import Layout, Site


class Address(msgspec.Struct, frozen=True):
    """One call of an operator, as a rerun of the same program will meet it again."""

    operator: str
    site: str  # see `site_key`
    call: int  # how many came before it there


class Tap(msgspec.Struct, frozen=True):
    """Where a value can be got at: as an output of its call, or else through a view of it that a call reads."""

    address: Address
    layout: Layout  # of the value
    output: int = 0
    argument: str | None = None
    item: int = 0  # of the argument, if that is a list
    offset: int | None = None  # of the value in its storage; None for the output or the argument just as it is


class Swap(msgspec.Struct):
    """The other run's values, laid end to end, go to this run's."""

    sources: list[str]  # the names of kept tensors
    tap: Tap
    start: int = 0  # of this piece among all of this run's, in elements
    places: str | None = None  # the name of a tensor that says which of theirs each of this run's is, or -1


class SwapPlan(msgspec.Struct):
    keep: dict[str, Tap] = {}
    swaps: list[Swap] = []


PLAN, SWAPPED = "plan.json", "swapped"
REAL, COMPLEX = "real", "complex"  # the key in a kept file. Complex numbers have a last axis for their two parts


def site_key(site: Site) -> str:
    lines = [(frame.file, frame.line) for frame in site.frames]
    return hashlib.sha256(ascii((site.module, site.backward, lines)).encode()).hexdigest()[:16]


def write_plan(folder: Path, plan: SwapPlan) -> None:
    (folder / PLAN).write_bytes(msgspec.json.encode(plan))
    (folder / SWAPPED).write_bytes(b"")


def read_plan(folder: Path) -> SwapPlan:
    return msgspec.json.decode((folder / PLAN).read_bytes(), type=SwapPlan)


def kept_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.pt"


def swaps_made(folder: Path) -> int:
    """The program appends a byte for each."""
    return (folder / SWAPPED).stat().st_size
