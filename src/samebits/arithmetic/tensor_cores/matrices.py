"""One batch of matrix products on tensor cores, by the fast form if it can be had."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.arithmetic.exact.primitives.jit import in_parallel, load
from samebits.arithmetic.gpus import Adder
from samebits.arithmetic.tensor_cores import rule as plain
from samebits.arithmetic.tensor_cores.rule import Array, Rule
from samebits.arithmetic.tf32 import round_to_tf32

FORMATS = {
    torch.float32: "tf32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "float8",
    torch.float8_e5m2: "float8",
}
_LEAST_WORK_FOR_A_THREAD = 1 << 21  # multiplications
_SAFE_SUM = 2.0**126
# The kernel works in float32, where it cannot align terms to places below 2**-126. Operands that are all smaller than
# this are scaled up to it, which changes nothing else about the rule.
_SMALL_OPERAND = 2.0**-24


def fast_form() -> Any:
    return load("samebits.arithmetic.tensor_cores.kernel")


def multiply(
    left: Tensor,
    right: Tensor,
    adders: Mapping[str, Adder | None],
    start: Tensor | None = None,
    has_float16_total: bool = False,
) -> Tensor:
    """start + left[batch, rows, terms] @ right[batch, terms, columns], in float32. The work is done on the CPU."""
    adder = adders[FORMATS[left.dtype]]
    assert adder is not None
    device, least = left.device, [round(math.log2(torch.finfo(each.dtype).smallest_normal)) for each in (left, right)]
    if not left.numel() or not right.numel():
        return torch.zeros(*left.shape[:2], right.shape[2], dtype=torch.float32, device=device)
    operands = [
        round_to_tf32(each) if each.dtype == torch.float32 else each.float() for each in (left.cpu(), right.cpu())
    ]
    sizes = [max(-low.item(), high.item()) for low, high in (_extremes(each) for each in operands)]
    # No measurement covers infinities, NaNs or overflow. An ordinary product says where they land.
    ordinary = None
    if not sizes[0] * sizes[1] * left.shape[2] < _SAFE_SUM:
        ordinary = torch.bmm(*operands)
        operands = [each.nan_to_num(0, 0, 0) for each in operands]
    shifts = [round(math.log2(_SMALL_OPERAND / size)) if 0 < size < _SMALL_OPERAND else 0 for size in sizes]
    a, b = (each * 2.0**shift if shift else each for each, shift in zip(operands, shifts))
    rule = Rule(adder, (least[0] + shifts[0], least[1] + shifts[1]), has_float16_total)
    totals = _add_products(None if start is None else start.cpu() * 2.0 ** sum(shifts), a, b, rule)
    if any(shifts):
        totals = (totals.double() * 2.0 ** -sum(shifts)).float()
    if ordinary is not None:
        totals = torch.where(ordinary.isfinite(), totals, ordinary)
    return totals.to(device)


def _extremes(operand: Tensor) -> tuple[Tensor, Tensor]:
    in_memory_order = operand.permute(sorted(range(3), key=operand.stride, reverse=True))
    return torch.aminmax(in_memory_order)


def _array(tensor: Tensor) -> Array:
    # The method as PyTorch defines it: samebits wraps `Tensor.numpy` to see the program's results.
    return super(Tensor, tensor.detach()).numpy()


def _add_products(start: Tensor | None, left: Tensor, right: Tensor, rule: Rule) -> Tensor:
    (batches, rows, terms), columns = left.shape, right.shape[2]
    kernel = fast_form()
    if kernel is None:
        totals = left.new_zeros(batches, rows, columns) if start is None else start.clone()
        with np.errstate(over="ignore"):
            plain.add_products(_array(totals), _array(left), _array(right), rule)
        return totals
    if columns < min(rows, kernel.LANES):  # most lanes would idle
        turned = rule._replace(least_exponents=rule.least_exponents[::-1])
        return _add_products(None if start is None else start.mT, right.mT, left.mT, turned).mT
    spare_terms, spare_columns = -terms % rule.adder.block, -columns % kernel.LANES
    left, right = _padded(left, 0, spare_terms).contiguous(), _padded(right, spare_terms, spare_columns)
    panels = right.unflatten(2, (-1, kernel.LANES)).transpose(1, 2).contiguous()
    totals = left.new_zeros(batches, rows, right.shape[2])
    if start is not None:
        totals[:, :, :columns] = start
    parts = max(1, min(torch.get_num_threads(), totals.numel() * terms // _LEAST_WORK_FOR_A_THREAD))
    arguments = _array(totals), _array(left), _array(panels), rule.least_exponents
    jobs = [(*arguments, part, parts) for part in range(parts)]
    in_parallel(kernel.kernel_for(rule.adder, rule.has_float16_total), jobs)
    return totals[:, :, :columns]


def _padded(matrices: Tensor, rows: int, columns: int) -> Tensor:
    return torch.constant_pad_nd(matrices, (0, columns, 0, rows)) if rows or columns else matrices
