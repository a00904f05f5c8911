"""Helpers for tests that run real processes."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
EXAMPLES = ROOT / "examples"
KNOWN = tomllib.loads((CASES / "cases.toml").read_text())
FIXTURES = ROOT / "tests" / "fixtures"
OLD_CPU = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}


def python(*words, env=None, timeout=300, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=timeout, **options
    )


def cli(*words, **options):
    return python("-m", "samebits", *words, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *words, env=None, **options):
    """Like `python`, in that many ranks over loopback."""
    launcher = "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    return python("-m", "torch.distributed.run", *launcher, *words, env=loopback | (env or {}), **options)


def write_script(folder, source, name="program.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def culprit_lines(script):
    """The lines marked `# culprit`. Those of a program in examples/ are named in cases.toml instead."""
    script = Path(script)
    guilty = tuple(KNOWN[script.stem]["guilty"]) if script.parent == EXAMPLES else ()
    lines = enumerate(script.read_text().splitlines(), 1)
    return [number for number, text in lines if "# culprit" in text or text.lstrip().startswith(guilty)]
