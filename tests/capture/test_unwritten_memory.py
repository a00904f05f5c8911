"""Correct programs move, cast and hand over memory from `empty`. Only a use of its values is a read."""

from pathlib import Path

import pytest
import torch
from support import torchrun

from samebits.recording.reader import read_recording
from samebits.recording.records import SOURCES, UNINITIALISED, WATCH


@torch.library.custom_op("samebits_tests::halve_into", mutates_args=("out",))
def halve_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out[: len(x)].copy_(x / 2)


HARMLESS = {
    "to meta": lambda: torch.empty(8, 8).to("meta"),
    "into meta": lambda: torch.empty(8, device="meta").copy_(torch.empty(8)),
    "cast": lambda: torch.empty(8, 8).bfloat16(),
    "cloned and filled": lambda: torch.empty(8, 8).clone().normal_().sum(),
    "skipped initialisation": lambda: torch.nn.utils.skip_init(torch.nn.Linear, 4, 4).double(),
    "output of an extension": lambda: halve_into(torch.ones(8), torch.empty(8)),
    "workspace of an extension": lambda: halve_into(torch.ones(4), torch.empty(8)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_moving_unwritten_memory_is_no_read(recorded, name):
    assert UNINITIALISED not in recorded(HARMLESS[name]).names


def test_a_use_of_its_copy_is_a_read_at_the_line_that_allocated(recorded):
    def program():
        weight = torch.empty(8, 8)
        weight.double().clone().sum()

    recording = recorded(program)
    (index,) = recording.indices_named(UNINITIALISED)
    assert recording.site_at(index).frames[0].source == "weight = torch.empty(8, 8)"


def test_an_unwritten_input_of_an_extension_is_a_read(recorded):
    assert UNINITIALISED in recorded(lambda: halve_into(torch.empty(8), torch.zeros(8))).names


@pytest.mark.slow
def test_sharded_programs_keep_their_dataflow_through_collectives(tmp_path):
    record = ["-m", "samebits", "record", "-o", tmp_path / "job", Path(__file__).with_name("sharded_program.py")]
    done = torchrun(2, *record, env={"SAMEBITS_DEBUG": "1"})
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        recording = read_recording(tmp_path / "job" / f"rank{rank}.bits")
        assert not recording.unseen and not SOURCES & set(recording.names)
        assert {"0.weight", "2.bias"} <= set(recording.parameters.values())
        watched = [recording[index] for index in recording.indices_named(WATCH)]
        assert len(watched) == 6 and all(each.reads[0].value >= 0 and each.writes[0].fingerprint for each in watched)
        deliveries = [each for each in recording if "reduce_scatter_base" in each.name and each.writes]
        assert len(deliveries) == 2 * 2 + 1
