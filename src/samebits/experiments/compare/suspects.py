"""Which values an experiment on a finding swaps."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from samebits.analysis.explain.differences import Difference
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.pair import Analysis
from samebits.analysis.report import Obstacle
from samebits.experiments.compare.taps import Exchange, Planner
from samebits.numerics import is_rounding

_MOST_CALLS = 2000  # of one line
_MOST_STEPS_ON = 4  # matched values
# These pass on a difference that they are given, so that their inputs' swap would cure as well as their outputs'.
_AMPLIFIERS = ("unstable", "decision")


@dataclass
class Trial:
    outputs: Exchange  # of all calls
    first_outputs: Exchange | None  # of the first call alone, if the inputs of that agree as they are
    inputs: Exchange
    lines: set[Hashable]  # whose differences it is about
    has_backward: bool = False  # b differentiates this line, and no swap of its outputs changes how

    @property
    def everything(self) -> Exchange:
        return self.outputs | self.inputs


class Suspects:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._graph = analysis, analysis.graph
        self.planner = Planner(analysis.graph)

    def trial_for(self, blamed: Blamed) -> Trial | Obstacle:
        graph = self._graph
        if not self._analysis.outcome.results:
            return Obstacle.NO_RESULT_MOVED
        if blamed.cause in _AMPLIFIERS:
            return Obstacle.AMPLIFIER
        if not blamed.nodes or blamed.cause == "outside-pytorch":
            return Obstacle.OUTSIDE_PYTORCH
        if graph.a.is_partial or graph.b.is_partial:
            return Obstacle.PARTLY_RECORDED
        if not all(side.run.is_in_main_process(side.index) for side in blamed.clue.sides):
            return Obstacle.OTHER_PROCESSES
        first = graph.differences[min(blamed.nodes)]
        if graph.b.kind_of_value(first.value_b).is_result and first.reads_other_values:
            return Obstacle.ONLY_PICKS
        own_lines = {line_of(self._analysis, graph.differences[node]) for node in blamed.nodes[:_MOST_CALLS]}
        if not all(is_slight(graph.differences[node]) for node in first.inputs):
            trial = self._trial(min(blamed.nodes), own_lines, own_lines, swaps_inputs=True)
        else:
            way_on = self._way_on(min(blamed.nodes))
            node = next((node for node in way_on if self.planner.outputs(graph.differences[node])), way_on[0])
            trial = self._trial(node, own_lines if node == way_on[0] else set(), own_lines, swaps_inputs=False)
        if trial is None:
            return Obstacle.SHAPES if first.state or blamed.clue.batching else Obstacle.OUT_OF_REACH
        return replace(trial, has_backward=self._is_differentiated(first))

    def _way_on(self, first: int) -> list[int]:
        """The node, and those right after it that differ through it alone."""
        differences, nodes = self._graph.differences, [first]
        line = self._graph.clue_of(differences[first]).b.site.frames[:1]
        for node in range(first + 1, min(len(differences), first + _MOST_CALLS)):
            sources = {source for source in differences[node].inputs if not is_slight(differences[source])}
            if nodes[-1] in sources and sources <= {*nodes} and len(nodes) <= _MOST_STEPS_ON:
                later = self._graph.clue_of(differences[node])
                is_another_fault = later.difference.cause is not None and later.b.site.frames[:1] != line
                if is_another_fault or later.a.kind.is_result:
                    break
                nodes += [node] if later.a.is_first_output else []
        return nodes

    def _is_differentiated(self, difference: Difference) -> bool:
        site = self._graph.clue_of(difference).b.site
        backward = (each.frames[:1] for each in self._graph.b.recording.sites if each.backward)
        return not site.backward and site.frames[:1] in backward

    def _trial(self, node: int, lines: set[Hashable], own_lines: set[Hashable], swaps_inputs: bool) -> Trial | None:
        """A fault in every layer is diagnosed only in the first, so the line's later calls are swapped too."""
        differences, planner = self._graph.differences, self.planner
        lines = lines | {line_of(self._analysis, differences[node])}
        calls = [each for each in differences[node:] if line_of(self._analysis, each) in lines][:_MOST_CALLS]
        trial = Trial(Exchange(), None, Exchange(), lines | own_lines)
        for call in calls:
            outputs, inputs = planner.outputs(call), planner.inputs(call) if swaps_inputs else Exchange()
            if outputs is not None and inputs is not None:
                trial.outputs |= outputs
                trial.inputs |= inputs
                trial.first_outputs = trial.first_outputs or (None if swaps_inputs else outputs)
            elif call is calls[0]:
                return None
        return trial


def line_of(analysis: Analysis, difference: Difference) -> Hashable:
    """The same for the same pair of operations in another layer, and in another analysis of the same programs."""
    sides = zip((analysis.graph.a, analysis.graph.b), (difference.value_a, difference.value_b))
    calls = [(trace, trace.recording.producers[value]) for trace, value in sides]
    sites = [(trace.recording.site_at(index), trace.kind_at(index).family) for trace, index in calls]
    return tuple((site.frames[:1], site.backward, family) for site, family in sites)


def is_slight(difference: Difference) -> bool:
    return not difference.state and not difference.is_discrete and is_rounding(difference.relative, difference.unit)
