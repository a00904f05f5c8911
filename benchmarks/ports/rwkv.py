"""RWKV-4 as a short script: one token at a time on vectors, with five rows of state for each layer."""

from types import SimpleNamespace

import torch
import transformers

from ports.planting import Fault

n_layer, n_embd, n_ffn, n_vocab = 3, 32, 72, 80
FFN_X, ATT_X, AA, BB, PP = range(5)


def build():
    config = transformers.RwkvConfig(
        vocab_size=n_vocab, hidden_size=n_embd, intermediate_size=n_ffn, num_hidden_layers=n_layer, context_length=16
    )
    return transformers.RwkvForCausalLM(config)


def inputs(rng):
    return {"stories": rng.integers(1, n_vocab, (2, 6))}


def reference(job):
    return {"logits": job.model(job.stories, use_cache=False).logits}


def nest(flat):
    root = SimpleNamespace()
    for path, tensor in flat.items():
        *parents, leaf = path.removeprefix("rwkv.").replace("blocks.", "block").split(".")
        node = root
        for parent in parents:
            node = vars(node).setdefault(parent, SimpleNamespace())
        setattr(node, leaf, tensor.squeeze())
    return root


def ln(x, w):
    return (x - x.mean()) / torch.sqrt(x.var(correction=0) + 1e-5) * w.weight + w.bias


def mix(x, last, amount):
    return torch.lerp(last, x, amount)


def time_mixing(x, s, w):
    k = torch.mv(w.key.weight, mix(x, s[ATT_X], w.time_mix_key))
    v = torch.mv(w.value.weight, mix(x, s[ATT_X], w.time_mix_value))
    r = torch.mv(w.receptance.weight, mix(x, s[ATT_X], w.time_mix_receptance))
    s[ATT_X] = x
    boosted = w.time_first + k
    top = torch.maximum(s[PP], boosted)
    old, new = torch.exp(s[PP] - top), torch.exp(boosted - top)
    wkv = (old * s[AA] + new * v) / (old * s[BB] + new)
    decay = -torch.exp(w.time_decay)
    faded = s[PP] + decay
    peak = torch.maximum(faded, k)
    kept, added = torch.exp(faded - peak), torch.exp(k - peak)
    s[AA] = kept * s[AA] + added * v
    s[BB] = kept * s[BB] + added
    s[PP] = peak
    return torch.mv(w.output.weight, torch.sigmoid(r) * wkv)


def channel_mixing(x, s, w):
    xk = mix(x, s[FFN_X], w.time_mix_key)
    xr = mix(x, s[FFN_X], w.time_mix_receptance)
    s[FFN_X] = x
    hidden = torch.relu(torch.mv(w.key.weight, xk)) ** 2
    gate = torch.sigmoid(torch.mv(w.receptance.weight, xr))
    return gate * torch.mv(w.value.weight, hidden)


def rnn(w, token, state):
    embedded = w.embeddings.weight[token]
    x = ln(embedded, w.block0.pre_ln)
    for i in range(n_layer):
        block = getattr(w, f"block{i}")
        x = x + time_mixing(ln(x, block.ln1), state[i], block.attention)
        x = x + channel_mixing(ln(x, block.ln2), state[i], block.feed_forward)
    return torch.mv(w.head.weight, ln(x, w.ln_out))


def blank_state():
    state = torch.zeros(n_layer, 5, n_embd)
    state[:, PP] = -1e30
    return state


def port(job):
    w, rows = nest(job.weights), []
    for story in job.stories.tolist():
        state = blank_state()
        rows.append(torch.stack([rnn(w, token, state) for token in story]))
    return {"logits": torch.stack(rows)}


def split(job):
    """The library's model on two tokens at a time, with its state handed on."""
    carry, pieces = None, []
    for piece in job.stories.split(2, dim=1):
        out = job.model(piece, state=carry, use_cache=True)
        carry = out.state
        pieces.append(out.logits)
    return {"logits": torch.cat(pieces, dim=1)}


def cached(job):
    """A prompt's state is kept, so that a reply can be thrown away and another tried."""
    prompt, reply = job.stories[:, :4], job.stories[:, 4:]
    prefill = job.model(prompt, use_cache=True)
    scratch = [part.clone() for part in prefill.state]
    job.model(reply.flip(0), state=scratch, use_cache=True)
    retry = job.model(reply, state=prefill.state, use_cache=True)
    return {"logits": torch.cat([prefill.logits, retry.logits], dim=1)}


FORMS = port, split, cached
HELPERS = "ln", "mix"

FAULTS = [
    Fault("port", "unbiased-variance", "x.var(correction=0)", "x.var()"),
    Fault("port", "no-first-norm", "ln(embedded, w.block0.pre_ln)", "embedded", used="ln(x, block.ln1)"),
    Fault("port", "mix-reversed", "torch.lerp(last, x, amount)", "torch.lerp(x, last, amount)"),
    Fault("port", "value-mixed-as-key", "w.time_mix_value", "w.time_mix_key"),
    Fault("port", "no-bonus", "w.time_first + k", "k", used="top = torch.maximum("),
    Fault("port", "decay-left-in-logs", "-torch.exp(w.time_decay)", "-w.time_decay", used="faded = s[PP]"),
    Fault("port", "bonus-kept-in-state", "torch.exp(k - peak)", "torch.exp(boosted - peak)"),
    Fault("port", "denominator-not-decayed", "kept * s[BB] + added", "s[BB] + added"),
    Fault("port", "layers-share-state", "state[i], block.attention", "state[0], block.attention", "k = torch.mv(w.key"),
    Fault("port", "relu-not-squared", "xk)) ** 2", "xk))"),
    Fault("port", "silu-gate", "torch.sigmoid(r)", "torch.nn.functional.silu(r)"),
    Fault("port", "shift-stores-mixed-input", "s[FFN_X] = x", "s[FFN_X] = xk", used="xk = mix("),
    Fault("split", "state-dropped", "carry = out.state", "carry = None", used="shifted[:, 0] = state[1]"),
    Fault(
        "cached",
        "shallow-copy-of-state",
        "[part.clone() for part in prefill.state]",
        "list(prefill.state)",
        used="shifted[:, 0] = state[1]",
    ),
]
