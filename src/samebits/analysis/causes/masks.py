"""How much an attention lets its queries see. Masks have too many forms to match, but their effect can be counted."""

import math
from typing import NamedTuple

from samebits.analysis import measure
from samebits.analysis.causes.side import Side
from samebits.operators import MASKS

_LEAST_MASK_VALUE = 1e4
_MASK_ARGUMENTS = "attn_mask", "attn_bias"


class Attention(NamedTuple):
    position: int  # of the operation that applies the mask
    queries: int  # over all heads and calls
    visible: int | None  # pairs of a query and a key


def attention_in(side: Side) -> Attention | None:
    for family in ("attention", "softmax", "exp"):
        if calls := [index for index in side.main_path if side.run.kind_at(index).family == family]:
            counts = [(_of_fused if family == "attention" else _of_weights)(side, index) for index in calls]
            visible = [count for _, count in counts if count is not None]
            index = calls[0] if family == "attention" else _masking(side, calls[0])
            return Attention(index, sum(n for n, _ in counts), sum(visible) if len(visible) == len(calls) else None)
    return None


def _masking(side: Side, softmax: int) -> int:
    """The last operation before the softmax that brings something into the scores from the side."""
    for index in (each for each in reversed(side.main_path) if each < softmax):
        kind, reads = side.run.kind_at(index), side.recording.reads_at(index)
        is_from_the_side = any(v >= 0 and not side.run.is_activation(v) and side.run.size_of(v) > 1 for v in reads)
        if kind.family in (*MASKS, "baddbmm") or (is_from_the_side and kind.family in ("add", "sub")):
            return index
        if kind.is_weighted:
            break
    return softmax


def _of_weights(side: Side, index: int) -> tuple[int, int | None]:
    """What is masked gets a weight of exactly zero."""
    value = side.recording.first_values[index]
    layout = side.recording.layout_of(value)
    return math.prod(layout.shape[:-1]), layout.size - measure.summary(side.run, value).zeros


def _of_fused(side: Side, index: int) -> tuple[int, int | None]:
    operation = side.recording[index]
    query, key = (side.recording.layouts[read.layout].shape for read in operation.reads[:2])
    queries, length, keys = math.prod(query[:-1]), query[-2], key[-2]
    if operation.arguments.get("is_causal"):
        return queries, math.prod(query[:-2]) * sum(min(place + 1, keys) for place in range(length))
    given = (operation.arguments.get(name) for name in _MASK_ARGUMENTS)
    position = next((each["tensor"] for each in given if isinstance(each, dict) and "tensor" in each), None)
    if position is None:
        return queries, queries * keys
    read = operation.reads[position]
    if read.value < 0 or side.recording.layout_of(read.value).shape[-1:] != (keys,):
        return queries, None  # it reads a slice, whose counts are not known
    found, size = measure.summary(side.run, read.value), side.run.size_of(read.value)
    hidden = found.infinities + found.huge or (size - found.zeros) * (found.largest >= _LEAST_MASK_VALUE)
    return queries, round(queries * keys * (1 - hidden / size))
