"""Ties, flipped decisions, random numbers and training mode."""

from samebits.analysis.causes import decision, non_unique, random_stream, recomputation, tie, train_mode
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.random_stream import Why
from samebits.reports.explanations import evidence
from samebits.reports.explanations.evidence import exact_mode, inputs, outputs, sentences
from samebits.reports.explanations.words import Words, explain
from samebits.reports.wording import figure, place, tensor

_DRAW_ONCE = "Draw the numbers in one call on the CPU, from a seeded `torch.Generator`, then move or split them."
_EVAL = "Call `model.eval()`, which `torch.no_grad()` does not do, and give `F.dropout` `training=self.training`."


@explain.register
def _broken_tie(reason: tie.BrokenTie, clue: Clue) -> Words:
    text = sentences(
        "The chosen values are the same on both sides." if reason.has_same_values else inputs(clue),
        outputs(clue, "The positions"),
        "Some of the candidates are exactly equal, and PyTorch does not say which of those wins.",
    )
    advice = (
        "Break ties yourself: `torch.sort(..., stable=True)` and a slice give the first of equal values everywhere."
    )
    return Words(f"{clue.a.kind.short_name} breaks a tie another way", text, advice)


@explain.register
def _duplicate_indices(reason: tie.DuplicateIndices, clue: Clue) -> Words:
    text = f"{reason.count:,} of its indices repeat an earlier one, and which write wins depends on threads and device."
    return Words(
        f"{clue.a.kind.short_name} writes several values to one place",
        sentences(inputs(clue), text, outputs(clue)),
        "Remove the duplicate indices, or combine the values with `scatter_reduce` or `accumulate=True`.",
    )


@explain.register
def _other_valid_answer(reason: non_unique.OtherValidAnswer, clue: Clue) -> Words:
    checked = "The answers were not checked against the input."
    if reason.residual is not None:
        checked = f"Both answers give the input back, to within {figure(reason.residual)}."
    freedom = "Each vector's sign is free, and so is the basis where values coincide."
    return Words(
        f"{clue.a.kind.short_name.lstrip('_')} has more than one valid answer",
        sentences(inputs(clue), outputs(clue), checked, freedom),
        "Fix a convention, such as making each vector's largest entry positive, or use only what does not depend on "
        "the choice, such as the projection `V @ V.T`.",
    )


@explain.register
def _near_tie(reason: decision.NearTie, clue: Clue) -> Words:
    closest = f"The closest margin is {figure(min(clue.margins))}." if clue.margins else None
    chosen = what_each_chose(clue)
    text = f"That is enough: {chosen}." if chosen else sentences(outputs(clue), closest)
    return Words(
        f"A near tie flips {clue.a.kind.short_name}",
        sentences(inputs(clue), text, "Both answers are within rounding of right."),
        sentences(
            "No precision makes a near tie safe: compare scores rather than the choices made from them.",
            exact_mode(clue),
        ),
    )


def what_each_chose(clue: Clue) -> str | None:
    """By what margin too, and at which of this line's calls."""
    a, b = clue.sides
    margins_a, margins_b = a.detail("margins"), b.detail("margins")
    if not isinstance(margins_a, list) or not isinstance(margins_b, list):
        return None
    for x, y, margin_a, margin_b in zip(*clue.difference.whole_values(a.run, b.run), margins_a, margins_b):
        if x != y and isinstance(margin_a, float) and isinstance(margin_b, float):
            calls = a.run.calls_like(a.index)
            when = f"at step {calls.index(a.index) + 1} of {len(calls)}, " if len(calls) > 1 else ""
            first = f"{a.label} chose {x} by a margin of {figure(margin_a)}"
            return f"{when}{first}, and {b.label} chose {y} by {figure(margin_b)}"
    return None


@explain.register
def _other_draws(reason: random_stream.OtherDraws, clue: Clue) -> Words:
    text, advice = _why_other_draws(reason, clue)
    title = f"{clue.a.run.kind_at(reason.index).short_name} draws other random numbers"
    return Words(title, sentences(text, outputs(clue)), advice)


