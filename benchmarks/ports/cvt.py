"""CvT as if from Keras: layers as plain objects, on maps with the channels last."""

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

STAGES = (
    {"filters": 12, "strides": 4, "margin": 2, "heads": 1, "blocks": 1},
    {"filters": 24, "strides": 2, "margin": 1, "heads": 2, "blocks": 2},
    {"filters": 36, "strides": 2, "margin": 1, "heads": 3, "blocks": 3},
)


def build():
    config = transformers.CvtConfig(
        embed_dim=[stage["filters"] for stage in STAGES],
        num_heads=[stage["heads"] for stage in STAGES],
        depth=[stage["blocks"] for stage in STAGES],
        mlp_ratio=[2.0] * 3,
        drop_path_rate=[0.0] * 3,
        num_labels=9,
    )
    return transformers.CvtForImageClassification(config)


def inputs(rng):
    return {"pictures": rng.standard_normal((3, 3, 64, 48))}


def reference(job):
    return {"predictions": job.model(job.pictures).logits}


class Dense:
    def __init__(self, store, name):
        self.kernel, self.bias = store[name + ".weight"].t(), store[name + ".bias"]

    def __call__(self, inputs):
        return torch.matmul(inputs, self.kernel) + self.bias


class Conv2D:
    def __init__(self, store, name, strides, margin):
        self.kernel, self.bias = store[name + ".weight"], store.get(name + ".bias")
        self.strides, self.margin = strides, margin

    def __call__(self, inputs):
        groups = inputs.shape[-1] // self.kernel.shape[1]
        outputs = F.conv2d(inputs.movedim(-1, 1), self.kernel, self.bias, self.strides, self.margin, groups=groups)
        return outputs.movedim(1, -1)


class LayerNormalization:
    def __init__(self, store, name, epsilon=1e-5):
        self.gamma, self.beta, self.epsilon = store[name + ".weight"], store[name + ".bias"], epsilon

    def __call__(self, inputs):
        return F.layer_norm(inputs, self.gamma.shape, self.gamma, self.beta, self.epsilon)


class BatchNormalization:
    def __init__(self, store, name):
        self.gamma, self.beta = store[name + ".weight"], store[name + ".bias"]
        self.moving_mean, self.moving_variance = store[name + ".running_mean"], store[name + ".running_var"]

    def __call__(self, inputs):
        factor = self.gamma / torch.sqrt(self.moving_variance + 1e-5)
        return (inputs - self.moving_mean) * factor + self.beta


class ConvProjection:
    def __init__(self, store, name, role, strides):
        inner = f"{name}.convolution_projection_{role}.convolution_projection"
        self.depthwise = Conv2D(store, inner + ".convolution", strides, 1)
        self.batch_norm = BatchNormalization(store, inner + ".normalization")
        self.dense = Dense(store, f"{name}.projection_{role}")

    def call(self, prefix, grid):
        filtered = self.batch_norm(self.depthwise(grid))
        return self.dense(torch.cat([prefix, filtered.flatten(1, 2)], 1))


class TransformerBlock:
    def __init__(self, store, name, heads):
        self.heads = heads
        self.norm_1 = LayerNormalization(store, name + ".layernorm_before")
        self.norm_2 = LayerNormalization(store, name + ".layernorm_after")
        self.to_query = ConvProjection(store, name + ".attention.attention", "query", strides=1)
        self.to_key = ConvProjection(store, name + ".attention.attention", "key", strides=2)
        self.to_value = ConvProjection(store, name + ".attention.attention", "value", strides=2)
        self.combine = Dense(store, name + ".attention.output.dense")
        self.dense_1 = Dense(store, name + ".intermediate.dense")
        self.dense_2 = Dense(store, name + ".output.dense")

    def separate_heads(self, tokens):
        return tokens.reshape(*tokens.shape[:2], self.heads, -1).permute(0, 2, 1, 3)

    def call(self, tokens, rows, columns):
        normed, extra = self.norm_1(tokens), tokens.shape[1] - rows * columns
        prefix = normed[:, :extra]
        grid = normed[:, extra:].unflatten(1, (rows, columns))
        query = self.separate_heads(self.to_query.call(prefix, grid))
        key = self.separate_heads(self.to_key.call(prefix, grid))
        value = self.separate_heads(self.to_value.call(prefix, grid))
        # CvT scales by the whole width, not by a head's.
        score = torch.matmul(query, key.mT) / tokens.shape[-1] ** 0.5
        attention = torch.matmul(torch.softmax(score, -1), value)
        skip = tokens + self.combine(attention.permute(0, 2, 1, 3).flatten(2))
        hidden = self.dense_1(self.norm_2(skip))
        return skip + self.dense_2(F.gelu(hidden))


