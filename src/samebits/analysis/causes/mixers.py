"""The operations through which one row of a batch can change another."""

import math

from samebits.analysis.causes.side import Side
from samebits.operators import MATRIX_PRODUCTS, MIX_ROWS, PADS, REDUCTIONS

_WINDOWS = ("convolution", "avg_pool2d")


def mixers_of(side: Side) -> list[int]:
    in_this_pass = (i for i in side.computations if side.site.backward or not side.recording.site_at(i).backward)
    found = [index for index in in_this_pass if _mixes_rows(side, index)]
    # A window reaches the padding only at the edge, where zeros may be just what it expects.
    return sorted(found, key=lambda index: side.run.kind_at(index).family in _WINDOWS)


def _mixes_rows(side: Side, index: int) -> bool:
    family, operation = side.run.kind_at(index).family, side.recording[index]
    if all(map(side.run.is_discrete, side.recording.values_at(index))):
        return False  # it counts lengths or positions
    if family in REDUCTIONS and operation.reads:  # a norm reduces along each row
        rank, dims = len(side.recording.layouts[operation.reads[0].layout].shape), operation.arguments.get("dim")
        if rank == 1 and len(side.pieces) > 1 and len(side.layout.shape) == 1 < side.layout.size:
            return False  # each call has one token
        return rank < 2 or dims not in ([-1], [rank - 1], -1, rank - 1) or side.run.size_of(side.value) == 1
    if family == "convolution" and len(operation.reads) > 1:
        return math.prod(side.recording.layouts[operation.reads[1].layout].shape[2:]) > 1  # or it is a linear layer
    if family in MATRIX_PRODUCTS and side.run.matrices_at(index):
        return False  # a linear layer
    if family in PADS:  # one that takes away as much as it adds shifts a sequence
        amounts = operation.arguments.get("pad")
        return (
            isinstance(amounts, list)
            and any(amounts)
            and side.run.first_size(index) == side.run.sizes[operation.reads[0].layout]
        )
    return family in MIX_ROWS or family.removesuffix("_backward") in MIX_ROWS
