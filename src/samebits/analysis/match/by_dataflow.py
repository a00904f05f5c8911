"""Carries a matching on where content no longer agrees: along the weights that both runs apply, and the dataflow."""

import collections

from samebits.analysis import measure
from samebits.analysis.match.batching import is_positional
from samebits.analysis.match.by_content import are_the_same_call, guess_match, pair_calls
from samebits.analysis.match.folded import folded_layers
from samebits.analysis.match.matching import Match, Matching, MatchSide
from samebits.analysis.match.pieces import Calls
from samebits.analysis.measure import Distance
from samebits.analysis.trace.trace import Trace
from samebits.numerics import DECISIVE
from samebits.operators import LOOKUPS, PRODUCTS

_MOST_READERS = 16
_LOOK_AHEAD = 64  # values


def pair_by_weights(matching: Matching) -> list[Calls]:
    """Returns the layers that are called on other sizes, or another number of times."""
    a, b = matching.a, matching.b
    uses_a, uses_b = (_uses_of_weights(side) for side in matching.sides)
    unlike = []
    for key, here in uses_a.items():
        there = uses_b.get(key, [])
        if there and list(map(a.first_size, here)) != list(map(b.first_size, there)):
            unlike.append((here, there))
        for index, partner in zip(here, there) if (here, there) not in unlike[-1:] else ():
            operand, other = activation(matching.side_a, index), activation(matching.side_b, partner)
            if operand is not None and other is not None:
                guess_match(matching, operand, other)
            if are_the_same_call(matching, index, partner):
                pair_calls(matching, index, partner)
            else:
                guess_match(matching, *layer_outputs(matching, index, partner))
    return unlike


def match_folded(matching: Matching) -> None:
    """What goes into and comes out of each layer that has a batch norm folded into it on one side."""
    for step in (1, -1):
        apart, folded = matching.sides[::step]
        for index, norm, partner in folded_layers(apart, folded):
            _withdraw_guessed_weights(matching, folded, partner)
            operand, other = _data_of(apart, index), _data_of(folded, partner)
            if operand is not None and other is not None:
                guess_match(matching, *(operand, other)[::step])
            guess_match(matching, *(apart.recording.first_values[norm], folded.recording.first_values[partner])[::step])


def _withdraw_guessed_weights(matching: Matching, side: MatchSide, index: int) -> None:
    """A folded bias may come close to the norm's own."""
    for value in side.recording.reads_at(index):
        match = matching.matches.get(side.links[value])
        if match is not None and match.is_guess and value in side.trace.parameters:
            for each, values in zip(matching.sides, (match.values_a, match.values_b)):
                each.partners[each.recording.producers[values[0]]] = -1
            matching.withdraw(match)


def _data_of(side: MatchSide, index: int) -> int | None:
    """What the layer is applied to, if it reads all of it: an activation, or the program's input."""
    trace = side.trace
    read = side.recording[index].reads[trace.kind_at(index).data_operand]
    is_whole = read.value >= 0 and trace.sizes[read.layout] == trace.size_of(read.value)
    return side.through_copies(read.value) if is_whole else None


def _uses_of_weights(side: MatchSide) -> dict[tuple[int, bool], list[int]]:
    """The unpaired layers, by the link of their weight and by whether they look it up."""
    trace, uses = side.trace, {}  # type: ignore[var-annotated]
    repeats = collections.Counter(trace.hashes[value] for value in set(map(trace.origins.__getitem__, trace.weights)))
    for index in side.unpaired():
        kind = trace.kind_at(index)
        if kind.is_weighted and not trace.recording.site_at(index).backward and not trace.is_recomputed(index):
            weight = _weight(side, index)
            # Weights that are equal, such as those of untrained norms, identify no layer.
            if weight is not None and repeats[trace.hashes[trace.origins[weight]]] < 2:
                uses.setdefault((_link_of_weight(side, weight), kind.family in LOOKUPS), []).append(index)
    return uses


