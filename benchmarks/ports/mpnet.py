"""An MPNet sentence embedder for Apple's Neural Engine: (batch, channels, 1, length), and a loop over heads."""

import bisect

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

CHANNELS, HEAD_COUNT, LAYER_COUNT, VOCABULARY, PAD_ID = 40, 4, 3, 100, 1
HEAD_CHANNELS = CHANNELS // HEAD_COUNT
BUCKET_STARTS = 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91


def build():
    config = transformers.MPNetConfig(
        vocab_size=VOCABULARY,
        hidden_size=CHANNELS,
        num_attention_heads=HEAD_COUNT,
        num_hidden_layers=LAYER_COUNT,
        intermediate_size=96,
        max_position_embeddings=40,
    )
    return transformers.MPNetModel(config, add_pooling_layer=False)


def inputs(rng):
    return {"sentences": rng.integers(4, VOCABULARY, (2, 14)), "passage": rng.integers(4, VOCABULARY, 19)}


def reference(job):
    return {"vectors": F.normalize(job.model(job.sentences).last_hidden_state.mean(1))}


class Embedder:
    def __init__(self, tensors):
        self.tensors = tensors

    def pointwise(self, x, name):
        return F.conv2d(x, self.tensors[f"{name}.weight"][:, :, None, None], self.tensors[f"{name}.bias"])

    def channel_norm(self, x, name):
        gain, shift = (self.tensors[f"{name}.{part}"].view(1, -1, 1, 1) for part in ("weight", "bias"))
        zero_mean = x - x.mean(dim=1, keepdim=True)
        inverse = ((zero_mean * zero_mean).mean(dim=1, keepdim=True) + 1e-12).rsqrt()
        return zero_mean * inverse * gain + shift

    def embed(self, token_ids):
        position_ids = torch.arange(token_ids.shape[1]) + PAD_ID + 1
        tokens = F.embedding(token_ids, self.tensors["embeddings.word_embeddings.weight"])
        positions = F.embedding(position_ids, self.tensors["embeddings.position_embeddings.weight"])
        return self.channel_norm((tokens + positions).transpose(1, 2).unsqueeze(2), "embeddings.LayerNorm")

    def relative_bias(self, length):
        """As (head, key, 1, query), the layout of the scores."""
        buckets = [
            [bisect.bisect_right(BUCKET_STARTS, abs(key - query)) + 16 * (key > query) for query in range(length)]
            for key in range(length)
        ]
        looked_up = self.tensors["encoder.relative_attention_bias.weight"].T[:, torch.tensor(buckets)]
        return looked_up.unsqueeze(2)

    def attend(self, x, name, bias, key_mask):
        queries = self.pointwise(x, f"{name}.q").split(HEAD_CHANNELS, dim=1)
        keys = self.pointwise(x, f"{name}.k").transpose(1, 3).split(HEAD_CHANNELS, dim=3)
        values = self.pointwise(x, f"{name}.v").split(HEAD_CHANNELS, dim=1)
        results = []
        for head in range(HEAD_COUNT):
            products = torch.einsum("bchq,bkhc->bkhq", queries[head], keys[head])
            scores = products * HEAD_CHANNELS**-0.5 + bias[head]
            shares = (scores + key_mask).softmax(dim=1)
            results.append(torch.einsum("bkhq,bchk->bchq", shares, values[head]))
        return self.pointwise(torch.cat(results, dim=1), f"{name}.o")

    def layer(self, x, name, bias, key_mask):
        update = self.attend(x, f"{name}.attention.attn", bias, key_mask)
        x = self.channel_norm(x + update, f"{name}.attention.LayerNorm")
        expanded = self.pointwise(x, f"{name}.intermediate.dense")
        contracted = self.pointwise(F.gelu(expanded), f"{name}.output.dense")
        return self.channel_norm(x + contracted, f"{name}.output.LayerNorm")

    def predict(self, token_ids):
        is_token = (token_ids != PAD_ID).float()
        key_mask = (1 - is_token)[:, :, None, None] * -1e4
        x, bias = self.embed(token_ids), self.relative_bias(token_ids.shape[1])
        for number in range(LAYER_COUNT):
            x = self.layer(x, f"encoder.layer.{number}", bias, key_mask)
        summed = (x.squeeze(2) * is_token[:, None]).sum(dim=2)
        mean = summed / is_token.sum(dim=1, keepdim=True)
        return mean / mean.norm(dim=1, keepdim=True)


def port(job):
    return {"vectors": Embedder(job.weights).predict(job.sentences)}


def padded(job):
    """The compiled model takes one length only."""
    fixed = F.pad(job.sentences, (0, 24 - job.sentences.shape[1]), value=PAD_ID)
    return {"vectors": Embedder(job.weights).predict(fixed)}


def batched(job):
    """The library's model on texts sorted by length, which are then put back in order."""
    texts = [*job.sentences, job.passage]
    order = torch.tensor([-len(text) for text in texts]).argsort(stable=True)
    batch = torch.nn.utils.rnn.pad_sequence([texts[i] for i in order], batch_first=True, padding_value=PAD_ID)
    present = batch.ne(PAD_ID)
    states = job.model(batch, attention_mask=present).last_hidden_state
    means = states.masked_fill(~present[..., None], 0).sum(1) / present.sum(1)[:, None]
    restored = F.normalize(means)[order.argsort()]
    return {"vectors": restored[:2]}


FORMS = port, padded, batched
HELPERS = "pointwise", "channel_norm"

FAULTS = [
    Fault("port", "positions-from-zero", "shape[1]) + PAD_ID + 1", "shape[1])", used="positions = F.embedding("),
    Fault("port", "eps-for-half-precision", "+ 1e-12)", "+ 1e-5)"),
    Fault("port", "shift-before-gain", "zero_mean * inverse * gain + shift", "(zero_mean * inverse + shift) * gain"),
    Fault("port", "bucket-sides-swapped", "(key > query)", "(key < query)", used="looked_up = self"),
    Fault("port", "bucket-edges", "bisect.bisect_right(", "bisect.bisect_left(", used="looked_up = self"),
    Fault(
        "port",
        "bias-scaled-too",
        "products * HEAD_CHANNELS**-0.5 + bias[head]",
        "(products + bias[head]) * HEAD_CHANNELS**-0.5",
    ),
    Fault("port", "bias-of-first-head", "bias[head]", "bias[0]"),
    Fault("port", "softmax-on-last-axis", "softmax(dim=1)", "softmax(dim=-1)"),
    Fault("port", "values-from-key-weights", 'f"{name}.v"', 'f"{name}.k"', call=1),
    Fault("port", "sigmoid-gelu", "F.gelu(expanded)", "expanded * torch.sigmoid(1.702 * expanded)", call=2),
    Fault("port", "wrong-norm", 'f"{name}.output.LayerNorm"', 'f"{name}.attention.LayerNorm"', call=1),
    Fault("padded", "padded-with-zeros", ", value=PAD_ID)", ")", used="shares = (scores + key_mask)"),
    Fault("padded", "pools-padding", "(x.squeeze(2) * is_token[:, None])", "x.squeeze(2)"),
    Fault("batched", "order-applied-twice", "[order.argsort()]", "[order]"),
]
