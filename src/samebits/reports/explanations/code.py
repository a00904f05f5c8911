"""Other options, constants, orders and formulas."""

from samebits.analysis.causes import arguments, code_path, constants, not_located, reordered
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.side import Side
from samebits.analysis.causes.suspects import hints, sides
from samebits.recording.records import COMPILED, OPTIMISED, SESSION, Argument
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import inputs, outputs, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.wording import counted, listed, place, tensor, told_apart

SAME_PATH = (
    "Make both sides take the same path: look for a branch on the device, the shape or a flag, and use the same "
    "versions of the libraries on this line."
)
_FOR_PORTS = "Compare these lines of the two implementations: what goes in agrees, and what comes out does not."
_OF_OPAQUE_CODE = {
    COMPILED: (
        "A compiled region gives other results",
        "Only Inductor's own kernels are seen inside a region, without CUDA graphs or a C++ wrapper. Compile with the "
        "default back end and mode, or compile smaller parts, to narrow the difference down.",
    ),
    SESSION: (
        "An ONNX Runtime session gives other results",
        "Its nodes were not seen. The note on them under what was not seen says why, and how to see inside.",
    ),
    OPTIMISED: (
        "ONNX Runtime's optimised graph gives other results than its nodes",
        "Lower the session's `graph_optimization_level`, and try `CPUExecutionProvider`, to find which changes them.",
    ),
}


def _shown(value: Argument, other: Argument) -> str:
    if isinstance(value, float) and isinstance(other, float):
        return told_apart(value, other)[0]
    return "left at its default" if value is None else "a tensor" if isinstance(value, dict) else repr(value)[:60]


@explain.register
def _other_options(reason: arguments.OtherOptions, clue: Clue) -> Words:
    a, b = clue.sides
    changes = (
        f"`{key}` is {_shown(x, y)} on {a.label} and {_shown(y, x)} on {b.label}"
        for key, (x, y) in reason.changes.items()
    )
    meaning = "In an optimizer step, that follows from the learning rate." if reason.is_step_size else None
    advice = (
        "Pass the option explicitly, with one value on both sides. Defaults can change between versions of a library."
    )
    if clue.matching.resumption is not None and a.kind.is_in_place:
        advice = (
            "Save and restore the `state_dict()` of the learning rate scheduler and of the optimizer, which holds its "
            "step count."
        )
    elif reason.is_step_size:
        advice = "Compare the learning rate and its schedule, and the optimizer's other options and step count."
    title = f"{a.run.kind_at(reason.index).short_name} gets another {listed(f'`{key}`' for key in reason.changes)}"
    return Words(title, sentences(inputs(clue), f"{listed(changes)}.", outputs(clue), meaning), advice)


_FOR_VIEWS = "Compare the indices, sizes and dimensions that are used on this line, or on the views that feed it."


@explain.register
def _other_elements(reason: arguments.OtherElements, clue: Clue) -> Words:
    text = "The two sides take other slices or arrangements of the tensors that they read."
    title = f"{clue.a.kind.short_name} reads other elements"
    advice = _FOR_VIEWS + " If this picks the batch, restore the place in the data." * bool(clue.matching.resumption)
    return Words(title, sentences(text, evidence.layouts(clue), outputs(clue)), advice)


@explain.register
def _other_shape(reason: arguments.OtherShape, clue: Clue) -> Words:
    shapes = (f"as {list(shape)} on {side.label}" for side, shape in zip(clue.sides, reason.shapes))
    text = f"It reads the same elements {' and '.join(shapes)}."
    return Words(
        f"{clue.a.kind.short_name} gets its input in another shape", sentences(text, outputs(clue)), _FOR_VIEWS
    )


def _name_of(clue: Clue, values: tuple[int, int]) -> str | None:
    return clue.a.parameter_of(values[0]) or clue.b.parameter_of(values[1])


def _only_one_transposes(clue: Clue, side: Side, values: tuple[int, int]) -> str:
    return f"Both sides hold {_name_of(clue, values) or 'a matrix'} alike, and only {side.label} reads it transposed."


@explain.register
def _read_transposed(reason: arguments.ReadTransposed, clue: Clue) -> Words:
    text = _only_one_transposes(clue, reason.side, reason.values)
    return Words(f"{clue.a.kind.short_name} reads a matrix transposed", sentences(text, outputs(clue)), _FOR_VIEWS)


def _in_another_order(clue: Clue, subject: str, values: tuple[int, int]) -> str:
    made = (
        f"{tensor(side.recording.layout_of(value))} from {place(side.site_of(value))} on {side.label}"
        for side, value in zip(clue.sides, values)
    )
    return f"{subject} holds the same values in another order on each side: {', and '.join(made)}."


