import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import EXAMPLES, OLD_CPU, cli, culprit_lines, write_script

from samebits.commands import main
from samebits.experiments import check, crowding
from samebits.experiments.variations import variations_of


def rows_of(result):
    return {row["variation"]: row for row in result["rows"]}


def first_finding(holder):
    return holder["findings"][0]["cause"], holder["findings"][0]["line"]


WELL_BEHAVED = """
    import numpy as np, torch
    from torch import nn

    rng = np.random.default_rng(0)
    def draw(*shape):
        return torch.from_numpy(rng.uniform(-1, 1, shape).astype("f4"))

    model = nn.Sequential(nn.Linear(600, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 5))
    for weight in model.parameters():
        weight.data.copy_(draw(*weight.shape) * 0.1)
    x, y, sgd = draw(32, 600), draw(32, 5), torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        sgd.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        sgd.step()
    print("loss:", loss.item(), "outputs:", model(x)[:, 0].detach().numpy().max())
"""


@pytest.mark.slow
def test_a_well_behaved_program_passes_on_real_variations(tmp_path):
    finished = cli("check", "--json", write_script(tmp_path, WELL_BEHAVED))
    result = json.loads(finished.stdout)
    rows = rows_of(result)
    assert (finished.returncode, result["schema"], result["verdict"]) == (0, 1, "rounding")
    assert {finding["cause"] for finding in result["findings"]} == {"rounding"}
    assert [rows[name]["verdict"] for name in ("rerun", "reorder", "ampere")] == ["identical", "rounding", "identical"]
    assert (rows["h100"]["verdict"], rows["h100"]["counts"]) == ("identical", True)
    assert (rows["tf32"]["verdict"], rows["tf32"]["counts"]) == ("diverged", False)
    assert rows["old CPU"]["verdict"] in ("rounding", "not tried")
    assert [row["counts"] for name, row in rows.items() if "thread" in name] == [True, True]


def test_a_what_if_that_moves_no_result_is_not_shown_as_diverged(quick):
    source = """
        import torch
        torch.manual_seed(0)
        print("sum:", (torch.rand(8, 64) @ torch.rand(64, 8) + 1e4).sum().item())
    """
    code, text = quick("check", write_script(Path.cwd(), source))
    assert code == 0 and re.search(r"tf32 +what-if +in tolerance", text) and "diverged" not in text, text


@pytest.mark.slow
def test_the_tf32_row_counts_against_an_explicit_tolerance(quick):
    script = EXAMPLES / "world_boxes.py"
    code, result = quick("check", "--metric", "score", "--tolerance", "0.005", "--json", script)
    assert (code, result["verdict"], first_finding(result)) == (1, "diverged", ("tf32", *culprit_lines(script)))
    assert [name for name, row in rows_of(result).items() if row["verdict"] == "diverged"] == ["tf32"]
    assert (result["metric"]["value"], rows_of(result)["tf32"]["value"]) == (0.9701, 0.8809)


@pytest.mark.slow
def test_a_current_gpu_is_tried_with_its_default_tf32_in_convolutions(quick):
    pytest.importorskip("numba")
    source = """
        import torch
        torch.manual_seed(0)
        print("mean:", torch.conv1d(torch.rand(1, 4096, 4), torch.rand(4, 4096, 1)).mean().item())
    """
    rows = rows_of(quick("check", "--metric", "mean", "--json", write_script(Path.cwd(), source))[1])
    assert rows["h100"]["verdict"] == "diverged"
    assert rows["h100"]["value"] < rows["ampere"]["value"] * (1 - 1e-5)  # the bias of a long sum


@pytest.mark.slow
def test_cancellation_is_not_taken_for_a_wrong_kernel_against_float64(quick):
    result = quick("check", "--metric", "score", "--json", EXAMPLES / "world_boxes.py")[1]
    assert rows_of(result)["float64"]["verdict"] == "rounding"


@pytest.mark.slow
def test_plain_check_explains_the_line_that_moves_the_score(quick):
    code, text = quick("check", script := EXAMPLES / "world_boxes.py")
    (line,) = culprit_lines(script)
    assert code == 1 and text.startswith("DIVERGED  TF32 turned on everywhere would change score by 0.089, from 0.97")
    assert set(re.findall(r"world_boxes.py:(\d+)", text)) == {str(line)} and "torch.bmm(outer, inner)" in text
    assert "stayed within tolerance" not in text and "Next: samebits fix --metric score" in text


def test_a_running_sum_is_blamed_with_its_true_total(quick):
    source = """
        import torch
        total = torch.tensor(1.1e6)
        for term in torch.ones(6000) / 3:
            total += term
        print("total:", total.item())
    """
    script = write_script(Path.cwd(), source)
    code, text = quick("check", "--metric", "total", "--tolerance", "1", script)
    assert code == 1 and text.startswith("DIVERGED  total did not survive float64")
    assert "program.py:4 (unstable)" in text and "Computed in float64, total is 1102000:" in text
    assert "no float32 product" in text and "Next: samebits fix --metric total --tolerance 1 " in text


