"""StableLM 2 in the manner of LitGPT: qkv fused group by group, and a static cache written at `input_pos`."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from ports.planting import Fault


@dataclass
class Config:
    block_size: int = 16
    vocab_size: int = 112
    n_layer: int = 3
    n_head: int = 4
    n_query_groups: int = 2
    n_embd: int = 64
    head_size: int = 16
    intermediate_size: int = 88
    rotary_percentage: float = 0.25
    norm_eps: float = 1e-5


def build():
    config = transformers.StableLmConfig(
        vocab_size=Config.vocab_size,
        hidden_size=Config.n_embd,
        intermediate_size=Config.intermediate_size,
        num_hidden_layers=Config.n_layer,
        num_attention_heads=Config.n_head,
        num_key_value_heads=Config.n_query_groups,
        qk_layernorm=True,
        use_parallel_residual=True,
    )
    return transformers.StableLmForCausalLM(config)


def inputs(rng):
    return {"idx": rng.integers(1, Config.vocab_size, (2, 11))}


def reference(job):
    return {"logits": job.model(job.idx).logits}


def build_rope_cache(config):
    n_elem = int(config.rotary_percentage * config.head_size)
    theta = 10000 ** -(torch.arange(0, n_elem, 2) / n_elem)
    idx_theta = torch.outer(torch.arange(config.block_size), theta).repeat(1, 2)
    return idx_theta.cos(), idx_theta.sin()


def apply_rope(x, cos, sin):
    n_elem = cos.size(-1)
    x1, x2 = x[..., :n_elem].chunk(2, dim=-1)
    rotated = torch.cat((-x2, x1), dim=-1)
    roped = x[..., :n_elem] * cos + rotated * sin
    return torch.cat((roped, x[..., n_elem:]), dim=-1)


class HeadNorm(nn.Module):
    def __init__(self, n_head, config):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(n_head, 1, config.head_size)), config.norm_eps

    def forward(self, x):
        standard = F.layer_norm(x, x.shape[-1:], eps=self.eps)
        return standard * self.weight


class KVCache:
    def __init__(self, batch_size, config):
        shape = batch_size, config.n_query_groups, config.block_size, config.head_size
        self.k, self.v = torch.zeros(shape), torch.zeros(shape)

    def update(self, input_pos, k, v):
        self.k.index_copy_(2, input_pos, k)
        self.v.index_copy_(2, input_pos, v)
        return self.k, self.v


class CausalSelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv = nn.Linear(config.n_embd, (config.n_head + 2 * config.n_query_groups) * config.head_size, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.norm_q, self.norm_k = HeadNorm(config.n_head, config), HeadNorm(config.n_query_groups, config)
        self.config, self.kv_cache = config, None

    def forward(self, x, cos, sin, mask, input_pos):
        B, T, C = x.size()
        q_per_kv = self.config.n_head // self.config.n_query_groups
        qkv = self.qkv(x).view(B, T, self.config.n_query_groups, q_per_kv + 2, -1).permute(0, 2, 3, 1, 4)
        q, k, v = (part.flatten(1, 2) for part in qkv.split((q_per_kv, 1, 1), dim=2))
        q = apply_rope(self.norm_q(q), cos, sin)
        k = apply_rope(self.norm_k(k), cos, sin)
        if input_pos is not None:
            k, v = self.kv_cache.update(input_pos, k, v)
        scale = 1.0 / math.sqrt(self.config.head_size)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        return self.proj(y.transpose(1, 2).reshape(B, T, C))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm_1, self.attn = nn.LayerNorm(config.n_embd, eps=config.norm_eps), CausalSelfAttention(config)
        self.fc_1 = nn.Linear(config.n_embd, config.intermediate_size, bias=False)
        self.fc_2 = nn.Linear(config.n_embd, config.intermediate_size, bias=False)
        self.proj = nn.Linear(config.intermediate_size, config.n_embd, bias=False)

    def mlp(self, x):
        x_fc_1 = self.fc_1(x)
        x_fc_2 = self.fc_2(x)
        return self.proj(F.silu(x_fc_1) * x_fc_2)

    def forward(self, x, cos, sin, mask, input_pos):
        x_normed = self.norm_1(x)
        x = x + self.attn(x_normed, cos, sin, mask, input_pos)
        return x + self.mlp(x_normed)


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, eps=config.norm_eps)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.config, (self.cos, self.sin) = config, build_rope_cache(config)

    def set_kv_cache(self, batch_size):
        caches = [KVCache(batch_size, self.config) for _ in self.h]
        for block, cache in zip(self.h, caches):
            block.attn.kv_cache = cache
        self.mask_cache = torch.ones(self.config.block_size, self.config.block_size, dtype=torch.bool).tril()

    def forward(self, idx, input_pos=None):
        if input_pos is None:
            cos, sin, mask = self.cos[: idx.size(1)], self.sin[: idx.size(1)], None
        else:
            cos, sin, mask = self.cos[input_pos], self.sin[input_pos], self.mask_cache[input_pos]
        x = self.wte(idx)
        for block in self.h:
            x = block(x, cos, sin, mask, input_pos)
        return self.lm_head(self.ln_f(x))


WEIGHT_MAP = {
    "model.embed_tokens": "wte",
    "model.layers": "h",
    "model.norm": "ln_f",
    "input_layernorm": "norm_1",
    "self_attn.o_proj": "attn.proj",
    "mlp.gate_proj": "fc_1",
    "mlp.up_proj": "fc_2",
    "mlp.down_proj": "proj",
}


def from_checkpoint(weights):
    config, state = Config(), {}
    for name, param in weights.items():
        for theirs, ours in WEIGHT_MAP.items():
            name = name.replace(theirs, ours)
        state[name] = param
    for i in range(config.n_layer):
        parts = [state.pop(f"h.{i}.self_attn.{letter}_proj.weight") for letter in "qkv"]
        groups = zip(*(part.chunk(config.n_query_groups) for part in parts))
        state[f"h.{i}.attn.qkv.weight"] = torch.cat([rows for group in groups for rows in group])
        for letter, count in ("q", config.n_head), ("k", config.n_query_groups):
            gains = [state.pop(f"h.{i}.self_attn.{letter}_layernorm.norms.{head}.weight") for head in range(count)]
            state[f"h.{i}.attn.norm_{letter}.weight"] = torch.stack(gains)[:, None]
    model = GPT(config)
    model.load_state_dict(state)
    return model


def port(job):
    return {"logits": from_checkpoint(job.weights)(job.idx)}


def cached(job):
    model = from_checkpoint(job.weights)
    model.set_kv_cache(len(job.idx))
    input_pos = torch.arange(8)
    logits = [model(job.idx[:, :8], input_pos)]
    for token in job.idx[:, 8:].split(1, dim=1):
        input_pos = input_pos[-1:] + 1
        logits.append(model(token, input_pos))
    return {"logits": torch.cat(logits, dim=1)}


def padded(job):
    """Padding on the left to the block size, through the library's model."""
    block = F.pad(job.idx, (Config.block_size - job.idx.size(1), 0))
    keep = (block != 0).long()
    position_ids = (keep.cumsum(-1) - 1).clamp(min=0)
    logits = job.model(block, attention_mask=keep, position_ids=position_ids).logits
    return {"logits": logits[:, -job.idx.size(1) :]}


