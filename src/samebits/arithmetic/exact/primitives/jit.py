"""Loads the numba kernels, if they can be had, and gives them what they need."""

import array
import contextlib
import ctypes
import functools
import importlib
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from samebits.arithmetic.exact.primitives.rounding import FORMATS, HALVES
from samebits.intercept import internals
from samebits.intercept.patches import is_math_wrapped

# The kernels' `scale` and `floor`. Float32 needs neither, since the hardware rounds to it.
ROUNDINGS = {torch.float32: (0.0, 0.0)} | {
    dtype: (1.5 * 2.0 ** (53 - FORMATS[dtype].digits), 2.0 ** FORMATS[dtype].smallest_exponent) for dtype in HALVES
}
_FIRST_PROCESS = os.getpid()
_MOST_TILES = 1024
_WORTH_A_TEAM = 1 << 15  # elements
_WORTH_A_POOL_THREAD = 1 << 18


def load(module: str = "samebits.arithmetic.exact.primitives.kernels") -> Any:
    """A module that needs numba, or None if numba cannot compile it now."""
    return None if is_math_wrapped() else _imported(module)


@functools.cache
def _imported(module: str) -> Any:
    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        return None
    try:
        return importlib.import_module(module)
    except (ImportError, OSError):
        return None


def kernels_for(tensor: Tensor) -> Any:
    return load() if tensor.is_cpu else None


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}
        self.tiles: dict[tuple[Any, ...], Tensor] = {}  # views of those


_scratch = _Scratch()


def scratch(name: str, shape: tuple[int, int, int], device: torch.device, by_columns: bool = False) -> Tensor:
    """A float64 tile that lasts until the next one of that name. Fresh pages would cost more than filling them."""
    key = name, shape, device, by_columns
    if (tile := _scratch.tiles.get(key)) is not None:
        return tile
    size = math.prod(shape)
    strides = shape[1] * shape[2], *((1, shape[1]) if by_columns else (shape[2], 1))
    if device.type != "cpu":
        return torch.empty_strided(shape, strides, dtype=torch.float64, device=device)
    with torch.inference_mode(False):
        if name not in _scratch.buffers or _scratch.buffers[name].numel() < size:
            _scratch.buffers[name] = torch.empty(size, dtype=torch.float64, device=device)
            _scratch.tiles.clear()
        elif len(_scratch.tiles) > _MOST_TILES:
            _scratch.tiles.clear()
        tile = _scratch.tiles[key] = _scratch.buffers[name].as_strided(shape, strides)
    return tile


@functools.cache
def _openmp_team() -> Any:
    """Runs a C function on PyTorch's own threads. They spin between operations, and would starve any others."""
    try:
        parallel = ctypes.CDLL(internals.NATIVE_LIBRARY).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="samebits-exact")


def share_out(
    kernel: Callable[[int], None],
    work: int,
    integers: Sequence[int],
    dtype: torch.dtype = torch.float32,
    error: float = 0.0,
) -> int:
    """Runs a kernel on as many threads as `work` elements are worth, and gives the count of unsettled results.

    Each call of the kernel takes one share of a job, which is eight-byte fields: the next share, the number of shares,
    that count, `scale`, `floor`, the error, and the integers.
    """
    function, team, threads = load().for_threads(kernel), _openmp_team(), torch.get_num_threads()
    has_team = team is not None and os.getpid() == _FIRST_PROCESS  # after a fork, OpenMP may wait for lost threads
    if has_team:  # all or one, since OpenMP ends the threads that a smaller team leaves out
        shares = threads if work >= _WORTH_A_TEAM else 1
    else:
        shares = max(1, min(threads, work // _WORTH_A_POOL_THREAD))
    job = array.array("q", struct.pack(f"3q3d{len(integers)}q", 0, shares, 0, *ROUNDINGS[dtype], error, *integers))
    address = job.buffer_info()[0]
    if shares > 1 and has_team:
        team(function.address, address, shares, 0)
    elif shares > 1:
        in_parallel(function.ctypes, [(address,)] * shares)
    while job[0] < shares:  # also those of any threads that OpenMP would not give
        function.ctypes(address)
    return job[2]


def in_parallel(kernel: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]) -> None:
    """Numba's own thread pools do not survive a fork, or use from two threads."""
    others: list[Future[Any]] = []
    try:
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, a pool takes no more work
            for job in jobs[1:]:
                others.append(_pool(os.getpid()).submit(kernel, *job))
        for job in (jobs[0], *jobs[1 + len(others) :]):
            kernel(*job)
    finally:
        for other in others:
            other.result()
