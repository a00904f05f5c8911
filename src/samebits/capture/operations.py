"""Builds the record of one operation: what it reads before it runs, and what it wrote afterwards."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from samebits.capture import decisions
from samebits.capture.arguments import encoded
from samebits.capture.dataflow import Dataflow
from samebits.capture.drafts import Draft
from samebits.capture.duplicates import count_duplicates
from samebits.capture.fingerprints import FEW_ROWS, MANY_ROWS, NO_ROWS, Fingerprinter
from samebits.capture.geometry import PLAIN_TYPES, dense_parts, geometry_of, is_dense_tensor
from samebits.capture.grading.sample import Sample
from samebits.capture.kept_tensors import KeptTensors
from samebits.capture.roles import Role
from samebits.capture.seeding import Seeding
from samebits.capture.session import Session
from samebits.intercept.operators import Operator, tensors_in
from samebits.machine.flags import current_flags, raw_flags
from samebits.operators.products import TRANSFORMERS
from samebits.recording.dtypes import element_type
from samebits.recording.records import Grade, Operation, Read, Site

# A site's first calls are graded, and after those one in so many. No precision flag bears on pointwise operations.
_SCHEDULE = 3, 16
_POINTWISE_SCHEDULE = 1, 64
_MOST_COUNTED_SITES = 50_000
_MOST_UNGRADED_BYTES = 8 << 20
_STRIDED = torch.strided


class OperationRecorder:
    def __init__(self, session: Session) -> None:
        fingerprinter = Fingerprinter(session.options.private)
        self.streams = fingerprinter.streams
        self.dataflow = Dataflow(session.writer, fingerprinter, session.left_onnx, may_wait=session.options.full)
        self.seeding = Seeding()
        self._session = session
        self._writer = session.writer
        self._kept = KeptTensors(session.writer, session.options.full_bytes) if session.options.full else None
        self._flags: object = None
        self._ungraded: list[Callable[[], None]] = []
        self._ungraded_bytes = 0
        self._calls: dict[tuple[Site, Operator, object], int] = {}

    def start(
        self, name: str, named: dict[str, Any], unread: frozenset[str], site: Site, thread: int, selects: bool = False
    ) -> Draft:
        arguments: dict[str, Any] = {}
        draft = Draft(Operation(name, self._writer.number_of(site), arguments, (), (), thread), site, named, selects)
        reads = draft.reads
        for key, value in named.items():
            kind = type(value)
            if key in unread:
                arguments[key] = encoded(value, self._blank)
            elif kind in PLAIN_TYPES and value.layout is _STRIDED and not value.is_nested and not selects:
                arguments[key] = {"tensor": len(reads)}  # as `_read` would, without its calls
                reads.append(self.dataflow.read(value, site, thread))
                draft.inputs.append(value)
            elif kind is float or kind is bool or value is None:
                arguments[key] = value
            else:
                arguments[key] = encoded(value, functools.partial(self._read, draft))
        if self._kept is not None:
            keys = [self._kept.keep_read(tensor, read) for tensor, read in zip(draft.inputs, draft.reads)]
            draft.add_details(kept_reads=keys)
        return draft

    def _read(self, draft: Draft, tensor: torch.Tensor) -> dict[str, int]:
        position = len(draft.reads)
        if is_dense_tensor(tensor):
            draft.reads.append(self.dataflow.read(tensor, draft.site, draft.operation.thread, draft.selects))
            if draft.selects and (allocation := self.dataflow.allocation_if_unfilled(tensor)) is not None:
                draft.add_details(unfilled=self._writer.number_of(allocation))
            draft.inputs.append(tensor)
            return {"tensor": position}
        draft.is_dense = False
        for part in self._parts(tensor):
            draft.reads.append(self.dataflow.read(part, draft.site, draft.operation.thread))
            draft.inputs.append(part)
        return {"parts": position}

    def _blank(self, tensor: torch.Tensor) -> dict[str, int]:
        return {"blank": self._writer.number_of(geometry_of(tensor).layout)} if is_dense_tensor(tensor) else {}

    def _parts(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = dense_parts(tensor)
        if parts is None:
            self._session.note_unseen(f"tensors of the class {type(tensor).__name__}, whose data could not be read")
        return parts or []

    def measure_before(self, draft: Draft, operator: Operator, role: Role) -> None:
        if role.is_random:
            named = draft.named = operator.defaults | draft.named
            tensors = tensors_in(list(named.values()))
            device = named.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            state = named["generator_state"] = decisions.generator_state(named, device)
            if state is not None:
                draft.add_details(**decisions.state_details(state, device))
                is_default = named.get("generator") in (None, torch.default_generator)
                if is_default and (seeded_at := self.seeding.take()) is not None:
                    draft.add_details(seeded_at=self._writer.number_of(seeded_at))
        is_gradable = draft.is_dense or operator.name in TRANSFORMERS  # a padded batch reaches those nested
        if role.grader is not None and is_gradable and self._is_due_a_grade(draft, operator):
            draft.sample = role.grader(operator.defaults | draft.named)

    def _is_due_a_grade(self, draft: Draft, operator: Operator) -> bool:
        inputs = draft.inputs
        if not inputs:
            return False
        key = draft.site, operator, (inputs[0].dtype, *map(torch.Tensor.is_contiguous, inputs))
        if len(self._calls) > _MOST_COUNTED_SITES:
            self._calls.clear()
        calls = self._calls[key] = self._calls.get(key, 0) + 1
        always, every = _POINTWISE_SCHEDULE if "pointwise" in operator.tags else _SCHEDULE
        if calls > always and calls % every:
            return False
        if any(tensor.is_complex() for tensor in inputs) or any(read.value < 0 for read in draft.reads):
            return False
        if ("pointwise" not in operator.tags or calls == 1) and (flags := raw_flags()) != self._flags:
            self._flags = flags
            changed = self._session.update_facts(current_flags())
            if changed and self._writer.operations:
                self._calls.clear()  # earlier grades say nothing of the new settings
        return True

    def finish(
        self, draft: Draft, operator: Operator, role: Role, result: Any, landing: torch.Tensor | None = None
    ) -> None:
        """`landing` is what the result will hold, if it is a copy that is still on its way."""
        # Gradients and what an optimiser updates in place belong to no one sample.
        is_landmark = role.is_landmark or (role.may_add_a_bias and getattr(draft.named.get("other"), "ndim", 0) == 1)
        rows = NO_ROWS if draft.site.backward or operator.written_names else MANY_ROWS if is_landmark else FEW_ROWS
        if role.has_plain_output and type(result) in PLAIN_TYPES and landing is None and self._kept is None:
            draft.operation.reads = tuple(draft.reads)
            if is_dense_tensor(result) and self.dataflow.add_whole(draft.operation, result, rows):
                if draft.sample is not None or (draft.is_dense and (role.margins or role.places)):
                    self._measure_after(draft, operator, role, result)
                return
        returned = outputs = tensors_in(result if role.real_outputs is None else role.real_outputs(draft.named, result))
        if role.written_names and draft.named.get("training") is not False:
            for name in role.written_names:
                if (value := draft.named.get(name)) is not result:
                    outputs = outputs + [t for t in tensors_in(value) if not any(t is other for other in returned)]
        if outputs and outputs[0].is_meta:
            return
        self.add(draft, outputs, role.scratch_outputs, operator.is_custom, role.blanks, rows, landing)
        if outputs and (draft.sample is not None or (draft.is_dense and (role.margins or role.places))):
            self._measure_after(draft, operator, role, result if returned else outputs[0])

    def add(
        self,
        draft: Draft,
        outputs: list[torch.Tensor],
        scratch: frozenset[int] = frozenset(),
        has_parts: bool = False,
        blanks: bool = False,
        rows: int = NO_ROWS,
        landing: torch.Tensor | None = None,
    ) -> None:
        operation, dataflow = draft.operation, self.dataflow
        written, writes = [], []
        for position, output in enumerate(outputs):
            for part in (output,) if is_dense_tensor(output) else self._parts(output):
                if has_parts and dataflow.is_known(part):
                    # Made by the operations inside it, or left unwritten by them. A workspace may be written in part.
                    draft.reads.append(dataflow.read(part, draft.site, operation.thread, selects=True))
                written.append(part)
                wanted = rows if part is outputs[0] else NO_ROWS
                writes.append(dataflow.describe(part, position not in scratch, wanted, landing))
        operation.reads, operation.writes = tuple(draft.reads), tuple(writes)
        if self._kept is not None:
            self._keep_outputs(operation, written if landing is None else [_laid_out_like(written[0], landing)])
        dataflow.add(operation, written, draft.site, blanks)
        if landing is not None and landing.numel():
            dataflow.in_flight(written[0], writes[0])

    def _keep_outputs(self, operation: Operation, written: list[torch.Tensor]) -> None:
        assert self._kept is not None and operation.details is not None
        keys: Any = [self._kept.keep(tensor) for tensor in written]
        operation.details["kept_writes"] = keys
        if None in keys or None in operation.details["kept_reads"]:  # type: ignore[operator]
            limit = f"{self._kept.most_bytes / 1e9:g} GB"
            self._session.note_unseen(
                f"operations whose tensors were not kept (quantised, or over the limit of {limit})"
            )

    def _measure_after(self, draft: Draft, operator: Operator, role: Role, result: Any) -> None:
        operation = draft.operation
        if not tensors_in(result)[0].numel():
            return
        sample: Sample | None = draft.sample(result) if draft.sample is not None else None
        if sample is not None:
            unit = element_type(str(tensors_in(result)[0].dtype).removeprefix("torch.")).unit
            is_rounded_once = draft.is_rounded_once

            def grade(*host: torch.Tensor) -> None:
                operation.grade = found = sample.finish(*host)
                if found is not None and is_rounded_once:  # the sample has only the rounded inputs
                    operation.grade = Grade(min(found.error, unit / 2), found.cancellation)

            if all(tensor.is_cpu for tensor in sample.tensors):
                self._ungraded.append(functools.partial(grade, *sample.tensors))
                self._ungraded_bytes += sum(tensor.nbytes for tensor in sample.tensors)
            else:
                self.streams.when_on_host(sample.tensors, grade)
            if self._ungraded_bytes > _MOST_UNGRADED_BYTES:
                self.grade_samples()
        figures: dict[str, torch.Tensor] = {}
        if role.margins is not None and draft.inputs[0].is_floating_point() and not self._session.options.private:
            figures = role.margins(operator.name, operator.defaults | draft.named, result)
        if role.places and (count := count_duplicates(role.places, operator.defaults | draft.named)) is not None:
            figures = {"duplicates": count}

        def keep(*host: torch.Tensor) -> None:
            draft.add_details(**{key: tensor.tolist() for key, tensor in zip(figures, host)})

        if figures:
            self.streams.when_on_host(list(figures.values()), keep)

    def grade_samples(self) -> None:
        """Many at a time: right after a large kernel has emptied the caches, each would take twice as long."""
        ungraded, self._ungraded, self._ungraded_bytes = self._ungraded, [], 0
        for grade in ungraded:
            try:
                grade()
            except Exception as error:
                self._session.note_failure("an own error", error)

    def add_result(
        self,
        name: str,
        tensor: torch.Tensor,
        site: Site,
        thread: int,
        arguments: dict[str, Any],
        computed_from: tuple[Read, ...] | None = None,
    ) -> None:
        """A value that the program looks at. Its memory goes on holding what it held."""
        parts = [tensor] if is_dense_tensor(tensor) else [part.detach() for part in self._parts(tensor)]
        reads = computed_from or tuple(self.dataflow.read(part, site, thread) for part in parts)
        rows = MANY_ROWS if is_dense_tensor(tensor) and arguments.get("how") != "save" else NO_ROWS
        writes = tuple(self.dataflow.describe(part, rows=rows) for part in parts)
        self._writer.add_operation(Operation(name, self._writer.number_of(site), arguments, reads, writes, thread))
        if arguments.get("how") == "numpy" and is_dense_tensor(tensor):
            self._session.left_pytorch.offer(writes[0].fingerprint, geometry_of(tensor).layout, reads[0])


def _laid_out_like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu").copy_(values)
