"""A finding in words: its reason's own, and notes on its way to the results."""

import itertools
from collections.abc import Sequence

from samebits.analysis.causes import decision
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.explain.differences import Difference
from samebits.analysis.explain.findings import Blamed
from samebits.analysis.explain.graph import Graph
from samebits.analysis.programs import versions_at
from samebits.analysis.report import Experiment, Finding, FindingSide
from samebits.numerics import GROSS
from samebits.recording.records import Frame, Site
from samebits.reports.explanations import choices, evidence, explain
from samebits.reports.wording import listed, place

_MOST_MEMBERS = 1000


def finding_of(graph: Graph, blamed: Blamed, is_first: bool, experiment: Experiment | None) -> Finding:
    clue, pointer, (side, index) = blamed.clue, blamed.diagnosis.pointer, blamed.at
    members = [graph.differences[node] for node in blamed.nodes[:_MOST_MEMBERS]] or [clue.difference]
    words = explain(blamed.diagnosis.reason, clue)
    rank = None if clue.batching else graph.rank_of(clue.difference)
    text = evidence.sentences(
        None if rank is None else _ranks(graph, members),
        words.evidence,
        _other_parameters(graph, clue, members) if blamed.cause == "input" else None,
        None
        if blamed.cause == "rounding"
        else _libraries(clue, is_of_data=blamed.cause == "input" and not clue.parameter),
        *(_notes_on(graph, blamed.path, bool(experiment and experiment.is_confirmed)) if is_first else ()),
    )
    is_doubtful = blamed.cause != "rounding" and not pointer.is_certain
    earlier = {each: clue.before_reordering(each) if is_doubtful else [] for each in clue.sides}
    lines = {each: _lines(each, [*each.indices, *earlier[each]]) for each in clue.sides}
    if experiment is not None and experiment.tested is not None:
        lines = dict(zip(clue.sides, map(_tested_lines, clue.sides, experiment.tested)))
    named = dict(filter(None, [pointer.at_other, blamed.at]))
    sites = (
        side.recording.site_at(side.recording.producers[m.value_b if side is clue.b else m.value_a]) for m in members
    )
    return Finding(
        blamed.cause,
        side.recording.name_at(index),
        blamed.site,
        words.title,
        text,
        words.advice,
        tuple(
            _side(each, named.get(each, each.index), pointer.site if each is side else None, lines[each])
            for each in clue.sides
        ),
        share=blamed.share or 0.0,
        reaches_results=blamed.share is not None,
        nearer=clue.nearer_side.label if clue.nearer_side else None,
        modules=tuple(dict.fromkeys(site.module for site in sites if site.module)),
        position=clue.a.index,
        rank=rank,
        is_certain=pointer.is_certain,
        is_share_known=blamed.is_share_known,
        experiment=experiment,
    )


def _side(side: Side, index: int, site: Site | None, others: list[tuple[int, Frame]]) -> FindingSide:
    grade = side.grade if index == side.index else side.recording.grades[index]
    own = side.recording.site_at(index)
    site = site or own
    # A step that is missing could stand in any of the calls from the named line down to the operation.
    calls = [(index, frame) for frame in own.frames[: max(1, len(own.frames) - len(site.frames))]]
    lines = tuple(dict.fromkeys(frame for _, frame in sorted([*others, *calls], key=lambda entry: entry[0])))
    return FindingSide(side.label, side.recording.name_at(index), site, None if grade is None else grade.error, lines)


def _lines(side: Side, operations: list[int]) -> list[tuple[int, Frame]]:
    return [(index, frame) for index in operations for frame in side.recording.site_at(index).frames[:1]]


def _tested_lines(side: Side, operations: tuple[int, ...]) -> list[tuple[int, Frame]]:
    """With the lines that call helpers and choose their arguments, but not those that call all of it."""
    run, recording = side.run, side.recording
    steps = [index for index in operations if not run.kind_at(index).is_source and not run.kind_at(index).is_result]
    on_the_way = (index for index in steps if any(map(run.is_activation, recording.values_at(index))))
    stacks = {index: recording.site_at(index).frames for index in on_the_way}
    levels = zip(*(reversed(frames[1:]) for frames in stacks.values()))
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    callers = (
        (index, frame)
        for index, frames in stacks.items()
        for frame in frames[1 : len(frames) - shared]
        if frame.file == frames[0].file and not run.is_in_library(index)
    )
    return [*_lines(side, steps), *callers]


def _ranks(graph: Graph, members: list[Difference]) -> str:
    ranks = sorted({graph.rank_of(member) or 0 for member in members})
    return f"On rank{'s' if len(ranks) > 1 else ''} {listed(map(str, ranks), 8)}."


def _other_parameters(graph: Graph, clue: Clue, members: list[Difference]) -> str | None:
    others = [name for member in members if (name := graph.clue_of(member).parameter) and name != clue.parameter]
    return f"Also different: {listed(others)}." if others else None


def _libraries(clue: Clue, is_of_data: bool) -> str | None:
    a, b = clue.sides
    changed = versions_at(a.run, a.indices, b.run, b.indices, is_of_data)
    pairs = (f"{name} is {x} on {a.label} and {y} on {b.label}" for name, x, y in changed)
    return f"{listed(pairs)}." if changed else None


def _notes_on(graph: Graph, path: Sequence[Difference], is_tested: bool) -> list[str]:
    notes = []
    discrete = (graph.clue_of(each) for each in path[1:] if each.is_discrete)
    if flip := next((clue for clue in discrete if decision.is_a_flip(clue) and clue.input_distance < GROSS), None):
        chosen = choices.what_each_chose(flip)
        notes.append(
            f"It goes on to flip `{flip.a.kind.short_name}` at {place(flip.a.site)}{f': {chosen}' if chosen else ''}."
        )
    crossings = (each for each, before in zip(path[1:], path) if graph.rank_of(each) != graph.rank_of(before))
    if not graph.matching.groups and (crossing := next(crossings, None)):
        side = graph.clue_of(crossing).a
        notes.append(f"It reaches rank {graph.rank_of(crossing)} through {side.kind.short_name} at {place(side.site)}.")
    if not is_tested and (guessed := next((each for each in path[1:] if each.is_guessed), None)):
        where = place(graph.site_of(guessed))
        notes.append(f"Its way to the results passes outside PyTorch before {where}; that link is inferred.")
    return notes
