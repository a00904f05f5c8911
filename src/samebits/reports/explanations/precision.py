"""Narrower arithmetic, values out of range, and wrong kernels."""

from samebits.analysis.causes import low_precision, out_of_range, skipped_step, tf32, type_limit, wrong_kernel
from samebits.analysis.causes.clue import Clue
from samebits.analysis.measure import State
from samebits.numerics.own_errors import ignores_tf32_flags
from samebits.recording.dtypes import element_type
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import inputs, outputs, own_errors, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.wording import counted, figure, listed, place

_WIDEN = "Compute this line in float32 or bfloat16, which have the range, or scale its inputs to fit."


@explain.register
def _tf32(reason: tf32.TF32, clue: Clue) -> Words:
    side = reason.products[0]
    assert side.grade is not None
    proof = f"An error of {figure(side.grade.error)} on {side.label} is TF32's size, and far above float32's."
    if side.grade.operands:
        proof = f"Rounding the operands to TF32's 11 bits reproduces the output on {side.label}."
    everywhere = (
        'To turn TF32 off everywhere, call `torch.set_float32_matmul_precision("highest")` and set '
        "`torch.backends.cudnn.allow_tf32 = False`."
    )
    if ignores_tf32_flags(side.name):
        proof += " This kernel adds three TF32 products on tensor cores, whose long sums come out too small."
        everywhere = "No flag turns that off. `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)` avoids the kernel."
    return Words(
        f"TF32 in {side.kind.short_name}" + " on both sides" * (len(reason.products) == 2),
        sentences(inputs(clue), evidence.stretch(clue) if clue.is_stretch else own_errors(clue), proof, outputs(clue)),
        'Keep this line in true float32: put it under `with samebits.pin("float32")`, or let `samebits fix` find the '
        f"fewest lines that need it. {everywhere}",
    )


@explain.register
def _other_type(reason: low_precision.OtherType, clue: Clue) -> Words:
    narrow, wide = reason.narrow, clue.other(reason.narrow)
    subject = f"The parameter {clue.parameter} is held" if clue.parameter else "It is computed"
    text = f"{subject} in {reason.dtype} on {narrow.label} and in {reason.wide_dtype} on {wide.label}."
    advice = (
        "Use the same type on both sides: look for `autocast`, `.half()`, quantisation, or the `dtype` that the model "
        "is loaded with. If only this line needs the precision, run it in float32."
    )
    if "int" in reason.dtype:
        advice = "Convert to float32 before this step on both sides, or leave this layer out of the quantisation."
    title = f"{reason.dtype} against {reason.wide_dtype} in {narrow.run.kind_at(reason.index).short_name}"
    effect = outputs(clue)
    if clue.difference.state is State.UNMEASURED and (unit := element_type(reason.dtype).unit):
        effect = f"Each rounding to {reason.dtype} moves a value in its range by up to a relative {figure(unit)}."
    return Words(title, sentences(text, own_errors(clue), effect), advice)


@explain.register
def _hidden_bfloat16(reason: low_precision.HiddenBfloat16, clue: Clue) -> Words:
    text = (
        f"The tensors are float32, but rounding the operands to bfloat16 reproduces the output on {reason.side.label}."
    )
    return Words(
        f"Hidden bfloat16 in {reason.side.kind.short_name}",
        sentences(inputs(clue), own_errors(clue), text, outputs(clue)),
        'Call `torch.set_float32_matmul_precision("highest")`, and unset ONEDNN_DEFAULT_FPMATH_MODE.',
    )


@explain.register
def _narrow_sums(reason: low_precision.NarrowSums, clue: Clue) -> Words:
    side = reason.side
    text = f"On {side.label} the error is several {side.layout.dtype} roundings, as when partial sums are 16-bit."
    return Words(
        f"Reduced-precision sums in {side.kind.short_name}",
        sentences(inputs(clue), own_errors(clue), text, outputs(clue)),
        "In `torch.backends.cuda.matmul`, turn off `allow_fp16_reduced_precision_reduction`, its bf16 twin and "
        "`allow_fp16_accumulation`, or run this line in float32.",
    )


@explain.register
def _tensor_core_sums(reason: low_precision.TensorCoreSums, clue: Clue) -> Words:
    side = reason.side
    text = f"On {side.label} the error is the bias of healthy tensor cores, which cut short each term of a long sum."
    return Words(
        f"Tensor cores' sums in {side.kind.short_name}",
        sentences(inputs(clue), own_errors(clue), text, outputs(clue)),
        'For FP8, pass `use_fast_accum=False`. Otherwise put this line under `with samebits.pin("float32")`.',
    )


@explain.register
def _type_limit(reason: type_limit.TypeLimit, clue: Clue) -> Words:
    types = f"of {reason.dtype_a} on {clue.a.label} and of {reason.dtype_b} on {clue.b.label}"
    return Words(
        "A constant depends on the type",
        sentences(f"A constant here follows `finfo.{reason.name}` {types}.", outputs(clue)),
        "Use the same type on both sides, or write a number here that both types can hold.",
    )