def _why_other_draws(reason: random_stream.OtherDraws, clue: Clue) -> tuple[str, str]:
    a, b = clue.sides
    match reason.why:
        case Why.NOT_RESTORED:
            assert clue.matching.resumption is not None
            return (
                f"{clue.matching.resumption.resumed.label} was resumed without the generator's state.",
                "Save `torch.get_rng_state()`, and that of each GPU and DataLoader generator, and restore them last.",
            )
        case Why.OTHER_DEVICE:
            text = (
                f"They come from the {a.device_type} generator on {a.label} and the {b.device_type} one on {b.label}."
            )
            return text, _DRAW_ONCE
        case Why.OTHER_SEED:
            return (
                f"The generator's seed is {reason.seeds[0]} on {a.label} and {reason.seeds[1]} on {b.label}.",
                "Call `torch.manual_seed` with the same number on both sides, before anything is drawn.",
            )
        case Why.OTHER_PIECES:
            text = "A seed gives other numbers when they are drawn in calls of other sizes."
            return sentences(evidence.batches(clue), text), _DRAW_ONCE
        case Why.OTHER_STATE:
            text = (
                "The seed is the same, but the generator's state is not: before this line one side drew more numbers, "
                "or set the state."
            )
            if last := random_stream.last_draws_in_step(clue):
                draws = (f"{tensor(side.layout)} at {place(side.site)} on {side.label}" for side in last)
                text += f" The states were last equal before drawing {', and '.join(draws)}."
            return text, "Seed again just before this line, or give it a `torch.Generator` of its own."
        case Why.COMPILED:
            return (
                "Code from `torch.compile` draws its random numbers by a method of its own.",
                "Set `torch._inductor.config.fallback_random = True`, which makes it draw as eager code does.",
            )
        case Why.OTHER_CONVERSION:
            text = (
                "The generator's state is the same, and is turned into other numbers: that depends on the type, the "
                "memory layout, the GPU model and the PyTorch version."
            )
            return sentences(text, evidence.layouts(clue)), _DRAW_ONCE


@explain.register
def _other_multiprocessors(reason: random_stream.OtherMultiprocessors, clue: Clue) -> Words:
    text = (
        f"The seed is the same, but the GPU has {reason.counts[0]} multiprocessors (SMs) on {clue.a.label} and "
        f"{reason.counts[1]} on {clue.b.label}. CUDA shares a draw among as many threads as they hold, so these two "
        f"agree only on draws of up to {reason.threads:,} values. This one has {reason.draw.layout.size:,}."
    )
    return Words(
        f"{reason.draw.kind.short_name} draws other random numbers", sentences(text, outputs(clue)), _DRAW_ONCE
    )


@explain.register
def _reseeded(reason: random_stream.Reseeded, clue: Clue) -> Words:
    change = "the generator's state" if reason.seed is None else f"the seed to {reason.seed}"
    text = (
        f"On {reason.side.label} this line sets {change} in the middle of the run, where "
        f"{clue.other(reason.side).label} does not. Every later draw differs, as at {place(clue.a.site)}."
    )
    advice = "Give this code a `torch.Generator` of its own, or put it under `torch.random.fork_rng()`."
    return Words(f"The generator is {'set' if reason.seed is None else 'seeded'} again", text, advice)


@explain.register
def _extra_draw(reason: random_stream.ExtraDraw, clue: Clue) -> Words:
    side, index = reason.side, reason.index
    text = (
        f"Only {side.label} runs {side.run.kind_at(index).short_name} at {place(side.recording.site_at(index))}. The "
        "generators were in step until then, and one side drew more numbers there."
    )
    return Words(
        f"{clue.a.run.kind_at(reason.shifted).short_name} draws other random numbers",
        sentences(text, outputs(clue)),
        "Give the extra line a `torch.Generator` of its own, or put it inside `torch.random.fork_rng()`. Iterating "
        "over a DataLoader draws a seed, even without shuffling.",
    )


@explain.register
def _recomputed_statistics(reason: recomputation.RecomputedStatistics, clue: Clue) -> Words:
    text = (
        f"On {reason.side.label}, activation checkpointing runs this batch norm again in the backward pass, which "
        "moves its running statistics a second time."
    )
    advice = "Keep batch norms outside the checkpointed part, or set their `momentum` to 0 while it is recomputed."
    return Words("A recomputed batch norm counts each batch twice", sentences(text, outputs(clue)), advice)


@explain.register
def _recomputed_draw(reason: recomputation.RecomputedDraw, clue: Clue) -> Words:
    return Words(
        "A recomputed forward pass draws other random numbers",
        f"On {reason.side.label}, activation checkpointing recomputes this line in the backward pass and draws other "
        "numbers than the forward pass did, so the gradients are those of another function.",
        "Give `checkpoint` `preserve_rng_state=True`, and draw from PyTorch's default generator inside it.",
    )


@explain.register
def _batch_statistics(reason: train_mode.BatchStatistics, clue: Clue) -> Words:
    text = f"It uses each batch's own statistics, so a sample's result depends on its batch. {evidence.batches(clue)}"
    if side := reason.only_on:
        text = f"It uses the batch's statistics on {side.label}, and running ones on {clue.other(side).label}."
    advice = _EVAL if clue.a.run.first_backward is None else f"{_EVAL} In training, keep the batch size equal."
    return Words("Batch normalisation is in training mode", sentences(inputs(clue), text, outputs(clue)), advice)


@explain.register
def _active_dropout(reason: train_mode.ActiveDropout, clue: Clue) -> Words:
    text = "Dropout runs on both sides with other random numbers, and the program never runs a backward pass."
    if side := reason.only_on:
        text = f"Dropout runs on {side.label} and not on {clue.other(side).label}."
    return Words("Dropout is active", sentences(text, outputs(clue)), _EVAL)
