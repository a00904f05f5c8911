"""What one recording says by itself."""

import math
from dataclasses import dataclass

from samebits.analysis.causes.wrong_kernel import allowed_error
from samebits.analysis.trace.jobs import Job
from samebits.analysis.trace.results import liveness, with_results
from samebits.analysis.trace.trace import DEAD, Trace
from samebits.machine.extensions import extension_problems
from samebits.numerics.own_errors import allowed_roundings, has_size_of_tf32
from samebits.recording import fingerprint
from samebits.recording.dtypes import element_bytes, element_type
from samebits.recording.reader import Recording
from samebits.recording.records import OUTSIDE_WRITE, UNINITIALISED, WATCH, Grade, Layout, Site

_MOST_RESULTS = 20
_BFLOAT16_OVER_TF32 = 8  # in the size of their errors


@dataclass
class OwnError:
    """The worst grade of one operator at one site."""

    op: str
    site: Site
    layout: Layout
    error: float
    cancellation: float
    flag: str | None  # a `Grade.operands`, "wrong-kernel", "narrowed" (the format is not known) or "underflow"


@dataclass
class MemoryEvent:
    site: Site
    layout: Layout
    count: int = 1


@dataclass
class InspectedResult:
    name: str  # as it is watched, or how it left PyTorch
    site: Site | None  # None if it is watched
    layout: Layout
    value: float | None  # if it is one number, and the recording is not private
    nans: int
    infinities: int


@dataclass
class Held:
    """What its owner may not want to share."""

    whole_tensors: int
    source_lines: int
    written_files: list[str]


@dataclass
class Inspection:
    recording: Recording
    operations: int  # its child processes' too
    backward_operations: int
    results: list[InspectedResult]  # the last ones
    graded: int
    own_errors: list[OwnError]  # wrong kernels first, then the largest against their type's rounding
    uninitialised: list[MemoryEvent]
    outside_writes: list[MemoryEvent]
    extension_problems: list[str]
    held: Held
    full_bytes: int

    @property
    def steps(self) -> int:
        return max(each.step_count for each in (self.recording, *self.recording.children))

    @property
    def wrong_kernels(self) -> list[OwnError]:
        return [found for found in self.own_errors if found.flag == "wrong-kernel"]

    @property
    def problems(self) -> int:
        return len(self.wrong_kernels) + len(self.uninitialised) + len(self.extension_problems)


def inspect(recording: Recording) -> Inspection:
    (run,) = with_results(Trace(Job(recording.path, recording)))
    job, recording = recording, run.recording
    graded, own_errors = _own_errors(run)
    return Inspection(
        job,
        len(recording),
        sum(recording.sites[site].backward for site in recording.site_numbers),
        _results(run),
        graded,
        own_errors,
        _memory_events(recording, _uninitialised_reads(run)),
        _memory_events(recording, recording.indices_named(OUTSIDE_WRITE)),
        extension_problems(recording.facts),
        _held(job),
        _full_bytes(run),
    )


def _results(run: Trace) -> list[InspectedResult]:
    recording, results = run.recording, []
    is_private = recording.header.private
    indices = run.watched or run.results
    for index in [index for index in indices if recording.values_at(index)][-_MOST_RESULTS:]:
        write = recording[index].writes[0]
        layout = recording.layouts[write.layout]
        result = InspectedResult(*_name_and_site(run, index), layout, None, 0, 0)
        if write.fingerprint:
            summary = fingerprint.summary_of(write.fingerprint, layout, is_private)
            result.nans, result.infinities = summary.nans, summary.infinities
            if layout.size * element_type(layout.dtype).parts == 1 and not is_private:
                result.value = fingerprint.whole_values(write.fingerprint, layout).item()
        results.append(result)
    return results


def _name_and_site(run: Trace, index: int) -> tuple[str, Site | None]:
    operation, kind = run.recording[index], run.kind_at(index)
    if operation.name == WATCH:
        return str(operation.arguments.get("name")), None
    return str(operation.arguments.get("how") if kind.is_result else kind.short_name), run.recording.site_at(index)


def _own_errors(run: Trace) -> tuple[int, list[OwnError]]:
    recording, count = run.recording, 0
    worst: dict[tuple[Site, str], OwnError] = {}
    for index, operation in enumerate(recording):
        grade = operation.grade
        if grade is not None and operation.writes:
            count += 1
            layout, flag = recording.layouts[operation.writes[0].layout], _flag(run, index, grade)
            name, site = run.kind_at(index).short_name, recording.site_at(index)
            found = OwnError(name, site, layout, grade.error, grade.cancellation, flag)
            worst[site, name] = max(worst.get((site, name), found), found, key=_severity)
    return count, sorted(worst.values(), key=_severity, reverse=True)


def _severity(found: OwnError) -> tuple[bool, float]:
    return found.flag == "wrong-kernel", found.error / (element_type(found.layout.dtype).unit or 1.0)


def _flag(run: Trace, index: int, grade: Grade) -> str | None:
    if grade.operands is not None:
        return grade.operands
    if not grade.error > allowed_error(run, index, grade):
        return None
    recording, family = run.recording, run.kind_at(index).family
    write = recording[index].writes[0]
    layout = recording.layouts[write.layout]
    unit = element_type(layout.dtype).unit
    if grade.error < unit * allowed_roundings(unit, grade.cancellation, 1):
        return None  # terms that cancel entirely leave nothing but rounding
    where = recording.name_at(index), family, layout.device, recording.facts_at(index)
    errors = grade.error, grade.error / _BFLOAT16_OVER_TF32
    if layout.dtype == "float32" and any(has_size_of_tf32(*where, error, grade.cancellation) for error in errors):
        return "narrowed"
    if write.fingerprint and fingerprint.summary_of(write.fingerprint, layout, recording.header.private).subnormals:
        return "underflow"
    return "wrong-kernel" if math.isfinite(grade.error) else None


def _uninitialised_reads(run: Trace) -> list[int]:
    """Without those that are overwritten unread: by a scatter, or as when an empty model is cast and then loaded."""
    recording = run.recording
    indices = [i for i in recording.indices_named(UNINITIALISED) if "overwritten" not in (recording[i].details or ())]
    levels = liveness(run, []) if indices else bytearray()
    return [index for index in indices if levels[index] != DEAD]


def _memory_events(recording: Recording, indices: list[int]) -> list[MemoryEvent]:
    events: dict[Site, MemoryEvent] = {}
    for index in indices:
        site = recording.site_at(index)
        if site in events:
            events[site].count += 1
        elif values := recording.values_at(index):
            events[site] = MemoryEvent(site, recording.layout_of(values[0]))
    return list(events.values())


def _held(recording: Recording) -> Held:
    sizes = (recording.layouts[layout].size for layout in recording.value_layouts)
    frames = {frame for site in recording.sites for frame in site.frames}
    return Held(
        sum(0 < size <= fingerprint.MOST_KEPT_WHOLE for size in sizes),
        sum(bool(frame.source) for frame in frames),
        [file.name for process in (recording, *recording.children) for file in process.written if file.lines],
    )


def _full_bytes(run: Trace) -> int:
    """Equal tensors are kept once. A part of a tensor that is read by itself is kept again, which this leaves out."""
    recording = run.recording
    sizes = [size * element_bytes(layout.dtype) for size, layout in zip(run.sizes, recording.layouts)]
    distinct = set(zip(recording.value_hashes, map(sizes.__getitem__, recording.value_layouts)))
    return sum(size for _, size in distinct)
