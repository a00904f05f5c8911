"""The finding that a tested stretch stands for."""

from samebits.analysis.causes import diagnose, suspects
from samebits.analysis.causes.code_path import OtherPath
from samebits.analysis.causes.diagnosis import Diagnosis
from samebits.analysis.explain.differences import Difference
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.explain.graph import Graph
from samebits.analysis.measure import State
from samebits.experiments.compare.stretches import Stretch
from samebits.experiments.compare.suspects import is_slight


def is_about(blamed: Blamed, stretch: Stretch) -> bool:
    """Whether it names one of the stretch's operations, perhaps in another layer."""
    side, index = blamed.at
    operations = stretch.span.operations_b if side is blamed.clue.b else stretch.span.operations_a
    return side.recording.site_at(index).frames in {side.recording.site_at(each).frames for each in operations}


def blamed_for(graph: Graph, stretch: Stretch) -> Blamed:
    """The rules get the stretch as the whole tensors showed it."""
    (value_a, value_b), look = stretch.ends, stretch.look
    nodes = sorted(set(map(graph.node_of_link, stretch.starts)) - {-1})
    inputs = tuple(node for node in nodes if is_slight(graph.differences[node]))
    difference = Difference(
        value_a,
        value_b,
        gap=look.distance * look.magnitude,
        magnitude=look.magnitude,
        state=State.MEASURED,
        count=graph.a.size_of(value_a),
        is_discrete=False,
        span=stretch.span,
        match=stretch.pair.match,
        relative=look.distance,
        inputs=inputs,
        shares=(0.0,) * len(inputs),
        unit=min(graph.a.unit_of(value_a), graph.b.unit_of(value_b)),
    )
    clue = graph.clue_of(difference)
    blamed = (found := diagnose(clue)) and Blamed(clue, found, [], 0.0, is_share_known=False)
    if blamed and is_about(blamed, stretch):
        return blamed
    suspect = suspects.likeliest(clue)
    return Blamed(clue, Diagnosis(OtherPath(suspect.hint), pointer=suspect.pointer), [], 0.0, is_share_known=False)


def operations_of(stretches: list[Stretch]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    here = tuple(index for stretch in stretches for index in stretch.span.operations_a)
    return here, tuple(index for stretch in stretches for index in stretch.span.operations_b)
