"""Fused CPU loops. They take addresses, because handing a tensor to NumPy makes its storage unresizable.

Strides count elements. Results are held in float32 whatever their format, which `scale` and `floor` describe.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from samebits.arithmetic.exact.primitives import formulas, rotations

_UNIT = 2.0**-53
_UNSURE = 0x7FC00001
_NAN = 0x7FC00000
_COLUMNS = 1024
_CACHED_ROWS = 32


def _compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)
        except RuntimeError:  # no folder can hold the cache
            return numba.njit(nogil=True, error_model="numpy", **options)(function)

    return decorate


def _pointer_to(element: Any) -> Any:
    def typed(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return intrinsic(typed)


_singles, _doubles, _words, _longs = map(_pointer_to, (types.float32, types.float64, types.int32, types.int64))


@intrinsic  # type: ignore[untyped-decorator]
def _add_atomically(context: Any, address: Any, amount: Any) -> Any:
    """Gives the value before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], args[1].type.as_pointer()), args[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@functools.cache
def for_threads(kernel: Callable[[int], None]) -> Any:
    """A C function that does one share of a job. `jit.share_out` describes the job's layout."""
    try:
        return numba.cfunc("void(int64)", cache=True, error_model="numpy")(kernel)
    except RuntimeError:
        return numba.cfunc("void(int64)", error_model="numpy")(kernel)


@_compiled()
def _take_share(job: int, batches: int, length: int) -> tuple[int, int, int, int]:
    """The first batch and their count, and the same along one more axis. Only one of the two is divided."""
    share, shares = _add_atomically(job, 1), _longs(job)[1]
    if batches % shares == 0 or batches > 4 * shares:
        first = batches * share // shares
        return first, batches * (share + 1) // shares - first, 0, length
    first = length * share // shares
    return 0, batches, first, length * (share + 1) // shares - first


@_compiled()
def _integers(job: int, count: int) -> Any:
    return numba.carray(_longs(job + 48), count)


@_compiled()
def _floats(job: int) -> tuple[float, float, float]:
    return _doubles(job)[3], _doubles(job)[4], _doubles(job)[5]


@_compiled()
def _report(job: int, unsure: int) -> None:
    _add_atomically(job + 16, unsure)


@_compiled(fastmath={"reassoc", "contract"})
def _add_in_any_order(total: float, term: float) -> float:
    return total + term


@_compiled(fastmath={"reassoc", "contract"})
def _add_product(total: float, a: float, b: float) -> float:
    return total + a * b


@_compiled()
def _power_of_two_below(x: float) -> Any:
    return np.int64(np.float64(x).view(np.int64) & (0x7FF << 52)).view(np.float64)


@_compiled()
def _rounded_bits(x: float, scale: float, floor: float) -> Any:
    if scale:
        pivot = min(max(_power_of_two_below(x), floor), 2.0**200) * scale
        x = math.copysign((x + pivot) - pivot, x)
    return np.float32(x).view(np.int32)


@_compiled()
def _settled_bits(near: float, bound: float, scale: float, floor: float) -> Any:
    low = _rounded_bits((near + 0.0) - bound, scale, floor)
    high = _rounded_bits(near + bound, scale, floor)
    return high if (low == high) & (bound < math.inf) else np.int32(_UNSURE)


@_compiled()
def _special_bits(x: float) -> Any:
    return np.int32(_NAN) if x != x else np.float32(x).view(np.int32)


@_compiled()
def _sliced(term: float, pivot: float, lower_pivot: float, high: float, middle: float, rest: float) -> Any:
    first = (term + pivot) - pivot
    term -= first
    second = (term + lower_pivot) - lower_pivot
    return (
        _add_in_any_order(high, first),
        _add_in_any_order(middle, second),
        _add_in_any_order(rest, abs(term - second)),
    )


@_compiled()
def _careful_dot(a: int, a_step: int, b: int, b_step: int, count: int, size: float, scale: float, floor: float) -> Any:
    """Adds up the first two slices of the terms without error. `size` is about the sum of their magnitudes, or more."""
    left, right = _singles(a), _singles(b)
    pivot = 8 * _power_of_two_below(size)
    lower_pivot = pivot * _UNIT * 8 * _power_of_two_below(float(count))
    high = middle = rest = 0.0
    if a_step == 1 and b_step == 1:
        for k in range(count):
            term = np.float64(left[k]) * np.float64(right[k])
            high, middle, rest = _sliced(term, pivot, lower_pivot, high, middle, rest)
    else:
        for k in range(count):
            term = np.float64(left[k * a_step]) * np.float64(right[k * b_step])
            high, middle, rest = _sliced(term, pivot, lower_pivot, high, middle, rest)
    total = high + middle
    if rest:
        return _settled_bits(total, 2 * rest + 4 * _UNIT * abs(total), scale, floor)
    part = total - high
    error = (high - (total - part)) + (middle - part)
    if error:
        bits = np.float64(total).view(np.int64)
        total = np.int64((bits - ((error < 0) != (total < 0))) | 1).view(np.float64)
    return _rounded_bits(total + 0.0, scale, floor)


def widen(job: int) -> None:
    """Copies matrices with contiguous rows to float64, adding to the sum of squares of each row or each column."""
    source, batches, rows, columns, batch_step, row_step, target, squares, along_rows = _integers(job, 9)
    first_batch, batch_count, first, count = _take_share(job, batches, rows if along_rows else columns)
    for batch in range(first_batch, first_batch + batch_count):
        narrow, wide = source + 4 * batch * batch_step, target + 8 * batch * rows * columns
        if along_rows:
            for i in range(first, first + count):
                row, copy, total = _singles(narrow + 4 * i * row_step), _doubles(wide + 8 * i * columns), 0.0
                for j in range(columns):
                    value = np.float64(row[j])
                    copy[j] = value
                    total = _add_product(total, value, value)
                _doubles(squares)[batch * rows + i] += total
        else:
            sums = np.zeros(count)  # its own, or the threads would fight for the cache line at their border
            for i in range(rows):
                row, copy = _singles(narrow + 4 * (i * row_step + first)), _doubles(wide + 8 * (i * columns + first))
                for j in range(count):
                    value = np.float64(row[j])
                    copy[j] = value
                    sums[j] = _add_product(sums[j], value, value)
            for j in range(count):
                _doubles(squares)[batch * columns + first + j] += sums[j]


def settle_products(job: int) -> None:
    """Rounds the products whose error bound allows it, and counts the others."""
    near, batches, rows, columns, row_norms, column_norms, out, batch_step, row_step = _integers(job, 9)
    scale, floor, error = _floats(job)
    first_batch, batch_count, first, count = _take_share(job, batches, rows)
    unsure = 0
    for batch in range(first_batch, first_batch + batch_count):
        norms = _doubles(column_norms + 8 * batch * columns)
        for i in range(first, first + count):
            row_bound = error * _doubles(row_norms)[batch * rows + i]
            values = _doubles(near + 8 * (batch * rows + i) * columns)
            bits = _words(out + 4 * (batch * batch_step + i * row_step))
            here = np.int32(0)
            for j in range(columns):
                settled = _settled_bits(values[j], row_bound * norms[j], scale, floor)
                bits[j] = settled
                here = np.int32(here + np.int32(settled == _UNSURE))
            if here:
                for j in range(columns):
                    if bits[j] == _UNSURE and not math.isfinite(values[j]):
                        bits[j] = _special_bits(values[j])
                        here -= 1
            unsure += int(here)
    _report(job, unsure)


@_compiled()
def _operands(job: int) -> Any:
    """Those of a product: its shape, then the address and the three strides of each factor and of the result."""
    n = _integers(job, 16)
    return (
        (n[0], n[1], n[2], n[3]),
        (n[4], (n[5], n[6], n[7])),
        (n[8], (n[9], n[10], n[11])),
        (n[12], (n[13], n[14], n[15])),
    )


def refine_products(job: int) -> None:
    (batches, rows, depth, columns), (a, a_strides), (b, b_strides), (out, strides) = _operands(job)
    row_norms, column_norms = _integers(job, 18)[16:]
    scale, floor, _ = _floats(job)
    first_batch, batch_count, first, count = _take_share(job, batches, rows)
    unsure = 0
    for batch in range(first_batch, first_batch + batch_count):
        for i in range(first, first + count):
            bits = _words(out + 4 * (batch * strides[0] + i * strides[1]))
            here = np.int32(0)
            for j in range(columns):
                here = np.int32(here + np.int32(bits[j] == _UNSURE))
            row = a + 4 * (batch * a_strides[0] + i * a_strides[1])
            j = 0
            while here:
                if bits[j] == _UNSURE:
                    column = b + 4 * (batch * b_strides[0] + j * b_strides[2])
                    size = _doubles(row_norms)[batch * rows + i] * _doubles(column_norms)[batch * columns + j]
                    bits[j] = _careful_dot(row, a_strides[2], column, b_strides[1], depth, size, scale, floor)
                    unsure += bits[j] == _UNSURE
                    here -= 1
                j += 1
    _report(job, unsure)


@_compiled()
def _dot(a: int, a_step: int, b: int, b_step: int, count: int) -> tuple[float, float]:
    left, right = _singles(a), _singles(b)
    total = size = 0.0
    if a_step == 1 and b_step == 1:
        for k in range(count):
            term = np.float64(left[k]) * np.float64(right[k])
            total, size = _add_in_any_order(total, term), _add_in_any_order(size, abs(term))
    elif a_step == 0 and b_step == 1:
        for k in range(count):
            term = np.float64(right[k])
            total, size = _add_in_any_order(total, term), _add_in_any_order(size, abs(term))
        total, size = total * left[0], size * abs(left[0])
    else:
        for k in range(count):
            term = np.float64(left[k * a_step]) * np.float64(right[k * b_step])
            total, size = total + term, size + abs(term)
    return total, size


@_compiled()
def _combine_rows(a: int, a_step: int, b: int, b_step: int, count: int, width: int, totals: Any, sizes: Any) -> None:
    left = _singles(a)
    totals[:width] = 0.0
    sizes[:width] = 0.0
    for k in range(0, count - 3, 4):
        f0, f1 = np.float64(left[k * a_step]), np.float64(left[(k + 1) * a_step])
        f2, f3 = np.float64(left[(k + 2) * a_step]), np.float64(left[(k + 3) * a_step])
        r0, r1 = _singles(b + 4 * k * b_step), _singles(b + 4 * (k + 1) * b_step)
        r2, r3 = _singles(b + 4 * (k + 2) * b_step), _singles(b + 4 * (k + 3) * b_step)
        for j in range(width):
            t0, t1, t2, t3 = f0 * r0[j], f1 * r1[j], f2 * r2[j], f3 * r3[j]
            totals[j] += (t0 + t1) + (t2 + t3)
            sizes[j] += (abs(t0) + abs(t1)) + (abs(t2) + abs(t3))
    for k in range(count - count % 4, count):
        f0, r0 = np.float64(left[k * a_step]), _singles(b + 4 * k * b_step)
        for j in range(width):
            t0 = f0 * r0[j]
            totals[j] += t0
            sizes[j] += abs(t0)


@_compiled()
def _thin_product(
    a: int, a_strides: Any, b: int, b_strides: Any, shape: Any, out: int, strides: Any, rounding: Any
) -> int:
    """A whole product that widens its operands in registers, for when each is read only a few times."""
    batches, rows, depth, columns = shape
    scale, floor = rounding
    error = (depth + 4) * _UNIT * 1.01
    totals, sizes = np.empty(min(columns, _COLUMNS)), np.empty(min(columns, _COLUMNS))
    by_rows = b_strides[2] == 1 and columns >= 8
    step = _COLUMNS if by_rows or rows == 1 else 16
    unsure = 0
    for batch in range(batches):
        for start in range(0, columns, step):
            width = min(step, columns - start)
            block = b + 4 * (batch * b_strides[0] + start * b_strides[2])
            for i in range(rows):
                row = a + 4 * (batch * a_strides[0] + i * a_strides[1])
                if by_rows:
                    _combine_rows(row, a_strides[2], block, b_strides[1], depth, width, totals, sizes)
                else:
                    for j in range(width):
                        totals[j], sizes[j] = _dot(row, a_strides[2], block + 4 * j * b_strides[2], b_strides[1], depth)
                bits = _words(out + 4 * (batch * strides[0] + i * strides[1] + start))
                for j in range(width):
                    bits[j] = _settled_bits(totals[j], error * sizes[j], scale, floor)
                for j in range(width):
                    if bits[j] != _UNSURE:
                        continue
                    if math.isfinite(totals[j]):
                        column = block + 4 * j * b_strides[2]
                        bits[j] = _careful_dot(row, a_strides[2], column, b_strides[1], depth, sizes[j], scale, floor)
                        unsure += bits[j] == _UNSURE
                    else:
                        bits[j] = _special_bits(totals[j])
    return unsure


def thin_product(job: int) -> None:
    (batches, rows, depth, columns), (a, a_strides), (b, b_strides), (out, strides) = _operands(job)
    scale, floor, _ = _floats(job)
    first_batch, batch_count, first, count = _take_share(job, batches, columns)
    a += 4 * first_batch * a_strides[0]
    b += 4 * (first_batch * b_strides[0] + first * b_strides[2])
    out += 4 * (first_batch * strides[0] + first)
    shape = batch_count, rows, depth, count
    _report(job, _thin_product(a, a_strides, b, b_strides, shape, out, strides, (scale, floor)))


def settle_values(job: int) -> None:
    """Rounds values that are known to within a relative allowance, and counts those for which that is not enough."""
    near, length, out = _integers(job, 3)
    scale, floor, allowance = _floats(job)
    _, _, first, count = _take_share(job, 1, length)
    values, bits = _doubles(near + 8 * first), _words(out + 4 * first)
    unsure = np.int32(0)
    for i in range(count):
        value = values[i]
        low = _rounded_bits(value * (1 - allowance), scale, floor)
        high = _rounded_bits(value * (1 + allowance), scale, floor)
        settled = np.int32(_NAN) if value != value else high if low == high else np.int32(_UNSURE)
        bits[i] = settled
        unsure = np.int32(unsure + np.int32(settled == _UNSURE))
    _report(job, int(unsure))


@_compiled()
def _store(out: Any, i: int, value: Any) -> None:
    out[i] = np.float32(value).view(np.int32) if value == value else np.int32(_NAN)


@_compiled()
def pointwise(formula: int, count: int, target: int, first: int, second: int, third: int, number: float) -> bool:
    """One of `formulas`, in float32. Declines if the target overlaps an operand without being it."""
    if not (target and first and second and third):
        return False
    if 0 < abs(target - second) < 4 * count or 0 < abs(target - third) < 4 * count:
        return False
    out, x, y, z, c = _words(target), _singles(first), _singles(second), _singles(third), np.float32(number)
    for i in range(count):
        if formula == formulas.ADD:
            value = x[i] + y[i] * c
        elif formula == formulas.ADD_NUMBER:
            value = x[i] + c
        elif formula == formulas.MULTIPLY:
            value = x[i] * y[i]
        elif formula == formulas.MULTIPLY_BY_NUMBER:
            value = x[i] * c
        elif formula == formulas.DIVIDE:
            value = x[i] / y[i]
        elif formula == formulas.DIVIDE_BY_NUMBER:
            value = x[i] / c
        elif formula == formulas.ADD_PRODUCT:
            value = x[i] + y[i] * c * z[i]
        elif formula == formulas.ADD_QUOTIENT:
            value = x[i] + y[i] * c / z[i]
        elif formula == formulas.LERP:
            value = (y[i] - x[i]) * c + x[i] if abs(c) < 0.5 else (y[i] - x[i]) * (c - np.float32(1)) + y[i]
        elif formula == formulas.SQUARE_ROOT:
            value = np.sqrt(x[i])
        elif formula == formulas.RELU:
            value = np.float32(0) if x[i] <= 0 else x[i]
        else:
            value = np.float32(0) if y[i] <= c else x[i]
        _store(out, i, value)
    return True


@_compiled()
def small_product(
    rows: int, depth: int, columns: int, a: int, a_0: int, a_1: int, b: int, b_0: int, b_1: int, bias: int, out: int
) -> bool:
    """Of two float32 matrices, plus a dense row unless `bias` is 0. Says whether every result was settled."""
    shape, strides = (1, rows, depth, columns), (0, columns, 1)
    if not (a and b) or _thin_product(a, (0, a_0, a_1), b, (0, b_0, b_1), shape, out, strides, (0.0, 0.0)):
        return False
    for i in range(rows if bias else 0):
        row = out + 4 * i * columns
        for j in range(columns):
            _store(_words(row), j, _singles(row)[j] + _singles(bias)[j])
    return True


@_compiled()
def fourier_pass(source: int, target: int, roots: int, length: int, radix: int, rest: int, width: int) -> None:
    """The same operations in the same order as `fourier._pass`."""
    plane = 8 * radix * rest * width
    cosines, sines = _doubles(roots), _doubles(roots + 8 * length)
    for i in range(rest):
        for k in range(radix):
            out = target + 8 * (i * radix + k) * width
            real, imaginary = _doubles(out), _doubles(out + plane)
            for j in range(1, radix):
                power = j * k % radix * (length // radix)
                c, s = cosines[power], sines[power]
                term = source + 8 * (j * rest + i) * width
                x, y = _doubles(term), _doubles(term + plane)
                if j == 1:
                    first_x, first_y = _doubles(source + 8 * i * width), _doubles(source + 8 * i * width + plane)
                    for n in range(width):
                        a, b = x[n], y[n]
                        real[n], imaginary[n] = first_x[n] + (a * c - b * s), first_y[n] + (b * c + a * s)
                else:
                    for n in range(width):
                        a, b = x[n], y[n]
                        real[n], imaginary[n] = real[n] + (a * c - b * s), imaginary[n] + (b * c + a * s)
            if rest > 1:
                power = i * k * (length // rest // radix)
                c, s = cosines[power], sines[power]
                for n in range(width):
                    a, b = real[n], imaginary[n]
                    real[n], imaginary[n] = a * c - b * s, b * c + a * s


@_compiled()
def unmix_spectra(source: int, target: int, roots: int, half: int, width: int) -> None:
    """The same operations in the same order as `fourier.real_transform`."""
    for k in range(half + 1):
        c, s = _doubles(roots)[k], _doubles(roots)[2 * half + k]
        rising, falling = source + 8 * (k % half) * width, source + 8 * ((half - k) % half) * width
        a, b = _doubles(rising), _doubles(rising + 8 * half * width)
        x, y = _doubles(falling), _doubles(falling + 8 * half * width)
        real, imaginary = _doubles(target + 8 * k * width), _doubles(target + 8 * (half + 1 + k) * width)
        for n in range(width):
            even_real, even_imaginary, odd_real, odd_imaginary = a[n] + x[n], b[n] - y[n], b[n] + y[n], x[n] - a[n]
            real[n] = (even_real + (odd_real * c - odd_imaginary * s)) * 0.5
            imaginary[n] = (even_imaginary + (odd_imaginary * c + odd_real * s)) * 0.5


@_compiled()
def subtract_product(c: int, c_bytes: Any, a: int, a_bytes: Any, b: int, b_bytes: Any, shape: Any) -> None:
    """Float64, with each product rounded and taken away in order. Strides are in bytes; `c` and `b` have dense rows."""
    batches, rows, depth, columns = shape
    step = a_bytes[2] // 8
    for batch in range(batches):
        for start in range(0, depth, _CACHED_ROWS):
            end = min(start + _CACHED_ROWS, depth)
            for i in range(rows):
                out = _doubles(c + batch * c_bytes[0] + i * c_bytes[1])
                left, right = _doubles(a + batch * a_bytes[0] + i * a_bytes[1]), b + batch * b_bytes[0]
                for k in range(start, end - 3, 4):
                    f0, f1, f2, f3 = left[k * step], left[(k + 1) * step], left[(k + 2) * step], left[(k + 3) * step]
                    r0, r1 = _doubles(right + k * b_bytes[1]), _doubles(right + (k + 1) * b_bytes[1])
                    r2, r3 = _doubles(right + (k + 2) * b_bytes[1]), _doubles(right + (k + 3) * b_bytes[1])
                    for j in range(columns):
                        out[j] = out[j] - f0 * r0[j] - f1 * r1[j] - f2 * r2[j] - f3 * r3[j]
                for k in range(end - (end - start) % 4, end):
                    f0, r0 = left[k * step], _doubles(right + k * b_bytes[1])
                    for j in range(columns):
                        out[j] -= f0 * r0[j]


@_compiled()
def substitute(lower: int, lower_bytes: Any, b: int, b_bytes: Any, shape: Any, is_unit: bool) -> None:
    batches, rows, columns = shape
    step = lower_bytes[2] // 8
    for batch in range(batches):
        for i in range(rows):
            factors, first = _doubles(lower + batch * lower_bytes[0] + i * lower_bytes[1]), b + batch * b_bytes[0]
            out = _doubles(first + i * b_bytes[1])
            for k in range(i):
                factor, known = factors[k * step], _doubles(first + k * b_bytes[1])
                for j in range(columns):
                    out[j] -= factor * known[j]
            if not is_unit:
                pivot = factors[i * step]
                for j in range(columns):
                    out[j] /= pivot


@_compiled()
def eliminate(matrices: Any, pivots: Any, start: int, end: int) -> None:
    """The same operations in the same order as `factorisation._eliminate`, on a transposed copy of the panel."""
    batches, rows, columns = matrices.shape
    panel = np.empty((end - start, rows))
    for batch in range(batches):
        a = matrices[batch]
        for i in range(start, rows):
            for j in range(start, end):
                panel[j - start, i] = a[i, j]
        for k in range(start, end):
            column, row, largest = panel[k - start], k, -1.0
            for i in range(k, rows):
                if not abs(column[i]) <= largest and largest == largest:  # the first NaN wins
                    row, largest = i, abs(column[i])
            pivots[batch, k] = row
            for j in range(columns):
                a[k, j], a[row, j] = a[row, j], a[k, j]
            for j in range(end - start):
                panel[j, k], panel[j, row] = panel[j, row], panel[j, k]
            pivot, below = column[k] if column[k] != 0 else 1.0, column[k + 1 :]
            for i in range(len(below)):
                below[i] /= pivot
            for j in range(k + 1 - start, end - start):
                factor, target = panel[j, k], panel[j, k + 1 :]
                for i in range(len(below)):
                    target[i] -= below[i] * factor
        for i in range(start, rows):
            for j in range(start, end):
                a[i, j] = panel[j - start, i]


@overload(rotations.rotate)
def _rotate_without_temporaries(rows, i, j, c, s):  # type: ignore[no-untyped-def]
    def rotate(rows, i, j, c, s):  # type: ignore[no-untyped-def]
        first, second = rows[i], rows[j]
        for n in range(len(first)):
            first[n], second[n] = c * first[n] + s * second[n], c * second[n] - s * first[n]

    return rotate


for _step in (
    "givens",
    "wilkinson_shift",
    "tolerance_of",
    "last_block",
    "clear_row",
    "tridiagonal_sweep",
    "bidiagonal_sweep",
):
    register_jitable(getattr(rotations, _step))
qr_iterations = _compiled()(rotations.qr_iterations)
