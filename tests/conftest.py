import asyncio
import collections
import itertools
import multiprocessing.process
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import samebits

TENSOR_METHODS = ("tolist", "numpy", "__repr__", "__reduce_ex__", "__dlpack__", "register_hook")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Only PyTorch knows which calls of `torch.compile` need a C++ compiler, and which compilers will do."""
    try:
        return (yield)
    except Exception as error:
        if "No working C++ compiler found" in str(error):
            pytest.skip("torch.compile needs a C++ compiler")
        raise


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, where `-rs` gives one for each place."""
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if isinstance(report.longrepr, tuple)]
    reasons = collections.Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons and not terminalreporter.hasopt("s"):
        terminalreporter.section("skipped")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:4}  {reason}")


@pytest.fixture(autouse=True)
def fixed_width(monkeypatch):
    """Tests look for phrases in wrapped text, and pytest's workers set a width of their own."""
    monkeypatch.setenv("COLUMNS", "110")


def installed():
    """Everything of samebits' that is hooked into this process."""
    owners = [(threading.Thread, "start"), (multiprocessing.process.BaseProcess, "start"), (os, "system")]
    owners += [(subprocess.Popen, "__init__"), (sys.stdout, "write"), (sys.stderr, "write")]
    owners += [(ThreadPoolExecutor, "submit"), (asyncio.BaseEventLoop, "create_task")]
    found = [f"thread {thread.name}" for thread in threading.enumerate() if thread.name == "samebits"]
    found += [repr(finder) for finder in sys.meta_path if type(finder).__module__.startswith("samebits")]
    if torch := sys.modules.get("torch"):
        from samebits.intercept.mode import threads_out_of_reach

        found += sorted(f"thread {thread.name}, which later recordings count" for thread in threads_out_of_reach())
        owners += [(torch.Tensor, name) for name in TENSOR_METHODS] + [(torch.autograd, "backward")]
        owners += [(torch, "set_rng_state")]
        found += ["a wrapper round modules"] * hasattr(torch.nn.Module.__call__, "__wrapped__")
        found += ["a dispatch mode"] * torch._C._len_torch_dispatch_stack()
        if torch._C._dispatch_has_kernel_for_dispatch_key("aten::matmul", "AutogradCPU"):
            found.append("a kernel above autograd")
    for owner, name in owners:
        code = getattr(getattr(owner, name), "__code__", None)
        if code is not None and code.co_filename.endswith(os.path.join("intercept", "patches.py")):
            found.append(f"a wrapper round {name}")
    if session := sys.modules.get("samebits.capture.session"):
        found += ["an open recording"] * len(session.sessions)
    return found


@pytest.fixture(autouse=True)
def hooks_installed():
    """Fails any test that leaves a mode, hook, patch or thread behind."""
    before = installed()
    yield installed
    assert installed() == before


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Records a function's run and reads it back. The recorder raises its own failures instead of counting them."""
    from samebits.recording.reader import read_recording

    monkeypatch.setenv("SAMEBITS_DEBUG", "1")
    numbers = itertools.count()

    def record(function, *args, **options):
        path = tmp_path / f"{next(numbers)}.bits"
        with samebits.record(path, **options):
            function(*args)
        return read_recording(path)

    return record
