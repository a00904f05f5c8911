"""Measures what each device's arithmetic does. Inputs and references come from NumPy, out of PyTorch's reach."""

import functools
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.nn.grad import conv2d_weight

from samebits.machine.describe import describe_machine
from samebits.machine.fingerprint import FULL, KEPT, SCHEMA, WIDE_SUMS, WRONG, Copy, Device, Fingerprint, Precision
from samebits.recording.records import Facts
from samebits.version import __version__

Array = NDArray[Any]
Operation = Callable[..., torch.Tensor]


def _convolve(images: Array, filters: Array) -> Array:
    windows = np.lib.stride_tricks.sliding_window_view(images, filters.shape[2:], axis=(2, 3))
    return np.tensordot(windows, filters, axes=([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2)


def _attend(queries: Array, keys: Array, values: Array) -> Array:
    weights = np.exp(queries @ keys.swapaxes(-1, -2) / math.sqrt(queries.shape[-1]))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ values)


# PyTorch's form, the reference, and shapes large enough for libraries to choose their fast kernels.
_PRODUCTS: dict[str, tuple[Operation, Callable[..., Array], list[tuple[int, ...]]]] = {
    "mm": (lambda a, b: torch.mm(a, b), np.matmul, [(128, 512), (512, 128)]),
    "linear": (lambda x, w, b: F.linear(x, w, b), lambda x, w, b: x @ w.T + b, [(128, 512), (128, 512), (128,)]),
    "convolution": (lambda x, w: F.conv2d(x, w), _convolve, [(4, 64, 14, 14), (64, 64, 3, 3)]),
    "attention": (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), _attend, [(4, 2, 64, 64)] * 3),
}
_OTHERS: dict[str, tuple[Operation, list[tuple[int, ...]]]] = {
    "long mm": (lambda a, b: torch.mm(a, b), [(8, 16384), (16384, 8)]),
    "sum": (lambda x: torch.stack([row.sum() for row in x]), [(8, 70001)]),
    "softmax": (lambda x: x.softmax(-1), [(32, 1001)]),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[-1:]), [(32, 1001)]),
    "exp": (lambda x: x.exp(), [(32, 1001)]),
    "gelu": (lambda x: F.gelu(x), [(32, 1001)]),
}
_CALLS = {name: (operation, shapes) for name, (operation, _, shapes) in _PRODUCTS.items()} | _OTHERS


def take_fingerprint() -> Fingerprint:
    names = _device_names()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        devices = [probe_device(name) for name in names]
        working = [device.device for device in devices if "device" not in device.skipped]
        copies = [probe_copy(source, target) for source, target in itertools.permutations(working, 2)]
    return Fingerprint(SCHEMA, __version__, describe_machine(), devices, copies)


def describe_with_gpus() -> Facts:
    """Only doctor starts CUDA: it runs no program of the user's."""
    if torch.cuda.is_available():
        torch.cuda.init()
    return describe_machine()


def _device_names() -> list[str]:
    names = ["cpu"]
    for kind in ("cuda", "xpu"):
        if getattr(torch, kind).is_available():
            names += [f"{kind}:{index}" for index in range(getattr(torch, kind).device_count())]
    return names + ["mps"] * torch.backends.mps.is_available()


def probe_device(name: str) -> Device:
    device = Device(name)

    @contextmanager
    def skipping(probe: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TypeError, AssertionError) as error:  # an unsupported type or device, or no memory
            device.skipped[probe] = str(error).strip().partition("\n")[0][:200]

    with skipping("device"):
        torch.ones(1, device=name).add(1).item()
    if device.skipped:
        return device
    for operation in _PRODUCTS:
        with skipping(operation):
            device.precision[operation] = _precision(operation, name)
    for dtype, bits in (("float16", 11), ("bfloat16", 8)):
        with skipping(dtype):
            device.accumulation[dtype] = _accumulation(getattr(torch, dtype), bits, name)
    with skipping("denormals"):
        device.denormals = _denormals(name)
    with skipping("bits"):
        device.bits = _bits(name)
    if name == "cpu":
        with skipping("threads"):
            device.changes_with_threads = _changes_with_threads()
    with skipping("batch"):
        device.changes_with_batch = _changes_with_batch(name)
    with skipping("runs"):
        device.changes_between_runs = _changes_between_runs(name)
    return device


