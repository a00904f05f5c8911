"""The layer that keeps one run's values, and puts them in the place of another's."""

import collections
import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from samebits.capture.roles import role_of
from samebits.experiments.compare.plan import COMPLEX, REAL, SWAPPED, Address, Swap, Tap, kept_file, read_plan, site_key
from samebits.intercept.layers import Call, Layer, Proceed
from samebits.intercept.mode import intercepting
from samebits.intercept.operators import tensors_in

_save = safetensors.torch.save  # the recorder would take `save_file` for one of the program's results


def swapping(folder: str) -> AbstractContextManager[None]:
    return intercepting(_Swapper(Path(folder)))


class _Swapper(Layer):
    is_observer = is_last_observer = True

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        plan = read_plan(folder)
        self._work: dict[Address, list[tuple[Tap, str | Swap]]] = collections.defaultdict(list)
        for name, tap in plan.keep.items():
            self._work[tap.address].append((tap, name))
        for swap in plan.swaps:
            self._work[swap.tap.address].append((swap.tap, swap))
        self._operators = {address.operator for address in self._work}
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._lock = threading.Lock()
        self._site_key = functools.cache(site_key)

    def handle(self, call: Call, proceed: Proceed) -> Any:
        if call.operator.full_name not in self._operators:
            return proceed(call)
        due = list(self._due(call))
        for part, tap, work in due:
            if tap.argument is not None:
                call = self._at_argument(call, tap.argument, tap.item if part is None else part, tap, work)
        result = proceed(call)
        for part, tap, work in due:
            if tap.argument is None:
                written = [call.named().get(name) for name in call.operator.written_names]
                outputs = tensors_in(result) or tensors_in(written)
                for output in outputs[tap.output if part is None else part :][:1]:
                    self._at_output(output, tap, work)
        return result

    def _due(self, call: Call) -> Iterator[tuple[int | None, Tap, str | Swap]]:
        """A recording has a `_foreach` call as one call for each tensor."""
        key = call.operator.full_name, self._site_key(call.site)
        parts: list[int | None] = [None]
        if role_of(call.operator).is_per_tensor:
            parts = list(range(len(next(each for each in call.args if isinstance(each, list | tuple)))))
        with self._lock:
            first = self._calls[key]
            self._calls[key] += len(parts)
        for number, part in enumerate(parts, first):
            yield from ((part, tap, work) for tap, work in self._work.get(Address(*key, number), ()))

    def _at_output(self, output: torch.Tensor, tap: Tap, work: str | Swap) -> None:
        if tap.offset is not None:
            try:
                output = output.as_strided(tap.layout.shape, tap.layout.strides, tap.offset)
            except RuntimeError:  # this run has other sizes here
                return
        if tuple(output.shape) == tap.layout.shape and (values := self._do(work, output)) is not None:
            output.copy_(values)

    def _at_argument(self, call: Call, name: str, item: int, tap: Tap, work: str | Swap) -> Call:
        """The call gets a copy, since the program's weights and data must stay as they are for its next run."""
        given = call.named().get(name)
        view = given[item] if isinstance(given, list | tuple) else given
        if type(view) not in (torch.Tensor, torch.nn.Parameter) or view is None:
            return call
        try:
            whole = view if tap.offset is None else view.as_strided(tap.layout.shape, tap.layout.strides, tap.offset)
            if (changed := self._do(work, whole)) is None:
                return call
            if tap.offset is not None:
                copy = view.new_empty_strided(tap.layout.shape, tap.layout.strides).copy_(changed)
                changed = copy.as_strided(view.shape, view.stride(), int(view.storage_offset()) - tap.offset)
        except RuntimeError:  # this run has other sizes here
            return call
        if name in call.operator.written_names:
            view.copy_(changed)
            return call
        new = [*given[:item], changed, *given[item + 1 :]] if isinstance(given, list | tuple) else changed
        if name in call.kwargs:
            return call.changed(call.args, call.kwargs | {name: new})
        position = call.operator.argument_names.index(name)
        return call.changed((*call.args[:position], new, *call.args[position + 1 :]), call.kwargs)

    def _do(self, work: str | Swap, own: torch.Tensor) -> torch.Tensor | None:
        """Returns what is to take the place of `own`, if anything is."""
        if own.is_quantized or own.layout is not torch.strided:
            return None
        if isinstance(work, str):
            kept_file(self._folder, work).write_bytes(_packed(own.detach().cpu()))
            return None
        files = [kept_file(self._folder, name) for name in work.sources]
        if not all(file.exists() for file in files):
            return None
        theirs = torch.cat([_unpacked(file).flatten() for file in files]).to(own.device, own.dtype)
        with open(self._folder / SWAPPED, "ab") as tally:
            tally.write(b".")
        piece = slice(work.start, work.start + own.numel())
        if work.places is None:
            return theirs[piece].view(own.shape)
        places = _unpacked(kept_file(self._folder, work.places))[piece].to(own.device).view(own.shape)
        return torch.where(places >= 0, theirs[places], own.detach())


def _packed(tensor: torch.Tensor) -> bytes:
    """In a type that NumPy has."""
    if tensor.is_complex():
        return _save({COMPLEX: torch.view_as_real(tensor.resolve_conj()).contiguous()})
    is_narrow = tensor.is_floating_point() and tensor.element_size() < torch.float32.itemsize
    return _save({REAL: (tensor.float() if is_narrow else tensor).contiguous()})


def _unpacked(file: Path) -> torch.Tensor:
    kept = safetensors.torch.load(file.read_bytes())
    return torch.view_as_complex(kept[COMPLEX]) if COMPLEX in kept else kept[REAL]
