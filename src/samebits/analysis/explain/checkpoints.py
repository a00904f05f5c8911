"""A saved model is one result. Some parameters, such as a bias before a normalisation, only ever learn noise."""

import itertools
import math
from typing import NamedTuple

from samebits.analysis.explain.graph import Graph


class Part(NamedTuple):
    distance: float  # of the whole checkpoint
    contribution: float  # of this tensor, on the same scale


def checkpoint_parts(graph: Graph, results: list[int]) -> dict[int, Part]:
    """By the number of each measured difference among the tensors that are saved together with parameters."""
    run, differences = graph.a, graph.differences
    recording = run.recording
    saved = [index for index in results if recording.exit_arguments.get(index, {}).get("how") == "save"]
    parameters = run.with_updates(recording.parameters) if saved else {}
    parts: dict[int, Part] = {}
    for _, group in itertools.groupby(enumerate(saved), key=lambda entry: entry[1] - entry[0]):  # in a row
        indices = [index for _, index in group]
        if not any(value >= 0 and run.origins[value] in parameters for i in indices for value in recording.reads_at(i)):
            continue
        numbers = {graph.node_of(value) for index in indices for value in recording.values_at(index)}
        measured = {
            n: differences[n] for n in numbers - {-1} if not (differences[n].state or differences[n].is_discrete)
        }
        magnitude = math.hypot(*(each.magnitude * math.sqrt(each.count) for each in measured.values())) or 1.0
        gaps = {node: each.gap * math.sqrt(each.count) / magnitude for node, each in measured.items()}
        distance = math.hypot(*gaps.values())
        parts |= {node: Part(distance, gap) for node, gap in gaps.items()}
    return parts
