"""LeViT as an export for a phone: a converter folds every batch norm and bias table, and a runtime runs the plan."""

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

SIDE, WIDTHS, HEADS, DEPTHS, KEY = 80, (32, 48, 64), (2, 3, 4), (2, 1, 1), 8


def build():
    config = transformers.LevitConfig(
        image_size=SIDE,
        hidden_sizes=list(WIDTHS),
        num_attention_heads=list(HEADS),
        depths=list(DEPTHS),
        key_dim=[KEY] * 3,
        num_labels=14,
    )
    return transformers.LevitForImageClassification(config)


def inputs(rng):
    return {"frames": rng.standard_normal((3, 3, SIDE, SIDE))}


def reference(job):
    return {"logits": job.model(job.frames).logits}


class Converter:
    def __init__(self, source):
        self.source = source

    def affine(self, at):
        gamma, beta, mu, var = (
            self.source[f"{at}.batch_norm.{field}"] for field in ("weight", "bias", "running_mean", "running_var")
        )
        multiplier = gamma / (var + 1e-5).sqrt()
        return multiplier, beta - mu * multiplier

    def fold(self, at, kind="linear"):
        multiplier, addend = self.affine(at)
        raw = self.source[f"{at}.{kind}.weight"]
        return raw * multiplier.view(-1, *[1] * (raw.dim() - 1)), addend

    def fold_classifier(self):
        """This norm comes before its product, unlike the others."""
        multiplier, addend = self.affine("classifier")
        raw, bias = self.source["classifier.linear.weight"], self.source["classifier.linear.bias"]
        return raw * multiplier, bias + raw @ addend

    def bias_table(self, at, side, step):
        cells = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        askers = cells.view(side, side, 2)[::step, ::step].reshape(-1, 2)
        dy, dx = (askers[:, None] - cells).abs().unbind(-1)
        return self.source[f"{at}.attention_biases"][:, dy * side + dx]

    def plan(self):
        stem = [self.fold(f"levit.patch_embeddings.embedding_layer_{n}", "convolution") for n in (1, 2, 3, 4)]
        steps, side = [(run_stem, stem)], SIDE // 16
        for stage, depth in enumerate(DEPTHS):
            for pair in range(depth + (stage < 2)):
                at, mlp = (f"levit.encoder.stages.{stage}.layers.{2 * pair + n}" for n in (0, 1))
                if pair < depth:
                    layers = [self.fold(f"{at}.module.{name}") for name in ("queries_keys_values", "projection")]
                    steps.append((run_attention, [*layers, self.bias_table(f"{at}.module", side, 1)]))
                else:
                    layers = [self.fold(f"{at}.{name}") for name in ("queries", "keys_values", "projection")]
                    steps.append((run_shrink, [*layers, self.bias_table(at, side, 2), side]))
                    side = (side + 1) // 2
                steps.append((run_mlp, [self.fold(f"{mlp}.module.linear_{name}") for name in ("up", "down")]))
        return [*steps, (run_head, [self.fold_classifier()])]


def hard_swish(x):
    return x * (x + 3).clamp(0, 6) / 6


def run_stem(image, *convolutions):
    for n, (kernel, addend) in enumerate(convolutions):
        image = F.conv2d(image, kernel, addend, stride=2, padding=1)
        image = hard_swish(image) if n < 3 else image
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def mix(q, k, v, table):
    similarity = torch.einsum("nihc,njhc->nhij", q, k) * KEY**-0.5
    share = (similarity + table).softmax(3)
    mixed = torch.einsum("nhij,njhc->nihc", share, v).flatten(2)
    return hard_swish(mixed)


def run_attention(tokens, to_qkv, to_out, table):
    by_head = F.linear(tokens, *to_qkv).unflatten(2, (len(table), -1))
    q, k, v = by_head[..., :KEY], by_head[..., KEY : 2 * KEY], by_head[..., 2 * KEY :]
    return tokens + F.linear(mix(q, k, v, table), *to_out)


