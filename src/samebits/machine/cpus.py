"""Reads a processor's description: /proc/cpuinfo, `lscpu`, or the CPU block that collect_env prints on Windows."""

import re
from collections.abc import Mapping

from samebits.recording.records import Facts

# Makes any x86 machine compute as an old one.
OLD_CPU = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}

# The features by which PyTorch, MKL, oneDNN and OpenBLAS choose kernels.
_FEATURES = {
    "x86_64": re.compile(r"sse4_2|avx2?|fma|avx_vnni|avx512(f|bw|dq|vl|_vnni|_bf16|_fp16)|amx_(bf16|int8|fp16)"),
    "aarch64": re.compile(r"asimd(hp|dp)?|i8mm|bf16|sve2?|sme"),
}
_ARCHITECTURES = {
    "x86_64": "x86_64",
    "amd64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
    "ppc64le": "ppc64le",
    "s390x": "s390x",
    "riscv64": "riscv64",
    "armv7l": "armv7l",
}
_VENDORS = {"intel": "Intel", "amd": "AMD", "hygon": "Hygon", "apple": "Apple"}
_ARM_PARTS = {
    "0xd03": "Cortex-A53",
    "0xd08": "Cortex-A72",
    "0xd0b": "Cortex-A76",
    "0xd0c": "Neoverse-N1",
    "0xd40": "Neoverse-V1",
    "0xd49": "Neoverse-N2",
    "0xd4f": "Neoverse-V2",
}


def architecture_in(text: str) -> str | None:
    return next((name for word, name in _ARCHITECTURES.items() if word in text.lower()), None)


def cpu_facts(fields: Mapping[str, str]) -> Facts:
    """`fields` has lower-case keys, and of a repeated key the first value."""
    facts = {}
    name = fields.get("model name") or fields.get("name") or _ARM_PARTS.get(fields.get("cpu part", ""))
    if name and name not in ("-", "unknown"):
        facts["cpu"] = " ".join(re.sub(r"\((R|TM)\)", "", name, flags=re.IGNORECASE).split())
    maker = " ".join(fields.get(key, "") for key in ("vendor_id", "vendor id", "manufacturer")) + f" {name}"
    if vendor := next((vendor for word, vendor in _VENDORS.items() if word in maker.lower()), None):
        facts["cpu.vendor"] = vendor

    words = set((fields.get("flags") or fields.get("features") or "").split())
    family = "x86_64" if "sse2" in words else "aarch64" if "asimd" in words else None
    family_by_vendor = {"Intel": "x86_64", "AMD": "x86_64", "Apple": "aarch64"}.get(vendor or "")
    if architecture := architecture_in(fields.get("architecture", "")) or family or family_by_vendor:
        facts["arch"] = architecture
    if family:
        facts["cpu.features"] = " ".join(sorted(filter(_FEATURES[family].fullmatch, words))) or "sse2"
    return facts


def best_capability(features: set[str]) -> str:
    """The kernels that PyTorch would choose on a processor with these features."""
    if {"avx512vl", "avx512bw", "avx512dq", "fma"} <= features:
        return "AVX512"
    if {"avx2", "fma"} <= features:
        return "AVX2"
    return "SVE" if "sve" in features else "DEFAULT"