def _link_of_weight(side: MatchSide, value: int) -> int:
    link = side.links[side.trace.origins[value]]
    return link if link >= 0 else side.link_of(value)


def _weight(side: MatchSide, index: int) -> int | None:
    trace = side.trace
    if trace.kind_at(index).family in PRODUCTS and (taken := _taken_from_a_stack(trace, index)) is not None:
        return taken if _link_of_weight(side, taken) >= 0 else None
    stored = [v for v in side.recording.reads_at(index) if v >= 0 and trace.is_stored(v) and not trace.is_discrete(v)]
    # Data is stored too. It is the first of a product's operands, and a bias is smaller than its weight.
    matrices = trace.matrices_at(index)
    weight = matrices[-1] if matrices else stored[0] if stored and trace.kind_at(index).family not in PRODUCTS else None
    return weight if weight is not None and _link_of_weight(side, weight) >= 0 else None


def _taken_from_a_stack(trace: Trace, index: int) -> int | None:
    """The weight that a layer reads out of those of all layers, which the program has laid end to end."""
    recording = trace.recording
    for read in (each for each in recording[index].reads[-2:] if each.value >= 0):
        join = recording.producers[read.value]
        if trace.kind_at(join).family in ("stack", "cat") and not recording[join].arguments.get("dim"):
            start = recording.value_offsets[read.value]
            for part in recording[join].reads:
                size = trace.sizes[part.layout]
                if (start, size) == (read.offset, trace.sizes[read.layout]):
                    return part.value if part.value >= 0 and trace.is_stored(part.value) else None
                start += size
    return None


def activation(side: MatchSide, index: int) -> int | None:
    """The operand that a layer applies its weight to, if the layer reads all of it."""
    trace = side.trace
    reads = side.recording[index].reads[_adds_an_activation(trace, index) :]
    reads = tuple(read for read in reads if read.value >= 0 and not trace.is_stored(read.value))
    reads = tuple(read for read in reads if trace.is_activation(read.value)) or reads
    is_whole = len(reads) == 1 and trace.sizes[reads[0].layout] == trace.size_of(reads[0].value)
    return side.through_copies(reads[0].value) if is_whole else None


def _adds_an_activation(trace: Trace, index: int) -> bool:
    """As `addmm` does with a residual in the place of its bias."""
    reads, kind = trace.recording.reads_at(index), trace.kind_at(index)
    return kind.family in PRODUCTS and kind.adds("self") and reads[0] >= 0 and trace.is_activation(reads[0])


def layer_outputs(matching: Matching, index: int, partner: int) -> tuple[int, int]:
    """If one side's layer adds a bias or the residual itself, the other's sum is what corresponds to its output."""
    calls = (matching.a, index), (matching.b, partner)
    outputs = [trace.recording.first_values[each] for trace, each in calls]
    adds = [trace.kind_at(each).family in PRODUCTS and len(trace.recording.reads_at(each)) > 2 for trace, each in calls]
    adds_residual = any(_adds_an_activation(*call) for call in calls)
    for number, (trace, _) in enumerate(calls):
        for reader in trace.readers_of(outputs[number]) if any(adds) and not adds[number] else ():
            has_bias = any(value >= 0 and trace.is_stored(value) for value in trace.recording.reads_at(reader))
            if trace.kind_at(reader).family == "add" and has_bias != adds_residual:
                outputs[number] = trace.recording.first_values[reader]
                break
    return outputs[0], outputs[1]


def match_fused(matching: Matching) -> None:
    """One product against several that read the same value, as with fused and separate q, k and v."""
    a, b, side_a = matching.a, matching.b, matching.side_a
    operands = (activation(side_a, index) for index in side_a.unpaired() if a.kind_at(index).family in PRODUCTS)
    for value in dict.fromkeys(operands):
        if value is None or side_a.links[value] != value:
            continue
        match = matching.matches.get(value)
        pieces = (match.values_a, match.values_b) if match else ((value,), (matching.twins[value],))
        here, there = (
            tuple(v for each in own for v in _free_products(side, each)) for side, own in zip(matching.sides, pieces)
        )
        counts = len(here) / len(pieces[0]), len(there) / len(pieces[1])
        if min(counts) == 1 < max(counts) and (found := measure.in_any_order(a, here, b, there)) is not None:
            matching.add(Match(here, there, found, is_guess=found.distance is not None))


