"""The QR iterations that make a tridiagonal or bidiagonal matrix diagonal (Golub and Van Loan, 8.3 and 8.6).

The code is plain enough for numba to compile as it stands, with the same bits. `qr_iterations` takes a stack of
diagonals, the entries next to them, and matrices whose rows it rotates along. It returns, for each, whether it gave up.
"""

import math
from typing import Any

import numpy as np

Array = Any

_NEGLIGIBLE = 2.0**-53  # of the largest entry
_MOST_SWEEPS = 60  # for each value, where two or three are usual


def rotate(rows: Array, i: int, j: int, c: float, s: float) -> None:
    if rows.shape[1]:
        rows[i], rows[j] = c * rows[i] + s * rows[j], c * rows[j] - s * rows[i]


def givens(x: float, y: float) -> tuple[float, float, float]:
    """The cosine and sine that turn (x, y) into (r, 0), and r."""
    if y == 0:
        return 1.0, 0.0, x
    size = max(abs(x), abs(y))
    r = size * math.sqrt((x / size) * (x / size) + (y / size) * (y / size))
    return x / r, y / r, r


def wilkinson_shift(first: float, between: float, last: float) -> float:
    """The eigenvalue of a symmetric 2 by 2 matrix that is nearer to `last`."""
    if between == 0:
        return last
    half = (first - last) / 2
    return last - between * (between / (half + math.copysign(givens(half, between)[2], half)))


def tolerance_of(d: Array, e: Array) -> float:
    largest = 0.0
    for k in range(len(d)):
        largest = max(largest, abs(d[k]), abs(e[k]))
    return _NEGLIGIBLE * largest


def last_block(e: Array, end: int, tolerance: float) -> tuple[int, int]:
    """The ends of the last stretch up to `end` that no negligible entry divides."""
    while end > 0 and abs(e[end - 1]) <= tolerance:
        end -= 1
    start = end
    while start > 0 and abs(e[start - 1]) > tolerance:
        start -= 1
    return start, end


def tridiagonal_sweep(d: Array, e: Array, rows: Array, start: int, end: int) -> None:
    x, bulge = d[start] - wilkinson_shift(d[end - 1], e[end - 1], d[end]), e[start]
    for k in range(start, end):
        c, s, r = givens(x, bulge)
        if k > start:
            e[k - 1] = r
        t = s * (d[k + 1] - d[k]) + 2 * c * e[k]
        d[k], d[k + 1], e[k] = d[k] + s * t, d[k + 1] - s * t, c * t - e[k]
        x = e[k]
        if k + 1 < end:
            bulge, e[k + 1] = s * e[k + 1], c * e[k + 1]
        rotate(rows, k, k + 1, c, s)


def clear_row(d: Array, e: Array, left: Array, row: int, end: int) -> None:
    """Where the diagonal is as good as zero, rotates the entry beside it away."""
    bulge, d[row], e[row] = e[row], 0.0, 0.0
    for k in range(row + 1, end + 1):
        c, s, d[k] = givens(d[k], bulge)
        if k < end:
            bulge, e[k] = -s * e[k], c * e[k]
        rotate(left, k, row, c, s)


def bidiagonal_sweep(d: Array, e: Array, left: Array, right: Array, start: int, end: int) -> None:
    above = e[end - 2] if end - 1 > start else 0.0
    first, last = d[end - 1] * d[end - 1] + above * above, d[end] * d[end] + e[end - 1] * e[end - 1]
    x, bulge = d[start] * d[start] - wilkinson_shift(first, d[end - 1] * e[end - 1], last), d[start] * e[start]
    for k in range(start, end):
        c, s, r = givens(x, bulge)
        if k > start:
            e[k - 1] = r
        x, e[k], bulge, d[k + 1] = c * d[k] + s * e[k], c * e[k] - s * d[k], s * d[k + 1], c * d[k + 1]
        rotate(right, k, k + 1, c, s)
        c, s, d[k] = givens(x, bulge)
        e[k], d[k + 1] = c * e[k] + s * d[k + 1], c * d[k + 1] - s * e[k]
        x = e[k]
        if k + 1 < end:
            bulge, e[k + 1] = s * e[k + 1], c * e[k + 1]
        rotate(left, k, k + 1, c, s)


def qr_iterations(diagonals: Array, neighbours: Array, lefts: Array, rights: Array | None) -> Array:
    """Without `rights` the matrices are symmetric and tridiagonal, and otherwise bidiagonal."""
    failures = np.ones(len(diagonals), np.int32)
    for n in range(len(diagonals)):
        d, e = diagonals[n], neighbours[n]
        tolerance, end = tolerance_of(d, e), len(d) - 1
        for _ in range(_MOST_SWEEPS * len(d)):
            start, end = last_block(e, end, tolerance)
            if end == 0:
                failures[n] = 0
                break
            if rights is None:
                tridiagonal_sweep(d, e, lefts[n], start, end)
                continue
            row = end - 1
            while row >= start and abs(d[row]) > tolerance:
                row -= 1
            if row >= start:
                clear_row(d, e, lefts[n], row, end)
            else:
                bidiagonal_sweep(d, e, lefts[n], rights[n], start, end)
    return failures
