"""GPT-J as if from JAX: pure functions of one sequence, stacked layers, and a cache that is returned, not changed."""

from functools import partial

import numpy as np
import torch
import transformers

from ports.planting import Fault

layers, d_model, n_heads, d_rotary, n_vocab, max_len = 3, 64, 4, 8, 130, 16
d_head = d_model // n_heads


def build():
    config = transformers.GPTJConfig(
        vocab_size=n_vocab,
        n_embd=d_model,
        n_layer=layers,
        n_head=n_heads,
        rotary_dim=d_rotary,
        n_inner=112,
        n_positions=32,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPTJForCausalLM(config)


def inputs(rng):
    return {"context": rng.integers(1, n_vocab, (2, 12))}


def reference(job):
    return {"logits": job.model(job.context).logits}


def to_params(flat):
    def stacked(name):
        return torch.stack([flat[f"transformer.h.{i}.{name}"] for i in range(layers)])

    blocks = {
        "scale": stacked("ln_1.weight"),
        "offset": stacked("ln_1.bias"),
        "q": stacked("attn.q_proj.weight").mT,
        "k": stacked("attn.k_proj.weight").mT,
        "v": stacked("attn.v_proj.weight").mT,
        "o": stacked("attn.out_proj.weight").mT,
        "w_in": stacked("mlp.fc_in.weight").mT,
        "b_in": stacked("mlp.fc_in.bias"),
        "w_out": stacked("mlp.fc_out.weight").mT,
        "b_out": stacked("mlp.fc_out.bias"),
    }
    return {
        "embed": flat["transformer.wte.weight"],
        "blocks": [{name: leaf[i] for name, leaf in blocks.items()} for i in range(layers)],
        "final": {"scale": flat["transformer.ln_f.weight"], "offset": flat["transformer.ln_f.bias"]},
        "proj": {"w": flat["lm_head.weight"].T, "b": flat["lm_head.bias"]},
    }


def layer_norm(p, x):
    mean = x.mean(-1, keepdim=True)
    variance = (x * x).mean(-1, keepdim=True) - mean * mean
    inv = p["scale"] * torch.rsqrt(variance + 1e-5)
    return inv * (x - mean) + p["offset"]


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def sincos(steps):
    timescale = 10000.0 ** (np.arange(0, d_rotary, 2) / d_rotary)
    radians = np.asarray(steps)[:, None, None] / timescale
    return torch.tensor(np.sin(radians)).float(), torch.tensor(np.cos(radians)).float()


def rotary(x, sin, cos):
    even, odd = x[..., 0:d_rotary:2], x[..., 1:d_rotary:2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([turned.flatten(-2), x[..., d_rotary:]], -1)


def self_attn(p, x, kv, index):
    stop = index + len(x)
    sin, cos = sincos(range(index, stop))
    rope = partial(rotary, sin=sin, cos=cos)
    q = (x @ p["q"]).reshape(-1, n_heads, d_head)
    k = (x @ p["k"]).reshape(-1, n_heads, d_head)
    v = (x @ p["v"]).reshape(-1, n_heads, d_head)
    all_k = kv[0].slice_scatter(rope(k), 0, index, stop)
    all_v = kv[1].slice_scatter(v, 0, index, stop)
    logits = torch.einsum("thd,Thd->htT", rope(q), all_k)
    logits = logits / d_head**0.5
    ahead = torch.arange(max_len) > torch.arange(index, stop)[:, None]
    weights = torch.softmax(logits - 1e10 * ahead, -1)
    vectors = torch.einsum("htT,Thd->thd", weights, all_v)
    return vectors.reshape(-1, d_model) @ p["o"], (all_k, all_v)


def block(p, x, kv, index):
    normed = layer_norm(p, x)
    attn_out, new_kv = self_attn(p, normed, kv, index)
    wide = normed @ p["w_in"] + p["b_in"]
    dense_out = gelu(wide) @ p["w_out"] + p["b_out"]
    return x + attn_out + dense_out, new_kv


def apply(params, tokens, cache, index):
    x, new_cache = params["embed"][tokens], []
    for p, kv in zip(params["blocks"], cache):
        x, kv = block(p, x, kv, index)
        new_cache.append(kv)
    x = layer_norm(params["final"], x)
    return x @ params["proj"]["w"] + params["proj"]["b"], new_cache


def init_cache():
    return [torch.zeros(2, max_len, n_heads, d_head) for _ in range(layers)]


def decode(params, tokens, prompt_len=9):
    first, cache = apply(params, tokens[:prompt_len], init_cache(), 0)
    outputs = [first]
    for at in range(prompt_len, len(tokens)):
        following, cache = apply(params, tokens[at : at + 1], cache, at)
        outputs.append(following)
    return torch.cat(outputs)


def port(job):
    params = to_params(job.weights)
    return {"logits": torch.stack([apply(params, row, init_cache(), 0)[0] for row in job.context])}


def cached(job):
    return {"logits": torch.stack(list(map(partial(decode, to_params(job.weights)), job.context)))}


def padded(job):
    """Padded on the left, with the last token as a step on the library's own cache."""
    ids = torch.cat([torch.zeros(2, 3, dtype=torch.long), job.context], 1)
    real = ids.sign()
    place = (real.cumsum(1) - 1).relu()
    prompt = job.model(ids[:, :-1], attention_mask=real[:, :-1], position_ids=place[:, :-1], use_cache=True)
    last = job.model(ids[:, -1:], cache=prompt.cache, attention_mask=real, position_ids=place[:, -1:])
    return {"logits": torch.cat([prompt.logits[:, 3:], last.logits], 1)}


FORMS = port, cached, padded
HELPERS = "layer_norm", "gelu", "rotary"

FAULTS = [
    Fault("port", "flax-eps", "variance + 1e-5", "variance + 1e-6"),
    Fault("port", "square-not-transposed", 'out_proj.weight").mT', 'out_proj.weight")', used='@ p["o"]'),
    Fault("port", "timescale-of-whole-head", "2) / d_rotary)", "2) / d_head)", used="turned = torch.stack("),
    Fault(
        "port",
        "rotary-on-halves",
        "x[..., 0:d_rotary:2], x[..., 1:d_rotary:2]",
        "x[..., :d_rotary].chunk(2, -1)",
        used="turned = torch.stack(",
    ),
    Fault("port", "sine-and-cosine-swapped", "sin, cos = sincos", "cos, sin = sincos", used="turned = torch.stack("),
    Fault("port", "keys-not-rotated", "rope(k)", "k", used="logits = torch.einsum(", call=1),
    Fault("port", "unscaled-as-in-gpt-neo", "logits / d_head**0.5", "logits", used="weights = torch.softmax("),
    Fault("port", "mlp-on-raw-input", 'normed @ p["w_in"]', 'x @ p["w_in"]', call=2),
    Fault("port", "gelu-constant", "0.044715", "0.44715"),
    Fault("port", "residual-from-normed", "x + attn_out + dense_out", "normed + attn_out + dense_out", call=1),
    Fault("port", "no-head-bias", ' + params["proj"]["b"]', ""),
    Fault("cached", "rotary-restarts", "sincos(range(index, stop))", "sincos(range(len(x)))", "turned = torch.stack("),
    Fault("cached", "new-cache-dropped", "following, cache = ", "following, _ = ", used="all_k = kv[0]"),
    Fault(
        "padded",
        "step-counts-padding",
        "attention_mask=real, position_ids=place[:, -1:]",
        "attention_mask=real",
        used="self.embed_positions[position_ids]",
    ),
    Fault(
        "padded",
        "step-without-mask",
        "cache=prompt.cache, attention_mask=real,",
        "cache=prompt.cache,",
        used="functional.scaled_dot_product",
    ),
]