def _free_products(side: MatchSide, value: int) -> tuple[int, ...]:
    readers = [index for index in side.trace.readers_of(value) if side.trace.kind_at(index).family in PRODUCTS]
    outputs = (side.recording.first_values[index] for index in readers if not side.recording.site_at(index).backward)
    return tuple(output for output in outputs if side.links[output] < 0)


def pair_by_dataflow(matching: Matching) -> None:
    """The same operator on values that are matched."""
    a, b, side_a, side_b = matching.a, matching.b, matching.side_a, matching.side_b
    for index in side_a.unpaired():
        if side_a.partners[index] >= 0 or a.is_recomputed(index) or a.kind_at(index).family == "copy":
            continue
        links = [side_a.link_of(value) for value in sorted(a.recording.reads_at(index), reverse=True)]
        link = next((link for link in links if link >= 0), -1)
        if link < 0 or (link in matching.matches and matching.matches[link].batching):
            continue
        free = [i for i in b.readers_of(matching.twins[link]) if side_b.partners[i] < 0 and i not in side_b.skipped]
        for partner in free[:_MOST_READERS]:
            outputs = list(matching.outputs(index, partner))
            is_free = all(side_a.links[value] == side_b.links[other] for value, other in outputs)
            is_alike = outputs and b.levels[partner] and a.first_size(index) == b.first_size(partner)
            is_alike = is_alike and _may_differ(matching, index, partner)
            if is_free and is_alike and not b.is_recomputed(partner) and are_the_same_call(matching, index, partner):
                pair_calls(matching, index, partner)
                break


def _may_differ(matching: Matching, index: int, partner: int) -> bool:
    """Positions and masks are built in too many ways for a step that differs to mean anything."""
    value, other = matching.a.recording.first_values[index], matching.b.recording.first_values[partner]
    is_of_counters = is_positional(matching.a, value) and not matching.a.is_activation(value)
    return not is_of_counters or matching.a.hashes[value] == matching.b.hashes[other]


def withdraw_vanishing(matching: Matching) -> None:
    """A guessed match whose difference is gone again a little later was two unlike steps of two formulas."""
    a = matching.a
    guesses = [match for match in matching.matches.values() if match.is_guess and match.measure.distance is not None]
    for match in sorted(guesses, key=lambda match: -match.values_a[0]):
        later = _next_distances(matching, match)
        if later and DECISIVE * max(later) < _relative(match.measure.distance) / match.measure.slack**0.5:
            index = a.recording.producers[match.values_a[0]]
            partner = matching.side_a.partners[index]
            # One operator that is given another option is a finding, however little of it lasts.
            if partner < 0 or a.kind_at(index).is_arithmetic:
                matching.withdraw(match)


def _relative(found: Distance | None) -> float:
    return 0.0 if found is None else 1.0 if found.state or not found.magnitude else found.gap / found.magnitude


def _next_distances(matching: Matching, match: Match) -> list[float]:
    a, values, found = matching.a, list(match.values_a[:1]), []
    for value in values:
        for index in a.readers_of(value):
            if a.recording.site_at(index).backward and not a.is_backward(value):
                continue
            for output in a.recording.values_at(index)[:1]:
                link = matching.side_a.links[output]
                if link == match.link or a.kind_at(index).family == "copy":
                    continue
                if link in matching.matches:
                    found.append(_relative(matching.matches[link].measure.distance))
                elif link >= 0:
                    found.append(_relative(measure.distance(a, link, matching.b, matching.twins[link])))
                elif output not in values and len(values) < _LOOK_AHEAD:
                    values.append(output)
    return found