class Stage:
    def __init__(self, store, name, spec):
        stem = name + ".embedding.convolution_embeddings"
        self.embedding = Conv2D(store, stem + ".projection", spec["strides"], spec["margin"])
        self.embedding_norm = LayerNormalization(store, stem + ".normalization")
        self.class_token = store.get(name + ".cls_token", torch.zeros(1, 0, spec["filters"]))
        self.blocks = [TransformerBlock(store, f"{name}.layers.{i}", spec["heads"]) for i in range(spec["blocks"])]

    def call(self, feature_map):
        embedded = self.embedding(feature_map)
        batch, rows, columns, _ = embedded.shape
        patches = self.embedding_norm(embedded).flatten(1, 2)
        tokens = torch.cat([self.class_token.tile(batch, 1, 1), patches], 1)
        for block in self.blocks:
            tokens = block.call(tokens, rows, columns)
        return tokens[:, 0], tokens[:, -rows * columns :].unflatten(1, (rows, columns))


class Classifier:
    def __init__(self, store):
        self.stages = [Stage(store, f"cvt.encoder.stages.{i}", spec) for i, spec in enumerate(STAGES)]
        self.top_norm, self.top = LayerNormalization(store, "layernorm"), Dense(store, "classifier")

    def predict(self, features):
        for stage in self.stages:
            first_token, features = stage.call(features)
        return self.top(self.top_norm(first_token))


def port(job):
    channels_last = job.pictures.permute(0, 2, 3, 1)
    return {"predictions": Classifier(job.weights).predict(channels_last)}


def split(job):
    """Batches of two through one staging buffer, so that the last batch has a row to spare."""
    staging, kept = torch.zeros(2, *job.pictures.shape[1:]), []
    for part in job.pictures.split(2):
        staging[: len(part)] = part
        logits = job.model(staging).logits
        kept.append(logits[: len(part)])
    return {"predictions": torch.cat(kept)}


FORMS = port, split
HELPERS = "__call__", "separate_heads"

FAULTS = [
    Fault("port", "keras-layer-norm-eps", "epsilon=1e-5", "epsilon=1e-3", used="F.layer_norm("),
    Fault("port", "keras-batch-norm-eps", "self.moving_variance + 1e-5", "self.moving_variance + 1e-3", "* factor +"),
    Fault("port", "stem-margin-of-half-a-kernel", '"margin": 2', '"margin": 3', used="F.conv2d("),
    Fault("port", "moving-mean-ignored", "(inputs - self.moving_mean)", "inputs", call=8),
    Fault("port", "no-bias", "torch.matmul(inputs, self.kernel) + self.bias", "inputs @ self.kernel", call=15),
    Fault(
        "port",
        "relu-after-batch-norm",
        "self.batch_norm(self.depthwise(grid))",
        "F.relu(self.batch_norm(self.depthwise(grid)))",
    ),
    Fault(
        "port",
        "rows-and-columns-swapped",
        "normed[:, extra:].unflatten(1, (rows, columns))",
        "normed[:, extra:].unflatten(1, (columns, rows))",
        used="F.conv2d(",
    ),
    Fault("port", "class-token-not-normed", "normed[:, :extra]", "tokens[:, :extra]", used="torch.cat([prefix,"),
    Fault("port", "scaled-by-head-size", "tokens.shape[-1] ** 0.5", "key.shape[-1] ** 0.5"),
    Fault(
        "port", "heads-not-moved-back", "attention.permute(0, 2, 1, 3).flatten(2)", "attention.reshape(tokens.shape)"
    ),
    Fault("port", "residual-from-normed", "skip = tokens + ", "skip = normed + "),
    Fault("port", "approximate-gelu", "F.gelu(hidden)", 'F.gelu(hidden, approximate="tanh")'),
    Fault("port", "pools-patches", "self.top_norm(first_token)", "self.top_norm(features).mean((1, 2))"),
    Fault("split", "keeps-the-spare-row", "logits[: len(part)]", "logits[-len(part) :]", used="torch.cat(kept)"),
]
