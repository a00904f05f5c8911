"""Other random numbers."""

import enum
from itertools import chain, takewhile
from operator import eq, ne

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import At, Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.machine.gpus import threads_of_a_draw
from samebits.numerics import GROSS, NOTICEABLE
from samebits.operators import FUSED_PRODUCTS
from samebits.recording.records import COMPILED, Argument

Details = dict[str, Argument]


class Why(enum.Enum):
    OTHER_DEVICE = enum.auto()
    OTHER_SEED = enum.auto()
    OTHER_PIECES = enum.auto()
    OTHER_STATE = enum.auto()
    NOT_RESTORED = enum.auto()
    COMPILED = enum.auto()
    OTHER_CONVERSION = enum.auto()  # of the same state into numbers


class OtherDraws(Reason, tag="random-stream"):
    why: Why
    index: int  # of the draw, in a
    seeds: tuple[Argument, Argument]


class OtherMultiprocessors(Reason, tag="random-stream"):
    """CUDA gives each thread a stream of its own, and a large draw gets as many threads as the GPU holds."""

    draw: Side  # the first that was too large, in a
    counts: tuple[int, int]
    threads: int  # of the smaller GPU: the values of a draw that agree


class ExtraDraw(Reason, tag="random-stream"):
    side: Side
    index: int
    shifted: int  # the draw that differs because of it, in a


class Reseeded(Reason, tag="random-stream"):
    side: Side
    seed: Argument  # None if only the place in the stream changes


def diagnose(clue: Clue) -> Diagnosis | None:
    draw_a, draw_b = map(_draw_in, clue.sides)
    if draw_a is None or draw_b is None or not clue.is_beyond_rounding:
        return None
    if clue.parameter and not any(map(_is_seeded_by_rank, clue.sides)):
        return None
    if clue.is_stretch and clue.jump <= NOTICEABLE:
        return None
    here, there = clue.a.recording[draw_a].details or {}, clue.b.recording[draw_b].details or {}
    if here["generator"] != there["generator"] and (reseeding := _reseeding(clue, draw_a, draw_b)):
        return reseeding
    draws = (clue.a.run.kind_at(draw_a).family, clue.b.run.kind_at(draw_b).family)
    is_fused = (
        draws[0] != draws[1] and clue.a.recording.site_at(draw_a).in_graph != clue.b.recording.site_at(draw_b).in_graph
    )
    if (why := Why.COMPILED if is_fused else _why(clue, here, there)) is None:
        return None
    if why in (Why.OTHER_STATE, Why.OTHER_CONVERSION) and (too_large := _too_large_for_one_gpu(clue)):
        return Diagnosis(too_large, clue.excess, Pointer((clue.a, too_large.draw.index)))
    if why in (Why.OTHER_SEED, Why.OTHER_STATE) and (extra := _extra_draw(clue, draw_a, draw_b)):
        shifted = (clue.b, draw_b) if extra[0] is clue.a else (clue.a, draw_a)
        return Diagnosis(ExtraDraw(*extra, draw_a), clue.excess, Pointer(extra, shifted))
    reason = OtherDraws(why, draw_a, (here.get("seed"), there.get("seed")))
    return Diagnosis(reason, clue.excess, Pointer((clue.a, draw_a), (clue.b, draw_b)))


def _why(clue: Clue, here: Details, there: Details) -> Why | None:
    if clue.matching.resumption is not None and here["generator"] != there["generator"]:
        return Why.NOT_RESTORED
    if clue.a.device_type != clue.b.device_type:
        return Why.OTHER_DEVICE
    if here.get("seed") != there.get("seed"):
        return Why.OTHER_SEED
    if clue.is_split:
        return Why.OTHER_PIECES
    if here["generator"] != there["generator"]:
        return Why.OTHER_STATE
    if clue.is_stretch and clue.operations_named(COMPILED):
        return Why.COMPILED
    is_gross = clue.relative > GROSS or (clue.is_fault and _too_large_for_one_gpu(clue) is not None)
    return Why.OTHER_CONVERSION if clue.has_same_inputs and not clue.changes and is_gross else None


def _extra_draw(clue: Clue, draw_a: int, draw_b: int) -> At | None:
    """A draw that only one side makes, from the state that the other has where their common draws first part."""
    earlier = [[i for i in side.run.draws if i <= last] for side, last in zip(clue.sides, (draw_a, draw_b))]
    partners = clue.matching.side_a.partners
    common = ((index, partners[index]) for index in earlier[0] if partners[index] >= 0)
    pairs = chain(common, [(draw_a, draw_b)])
    parted = next((pair for pair in pairs if ne(*_states(clue, pair))), None)
    if parted is None:
        return None
    of_the_other = _states(clue, parted)[::-1]
    for side, draws, own, end, state in zip(clue.sides, earlier, clue.matching.sides, parted, of_the_other):
        for index in reversed(draws):  # an earlier one from the same state was undone, as by `fork_rng`
            if index < end and own.partners[index] < 0 and side.detail_at(index, "generator") == state:
                return side, index
    return None


def _states(clue: Clue, draws: tuple[int, int]) -> list[Argument]:
    return [side.detail_at(index, "generator") for side, index in zip(clue.sides, draws)]


