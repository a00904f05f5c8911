"""Qwen3 in the manner of MLX: callable layers, rotary from an offset, and a cache that grows and is trimmed."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

ARGS = SimpleNamespace(
    vocab_size=120,
    hidden_size=40,
    intermediate_size=96,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=12,
    rms_norm_eps=1e-6,
)
ROPE_THETA = 1e6


def build():
    rope = {"rope_type": "default", "rope_theta": 1000000.0}
    config = transformers.Qwen3Config(**vars(ARGS), rope_parameters=rope, tie_word_embeddings=True)
    return transformers.Qwen3ForCausalLM(config)


def inputs(rng):
    shapes = {"prompt": (1, 13), "draft": (1, 2), "neighbour": (1, 6)}
    return {name: rng.integers(1, ARGS.vocab_size, shape) for name, shape in shapes.items()}


def reference(job):
    return {"logits": job.model(job.prompt).logits}


def unflatten_tree(weights):
    tree = {}
    for path, array in weights.items():
        *parents, leaf = path.removesuffix(".weight").split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = array
    return tree


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, ARGS.rms_norm_eps)


def rope(x, offset):
    half = x.shape[-1] // 2
    freqs = torch.pow(ROPE_THETA, -torch.arange(half) / half)
    theta = torch.arange(offset, offset + x.shape[-2])[:, None] * freqs
    costheta, sintheta = theta.cos(), theta.sin()
    x1, x2 = x[..., :half], x[..., half:]
    rx1 = x1 * costheta - x2 * sintheta
    rx2 = x1 * sintheta + x2 * costheta
    return torch.cat([rx1, rx2], -1)


class KVCache:
    step = 8

    def __init__(self):
        self.keys = self.values = torch.zeros(1, ARGS.num_key_value_heads, 0, ARGS.head_dim)
        self.offset = 0

    def update_and_fetch(self, keys, values):
        prev, self.offset = self.offset, self.offset + keys.shape[2]
        while self.offset > self.keys.shape[2]:
            self.keys = F.pad(self.keys, (0, 0, 0, self.step))
            self.values = F.pad(self.values, (0, 0, 0, self.step))
        self.keys[..., prev : self.offset, :] = keys
        self.values[..., prev : self.offset, :] = values
        return self.keys[..., : self.offset, :], self.values[..., : self.offset, :]

    def trim(self, n):
        self.offset -= n


def create_causal_mask(length, offset):
    rinds = torch.arange(offset + length)
    linds = torch.arange(offset, offset + length)
    return linds[:, None] >= rinds


class Attention:
    def __init__(self, params):
        vars(self).update(params)
        self.scale = ARGS.head_dim**-0.5

    def __call__(self, x, mask, cache):
        B, L, _ = x.shape
        queries = (x @ self.q_proj.T).reshape(B, L, -1, ARGS.head_dim).transpose(1, 2)
        keys = (x @ self.k_proj.T).reshape(B, L, -1, ARGS.head_dim).transpose(1, 2)
        values = (x @ self.v_proj.T).reshape(B, L, -1, ARGS.head_dim).transpose(1, 2)
        queries = rope(rms_norm(queries, self.q_norm), cache.offset if cache else 0)
        keys = rope(rms_norm(keys, self.k_norm), cache.offset if cache else 0)
        if cache:
            keys, values = cache.update_and_fetch(keys, values)
        grouped = queries.unflatten(1, (ARGS.num_key_value_heads, -1))
        scores = (grouped * self.scale) @ keys[:, :, None].mT
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
        output = torch.softmax(scores, -1) @ values[:, :, None]
        return output.permute(0, 3, 1, 2, 4).reshape(B, L, -1) @ self.o_proj.T


class TransformerBlock:
    def __init__(self, params):
        self.self_attn, self.mlp = Attention(params["self_attn"]), SimpleNamespace(**params["mlp"])
        self.pre_attention, self.pre_mlp = params["input_layernorm"], params["post_attention_layernorm"]

    def __call__(self, x, mask, cache):
        h = x + self.self_attn(rms_norm(x, self.pre_attention), mask, cache)
        y = rms_norm(h, self.pre_mlp)
        gate, up = y @ self.mlp.gate_proj.T, y @ self.mlp.up_proj.T
        swiglu = gate * torch.sigmoid(gate) * up
        return h + swiglu @ self.mlp.down_proj.T


class Model:
    def __init__(self, weights):
        params = unflatten_tree(weights)["model"]
        self.embed_tokens, self.norm = params["embed_tokens"], params["norm"]
        self.layers = [TransformerBlock(params["layers"][str(i)]) for i in range(ARGS.num_hidden_layers)]

    def __call__(self, tokens, cache=None):
        h = self.embed_tokens[tokens]
        mask = create_causal_mask(tokens.shape[1], cache[0].offset if cache else 0)
        for layer, c in zip(self.layers, cache or [None] * len(self.layers)):
            h = layer(h, mask, c)
        return rms_norm(h, self.norm) @ self.embed_tokens.T


def port(job):
    return {"logits": Model(job.weights)(job.prompt)}


def cached(job):
    """A prefill in two chunks, a speculative step whose two drafted tokens are rejected, and two plain steps."""
    model = Model(job.weights)
    cache = [KVCache() for _ in model.layers]
    logits = [model(chunk, cache) for chunk in job.prompt[:, :10].split(5, dim=1)]
    logits.append(model(torch.cat([job.prompt[:, 10:11], job.draft], 1), cache)[:, :1])
    for c in cache:
        c.trim(job.draft.shape[1])
    logits += [model(job.prompt[:, i : i + 1], cache) for i in (11, 12)]
    return {"logits": torch.cat(logits, 1)}


def packed(job):
    """The library finds the boundary between documents from positions that start again."""
    documents = job.neighbour, job.prompt
    positions = torch.cat([torch.arange(document.shape[1]) for document in documents])
    out = job.model(torch.cat(documents, 1), position_ids=positions[None], use_cache=False)
    return {"logits": out.logits[:, job.neighbour.shape[1] :]}


FORMS = port, cached, packed
HELPERS = "rms_norm", "rope"

FAULTS = [
    Fault("port", "default-theta", "ROPE_THETA = 1e6", "ROPE_THETA = 1e4", used="rx1 = x1 *"),
    Fault("port", "default-eps", "weight, ARGS.rms_norm_eps)", "weight)"),
    Fault("port", "exponent-halved", "-torch.arange(half) / half", "-torch.arange(half) / x.shape[-1]", "rx1 = x1 *"),
    Fault("port", "rotary-sign", "x1 * sintheta + x2 * costheta", "x2 * costheta - x1 * sintheta"),
    Fault("port", "no-query-norm-as-in-qwen2", "rms_norm(queries, self.q_norm)", "queries"),
    Fault("port", "keys-by-query-gain", "rms_norm(keys, self.k_norm)", "rms_norm(keys, self.q_norm)", call=1),
    Fault(
        "port",
        "head-size-from-width",
        "ARGS.head_dim**-0.5",
        "(ARGS.hidden_size // ARGS.num_attention_heads) ** -0.5",
        used="grouped * self.scale",
    ),
    Fault(
        "port",
        "groups-strided",
        "queries.unflatten(1, (ARGS.num_key_value_heads, -1))",
        "queries.unflatten(1, (-1, ARGS.num_key_value_heads)).transpose(1, 2)",
        used="grouped * self.scale",
    ),
    Fault("port", "diagonal-masked", "linds[:, None] >= rinds", "linds[:, None] > rinds", used="torch.where(mask,"),
    Fault("port", "mlp-reads-block-input", "rms_norm(h, self.pre_mlp)", "rms_norm(x, self.pre_mlp)", call=2),
    Fault("port", "sigmoid-of-up", "torch.sigmoid(gate)", "torch.sigmoid(up)", call=1),
    Fault(
        "cached",
        "mask-aligned-top-left",
        "linds = torch.arange(offset, offset + length)",
        "linds = torch.arange(length)",
        used="torch.where(mask,",
    ),
    Fault(
        "cached",
        "values-grown-in-front",
        "F.pad(self.values, (0, 0, 0, self.step))",
        "F.pad(self.values, (0, 0, self.step, 0))",
        used="@ values[:, :, None]",
    ),
    Fault(
        "cached",
        "rejected-token-kept",
        "c.trim(job.draft.shape[1])",
        "c.trim(job.draft.shape[1] - 1)",
        used="rx1 = x1 *",
    ),
    Fault(
        "packed",
        "mask-of-ones-hides-boundary",
        "use_cache=False)",
        "attention_mask=torch.ones(1, len(positions)))",
        used="functional.scaled_dot_product",
    ),
]