FORMS = port, cached, padded
HELPERS = ("apply_rope",)

FAULTS = [
    Fault("port", "llama-eps", "norm_eps: float = 1e-5", "norm_eps: float = 1e-6", used="self.norm_1(x)"),
    Fault("port", "whole-head-rotated", "percentage: float = 0.25", "percentage: float = 1.0", used="roped = x["),
    Fault("port", "angles-interleaved", ".repeat(1, 2)", ".repeat_interleave(2, dim=1)", used="roped = x["),
    Fault("port", "minus-on-wrong-half", "(-x2, x1)", "(x2, -x1)"),
    Fault("port", "heads-rms-normed", "F.layer_norm(x, x.shape", "F.rms_norm(x, x.shape"),
    Fault("port", "norm-after-rotary", "apply_rope(self.norm_k(k), cos, sin)", "self.norm_k(apply_rope(k, cos, sin))"),
    Fault(
        "port",
        "qkv-not-grouped",
        "torch.cat([rows for group in groups for rows in group])",
        "torch.cat(parts)",
        used="self.qkv(x)",
    ),
    Fault("port", "first-heads-gain", "standard * self.weight", "standard * self.weight[0]", call=2),
    Fault("port", "sequential-residual", "self.mlp(x_normed)", "self.mlp(self.norm_1(x))", call=1),
    Fault("port", "sigmoid-gate", "F.silu(x_fc_1)", "torch.sigmoid(x_fc_1)", call=2),
    Fault("port", "no-final-norm", "self.lm_head(self.ln_f(x))", "self.lm_head(x)"),
    Fault(
        "cached",
        "layers-share-a-cache",
        "[KVCache(batch_size, self.config) for _ in self.h]",
        "[KVCache(batch_size, self.config)] * len(self.h)",
        used="F.scaled_dot_product_attention(",
    ),
    Fault("cached", "position-skipped", "input_pos[-1:] + 1", "input_pos[-1:] + 2", used="roped = x[", call=0),
    Fault("padded", "mask-inverted", "attention_mask=keep", "attention_mask=1 - keep", "functional.scaled_dot_product"),
]
