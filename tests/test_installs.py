"""The package as users get it, run outside the checkout."""

import os
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, python

import samebits


def test_the_public_names():
    assert sorted(dir(samebits)) == ["SamebitsError", "compare", "diff", "emulate", "exact", "pin", "record", "watch"]
    assert all(callable(getattr(samebits, name)) for name in dir(samebits))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, source):
    if source == "wheel":
        assert python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT).returncode == 0
    (requirement,) = tmp_path.glob("*.whl") if source == "wheel" else [f"git+file://{ROOT}"]
    done = python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement)
    assert done.returncode == 0, done.stderr
    # Without the site module, the checkout's editable install is out of reach. The dependencies are not.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    command = [sys.executable, "-S", tmp_path / "site" / "bin" / "samebits", "demo"]
    demo = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert demo.returncode == 0 and "TF32 in bmm  [tf32]  confirmed" in demo.stdout, demo.stderr