def run_shrink(tokens, to_q, to_kv, to_out, table, side):
    kv = F.linear(tokens, *to_kv).unflatten(2, (len(table), -1))
    grid = tokens.unflatten(1, (side, side))
    kept = grid[:, ::2, ::2].flatten(1, 2)
    q = F.linear(kept, *to_q).unflatten(2, (len(table), KEY))
    return F.linear(mix(q, kv[..., :KEY], kv[..., KEY:], table), *to_out)


def run_mlp(tokens, up, down):
    expanded = hard_swish(F.linear(tokens, *up))
    return tokens + F.linear(expanded, *down)


def run_head(tokens, classifier):
    return F.linear(tokens.mean(1), *classifier)


def run(plan, value):
    for step, constants in plan:
        value = step(value, *constants)
    return value


def port(job):
    return {"logits": run(Converter(job.weights).plan(), job.frames)}


def split(job):
    """The stem runs on one frame at a time, to bound its memory, and the rest on all of them."""
    plan = Converter(job.weights).plan()
    embedded = [run(plan[:1], frame[None]) for frame in job.frames]
    together = torch.cat(embedded)
    return {"logits": run(plan[1:], together)}


def batched(job):
    """A fixed batch of four, filled from the camera's channels-last frames, through the library's model."""
    slots = torch.zeros(4, SIDE, SIDE, 3)
    slots[:3] = job.frames.permute(0, 2, 3, 1)
    planar = slots.permute(0, 3, 1, 2)
    return {"logits": job.model(planar).logits[:3]}


FORMS = port, split, batched
HELPERS = ("hard_swish",)

FAULTS = [
    Fault("port", "eps-of-tensorflow", "(var + 1e-5).sqrt()", "(var + 1e-3).sqrt()", used="F.conv2d("),
    Fault("port", "mean-folded-with-plus", "beta - mu * multiplier", "beta + mu * multiplier", "F.conv2d(", call=2),
    Fault("port", "classifier-shift-lost", "bias + raw @ addend", "bias", used="*classifier)"),
    Fault("port", "activation-after-last-convolution", "hard_swish(image) if n < 3 else image", "hard_swish(image)"),
    Fault("port", "keras-hard-sigmoid", "x * (x + 3).clamp(0, 6) / 6", "x * (0.2 * x + 0.5).clamp(0, 1)"),
    Fault("port", "tokens-by-column", "image.permute(0, 2, 3, 1)", "image.permute(0, 3, 2, 1)", "*to_qkv)"),
    Fault(
        "port",
        "offsets-clamped",
        "(askers[:, None] - cells).abs()",
        "(askers[:, None] - cells).clamp(min=0)",
        used="similarity + table",
    ),
    Fault(
        "port",
        "query-cells-not-strided",
        "[::step, ::step].reshape(-1, 2)",
        "[::step, ::step].reshape(-1, 2) // step",
        used="similarity + table",
    ),
    Fault(
        "port",
        "scaled-by-value-size",
        'torch.einsum("nihc,njhc->nhij", q, k) * KEY**-0.5',
        'torch.einsum("nihc,njhc->nhij", q, k) * v.shape[-1] ** -0.5',
    ),
    Fault("port", "no-activation-after-attention", "hard_swish(mixed)", "mixed", used="mix(q, k, v, table), *", call=1),
    Fault(
        "port",
        "queries-pooled",
        "grid[:, ::2, ::2].flatten(1, 2)",
        "F.avg_pool2d(grid.movedim(3, 1), 2, ceil_mode=True).flatten(2).mT",
    ),
    Fault("port", "mlp-without-residual", "tokens + F.linear(expanded, *down)", "F.linear(expanded, *down)", call=2),
    Fault("split", "first-frame-repeated", "frame[None]", "job.frames[:1]", used="F.conv2d("),
    Fault(
        "batched",
        "reshaped-not-permuted",
        "slots.permute(0, 3, 1, 2)",
        "slots.view(4, 3, SIDE, SIDE)",
        "self.convolution(",
    ),
]