def _inputs(shapes: list[tuple[int, ...]]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [_stream()[end - math.prod(shape) : end].reshape(shape).copy() for shape, end in zip(shapes, ends)]


@functools.cache
def _stream() -> Array:
    """The same bits on every machine: RandomState's uniform stream is frozen, and needs no maths library."""
    return (np.random.RandomState(0).random_sample(1 << 20) * 3 - 1.5).astype(np.float32)


def _run(operation: Operation, arrays: list[Array], device: str, dtype: torch.dtype = torch.float32) -> Array:
    # The copy is aligned as PyTorch aligns it. NumPy's alignment varies from run to run, and MKL's bits with it.
    return operation(*(torch.from_numpy(array).to(device, dtype, copy=True) for array in arrays)).float().cpu().numpy()


def _rounded(values: Array, bits: int) -> Array:
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.asarray(np.ldexp(np.rint(fraction * 2**bits), exponent - bits))


def _error(values: Array, truth: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(values - truth) / np.linalg.norm(truth))


def _precision(name: str, device: str) -> Precision:
    """Compares the error with what rounding the operands to each narrow format would cause."""
    operation, reference, shapes = _PRODUCTS[name]
    arrays = _inputs(shapes)
    truth = reference(*(array.astype(np.float64) for array in arrays))
    error = _error(_run(operation, arrays, device), truth)
    if not error < 0.05:
        return Precision(WRONG, error if math.isfinite(error) else None)
    error = float(f"{error:.1e}")
    if error < 1e-5:
        return Precision(FULL, error)
    at_11_bits = _error(reference(*(_rounded(array, 11) for array in arrays)), truth)
    # Truncating instead of rounding triples the error; bfloat16 has three bits fewer.
    if 0.5 < error / at_11_bits < 4:
        # TF32 and float16 are equally precise, and only TF32 has float32's range.
        arrays[2 if name == "attention" else 0] *= 2**20
        return Precision("tf32" if np.isfinite(_run(operation, arrays, device)).all() else "float16", error)
    if 4 <= error / at_11_bits < 24:
        return Precision("bfloat16", error)
    return Precision(f"about {11 - math.log2(error / at_11_bits):.0f} bits", error)


def _accumulation(dtype: torch.dtype, bits: int, device: str) -> str:
    """A wide accumulator leaves only the error of rounding the result once. A long inner size invites split sums."""
    worst = 0.0
    for rows in (1, 16):
        a, b = (_rounded(array, bits) for array in _inputs([(rows, 4096), (4096, 32)]))
        truth = a @ b
        for second in (b, np.asfortranarray(b)):  # as mm and as linear lay it out
            result = _run(torch.mm, [a.astype(np.float32), second.astype(np.float32)], device, dtype)
            if not _error(result, truth) < 0.5:
                return WRONG
            worst = max(worst, _error(result, truth) / _error(_rounded(truth, bits), truth))
    return WIDE_SUMS if worst < 1.15 else "16 bits between blocks" if worst < 8 else "16 bits"


def _denormals(device: str) -> str:
    """Large enough to be shared among threads, since each has its own setting."""
    denormal = np.full(1 << 18, 1 << 20, np.int32).view(np.float32)
    lost = _run(lambda x: x * 0.5, [denormal], device).view(np.int32) == 0
    return "flushed to zero" if lost.all() else "flushed on some threads" if lost.any() else KEPT


def _results(device: str) -> dict[str, bytes]:
    return {name: _run(operation, _inputs(shapes), device).tobytes() for name, (operation, shapes) in _CALLS.items()}


def _bits(device: str) -> dict[str, str]:
    results = _results(device)
    generator = torch.Generator(device).manual_seed(0)
    results["randn"] = (
        torch.randn(4096, generator=generator, device=device, dtype=torch.float32).cpu().numpy().tobytes()
    )
    return {name: hashlib.sha256(result).hexdigest()[:12] for name, result in results.items()}


def _unequal(runs: list[dict[str, bytes]]) -> list[str]:
    return [name for name in runs[0] if len({run[name] for run in runs}) > 1]


def _changes_with_threads() -> list[str]:
    before, runs = torch.get_num_threads(), []
    try:
        for count in sorted({1, 2, 3, before}):
            torch.set_num_threads(count)
            runs.append(_results("cpu"))
    finally:
        torch.set_num_threads(before)
    return _unequal(runs)


def _changes_with_batch(device: str) -> list[str]:
    """Whether the first sample's result is the same alone as in its batch."""
    changed = []
    for name in (*_PRODUCTS, "softmax", "layer_norm"):
        operation, shapes = _CALLS[name]
        batch = _inputs(shapes)
        alone = [array[:1] if index == 0 or name == "attention" else array for index, array in enumerate(batch)]
        if _run(operation, alone, device).tobytes() != _run(operation, batch, device)[:1].tobytes():
            changed.append(name)
    return changed


def _changes_between_runs(device: str) -> list[str]:
    """With the operations whose GPU kernels add in whatever order the threads arrive."""
    values = _inputs([(1 << 16,)])
    index = torch.arange(1 << 16, device=device) % 7
    scattering: dict[str, tuple[Operation, list[Array]]] = {
        "index_add": (lambda x: x.new_zeros(7).index_add(0, index, x), values),
        "index_put": (lambda x: x.new_zeros(7).index_put((index,), x, accumulate=True), values),
        "cumsum": (lambda x: x.cumsum(0), values),
        "convolution backward": (
            lambda x, grad: conv2d_weight(x, (32, 32, 3, 3), grad),
            _inputs([(4, 32, 14, 14), (4, 32, 12, 12)]),
        ),
    }
    return _unequal(
        [
            _results(device) | {name: _run(*call, device).tobytes() for name, call in scattering.items()}
            for _ in range(3)
        ]
    )


def probe_copy(source: str, target: str) -> Copy:
    """Random bit patterns, so denormals and NaNs are among them."""
    sent = np.random.RandomState(0).randint(-(2**31), 2**31, 1 << 20, dtype=np.int32)
    arrived = torch.from_numpy(sent.view(np.float32)).to(source, copy=True).to(target, copy=True).cpu()
    return Copy(source, target, int((arrived.numpy().view(np.int32) != sent).sum()))
