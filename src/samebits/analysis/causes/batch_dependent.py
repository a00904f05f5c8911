"""A sample's result depends on how the samples were grouped: on padding, on its neighbours, or on a batch's size."""

from samebits.analysis.causes import masks, positions, suspects
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.mixers import mixers_of
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import attention, hints, sides
from samebits.analysis.explain.growth import backward_passes
from samebits.analysis.match.batching import Batching
from samebits.operators import LOSSES, MOVES_ONLY, PADS, REDUCTIONS
from samebits.recording.rows import row_count

_AGREEING_ROW = 1e-3  # of the worst row's distance
_BESIDE_POSITIONS = 0.9  # the claim of an attention whose positions differ too, in a way that should be harmless
_OF_NO_BATCH = (
    hints.SharedCache,
    hints.NewestFirst,
    hints.Overwrites,
    hints.TransposedWeight,
    hints.OtherAxis,
    hints.RightElsewhere,
)


class MeanOfMeans(Reason, tag="batch-dependent"):
    pass


class DroppedPieces(Reason, tag="batch-dependent"):
    side: Side
    used: int
    count: int


class TakesInPadding(Reason, tag="batch-dependent"):
    operation: str
    padded: Side
    rows: int


class PicksPadding(Reason, tag="batch-dependent"):
    padded: Side
    value: int


class PartialGradients(Reason, tag="batch-dependent"):
    operation: str


class OtherContext(Reason, tag="batch-dependent"):
    operation: str
    cached: Side


class OtherSamples(Reason, tag="batch-dependent"):
    operation: str
    fuller: Side
    rows: int


class ChangesBetweenPieces(Reason, tag="batch-dependent"):
    side: Side


class StartsAnew(Reason, tag="batch-dependent"):
    operation: str
    chunked: Side


class MixesSamples(Reason, tag="batch-dependent"):
    operation: str


def diagnose(clue: Clue) -> Diagnosis | None:
    groups = (clue.matching.groups[index] for index in clue.a.indices if index in clue.matching.groups)
    batching = clue.batching or next((group.batching for group in groups if clue.is_stretch), None)
    if clue.difference.is_guessed or clue.parameter:
        return None
    if batching is None:
        return other_samples(clue)
    if clue.difference.is_discrete:
        return positions.other_positions(clue)
    if (
        clue.is_fault
        and not clue.has_faulty_inputs
        and (plain := _dropped_pieces(clue) or positions.other_positions(clue))
    ):
        return plain
    mixers = {side: found for side in clue.sides if (found := mixers_of(side))}
    is_despite_positions = bool(mixers) and not clue.is_fault and positions.should_have_cancelled(clue, batching)
    if not mixers or not (clue.is_fault or is_despite_positions):
        is_own = clue.is_fault and not clue.has_faulty_inputs
        return _picks_padding(clue, batching) or _changes_between_pieces(clue) if is_own else None
    is_same_code = sides.is_same_code(clue)
    if is_same_code and clue.is_stretch and _takes_another_path(clue) and len(mixers) < 2:
        return None
    if not is_same_code and not batching.has_other_neighbours and not _spares_some_rows(clue):
        return None
    suspect = None if is_same_code else suspects.likeliest(clue)
    if suspect is not None and isinstance(suspect.hint, _OF_NO_BATCH):
        return None
    side = sides.preferred(mixers)
    kind = side.run.kind_at(mixers[side][0])
    spare = dict(zip(clue.sides, batching.spare_rows))
    padded = max(clue.sides, key=spare.__getitem__)
    reason: Reason = MixesSamples(kind.short_name)
    if kind.family in LOSSES or side.site.backward:
        reason = MeanOfMeans()
    elif any(map(side.run.is_backward, side.recording.reads_at(mixers[side][0])[:1])):
        reason = PartialGradients(kind.short_name)
    elif batching.is_cached:
        reason = OtherContext(kind.short_name, clue.other(padded))
    elif spare[padded]:
        reason = TakesInPadding(kind.short_name, padded, spare[padded])
    elif (chunked := _chunked(clue, batching)) is not None:
        reason = StartsAnew(kind.short_name, chunked)
    pointer = _pointer(clue, side, mixers, suspect)
    if is_despite_positions:
        return Diagnosis(reason, _BESIDE_POSITIONS, pointer._replace(is_certain=False), True, is_despite_inputs=True)
    return Diagnosis(reason, clue.excess, pointer, is_conditional=True)


def _pointer(clue: Clue, side: Side, mixers: dict[Side, list[int]], suspect: suspects.Suspect | None) -> Pointer:
    """Another implementation may have any mistake, so that its `suspect` comes first."""
    masking, first = attention.shared_mask(clue), mixers[side][0]
    if suspect is not None and (suspect.hint or masks.attention_in(side)):
        return suspect.pointer
    named = {each: own[0] for each, own in mixers.items()} | (masking.operations if masking else {})
    # What a shift lets in at the start is often overwritten by the next line.
    is_certain = (
        suspect is None and len(side.lines_of(mixers[side])) == 1 and side.run.kind_at(first).family not in PADS
    )
    is_certain &= not any(map(positions.has_unmatched_positions, clue.sides))
    other = clue.other(side)
    return Pointer((side, named[side]), (other, named[other]) if other in named else None, is_certain)