def _too_large_for_one_gpu(clue: Clue) -> OtherMultiprocessors | None:
    """The last draw that began in the same state: this one, or the one that moved the states apart."""
    here, there = (threads_of_a_draw(side.recording.facts, side.layout.device) for side in clue.sides)
    if here is None or there is None or here[1] == there[1] or (draws := last_draws_in_step(clue)) is None:
        return None
    draw, threads = draws[0], min(here[1], there[1])
    is_alike = (draw.name, draw.layout) == (draws[1].name, draws[1].layout) and draw.layout.device != "cpu"
    # Each thread draws four values at a time, so the states part only beyond four for each.
    is_this_one = clue.a.index == draw.index
    if not is_alike or draw.kind.family in FUSED_PRODUCTS or draw.layout.size <= threads * (1 if is_this_one else 4):
        return None
    return OtherMultiprocessors(draw, (here[0], there[0]), threads)


def _draw_in(side: Side) -> int | None:
    draws = side.run.draws_among(side.indices or (side.index,))
    if not draws and side.site.backward and side.name == COMPILED:  # it uses what its forward region drew
        regions = [index for index in side.recording.indices_named(COMPILED) if index < side.index]
        draws = side.run.draws_among(regions[-1:])
    if len({side.run.rank_at(index) for index in draws}) > 1:  # shards from several ranks, which may be seeded apart
        return max(sorted(draws), key=lambda index: side.run.rank_at(index) or 0)
    return min(draws, default=None)


def _is_seeded_by_rank(side: Side) -> bool:
    """Then the seeds say more about a parameter than its name does, which a shard may not even have."""
    draws = side.run.draws_among(side.indices)
    seeds = {side.run.rank_at(index): side.detail_at(index, "seed") for index in draws}
    return len(set(seeds.values())) > 1


def last_draws_in_step(clue: Clue) -> tuple[Side, Side] | None:
    """The last draw that both sides began in the same state."""
    here, there = (
        [
            Side(side.run, value, None)
            for index in side.run.draws
            if index <= side.index
            for value in side.recording.values_at(index)[:1]
        ]
        for side in clue.sides
    )
    in_step = list(takewhile(lambda pair: pair[0].detail("generator") == pair[1].detail("generator"), zip(here, there)))
    return in_step[-1] if in_step else None


def _stream(side: Side, last: int) -> list[int]:
    """The draws up to this one that its rank took from a device's default generator, or else from the program's own."""

    def source(index: int) -> tuple[object, ...]:
        devices = [side.recording.layout_of(value).device for value in side.recording.values_at(index)[:1]]
        return side.run.rank_at(index), *devices, side.recording[index].arguments.get("generator") is None

    own = source(last)
    return [index for index in side.run.draws if index <= last and source(index) == own]


def _since_in_step(clue: Clue, draw_a: int, draw_b: int) -> tuple[list[int], list[int]] | None:
    """Each side's draws after the last that both began in one state. None if they never did."""
    here, there = _stream(clue.a, draw_a), _stream(clue.b, draw_b)
    places = {index: place for place, index in enumerate(there[:-1])}
    seeds = clue.a.detail_at(draw_a, "seed"), clue.b.detail_at(draw_b, "seed")  # others belong to other generators
    for place in reversed(range(len(here) - 1)):
        index, partner = here[place], clue.matching.side_a.partners[here[place]]
        is_comparable = partner in places and clue.a.detail_at(index, "seed") in seeds
        if is_comparable and eq(*_states(clue, (index, partner))):
            return here[place + 1 :], there[places[partner] + 1 :]
    return None


def _seedings(side: Side, draws: list[int], other: Side, others: list[int]) -> list[int]:
    """Those that were the first after a line set their generator, unless it was then put back in step."""
    states, seed = {other.detail_at(index, "generator") for index in others}, side.detail_at(draws[-1], "seed")
    astray = takewhile(lambda index: side.detail_at(index, "generator") not in states, reversed(draws))
    return [i for i in astray if side.detail_at(i, "seeded_at") is not None and side.detail_at(i, "seed") == seed]


def _reseeding(clue: Clue, draw_a: int, draw_b: int) -> Diagnosis | None:
    """Both runs began alike, and one of them set its generator again where the other did not."""
    if any(side.recording.is_format_1 for side in clue.sides) or clue.matching.resumption is not None:
        return None
    if (since := _since_in_step(clue, draw_a, draw_b)) is None:
        return None
    seedings = _seedings(clue.a, since[0], clue.b, since[1]), _seedings(clue.b, since[1], clue.a, since[0])
    if len(seedings[0]) == len(seedings[1]):
        return None
    position = len(seedings[1]) > len(seedings[0])
    side, index = clue.sides[position], seedings[position][0]  # the latest, which overrides the others
    seed, other_seed = (each.detail_at(draws[-1], "seed") for each, draws in zip(clue.sides, since))
    reason = Reseeded(side, None if seed == other_seed else side.detail_at(index, "seed"))
    # A state that is restored may have gone astray at one of the side's earlier draws.
    is_certain = seed != other_seed or index == since[position][0]
    return Diagnosis(reason, clue.excess, Pointer((side, index), None, is_certain, side.site_in(index, "seeded_at")))
