"""The ways in which another machine can differ, as far as one machine can produce or emulate them."""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass

from samebits.experiments.candidates import usage_in
from samebits.experiments.trials import Setup
from samebits.machine.cpus import OLD_CPU
from samebits.recording.reader import Recording

CURRENT_GPU = "h100"
_OLDEST = {
    "x86_64": OLD_CPU,
    "aarch64": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "ASIMD", "OPENBLAS_CORETYPE": "ARMV8"},
}
_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}


@dataclass(frozen=True)
class Variation:
    name: str
    setup: Setup
    is_emulated: bool = False
    obstacle: str | None = None  # why it cannot do anything here
    fact: str | None = None  # what must have changed in the machine's description, if the variation took hold
    if_unchanged: str = ""


def variations_of(baseline: Recording) -> Iterator[Variation]:
    yield Variation("rerun", Setup("again"))
    yield from _instruction_sets(baseline)
    yield from _thread_counts(baseline)
    yield from _emulations(baseline)


def _emulations(baseline: Recording) -> Iterator[Variation]:
    has_products = any(usage.has_products for usage in usage_in(baseline).values())
    for_tf32 = for_gpu = None if has_products else "the program has no float32 product or convolution"
    if for_gpu is None and importlib.util.find_spec("numba") is None:
        for_gpu = "it is too slow without numba: install samebits[fast]"
    obstacles = {"reorder": None, "ampere": for_tf32, CURRENT_GPU: for_gpu, "tf32": for_tf32, "float64": None}
    for profile, obstacle in obstacles.items():
        yield Variation(profile, Setup(f"with {profile} emulated", profile), is_emulated=True, obstacle=obstacle)


def _instruction_sets(baseline: Recording) -> Iterator[Variation]:
    architecture, capability = baseline.facts.get("arch", "unknown"), baseline.facts.get("cpu.capability", "")
    unchanged = "PyTorch chose the same kernels as before"
    if architecture == "x86_64":
        setup = Setup("with AVX2 at most", environment=_AVX2)
        obstacle = None if capability == "AVX512" else "PyTorch uses nothing newer on this machine"
        yield Variation("AVX2 only", setup, False, obstacle, "cpu.capability", unchanged)
    oldest = _OLDEST.get(architecture, {"ATEN_CPU_CAPABILITY": "default"})
    obstacle = "this machine is already set to it" if oldest.items() <= os.environ.items() else None
    yield Variation("old CPU", Setup("as an old CPU", environment=oldest), False, obstacle, "cpu.capability", unchanged)


def _thread_counts(baseline: Recording) -> Iterator[Variation]:
    for count in sorted([count for count in "132" if count != baseline.facts.get("threads")][:2]):
        environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), count)
        # MKL would otherwise use no more threads than there are cores, and spare ones must sleep instead of spinning.
        environment |= {"MKL_DYNAMIC": "FALSE", "OMP_WAIT_POLICY": "PASSIVE"}
        name = "1 thread" if count == "1" else f"{count} threads"
        unchanged = "the thread count stayed the same: the program or this build of PyTorch fixes it"
        yield Variation(name, Setup(f"with {name}", environment=environment), False, None, "threads", unchanged)