def _not_finite(clue: Clue) -> str:
    counts = (f"{s.summary.infinities:,} infinite and {s.summary.nans:,} NaN on {s.label}" for s in clue.sides)
    return sentences(inputs(clue), f"The output has {'; '.join(counts)}.")


@explain.register
def _overflow(reason: out_of_range.Overflow, clue: Clue) -> Words:
    good = reason.good
    reach = f"On {good.label} it reaches {figure(good.summary.largest)}." if good.summary.largest > 0 else None
    text = sentences(_not_finite(clue), reach, f"{reason.dtype} ends at {reason.largest:,g}.")
    return Words(f"Overflow in {reason.dtype}", text, _WIDEN)


@explain.register
def _skipped_step(reason: skipped_step.SkippedStep, clue: Clue) -> Words:
    steps = f"step{'s' * (len(reason.steps) > 1)} {listed(map(str, reason.steps))}"
    return Words(
        "Loss scaling skipped an optimizer step",
        f"On {reason.side.label} the scaled gradients overflowed in {steps}, counting from 0, so GradScaler left the "
        f"weights as they were. {clue.other(reason.side).label} updated them here.",
        "That is usual in the first steps. To compare the runs, give GradScaler a smaller `init_scale`.",
    )


@explain.register
def _born_not_finite(reason: out_of_range.BornNotFinite, clue: Clue) -> Words:
    advice = "Keep this operation's input inside its domain, with `clamp` or a small epsilon, or compute it in float64."
    return Words("NaN or infinity is born on one side", _not_finite(clue), advice)


@explain.register
def _rounded_to_zero(reason: out_of_range.RoundedToZero, clue: Clue) -> Words:
    cast, dtype = reason.cast, reason.cast.layout.dtype
    text = (
        f"On {cast.label} this turns {counted(reason.count, 'value')} into zero, being too small for {dtype}. "
        f"{clue.a.kind.short_name} at {place(clue.a.site)} then gives infinity or NaN there."
    )
    return Words(f"Underflow in {dtype}", text, _WIDEN)


@explain.register
def _saturation(reason: out_of_range.Saturation, clue: Clue) -> Words:
    text = (
        f"On {reason.side.label} the output is not what integer arithmetic gives. Without VNNI, x86 kernels add pairs "
        "of products in 16 bits."
    )
    advice = "Quantise activations to 7 bits with `reduce_range=True`."
    return Words("Int8 sums saturate", sentences(inputs(clue), own_errors(clue), text), advice)


@explain.register
def _cast_out_of_range(reason: out_of_range.CastOutOfRange, clue: Clue) -> Words:
    text = "A value that does not fit the integer type, or a NaN, converts differently on each processor."
    advice = "Use `nan_to_num` and `clamp` before the cast."
    return Words("A cast to integers is out of range", sentences(inputs(clue), outputs(clue), text), advice)


@explain.register
def _flushed_denormals(reason: out_of_range.FlushedDenormals, clue: Clue) -> Words:
    kept = clue.other(reason.lossy)
    why = "has `torch.set_flush_denormal` on" if reason.is_flag_on else "flushes them"
    subject = counted(kept.summary.subnormals, "output value") if reason.is_in_outputs else "Some input values"
    return Words(
        "Denormals are flushed to zero on one side",
        f"{inputs(clue)} {subject} below {figure(kept.element.smallest_normal)} on {kept.label} count as zero on "
        f"{reason.lossy.label}, which {why}.",
        "Call `torch.set_flush_denormal(False)` after your imports, since a library built with -ffast-math can turn it "
        "on, or scale these values up.",
    )


@explain.register
def _underflow(reason: out_of_range.Underflow, clue: Clue) -> Words:
    narrow, wide = reason.narrow, clue.other(reason.narrow)
    lost = counted(max(narrow.summary.zeros - wide.summary.zeros, 0), "more value")
    text = (
        f"{inputs(clue)} {lost} are zero on {narrow.label} than on {wide.label}, and {narrow.summary.subnormals:,} are "
        f"below {figure(narrow.element.smallest_normal)}, where {narrow.layout.dtype} loses its digits."
    )
    return Words(f"Underflow in {narrow.layout.dtype}", text, _WIDEN)


@explain.register
def _wrong_kernel(reason: wrong_kernel.WrongKernel, clue: Clue) -> Words:
    if reason.side is not None:
        proof = sentences(own_errors(clue), f"{reason.side.layout.dtype} arithmetic cannot be that far off.")
    else:
        proof = (
            f"It cannot magnify a difference {figure(clue.jump)} times" if clue.inputs else "No rounding explains that"
        )
        proof += ", so one side is wrong. The sampled elements do not show which."
    return Words(
        f"{clue.a.kind.short_name} computes a wrong result",
        sentences(inputs(clue), outputs(clue), proof, evidence.layouts(clue)),
        "Try `.contiguous()` on its inputs, or another PyTorch version. To report it, record with `--full` and run "
        "`samebits replay --export DIR`, which writes a standalone reproducer.",
    )
