"""Differences between two machines' GPUs and processors."""

import re
from collections.abc import Iterator

from samebits.machine.cpus import OLD_CPU, best_capability
from samebits.machine.difference import (
    RECORD_BOTH,
    MachineDifference,
    any_gpu,
    both_may_use_gpus,
    differ,
    rerun_with,
    versions,
)
from samebits.machine.gpus import UNNAMED, Gpu, gpus_in
from samebits.recording.records import Facts

_OLD_CPU = rerun_with("both", **OLD_CPU)


def gpu_differences(a: Facts, b: Facts) -> Iterator[MachineDifference]:
    gpus_a, gpus_b = gpus_in(a), gpus_in(b)
    names = [", ".join(map(str, gpus)) for gpus in (gpus_a, gpus_b)]
    capabilities = [sorted({gpu.capability for gpu in gpus if gpu.capability}) for gpus in (gpus_a, gpus_b)]
    if any_gpu(a, b) and not both_may_use_gpus(a, b):
        yield from differ(
            "GPU",
            names[0] or "none in use",
            names[1] or "none in use",
            "A CPU and a GPU share no kernels, and the same seed gives other random numbers on each.",
            rerun_with("the machine with the GPU", CUDA_VISIBLE_DEVICES="-1"),
            "rounding random-stream tie non-unique low-precision range outside-write",
        )
    elif all(capabilities) and capabilities[0] != capabilities[1]:
        why = "A CUDA extension built for one generation can silently not run on another, and each has its own kernels."
        if (capabilities[0][0].major >= 8) != (capabilities[1][0].major >= 8):
            why += " Only one has bfloat16 and flash attention, so libraries may choose other types."
        confirm = "samebits doctor --extension PACKAGE  # on both, for each compiled package"
        causes = "outside-write rounding low-precision code-path random-stream tie"
        yield from differ("GPU generation", names[0], names[1], why, confirm, causes)
    elif not (_all_among(gpus_a, gpus_b) and _all_among(gpus_b, gpus_a)):
        why = "Kernels, the splitting of sums and the filling of large random tensors all follow the model."
        yield from differ("GPU model", names[0], names[1], why, RECORD_BOTH, "rounding random-stream")


def _all_among(gpus: list[Gpu], others: list[Gpu]) -> bool:
    return all(any(_may_be(gpu, other) or _may_be(other, gpu) for other in others) for gpu in gpus)


def _may_be(gpu: Gpu, other: Gpu) -> bool:
    """Drivers differ in the brands that they put before a name, and nvidia-smi cuts names short."""
    name, other_name = (re.sub(r"nvidia|geforce|tesla|[^a-z0-9]", "", each.name.lower()) for each in (gpu, other))
    return gpu.name == UNNAMED or (other_name.startswith(name) if gpu.name.endswith("...") else name == other_name)


def cpu_differences(a: Facts, b: Facts) -> Iterator[MachineDifference]:
    why = "The two share no CPU kernels or libraries, and seeded randn differs in its last bits."
    causes = "rounding random-stream non-unique tie range"
    found = list(differ("architecture", a.get("arch"), b.get("arch"), why, RECORD_BOTH, causes))
    yield from found or _same_architecture(a, b)
    why = "Each library, and each release of it, adds in its own order."
    causes = "rounding non-unique wrong-kernel"
    yield from differ("BLAS library", a.get("blas"), b.get("blas"), why, RECORD_BOTH, causes)
    for what, key in (("MKL", "mkl"), ("oneDNN", "onednn")):
        yield from differ(what, *versions(a, b, key), why, RECORD_BOTH, causes)
    counts = [facts.get("threads") or facts.get("cpu.cores") for facts in (a, b)]
    if counts[0] != counts[1]:
        first, second = (
            facts.get("threads") or (count and f"{count} by default") for facts, count in zip((a, b), counts)
        )
        why = "Sums and some products are split among threads, so the order of additions follows their number."
        confirm = rerun_with("both", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
        yield from differ("threads", first, second, why, confirm, "rounding")


def _same_architecture(a: Facts, b: Facts) -> list[MachineDifference]:
    """The most telling of three ways to say that the processors differ, and the maker."""
    is_arm = "aarch64" in (a.get("arch"), b.get("arch"))
    confirm = RECORD_BOTH if is_arm else _OLD_CPU
    features = [set(facts.get("cpu.features", "").split()) for facts in (a, b)]
    first, second = (
        facts.get("cpu.capability") or (best_capability(known) if known else "")
        for facts, known in zip((a, b), features)
    )
    found: list[MachineDifference] = []
    # Features do not give SVE's vector length, which PyTorch's name for it has.
    if not ("SVE" in (first, second) and first[:3] == second[:3]):
        why = "Vector width and fused multiply-add change the last bits of sums, softmax, norms and seeded randn."
        found += differ("instruction set", first, second, why, confirm, "rounding random-stream")
    if not found and all(features):
        first, second = (" ".join(sorted(own - other)) or "none of these" for own, other in (features, features[::-1]))
        why = "oneDNN picks its kernels by these, above all for 16-bit and int8 products."
        found += differ("CPU features", first, second, why, confirm, "rounding low-precision range")
    if not is_arm:
        why = "MKL takes other kernels on processors that are not Intel's."
        found += differ("CPU maker", a.get("cpu.vendor"), b.get("cpu.vendor"), why, confirm, "rounding")
    if not found and a.get("cpu", "").replace(" ", "") != b.get("cpu", "").replace(" ", ""):
        why = "Libraries block their loops by the processor's model and cache sizes, which can reorder sums."
        found += differ("CPU model", a.get("cpu"), b.get("cpu"), why, confirm, "rounding")
    return found