@pytest.mark.slow
def test_running_sum():
    finished = cli("check", "--json", script := EXAMPLES / "running_sum.py", timeout=1800)
    result = json.loads(finished.stdout)
    assert (finished.returncode, first_finding(result)) == (1, ("unstable", *culprit_lines(script)))
    assert rows_of(result)["float64"]["results"][0]["values"] == pytest.approx([1026.9807, 1028.0157], abs=2e-4)


@pytest.mark.slow
def test_latent_search_is_fragile(quick):
    code, result = quick("check", "--json", EXAMPLES / "latent_search.py")
    rows = rows_of(result)
    assert (code, result["findings"][0]["cause"]) == (1, "unstable")
    assert [rows[name]["verdict"] for name in ("rerun", "reorder", "float64")] == ["identical", "diverged", "diverged"]


@pytest.mark.slow
def test_variations_that_do_nothing_here_are_not_tried(tmp_path):
    script = write_script(tmp_path, "import torch\ntorch.set_num_threads(1)\nprint(torch.ones(3).sum().item())")
    result = json.loads(cli("check", "--json", script, env=OLD_CPU).stdout)
    tried = {name for name, row in rows_of(result).items() if row["verdict"] != "not tried"}
    assert (result["verdict"], tried - {"old CPU"}) == ("identical", {"rerun", "reorder", "float64"})
    assert any("the program or this build of PyTorch fixes it" in note for note in result["unseen"])


def test_a_program_that_disagrees_with_its_rerun_says_so_first(quick):
    script = write_script(Path.cwd(), "import torch\ntorch.seed()\nprint('score:', torch.rand(9).sum().item())")
    code, result = quick("check", "--json", script)
    assert (code, first_finding(result), result["findings"][0]["variations"][0]) == (1, ("random-stream", 3), "rerun")


def test_a_failure_under_one_variation_is_not_a_pass(quick):
    source = "import torch\nassert (torch.ones(()) + 1e-9).item() == 1, 'too many digits'"
    code, text = quick("check", write_script(Path.cwd(), source))
    assert code == 2 and text.startswith("INCOMPLETE")
    assert "with float64 emulated, failed with exit code 1" in text and "too many digits" in text


def test_a_program_without_pytorch_is_not_a_pass(tmp_path, capfd):
    assert main(["check", str(write_script(tmp_path, "print('hello')"))]) == 2
    assert "ran no PyTorch operation" in capfd.readouterr().err


# Each run waits, for a while, to see whether another starts beside it. The folders are made in ways that never collide.
MEETING = """
    import os, sys, tempfile, time, samebits
    started, ended = sys.argv[1:3]
    tempfile.mkdtemp(dir=started)
    deadline = time.monotonic() + float(sys.argv[3]) * (len(os.listdir(started)) == 2)
    while len(os.listdir(started)) == 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    is_crowded = len(os.listdir(started)) - len(os.listdir(ended)) > 1
    with tempfile.TemporaryDirectory() as own, open(os.path.join(own, "scratch"), "w"):
        {deed}
    tempfile.mkdtemp(prefix="crowded" if is_crowded else "alone", dir=ended)
    samebits.watch("x", 1)
    assert not (is_crowded and {needs_solitude})
"""


def two_variations(plain):
    tried = "rerun", "float64"
    return [replace(each, obstacle=None if each.name in tried else "left out") for each in variations_of(plain)]


@pytest.mark.skipif(sys.platform == "win32", reason="memory use is not measured there")
@pytest.mark.parametrize(
    ("deed", "needs_solitude", "reason"),
    [("pass", False, None), ("pass", True, None), ("open('../log.txt', 'a')", False, "since it writes ../log.txt")],
)
def test_rows_go_side_by_side_unless_they_could_collide(tmp_path, monkeypatch, capfd, deed, needs_solitude, reason):
    started, ended, here = folders = [tmp_path / name for name in ("started", "ended", "here")]
    for folder in folders:
        folder.mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr(crowding, "room_for", lambda *_: 2)
    monkeypatch.setattr(check, "_SECONDS_WORTH_A_WARNING", 0)
    monkeypatch.setattr(check, "_variations", two_variations)
    script = write_script(here, MEETING.format(deed=deed, needs_solitude=needs_solitude))
    assert main(["check", *map(str, (script, started, ended, 0.5 if reason else 60))]) == 0
    assert any(ended.glob("crowded*")) == (reason is None)
    assert f"2 more follow, {'one at a time, ' + reason if reason else '2 at a time'}: about" in capfd.readouterr().err


def test_cores_and_memory_limit_the_rows_that_go_side_by_side(recorded, monkeypatch):
    monkeypatch.setattr(crowding.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(crowding, "_numbers_in", lambda *_: None)
    monkeypatch.setattr(crowding, "_free_memory", lambda: 30 << 30)
    recording = recorded(lambda: None)
    uses = (1.1, 1 << 20), (3.9, 1 << 20), (1.0, 2 << 30), (1.0, 20 << 30), (1.0, None)
    assert [crowding.room_for(crowding.Use(1, *use), recording) for use in uses] == [16, 4, 5, 1, 1]