@explain.register
def _reordered(reason: reordered.ReorderedOperand, clue: Clue) -> Words:
    subject = _name_of(clue, reason.values) or (
        "The input" if isinstance(reason, reordered.ReorderedData) else "An operand"
    )
    text = _in_another_order(clue, subject, reason.values)
    what = "its input in another order"
    advice = (
        "Compare the `view`, `reshape`, `transpose` and `permute` calls that lead here: `view` never moves an axis."
    )
    if isinstance(reason, reordered.ReorderedWeight):
        what = "a transposed or permuted weight"
        advice = (
            "Check whether this weight needs transposing, or its heads or channels permuting, when it is converted."
        )
    if isinstance(reason, reordered.ReorderedData):
        advice = (
            "Compare how each side lays out its input: channels first or last, RGB or BGR, and the order of the "
            "samples. Move an axis with `transpose`, since `reshape` never does."
        )
        return Words("The input is laid out in another way", sentences(text, outputs(clue)), advice)
    if clue.a.kind.is_result:
        advice = "Compare how each side sorts, indexes or joins its outputs. A sort is undone by `order.argsort()`."
        return Words("The result is in another order", sentences(text, outputs(clue)), advice)
    return Words(f"{clue.a.kind.short_name} reads {what}", sentences(text, outputs(clue)), advice)


def _of_constants(title: str, text: str, clue: Clue, advice: str) -> Words:
    return Words(title, sentences(inputs(clue), text, evidence.which_rows(clue), outputs(clue)), advice)


@explain.register
def _other_constant(reason: constants.OtherConstant, clue: Clue) -> Words:
    first, second = told_apart(*reason.values)
    name = reason.name and f"`{reason.name}`"
    text = f"{name or 'It'} is {first} on {clue.a.label} and {second} on {clue.b.label}."
    advice = "Give both sides the same constant. Take it from the reference's configuration, since defaults differ."
    return _of_constants(f"{name or 'A constant'} differs", text, clue, advice)


@explain.register
def _other_gelu(reason: constants.OtherGelu, clue: Clue) -> Words:
    text = f"{clue.a.label} has GELU's {reason.forms[0]} form, and {clue.b.label} has its {reason.forms[1]} form."
    return _of_constants("The runs compute other forms of GELU", text, clue, "Use one form on both sides.")


@explain.register
def _lone_constant(reason: constants.LoneConstant, clue: Clue) -> Words:
    constant = reason.constant
    subject = f"`{constant.name}` {constant.value:.6g}" if constant.name else f"the constant {constant.value:.6g}"
    subject = f"GELU's {constant.gelu_form} form" if constant.gelu_form else subject
    text = sentences(evidence.stretch(clue), f"Only {reason.side.label} has {subject}.")
    return _of_constants("The runs compute other formulas", text, clue, _FOR_PORTS)


def _of_clue(hint: hints.Hint | None, clue: Clue) -> tuple[str, str | None]:
    """A title, and a sentence of evidence."""
    a, b = clue.sides
    match hint:
        case hints.OtherWeight(names):
            uses = (f"only {side.label} uses {listed(own)}" for side, own in zip(clue.sides, names) if own)
            return "The runs apply other weights", f"Here {', and '.join(uses)}."
        case hints.TransposedWeight(side, values):
            return "A weight is applied transposed", _only_one_transposes(clue, side, values)
        case hints.OtherMask((here, there)):
            counts = f"{here:,} pairs of a query and a key on {a.label}, and {there:,} on {b.label}"
            return "The attention is masked differently", f"The mask lets through {counts}."
        case hints.OtherStart(side, value):
            source = f"{side.run.kind_of_value(value).short_name} at {place(side.site_of(value))}"
            return "The runs combine other values", f"Only {side.label} uses the output of {source} here."
        case hints.OtherPart(values):
            source = f"{a.run.kind_of_value(values[0]).short_name} at {place(a.site_of(values[0]))} on {a.label}"
            text = f"Both hold the output of {source}, and take other slices or arrangements of it."
            return "The runs read other elements", f"{text} Slicing runs no operation, so look above this line too."
        case hints.NewestFirst(side):
            return "A cache is joined in another order", f"On {side.label}, the new part goes before the older ones."
        case hints.Overwrites(side):
            text = f"On {side.label}, each call writes to the same place here, while another part of the cache grows."
            return "A cache is overwritten", text
        case hints.SharedCache(side, write):
            text = f"On {side.label}, {place(side.recording.site_at(write))} writes to this memory for several layers."
            return "Layers share one cache", f"{text} `[cache] * n` makes a list of one cache."
        case hints.ChangesNothing(side, index):
            text = f"On {side.label}, {side.run.kind_at(index).short_name} gives back one of its operands unchanged."
            return "A step has no effect", text
        case hints.OtherAxis(side):
            text = f"On {side.label}, the softmax runs over another axis than the one that the next product sums."
            return "A softmax runs over another axis", text
        case hints.Scrambled(values):
            return "Elements are put in another order", _in_another_order(clue, "An operand", values)
        case hints.OtherRows():
            text = "The samples agree up to here, and stand in other rows of each run's batch."
            return "Other rows of the batch are taken", f"{text} Check how it is filled, sorted and sliced."
        case hints.RightElsewhere(side, index):
            step = place(side.recording.site_at(index))
            text = f"On {side.label}, {step} is right for another operand, and not for this line's output."
            return "A layer's output is taken in another order", f"{text} Check how its weight is permuted and split."
        case hints.OtherCount((here, there)):
            text = f"The mean is of {here:,} values on {a.label}, and of {there:,} on {b.label}."
            return "Other numbers of values are averaged", f"{text} Padding or repeated samples may be among them."
        case hints.OtherScale(factor):
            return "The outputs differ by a factor", f"The output on {b.label} is {factor:.6g} times that on {a.label}."
    return "The runs take other code paths", None


