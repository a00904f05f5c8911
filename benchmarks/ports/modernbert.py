"""ModernBERT without padding: one run of tokens with `cu_seqlens`, and local attention over gathered neighbours."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ports.planting import Fault

DIM, NHEADS, HEADDIM, NLAYERS, VOCAB, PAD = 48, 3, 16, 4, 100, 3
LOCAL_ATTENTION, GLOBAL_EVERY = 6, 3
GLOBAL_BASE, LOCAL_BASE = 160_000.0, 10_000.0


def build():
    config = transformers.ModernBertConfig(
        vocab_size=VOCAB,
        hidden_size=DIM,
        intermediate_size=60,
        num_hidden_layers=NLAYERS,
        num_attention_heads=NHEADS,
        local_attention=LOCAL_ATTENTION,
        pad_token_id=PAD,
        bos_token_id=1,
        cls_token_id=1,
        eos_token_id=2,
        sep_token_id=2,
    )
    return transformers.ModernBertForMaskedLM(config)


def inputs(rng):
    return {"text": rng.integers(4, VOCAB, (1, 14)), "longer": rng.integers(4, VOCAB, (1, 17))}


def reference(job):
    return {"logits": job.model(job.text).logits[0]}


class Varlen(NamedTuple):
    cu_seqlens: list[int]
    seq_idx: Tensor
    positions: Tensor


def describe(seqlens: list[int]) -> Varlen:
    cu_seqlens = [0, *itertools.accumulate(seqlens)]
    seq_idx = torch.repeat_interleave(torch.tensor(seqlens))
    return Varlen(cu_seqlens, seq_idx, torch.arange(cu_seqlens[-1]) - torch.tensor(cu_seqlens)[seq_idx])


def layer_norm_fn(x: Tensor, weight: Tensor) -> Tensor:
    xbar = x - x.mean(-1, keepdim=True)
    rstd = 1 / torch.sqrt((xbar * xbar).mean(-1, keepdim=True) + 1e-5)
    return xbar * rstd * weight


def apply_rotary_qk_(qkv: Tensor, positions: Tensor, base: float) -> None:
    angles = positions[:, None, None, None] / base ** (torch.arange(0, HEADDIM, 2) / HEADDIM)
    x0, x1 = qkv[:, :2].chunk(2, dim=-1)
    saved = x0.clone()
    x0.mul_(angles.cos()).sub_(x1 * angles.sin())
    x1.mul_(angles.cos()).add_(saved * angles.sin())


def global_attention(qkv: Tensor, batch: Varlen) -> Tensor:
    out = torch.empty(len(qkv), NHEADS, HEADDIM)
    for start, end in itertools.pairwise(batch.cu_seqlens):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3)
        out[start:end] = F.scaled_dot_product_attention(q, k, v).transpose(0, 1)
    return out


def local_attention(qkv: Tensor, batch: Varlen) -> Tensor:
    reach = LOCAL_ATTENTION // 2
    wanted = torch.arange(len(qkv))[:, None] + torch.arange(-reach, reach + 1)
    cols = wanted.clamp(0, len(qkv) - 1)
    in_range = cols == wanted
    same_seq = batch.seq_idx[cols] == batch.seq_idx[:, None]
    k_near, v_near = qkv[cols, 1], qkv[cols, 2]
    qk = torch.einsum("thd,twhd->thw", qkv[:, 0], k_near) * HEADDIM**-0.5
    qk.masked_fill_(~(in_range & same_seq)[:, None], float("-inf"))
    return torch.einsum("thw,twhd->thd", qk.softmax(-1), v_near)


def encoder_layer(sd: dict[str, Tensor], layer_id: int, hidden: Tensor, batch: Varlen) -> Tensor:
    def param(name: str) -> Tensor:
        return sd[f"model.layers.{layer_id}.{name}.weight"]

    is_global = layer_id % GLOBAL_EVERY == 0
    # The embeddings end in a norm, so the first layer has none of its own.
    normed = layer_norm_fn(hidden, param("attn_norm")) if layer_id else hidden
    qkv = F.linear(normed, param("attn.Wqkv")).view(-1, 3, NHEADS, HEADDIM)
    apply_rotary_qk_(qkv, batch.positions, GLOBAL_BASE if is_global else LOCAL_BASE)
    context = global_attention(qkv, batch) if is_global else local_attention(qkv, batch)
    hidden = hidden + F.linear(context.flatten(1), param("attn.Wo"))
    fused = F.linear(layer_norm_fn(hidden, param("mlp_norm")), param("mlp.Wi"))
    y, gate = fused.chunk(2, dim=-1)
    geglu = F.gelu(y) * gate
    return hidden + F.linear(geglu, param("mlp.Wo"))


def masked_lm(sd: dict[str, Tensor], token_ids: Tensor, batch: Varlen) -> Tensor:
    table = sd["model.embeddings.tok_embeddings.weight"]
    hidden = layer_norm_fn(F.embedding(token_ids, table), sd["model.embeddings.norm.weight"])
    for layer_id in range(NLAYERS):
        hidden = encoder_layer(sd, layer_id, hidden, batch)
    hidden = layer_norm_fn(hidden, sd["model.final_norm.weight"])
    dense = F.linear(hidden, sd["head.dense.weight"])
    transformed = layer_norm_fn(F.gelu(dense), sd["head.norm.weight"])
    return F.linear(transformed, table, sd["decoder.bias"])


def port(job):
    return {"logits": masked_lm(job.weights, job.text[0], describe([job.text.shape[1]]))}


def packed(job):
    batch = describe([job.longer.shape[1], job.text.shape[1]])
    logits = masked_lm(job.weights, torch.cat([job.longer[0], job.text[0]]), batch)
    return {"logits": logits[batch.cu_seqlens[1] :]}


def padded(job):
    rows = torch.nn.utils.rnn.pad_sequence([job.longer[0], job.text[0]], batch_first=True, padding_value=PAD)
    logits = job.model(rows, attention_mask=rows != PAD).logits
    return {"logits": logits[1, : job.text.shape[1]]}


FORMS = port, packed, padded
HELPERS = "layer_norm_fn", "apply_rotary_qk_"

FAULTS = [
    Fault("port", "bert-eps", "+ 1e-5)", "+ 1e-12)"),
    Fault("port", "not-centred", "x - x.mean(-1, keepdim=True)", "x", used="rstd = 1 /", call=4),
    Fault(
        "port",
        "qkv-laid-out-by-head",
        ".view(-1, 3, NHEADS, HEADDIM)",
        ".view(-1, NHEADS, 3, HEADDIM).transpose(1, 2)",
        used="x0.mul_(",
    ),
    Fault("port", "one-rotary-base", "GLOBAL_BASE if is_global else LOCAL_BASE", "GLOBAL_BASE", used="x0.mul_("),
    Fault("port", "rotated-half-reused", "saved = x0.clone()", "saved = x0", used="saved * angles.sin()"),
    Fault(
        "port",
        "causal",
        "scaled_dot_product_attention(q, k, v)",
        "scaled_dot_product_attention(q, k, v, is_causal=True)",
    ),
    Fault("port", "window-on-each-side", "LOCAL_ATTENTION // 2", "LOCAL_ATTENTION", used="k_near, v_near = "),
    Fault("port", "edge-tokens-repeated", "(in_range & same_seq)", "same_seq"),
    Fault(
        "port",
        "local-scores-unscaled",
        'torch.einsum("thd,twhd->thw", qkv[:, 0], k_near) * HEADDIM**-0.5',
        'torch.einsum("thd,twhd->thw", qkv[:, 0], k_near)',
        used="qk.masked_fill_(",
        call=1,
    ),
    Fault("port", "gelu-on-gate", "F.gelu(y) * gate", "y * F.gelu(gate)", call=2),
    Fault("port", "no-decoder-bias", ', sd["decoder.bias"])', ")"),
    Fault("packed", "window-crosses-texts", "(in_range & same_seq)", "in_range"),
    Fault(
        "packed",
        "global-over-whole-run",
        "itertools.pairwise(batch.cu_seqlens)",
        "[(0, len(qkv))]",
        used="F.scaled_dot_product_attention(",
    ),
    Fault("padded", "pad-id-assumed-zero", "rows != PAD", "rows != 0", used="functional.scaled_dot_product"),
]
