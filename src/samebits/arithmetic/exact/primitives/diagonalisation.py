"""Eigenvalues of Hermitian matrices, and singular values: reflections to a real band, then QR iterations.

Equal values keep the order in which they were found. The first of the largest entries of each eigenvector, and of each
singular vector on the matrix's longer side, is real and positive. The matrices must be finite and not empty.
"""

from typing import Any

import numpy as np

from samebits.arithmetic.exact.primitives import jit, rotations
from samebits.arithmetic.exact.primitives.factorisation import (
    adjoint,
    apply_reflectors,
    identity,
    product,
    reflect,
    reflector,
    subtract_product,
)
from samebits.arithmetic.exact.primitives.host import Array, direction, magnitude, times

_WORTH_COMPILING = 1 << 10  # entries


def _iterations(a: Array) -> Any:
    return (a.size >= _WORTH_COMPILING and jit.load()) or rotations


def _scaled(a: Array) -> tuple[Array, Array]:
    """A copy whose largest entry is near 1, and the power of two that undoes that."""
    exponent = np.frexp(magnitude(a).max((1, 2)))[1].clip(-1000, 1000)[:, None]
    return np.array(times(a, np.ldexp(1.0, -exponent)[:, None]), order="C"), exponent


def _reflect_rows(a: Array, v: Array, tau: Array) -> None:
    """In place, multiplies by I - tau v v* from the right."""
    along = product(v[:, None], a.swapaxes(1, 2)).swapaxes(1, 2)
    subtract_product(a, times(along, tau[:, None, None]), v.conj()[:, None])


def _past_first_row(packed: Array, taus: Array, b: Array) -> Array:
    """Applies reflectors that leave the first coordinate alone."""
    return np.concatenate([b[:, :1], apply_reflectors(packed[:, 1:], taus[:, :-1], b[:, 1:])], 1)


def _phases(columns: Array) -> Array:
    """The factors that make the first largest entry of each column positive."""
    return direction(np.take_along_axis(columns, magnitude(columns).argmax(1)[:, None], 1)).conj()


def _in_order(rows: Array, order: Array, dtype: Any) -> Array:
    """As columns."""
    return np.take_along_axis(rows, order[:, :, None], 1).swapaxes(1, 2).astype(dtype)


def eigh(a: Array, wants_vectors: bool = True) -> tuple[Array, Array, Array]:
    """From the lower triangle: rising eigenvalues, the vectors as columns or None, and which matrices failed."""
    count, size, _ = a.shape
    below = np.tril(a, -1)
    a, exponent = _scaled(np.where(np.eye(size, dtype=bool), a.real, below + adjoint(below)))
    taus, neighbours = np.zeros((count, size), a.dtype), np.zeros((count, size))
    for k in range(size - 1):
        v, taus[:, k], neighbours[:, k] = reflector(a[:, k + 1 :, k])
        reflect(a[:, k + 1 :, k + 1 :], v, taus[:, k].conj())
        _reflect_rows(a[:, k + 1 :, k + 1 :], v, taus[:, k])
        a[:, k + 1 :, k] = v
    values = a.diagonal(0, 1, 2).real.copy()
    rows = identity(values, size, size * wants_vectors)
    failures = _iterations(a).qr_iterations(values, neighbours, rows, None)
    order = values.argsort(1, kind="stable")
    values = np.ldexp(np.take_along_axis(values, order, 1), exponent)
    if not wants_vectors:
        return values, None, failures
    vectors = _past_first_row(a, taus, _in_order(rows, order, a.dtype))
    return values, times(vectors, _phases(vectors)), failures


def svd(a: Array, wants_vectors: bool = True, is_full: bool = False) -> tuple[Array, Array, Array, Array]:
    """U, the falling singular values, V (not its adjoint), and which matrices failed."""
    count, rows, size = a.shape
    if rows < size:
        v, values, u, failures = svd(adjoint(a), wants_vectors, is_full)
        return u, values, v, failures
    a, exponent = _scaled(a)
    values, neighbours = np.zeros((2, count, size))
    (left_taus, right_taus), right_packed = np.zeros((2, count, size), a.dtype), np.zeros((count, size, size), a.dtype)
    for k in range(size):
        v, left_taus[:, k], values[:, k] = reflector(a[:, k:, k])
        reflect(a[:, k:, k + 1 :], v, left_taus[:, k].conj())
        a[:, k:, k] = v
        if k + 1 < size:
            v, right_taus[:, k], neighbours[:, k] = reflector(a[:, k, k + 1 :].conj())
            _reflect_rows(a[:, k + 1 :, k + 1 :], v, right_taus[:, k])
            right_packed[:, k + 1 :, k] = v
    left, right = (identity(values, size, size * wants_vectors) for _ in range(2))
    failures = _iterations(a).qr_iterations(values, neighbours, left, right)
    right *= np.where(values < 0, -1.0, 1.0)[:, :, None]
    order = (-np.abs(values)).argsort(1, kind="stable")
    values = np.ldexp(np.take_along_axis(np.abs(values), order, 1), exponent)
    if not wants_vectors:
        return None, values, None, failures
    u = identity(a, rows, rows if is_full else size)
    u[:, :size, :size] = _in_order(left, order, a.dtype)
    u, v = (
        apply_reflectors(a, left_taus, u),
        _past_first_row(right_packed, right_taus, _in_order(right, order, a.dtype)),
    )
    phases = _phases(u)
    return times(u, phases), values, times(v, phases[:, :, :size]), failures
