"""Two formulas for one thing may part widely in their intermediate values, and then meet again."""

from samebits.analysis.explain.blame import blame
from samebits.analysis.explain.differences import Difference, Differences, Input, Seed
from samebits.analysis.measure import Reals, State
from samebits.analysis.trace.trace import Flags, Trace
from samebits.operators import Kind
from samebits.recording.dtypes import FLOAT32_UNIT
from samebits.recording.records import EXIT, WATCH

OF_FORMULAS = frozenset({"code-path", "arguments", "batch-dependent", "not-located"})

_WIDE = 0.01
_MET_AGAIN = 128  # roundings
_NARROWED = 5  # times
_LONGEST_FORMULA = 200  # differences


def without_cancelled(
    inputs: list[Input], output: Difference, kind: Kind | None, unit: float, differences: Differences
) -> list[Input]:
    """In place of an input whose wide difference is gone from the output, what it was computed from.

    `kind` is None where the runs reach the output by other operations.
    """
    if output.state or output.is_discrete or all(source.difference.of_formulas <= 0.5 for source in inputs):
        return inputs
    kept: dict[int, Input] = {}
    for source in inputs:
        starts = _starts_if_cancelled(source, output, kind, unit, differences)
        kept |= {source.node: source} if starts is None else {n: Input(n, differences[n]) for n in starts}
    return inputs if kept.keys() == {source.node for source in inputs} else list(kept.values())


def may_have_cancelled(relatives: Reals, of_outputs: Reals) -> Flags:
    """Other inputs than these are never replaced."""
    return (relatives > _WIDE) & (relatives > _NARROWED * of_outputs)


def _starts_if_cancelled(
    source: Input, output: Difference, kind: Kind | None, unit: float, differences: Differences
) -> set[int] | None:
    relative = output.gap / output.magnitude if output.magnitude else 0.0
    # A small term of a sum can be wholly wrong without showing, and may be magnified later.
    most_hidden = 3 if kind is None else 30 if kind.adds(source.argument) else 0
    if source.difference.state is not State.BROKEN and source.difference.gap <= most_hidden * output.gap > 0:
        return None
    rounding = _MET_AGAIN * min(unit, FLOAT32_UNIT) + 2 * unit
    # After regrouped sums, a mask with another value or 16-bit rounding, what came before may explain the output.
    may_carry_more = kind is None or source.difference.state is State.BROKEN or unit > FLOAT32_UNIT
    if relative > rounding and not may_carry_more:
        return None
    starts = _before_the_formulas(source.node, max(_WIDE, _NARROWED * relative), differences)
    carried = max((differences[node].relative for node in starts or ()), default=0.0)
    return starts if relative <= rounding + _NARROWED * carried else None


def _before_the_formulas(node: int, least_wide: float, differences: Differences) -> set[int] | None:
    """None unless this difference is wide, and only because the runs use other formulas."""
    wide, starts = [node], set()
    for each in wide:
        difference = differences[each]
        if difference.relative <= least_wide or difference.of_formulas <= 0.5:
            starts.add(each)
        elif len(wide) > _LONGEST_FORMULA or difference.cause not in (None, *OF_FORMULAS):
            return None
        else:
            wide += [source for source in difference.inputs if source not in wide]
    return None if node in starts else starts


def lasting_causes(trace: Trace, differences: Differences) -> set[int]:
    """The causes whose effect is still there in some value that a run ends with or hands out."""
    ends = {*trace.leaves, *trace.recording.indices_named(EXIT, WATCH)}
    ends = {index for index in ends if not trace.is_condition(index)}
    seeds = [
        Seed(node, 1.0, False)
        for node, value in enumerate(differences.values_a)
        if trace.recording.producers[value] in ends
    ]
    return set(blame(differences, seeds).causes)
