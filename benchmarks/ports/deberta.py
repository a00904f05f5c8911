"""DeBERTa v2 from the paper's equations: a vector for each pair of positions, with no gather from the scores."""

import math

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

CFG = {"hidden": 48, "heads": 4, "layers": 3, "buckets": 8, "reach": 32, "eps": 1e-7, "vocab": 110}


def build():
    config = transformers.DebertaV2Config(
        vocab_size=CFG["vocab"],
        hidden_size=CFG["hidden"],
        pooler_hidden_size=CFG["hidden"],
        num_attention_heads=CFG["heads"],
        num_hidden_layers=CFG["layers"],
        intermediate_size=88,
        max_position_embeddings=CFG["reach"],
        position_buckets=CFG["buckets"],
        relative_attention=True,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        conv_kernel_size=3,
        conv_act="gelu",
        num_labels=5,
    )
    return transformers.DebertaV2ForSequenceClassification(config)


def inputs(rng):
    return {"pairs": rng.integers(1, CFG["vocab"], (3, 13))}


def reference(job):
    return {"entailment": job.model(job.pairs).logits}


def subtree(tree, path):
    return {key.removeprefix(path + "."): leaf for key, leaf in tree.items() if key.startswith(path + ".")}


def affine(tree, path, H):
    return H @ tree[path + ".weight"].T + tree[path + ".bias"]


def normalise(tree, path, H):
    centred = H - H.mean(-1, keepdim=True)
    sigma = torch.sqrt(centred.square().mean(-1, keepdim=True) + CFG["eps"])
    return tree[path + ".weight"] * (centred / sigma) + tree[path + ".bias"]


def to_heads(H):
    return H.unflatten(-1, (CFG["heads"], -1))


def bucket(distance):
    near = CFG["buckets"] // 2
    if abs(distance) <= near:
        return distance
    far = near + math.ceil((near - 1) * math.log(abs(distance) / near, (CFG["reach"] - 1) / near))
    return far if distance > 0 else -far


def disentangled(tree, H, P, delta, keep):
    Qc = to_heads(affine(tree, "query_proj", H))
    Kc = to_heads(affine(tree, "key_proj", H))
    Vc = to_heads(affine(tree, "value_proj", H))
    Qr = to_heads(affine(tree, "query_proj", P))
    Kr = to_heads(affine(tree, "key_proj", P))
    c2c = torch.einsum("bihd,bjhd->bhij", Qc, Kc)
    c2p = torch.einsum("bihd,ijhd->bhij", Qc, Kr[delta])
    # The model takes delta(i, j) here, though the paper has delta(j, i).
    p2c = torch.einsum("bjhd,ijhd->bhij", Kc, Qr[delta])
    A = (c2c + c2p + p2c) / math.sqrt(3 * Qc.shape[-1])
    A = torch.where(keep[:, None, None, :], A, -1e9)
    return torch.einsum("bhij,bjhd->bihd", A.softmax(-1), Vc).flatten(2)


def transformer_layer(tree, H, P, delta, keep):
    Ho = disentangled(subtree(tree, "attention.self"), H, P, delta, keep)
    H1 = normalise(tree, "attention.output.LayerNorm", H + affine(tree, "attention.output.dense", Ho))
    U = F.gelu(affine(tree, "intermediate.dense", H1))
    return normalise(tree, "output.LayerNorm", H1 + affine(tree, "output.dense", U))


def ngram_branch(tree, source, H):
    ngrams = F.conv1d(source.mT, tree["conv.weight"], tree["conv.bias"], padding="same").mT
    return normalise(tree, "LayerNorm", H + F.gelu(ngrams))


def classify(tree, ids):
    encoder, keep, N = subtree(tree, "deberta.encoder"), ids > 0, ids.shape[1]
    E = normalise(tree, "deberta.embeddings.LayerNorm", tree["deberta.embeddings.word_embeddings.weight"][ids])
    H = E = E * keep[..., None]
    P = normalise(encoder, "LayerNorm", encoder["rel_embeddings.weight"])
    delta = torch.tensor([[bucket(i - j) + CFG["buckets"] for j in range(N)] for i in range(N)])
    for depth in range(CFG["layers"]):
        H = transformer_layer(subtree(encoder, f"layer.{depth}"), H, P, delta, keep)
        if depth == 0:
            H = ngram_branch(subtree(encoder, "conv"), E, H)
    pooled = F.gelu(affine(tree, "pooler.dense", H[:, 0]))
    return affine(tree, "classifier", pooled)


def port(job):
    return {"entailment": classify(job.weights, job.pairs)}


def padded_port(job):
    return {"entailment": classify(job.weights, F.pad(job.pairs, (0, 3)))}


def padded(job):
    """To a fixed length, as an exported graph wants it."""
    ids, mask = torch.zeros(2, len(job.pairs), 20, dtype=torch.long)
    for row, pair in enumerate(job.pairs):
        ids[row, : len(pair)] = pair
        mask[row, : len(pair)] = 1
    return {"entailment": job.model(ids, attention_mask=mask).logits}


FORMS = port, padded_port, padded
HELPERS = "affine", "normalise", "to_heads"

FAULTS = [
    Fault("port", "default-eps", '"eps": 1e-7', '"eps": 1e-5', used="sigma = torch.sqrt("),
    Fault("port", "distance-reversed", "bucket(i - j)", "bucket(j - i)", used="c2p = torch.einsum("),
    Fault("port", "buckets-rounded-down", "math.ceil(", "math.floor(", used="c2p = torch.einsum("),
    Fault("port", "p2c-as-in-the-paper", "Qr[delta]", "Qr[delta.T]"),
    Fault("port", "scale-of-one-term", "math.sqrt(3 * Qc.shape[-1])", "math.sqrt(Qc.shape[-1])"),
    Fault("port", "p2c-left-out", "(c2c + c2p + p2c)", "(c2c + c2p)", call=2),
    Fault(
        "port",
        "relative-table-not-normed",
        'normalise(encoder, "LayerNorm", encoder["rel_embeddings.weight"])',
        'encoder["rel_embeddings.weight"]',
        used="Qr = to_heads(",
    ),
    Fault("port", "position-query-no-bias", 'affine(tree, "query_proj", P)', 'P @ tree["query_proj.weight"].T'),
    Fault(
        "port",
        "residual-from-layer-input",
        'H1 + affine(tree, "output.dense", U)',
        'H + affine(tree, "output.dense", U)',
        call=1,
    ),
    Fault("port", "convolves-layer-output", '"conv"), E, H)', '"conv"), H, H)', used="ngrams = F.conv1d("),
    Fault("port", "default-conv-activation", "F.gelu(ngrams)", "torch.tanh(ngrams)"),
    Fault("port", "bert-pooler", "pooled = F.gelu(", "pooled = torch.tanh("),
    Fault("padded_port", "masks-queries", "keep[:, None, None, :]", "keep[:, None, :, None]"),
    Fault("padded_port", "padding-reaches-convolution", "E * keep[..., None]", "E", used="ngrams = F.conv1d("),
    Fault("padded", "mask-one-too-long", "mask[row, : len(pair)]", "mask[row, : len(pair) + 1]", "embeddings * mask"),
]
