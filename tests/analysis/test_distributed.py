"""Real DistributedDataParallel jobs under torchrun, over gloo on loopback."""

import json
import shutil

import pytest
from support import cli, culprit_lines, torchrun, write_script

import samebits

TRAINING = """
    import sys

    import torch
    import torch.distributed as dist
    from torch import nn

    dist.init_process_group("gloo")
    rank, fault = dist.get_rank(), sys.argv[1]
    is_last = rank == dist.get_world_size() - 1
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(40, 80), nn.Tanh(), nn.Linear(80, 3)))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        samples = torch.randn(16, 40)
        samples = samples.clamp(max=0.5 if fault == "clamp" and is_last else 9.0)  # culprit
        optimiser.zero_grad()
        loss = model(samples).square().mean()
        loss.backward()
        if fault == "clip" and is_last:
            model.module[0].weight.grad.clamp_(-0.002, 0.002)  # culprit
        optimiser.step()
        if rank == 0:
            print("loss:", loss.item())
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    script = write_script(folder, TRAINING)

    def recorded(ranks, fault):
        output = folder / f"{fault}{ranks}"
        if not output.exists():
            done = torchrun(ranks, "-m", "samebits", "record", "-o", output, script, fault)
            assert done.returncode == 0, done.stderr
        return output

    recorded.culprits = culprit_lines(script)
    return recorded


def test_a_difference_is_followed_through_the_all_reduce_to_its_rank_and_line(job):
    done = cli("diff", "--json", job(2, "none"), job(2, "clamp"))
    first = json.loads(done.stdout)["findings"][0]
    assert (done.returncode, first["cause"], first["rank"], first["line"]) == (1, "arguments", 1, job.culprits[0])
    assert "reaches rank 0 through c10d.allreduce" in first["evidence"]


def test_a_job_is_identical_to_its_copy(job, tmp_path):
    shutil.copytree(job(2, "none"), tmp_path / "copy")
    assert samebits.diff(job(2, "none"), tmp_path / "copy").verdict == "identical"


@pytest.mark.parametrize("fault", ["none", "clamp"])
def test_ranks_with_their_own_data_agree_on_what_is_replicated(job, fault):
    report = samebits.diff(job(2, fault))
    assert (report.verdict, report.findings) == ("identical", [])
    assert report.compared > 16


def test_the_rank_whose_parameters_drift_is_named(job):
    report = samebits.diff(job(3, "clip"))
    assert (report.verdict, report.groups.odd_one_out) == ("diverged", "rank 2"), report
    assert (report.findings[0].cause, report.findings[0].line) == ("code-path", job.culprits[1]), report
    assert "0.weight" in report.summary


def test_folders_that_cannot_be_matched_are_refused(job, tmp_path):
    with pytest.raises(samebits.SamebitsError, match=r"holds no rank0\.bits"):
        samebits.diff(tmp_path)
    shutil.copy(job(2, "none") / "rank1.bits", tmp_path)
    with pytest.raises(samebits.SamebitsError, match=r"lacks rank0\.bits"):
        samebits.diff(tmp_path)
