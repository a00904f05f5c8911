"""Other random numbers."""

import enum
from itertools import takewhile

from samebits.analysis.causes.clue import Clue, Side
from samebits.analysis.causes.diagnosis import At, Diagnosis, Pointer, Reason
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
    seed: Argument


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
    """The first draw on a line that only one side runs, if the generators were in step until then."""
    earlier = [[i for i in side.run.draws if i <= last] for side, last in zip(clue.sides, (draw_a, draw_b))]
    for pair in zip(*earlier):
        here, there = (side.recording[index].details or {} for side, index in zip(clue.sides, pair))
        if here["generator"] != there["generator"]:
            return None
        lone = [(side, i) for side, i, own in zip(clue.sides, pair, clue.matching.sides) if own.partners[i] < 0]
        if len(lone) == 1:
            return lone[0]
    return None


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
    seeds = {side.run.rank_at(index): (side.recording[index].details or {}).get("seed") for index in draws}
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


def _seedings(side: Side, until: int) -> list[int]:
    """The draws that were the first after a call of `manual_seed`."""
    own = (i for i in side.run.draws if i <= until and side.run.rank_at(i) == side.run.rank_at(until))
    return [i for i in own if "seeded_at" in (side.recording[i].details or ())]


def _reseeding(clue: Clue, draw_a: int, draw_b: int) -> Diagnosis | None:
    """Both runs began alike, and one of them seeded again where the other did not."""
    if any(side.recording.is_format_1 for side in clue.sides) or clue.matching.resumption is not None:
        return None
    seedings = _seedings(clue.a, draw_a), _seedings(clue.b, draw_b)
    if len(seedings[0]) == len(seedings[1]) or not all(seedings):
        return None
    side = clue.a if len(seedings[0]) > len(seedings[1]) else clue.b
    index = max(seedings, key=len)[min(map(len, seedings))]
    reason = Reseeded(side, (side.recording[index].details or {}).get("seed"))
    return Diagnosis(reason, clue.excess, Pointer((side, index), site=side.site_in(index, "seeded_at")))
