import json
import shutil

import pytest
from support import CASES, cli, culprit_lines

import samebits

pytestmark = [pytest.mark.gpu, pytest.mark.slow]  # each starts several processes


@pytest.fixture
def script(tmp_path):
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    return shutil.copy(CASES / "other_code" / "squared_error.py", tmp_path)


def miss(*words):
    return float(cli("run", *words).stdout.split()[-1])


def test_diff_names_real_tf32(script, tmp_path):
    for device in ("cpu", "cuda"):
        assert cli("record", "-o", tmp_path / f"{device}.bits", script, device).returncode == 0
    finding = samebits.diff(tmp_path / "cpu.bits", tmp_path / "cuda.bits", metric="miss").findings[0]
    assert (finding.cause, finding.line) == ("tf32", *culprit_lines(script))


def test_fix_pins_real_tf32(script, tmp_path):
    finished = cli("fix", "--metric", "miss", "--tolerance", "0.01", "--json", script, "cuda", cwd=tmp_path)
    assert [pin["line"] for pin in json.loads(finished.stdout)["pins"]] == culprit_lines(script)
    assert miss("--pins", tmp_path / "pins.toml", script, "cuda") < 0.01 < miss(script, "cuda")


def test_emulation_predicts_the_real_error(script):
    assert miss("--emulate", "ampere", script, "cpu") == pytest.approx(miss(script, "cuda"), rel=0.1)
