"""Falcon 40B's layout with dataclasses for weights, rotary in place, and keys in pages found through a block table."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ports.planting import Fault

N_LAYER, N_GROUP, Q_PER_GROUP, D_HEAD, N_VOCAB = 3, 2, 4, 8, 120
N_HEAD = N_GROUP * Q_PER_GROUP
D_MODEL = N_HEAD * D_HEAD
PAGE_SIZE, N_PAGE, EOS = 4, 8, 11


def build():
    config = transformers.FalconConfig(
        vocab_size=N_VOCAB,
        hidden_size=D_MODEL,
        num_hidden_layers=N_LAYER,
        num_attention_heads=N_HEAD,
        num_kv_heads=N_GROUP,
        new_decoder_architecture=True,
        ffn_hidden_size=144,
    )
    return transformers.FalconForCausalLM(config)


def inputs(rng):
    return {"prompts": rng.integers(EOS + 1, N_VOCAB, (2, 11))}


def reference(job):
    return {"logits": job.model(job.prompts).logits}


@dataclass
class Norm:
    gamma: Tensor
    beta: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.gamma, self.beta, 1e-5)


@dataclass
class Layer:
    attn_norm: Norm
    mlp_norm: Norm
    w_qkv: Tensor
    w_out: Tensor
    w_up: Tensor
    w_down: Tensor


def read_norm(checkpoint: dict, name: str) -> Norm:
    return Norm(checkpoint[name + ".weight"], checkpoint[name + ".bias"])


def read_layer(checkpoint: dict, index: int) -> Layer:
    root = f"transformer.h.{index}."
    norms = [read_norm(checkpoint, root + name) for name in ("ln_attn", "ln_mlp")]
    matrices = "self_attention.query_key_value", "self_attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    return Layer(*norms, *(checkpoint[root + name + ".weight"] for name in matrices))


def rope_(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    low, high = x[..., : D_HEAD // 2], x[..., D_HEAD // 2 :]
    saved = low.clone()
    low.mul_(cos).sub_(high * sin)
    high.mul_(cos).add_(saved * sin)


class Engine:
    def __init__(self, checkpoint: dict):
        self.table = checkpoint["transformer.word_embeddings.weight"]
        self.layers = [read_layer(checkpoint, index) for index in range(N_LAYER)]
        self.last_norm = read_norm(checkpoint, "transformer.ln_f")
        self.inv_freq = torch.tensor([10000 ** (-2 * i / D_HEAD) for i in range(D_HEAD // 2)])
        self.pool = torch.zeros(N_LAYER, N_PAGE * PAGE_SIZE, N_GROUP, 2, D_HEAD)
        self.block_table = torch.tensor([[5, 0, 3], [2, 7, 1]])
        self.length = 0

    def slots(self, positions: Tensor) -> Tensor:
        return self.block_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def attention(self, index: int, x: Tensor, positions: Tensor) -> Tensor:
        layer, pool = self.layers[index], self.pool[index]
        fused = F.linear(x, layer.w_qkv)
        groups = fused.unflatten(2, (N_GROUP, Q_PER_GROUP + 2, D_HEAD))
        angles = (positions[:, None] * self.inv_freq)[:, None, None]
        rope_(groups[:, :, :, :-1], angles.cos(), angles.sin())
        pool[self.slots(positions)] = groups[:, :, :, -2:]
        context = torch.arange(self.length + len(positions))
        k, v = pool[self.slots(context)].permute(3, 0, 2, 1, 4)
        q = groups[:, :, :, :-2].flatten(2, 3).transpose(1, 2)
        visible = context <= positions[:, None]
        heads = F.scaled_dot_product_attention(q, k, v, visible, scale=1 / math.sqrt(D_HEAD), enable_gqa=True)
        merged = heads.transpose(1, 2).flatten(2)
        return F.linear(merged, layer.w_out)

    def step(self, ids: Tensor) -> Tensor:
        positions = torch.arange(self.length, self.length + ids.shape[1])
        stream = F.embedding(ids, self.table)
        for index, layer in enumerate(self.layers):
            attn_in = layer.attn_norm(stream)
            attn_out = self.attention(index, attn_in, positions)
            mlp_in = layer.mlp_norm(stream)
            activated = F.gelu(F.linear(mlp_in, layer.w_up))
            stream = stream + attn_out + F.linear(activated, layer.w_down)
        self.length += ids.shape[1]
        return F.linear(self.last_norm(stream), self.table)


def port(job):
    return {"logits": Engine(job.weights).step(job.prompts)}


def cached(job):
    engine = Engine(job.weights)
    return {"logits": torch.cat([engine.step(ids) for ids in job.prompts.split([6, 3, 1, 1], 1)], 1)}


def padded(job):
    """Falcon has no padding token, so the end of text stands in."""
    ids = F.pad(job.prompts, (3, 0), value=EOS)
    attended = (ids != EOS).long()
    counted = (attended.cumsum(1) - 1).clamp(min=0)
    return {"logits": job.model(ids, attention_mask=attended, position_ids=counted).logits[:, 3:]}


def packed(job):
    row = job.prompts.view(1, -1)
    document = torch.arange(row.shape[1]) // job.prompts.shape[1]
    allowed = (document[:, None] == document).tril()
    logits = job.model(row, attention_mask=allowed[None, None], use_cache=False).logits
    return {"logits": logits.view(*job.prompts.shape, N_VOCAB)}


FORMS = port, cached, padded, packed
HELPERS = "__call__", "rope_"

FAULTS = [
    Fault("port", "eps", "self.beta, 1e-5)", "self.beta, 1e-6)"),
    Fault("port", "norms-swapped", '("ln_attn", "ln_mlp")', '("ln_mlp", "ln_attn")', used="layer.attn_norm(stream)"),
    Fault("port", "one-norm-as-in-7b", "layer.mlp_norm(stream)", "attn_in", used="activated = F.gelu("),
    Fault(
        "port",
        "groups-strided",
        "fused.unflatten(2, (N_GROUP, Q_PER_GROUP + 2, D_HEAD))",
        "fused.unflatten(2, (Q_PER_GROUP + 2, N_GROUP, D_HEAD)).transpose(2, 3)",
        used="rope_(groups[",
    ),
    Fault("port", "rotary-exponent-halved", "-2 * i / D_HEAD", "-i / D_HEAD", used="angles = ("),
    Fault("port", "rotary-overwrites-its-input", "saved = low.clone()", "saved = low", used="add_(saved * sin)"),
    Fault("port", "values-rotated", "groups[:, :, :, :-1]", "groups"),
    Fault("port", "scaled-by-layer-too", "1 / math.sqrt(D_HEAD)", "1 / math.sqrt(D_HEAD) / (index + 1)"),
    Fault(
        "port",
        "heads-not-moved-back",
        "heads.transpose(1, 2).flatten(2)",
        "heads.reshape(x.shape)",
        used="F.linear(merged",
        call=1,
    ),
    Fault(
        "port",
        "bloom-gelu",
        "F.gelu(F.linear(mlp_in, layer.w_up))",
        'F.gelu(F.linear(mlp_in, layer.w_up), approximate="tanh")',
    ),
    Fault("cached", "length-counts-calls", "self.length += ids.shape[1]", "self.length += 1", used="angles = ("),
    Fault("cached", "layers-share-pages", "self.pool[index]", "self.pool[0]", used="k, v = pool["),
    Fault("padded", "mask-for-id-zero", "(ids != EOS)", "(ids != 0)", used="functional.scaled_dot_product"),
    Fault(
        "packed",
        "documents-see-each-other",
        "(document[:, None] == document)",
        "(document[:, None] >= document)",
        used="functional.scaled_dot_product",
    ),
]
