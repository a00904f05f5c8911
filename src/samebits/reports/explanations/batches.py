"""Results that depend on how the samples were grouped."""

from samebits.analysis.causes import batch_dependent, gradient_scale, positions
from samebits.analysis.causes.clue import Clue
from samebits.analysis.explain import outside
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import inputs, outputs, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.results import result_of
from samebits.reports.wording import counted, described, place


def _among_batches(text: str, clue: Clue) -> str:
    return sentences(inputs(clue), evidence.batches(clue), text, evidence.which_rows(clue), outputs(clue))


@explain.register
def _other_positions(reason: positions.OtherPositions, clue: Clue) -> Words:
    text = "The same token is given another position on each side."
    return Words(
        "Positions depend on the batch",
        sentences(text, evidence.batches(clue), evidence.which_rows(clue)),
        "Count positions over real tokens only, as `(attention_mask.cumsum(-1) - 1).clamp(min=0)` does. With a KV "
        "cache, start from the number of cached tokens.",
    )


@explain.register
def _mean_of_means(reason: batch_dependent.MeanOfMeans, clue: Clue) -> Words:
    text = "A mean of means weighs samples differently where the pieces hold unequal numbers of them."
    return Words(
        "Each piece of the batch is averaged by itself",
        _among_batches(text, clue),
        "Sum over each piece, and divide by the number of samples or tokens in the whole batch, across all ranks and "
        "accumulation steps.",
    )


@explain.register
def _dropped_pieces(reason: batch_dependent.DroppedPieces, clue: Clue) -> Words:
    text = (
        f"On {reason.side.label} the batch is in {reason.count} pieces, and the gradient that is used comes from "
        f"{reason.used} of them. The rest was dropped, as by `zero_grad` between the pieces, or never computed."
    )
    advice = "Call `zero_grad` and `step` once for all the pieces of a batch, and `backward` for each piece."
    return Words("Some pieces of the batch do not reach the gradient", sentences(text, outputs(clue)), advice)


@explain.register
def _takes_in_padding(reason: batch_dependent.TakesInPadding, clue: Clue) -> Words:
    text = (
        f"On {reason.padded.label} these sequences have {reason.rows:,} more rows, such as padding, which it mixes in."
    )
    advice = (
        "Leave the padding out here: mask it in attention, take means and norms over real tokens only, and give a "
        "recurrent layer `pack_padded_sequence`."
    )
    return Words(f"{reason.operation} takes in the padding", _among_batches(text, clue), advice)


@explain.register
def _picks_padding(reason: batch_dependent.PicksPadding, clue: Clue) -> Words:
    recording = reason.padded.recording
    source = place(recording.site_at(recording.producers[reason.value]))
    text = f"It reads only some positions of the tensor from {source}, which on {reason.padded.label} has padding."
    advice = "Index each sequence by its own length: after padding on the right, `[:, -1]` is not its last token."
    return Words("A slice of a padded batch takes other tokens", _among_batches(text, clue), advice)


@explain.register
def _partial_gradients(reason: batch_dependent.PartialGradients, clue: Clue) -> Words:
    text = "It takes in the gradient of a part of the batch on one side, and that of the whole batch on the other."
    advice = "Clip or scale the gradients once, after the last piece's `backward` and before `step`."
    title = f"{reason.operation.lstrip('_')} is applied before the gradient is complete"
    return Words(title, sentences(text, outputs(clue)), advice)


@explain.register
def _other_context(reason: batch_dependent.OtherContext, clue: Clue) -> Words:
    text = f"{reason.cached.label} computes only the new tokens, and takes the earlier ones from a cache."
    advice = (
        "Check what the cache holds, and that a new token may see all of it: `is_causal=True` lines the first query up "
        "with the first key."
    )
    title = f"{reason.operation.lstrip('_')} sees other tokens with the cache"
    return Words(title, sentences(inputs(clue), text, outputs(clue)), advice)


@explain.register
def _other_samples(reason: batch_dependent.OtherSamples, clue: Clue) -> Words:
    text = (
        f"The samples that both sides have agree, but {reason.operation} at {place(clue.a.site)} takes in "
        f"{counted(reason.rows, 'more sample')} on {reason.fuller.label}. The batches are formed here or just before."
    )
    advice = (
        "Check that the pieces or ranks cover each sample once: each rank needs its own shard, and none is dropped."
    )
    return Words("Some samples are on one side only", sentences(text, outputs(clue)), advice)


@explain.register
def _changes_between_pieces(reason: batch_dependent.ChangesBetweenPieces, clue: Clue) -> Words:
    text = (
        f"On {reason.side.label} it is updated after each piece, so later pieces get another at {place(clue.a.site)}."
    )
    advice = "Update running averages and weights once for the whole batch, after its last piece."
    return Words("A value changes between the pieces of a batch", _among_batches(text, clue), advice)


@explain.register
def _starts_anew(reason: batch_dependent.StartsAnew, clue: Clue) -> Words:
    text = (
        f"{reason.chunked.label} takes each sequence in chunks, and this line needs what came before in the sequence."
    )
    advice = "Check what is handed from one chunk to the next: the state, the cache, or a convolution's last inputs."
    return Words(f"{reason.operation.lstrip('_')} sees another past in chunks", _among_batches(text, clue), advice)


@explain.register
def _mixes_samples(reason: batch_dependent.MixesSamples, clue: Clue) -> Words:
    text = "This line mixes rows, so a sample's result depends on what shares its call."
    advice = "Check the `dim` of this line, which must not be the batch's, and the mask and cache if it attends."
    return Words(f"{reason.operation} mixes the samples of a batch", _among_batches(text, clue), advice)


@explain.register
def _scaled_gradients(reason: gradient_scale.ScaledGradients, clue: Clue) -> Words:
    larger, times = (clue.b, reason.factor) if reason.factor > 1 else (clue.a, 1 / reason.factor)
    text = (
        f"From here on the gradients are {times:,.0f} times as large on {larger.label}, and otherwise agree. They "
        f"are still so where {place(clue.a.site)} uses them."
    )
    advice = "Unscale the gradients before clipping them or stepping, as `GradScaler.unscale_` does."
    if isinstance(reason, gradient_scale.SummedPieces):
        advice = "Divide the loss by the number of accumulation steps, or average the gradients over the ranks."
    if isinstance(reason, gradient_scale.PiecesDividedTwice):
        advice = (
            "Divide once only by the number of accumulation steps or ranks. DDP averages the ranks' gradients, so "
            "multiply a loss that already covers all ranks by their number."
        )
    return Words("The gradients have another scale", text, advice)


@explain.register
def _averaged_outside(reason: outside.AveragedOutside, clue: Clue) -> Words:
    calls = (f"{counted(count, 'time')} on {side.label}" for side, count in zip(clue.sides, reason.calls))
    return Words(
        "Batches are averaged outside PyTorch",
        f"{described(result_of(clue.a.run, clue.b.run, reason.result))}. Every sample's own values agree. This line "
        f"hands one number for each batch to Python, {' and '.join(calls)}, and a plain mean of those weighs the "
        "samples of a short batch more.",
        "Weigh each batch by its number of samples: add up sums and counts, and divide once at the end.",
    )
