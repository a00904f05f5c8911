"""Puts the lines that a replay singles out into words."""

from samebits.analysis.report import Finding, FindingSide
from samebits.experiments.replay.outcome import HERE, RECORDED, Measurement, Proof, ReplayedLine
from samebits.operators import kind_of
from samebits.reports.wording import counted, figure, tensor

_WHERE = {(): "", (RECORDED,): ", in the recording", (HERE,): ", here", (RECORDED, HERE): ", on both sides"}
_TITLES_AND_ADVICE = {
    "rounding": ("{} rounds differently", "Both are as accurate as the type allows. For equal bits, use `--exact`."),
    "tf32": ("TF32 in {}", 'Keep this line in true float32 with `samebits.pin("float32")`, or turn TF32 off.'),
    "low-precision": ("A narrower type in {}", "Turn autocast and reduced float32 precision off for this line."),
    "range": ("{} leaves the range of its type", "Compute this line in a wider type, or scale its inputs."),
    "unstable": ("{} loses digits on these inputs", "Compute it in float64, or take a long sum in parts."),
    "tie": ("{} chooses another of several valid answers", "Break ties yourself, and remove repeated indices."),
    "non-unique": ("{} has more than one valid answer", "Fix a convention for signs, or use only the projection."),
    "wrong-kernel": ("{} computes a wrong result", "Try `.contiguous()` on its inputs, or another PyTorch version."),
    "unknown": ("{} differs for no reason that was seen", "Replay on a third machine or device to see which is odd."),
}
PROOFS = {
    Proof.OTHER_OUTPUT: "Here the output is {}.",
    Proof.OTHER_TYPE: "Here it is computed in {}.",
    Proof.BOTH_FAR: "Both sides are about as far from float64, so its formula is the likely cause, and not one kernel.",
    Proof.APART: "Rounding explains up to {} ulps, and no wider result shows which side is wrong.",
    Proof.REPRODUCED: "Rounding the operands to {} reproduces that, to within {}.",
    Proof.NOT_FINITE: "It has NaN or infinite values in other places than float64 has.",
    Proof.FLUSHED: "The true values are subnormal, and it gives zeros.",
    Proof.SIZE_OF_TF32: "That is the size of TF32's error, and far above float32's.",
    Proof.SIZE_OF_NARROW_SUMS: "That is the size of the error when partial sums are 16-bit.",
    Proof.LONG_SUM: "Adding {} terms one after another can lose that much.",
    Proof.BEYOND_ROUNDING: "Rounding explains up to {} ulps on these inputs.",
    Proof.REPEATED_INDICES: "{} of its indices repeat an earlier one, and PyTorch does not say which write wins.",
    Proof.EQUAL_VALUES: "The positions differ, and the values at them are equal.",
    Proof.WHOLE_NUMBERS: "These values are whole numbers, so no wider result shows which side is right.",
    Proof.RESIDUALS: "The answers give the input back to within {} as recorded and {} here.",
}


def finding_of(line: ReplayedLine) -> Finding:
    op, site, worst = line.op, line.site, line.worst
    title, advice = _TITLES_AND_ADVICE[worst.cause]
    own = {RECORDED: worst.recorded, HERE: worst.here}
    return Finding(
        worst.cause,
        op,
        site,
        title.format(kind_of(op).short_name) + _WHERE[worst.guilty],
        _evidence(worst, line.calls),
        advice,
        sides=tuple(FindingSide(side, op, site, each.relative if each else None) for side, each in own.items()),
        nearer=next(side for side in own if side not in worst.guilty) if len(worst.guilty) == 1 else None,
        modules=tuple(line.modules),
        position=worst.index,
    )


def _proof(worst: Measurement) -> str | None:
    if worst.proof is None:
        return None
    proof, figures = worst.proof
    shown = (f"{x:,}" if isinstance(x, int) else figure(x) if isinstance(x, float) else x for x in figures)
    return PROOFS[proof].format(*shown)


def _evidence(worst: Measurement, calls: int) -> str:
    output = f"its output {worst.output}" if worst.output else "its output"
    differ = "differs" if worst.differing == 1 else "differ"
    parts = [
        f"From the same inputs, {counted(worst.differing, 'value')} of {output}, {tensor(worst.layout)}, {differ}"
        + (f", by up to {figure(worst.gap.ulps)} ulps." if worst.gap and worst.gap.ulps < float("inf") else ".")
        if worst.differing
        else f"This machine gives the same bits for {output}, {tensor(worst.layout)}."
    ]
    if worst.recorded and worst.here:
        parts.append(
            f"Error against float64: {figure(worst.recorded.ulps)} ulps as recorded ({figure(worst.recorded.relative)} "
            f"relative), {figure(worst.here.ulps)} ulps here ({figure(worst.here.relative)})."
        )
    return " ".join(filter(None, [*parts, _proof(worst), f"This is the worst of {calls:,} such calls." * (calls > 1)]))