@explain.register
def _other_path(reason: code_path.OtherPath, clue: Clue) -> Words:
    title, hint = _of_clue(reason.hint, clue)
    advice = SAME_PATH if sides.is_same_code(clue) else _FOR_PORTS
    idle = [side.label for side in clue.sides if not side.indices]
    if len(idle) == 1 and all(side.site.backward for side in clue.sides):
        advice = (
            f"A part of this gradient is missing on {idle[0]}: look for `detach`, `no_grad`, `item`, or "
            "`autograd.grad` without `create_graph=True`."
        )
    again = [side.label for side in clue.sides if any(map(side.run.is_recomputed, side.indices))]
    if len(again) == 1 and all(side.site.backward for side in clue.sides):
        advice = (
            f"Activation checkpointing runs this code again on {again[0]}, and it must do what it did the first time: "
            "look for a variable that has changed since, such as a loop's variable in a closure."
        )
    drawing = [side.label for side in clue.sides if side.run.draws_among(side.indices)]
    if len(drawing) == 1:
        eval_mode = "if that is stochastic depth or augmentation, call `model.eval()`"
        advice = f"Only {drawing[0]} draws random numbers here: {eval_mode}. {SAME_PATH}"
    text = sentences(inputs(clue), evidence.stretch(clue), hint, evidence.which_rows(clue), outputs(clue))
    return Words(title, text, advice)


@explain.register
def _opaque_code(reason: code_path.OpaqueCode, clue: Clue) -> Words:
    title, advice = _OF_OPAQUE_CODE[reason.side.recording.name_at(reason.index)]
    text = sentences(inputs(clue), evidence.stretch(clue), outputs(clue))
    return Words(title, text, advice)


@explain.register
def _fused_kernel(reason: code_path.FusedKernel, clue: Clue) -> Words:
    eager, skipped = clue.other(reason.side), None
    advice = (
        "Keep these lines out of the region with `torch.compiler.disable`, or write them so that neither the order "
        "nor the precision of their steps matters."
    )
    if reason.cast is not None:
        dtype = eager.recording.layout_of(eager.recording.first_values[reason.cast]).dtype
        skipped = f"{eager.label} rounds to {dtype} on this line, and a fused kernel keeps such values in float32."
        advice = "Set `torch._inductor.config.emulate_precision_casts = True`, which keeps those roundings."
    text = sentences(inputs(clue), evidence.stretch(clue), skipped, outputs(clue))
    return Words("A fused kernel gives other results than its lines", text, advice)


@explain.register
def _other_operands(reason: code_path.OtherOperands, clue: Clue) -> Words:
    a, b = clue.sides
    text = f"It reads {len(a.operation.reads)} tensors on {a.label} and {len(b.operation.reads)} on {b.label}."
    return Words(f"{a.kind.short_name} gets other operands", sentences(text, outputs(clue)), SAME_PATH)


@explain.register
def _long_stretch(reason: not_located.LongStretch, clue: Clue) -> Words:
    start = f"what {place(clue.a.recording.site_at(clue.a.computations[0]))} reads"
    if clue.inputs:
        source = clue.before(clue.inputs[-1]).a
        start = f"the output of {source.kind.short_name} at {place(source.site)}"
    lengths = (f"{counted(len(side.computations), 'operation')} on {side.label}" for side in clue.sides)
    ends = (f"{place(side.site)} on {side.label}" for side in clue.sides)
    return Words(
        "The runs part somewhere in a stretch that could not be matched",
        f"The last values that agree are {start}. The first that do not are at {' and '.join(ends)}. Between them lie "
        f"{' and '.join(lengths)}, none of which could be matched. {outputs(clue)}",
        "Check that both runs have the same weights and inputs. Then `samebits.watch` a few values of this stretch "
        "under the same names on both sides, and compare again.",
    )