def other_samples(clue: Clue) -> Diagnosis | None:
    """One number sums up a batch, of which one side has only a part. The line to see is where the batch is formed."""
    if clue.family not in LOSSES | REDUCTIONS or not clue.is_fault or clue.has_faulty_inputs:
        return None
    operands = (side.recording.reads_at(side.index)[0] for side in clue.sides)
    match = clue.matching.matches.get(clue.matching.common_link(*operands))
    if match is None or (batching := match.batching) is None or batching.has_sequences or not any(batching.spare_rows):
        return None
    groups = (each[:2] for each in clue.matching.groups.values() if each.batching is batching)
    group = min(groups, default=None)
    pointer = Pointer((clue.a, group[0][0]), (clue.b, group[1][0]), is_certain=False) if group else Pointer()
    rows, fuller = max(zip(batching.spare_rows, clue.sides), key=lambda each: each[0])
    return Diagnosis(OtherSamples(clue.a.kind.short_name, fuller, rows), clue.excess, pointer, is_conditional=True)


def _chunked(clue: Clue, batching: Batching) -> Side | None:
    """The side that takes each sequence in several calls."""
    if batching.tokens is None or not batching.has_sequences:
        return None
    lengths = dict(zip(clue.sides, map(max, batching.tokens.lengths)))
    side = min(clue.sides, key=lengths.__getitem__)
    return side if lengths[side] < lengths[clue.other(side)] and len(side.pieces) > 1 else None


def _picks_padding(clue: Clue, batching: Batching) -> Diagnosis | None:
    """One position of each sequence is read, such as the last, and padding may stand there."""
    if batching.tokens is None or batching.is_cached or clue.is_stretch:
        return None
    for side, spare, counts in zip(clue.sides, batching.spare_rows, batching.tokens.shape):
        for read in (read for read in side.operation.reads if spare and read.value >= 0):
            whole, part = side.recording.layout_of(read.value), side.recording.layouts[read.layout]
            if side.run.is_activation(read.value) and row_count(whole) in counts and row_count(part) < row_count(whole):
                pointer = Pointer((side, side.index), is_certain=False)  # taking a slice is no operation
                return Diagnosis(PicksPadding(side, read.value), clue.excess, pointer, is_conditional=True)
    return None


def _changes_between_pieces(clue: Clue) -> Diagnosis | None:
    """One side applies one value to the whole batch. The other begins with it, and updates it after each piece."""
    whole, split = sorted(clue.sides, key=lambda side: len(side.indices))
    if not clue.is_split or len(whole.indices) != 1 or len(split.indices) < 2:
        return None
    operands = zip(*map(split.recording.reads_at, sorted(split.indices)))
    for value, (first, second, *_) in zip(whole.recording.reads_at(whole.index), operands):
        is_written_over = second >= 0 and first in split.recording.reads_at(split.recording.producers[second])
        if min(value, first) >= 0 and is_written_over and whole.run.size_of(value) == split.run.size_of(first):
            pointer = Pointer((split, split.recording.producers[second]), (whole, whole.index), is_certain=False)
            return Diagnosis(ChangesBetweenPieces(split), clue.excess, pointer, is_conditional=True)
    return None


def _dropped_pieces(clue: Clue) -> Diagnosis | None:
    """A gradient of the whole batch on one side, and of only some of its pieces on the other."""
    for side in clue.sides if clue.is_stretch and clue.a.site.backward and clue.batching is None else ():
        read = {value for index in side.indices for value in side.recording.reads_at(index)}
        for value in read:
            match = clue.matching.matches.get(clue.matching.sides[side is clue.b].links[value])
            pieces = () if match is None else match.values_a if side is clue.a else match.values_b
            if 0 < (used := len(read.intersection(pieces))) < len(pieces):
                reason = DroppedPieces(side, used, len(pieces))
                return Diagnosis(reason, clue.excess, Pointer((side, _where_dropped(side))), is_conditional=True)
    return None


def _where_dropped(side: Side) -> int:
    """What zeroed the gradient. Setting it to None is no operation, and then the call of `backward` is nearest."""
    run = side.run
    calls = [index for index in backward_passes(run) if index <= side.index]
    forward = (index for index in side.indices if not side.recording.site_at(index).backward)
    zeroing = (index for index in forward if run.kind_at(index).family == "zero")
    is_called = bool(calls) and run.kind_at(calls[-1] - 1).family == "ones_like"
    return next(zeroing, calls[-1] - 1 if is_called else side.index)


def _takes_another_path(clue: Clue) -> bool:
    """A cache's own work only moves values about, and a mask's only picks them."""
    return any(
        side.run.kind_at(index).family not in MOVES_ONLY
        and not side.run.kind_at(index).is_collective
        and not side.recording.site_at(index).backward
        and not all(map(side.run.is_discrete, side.recording.values_at(index)))
        for side in clue.sides
        for index in sides.own_operations(clue, side)
    )


def _spares_some_rows(clue: Clue) -> bool:
    """A plain mistake in another implementation would spoil every sample."""
    gaps = clue.difference.match.measure.row_gaps if clue.difference.match else None
    return gaps is not None and bool(gaps.min() < _AGREEING_ROW * gaps.max())
