"""Speech2Text in the manner of ESPnet: lengths beside each batch, and a decoder that caches its layers' outputs."""

import math

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

IDIM, ADIM, AHEADS, ELAYERS, DLAYERS, ODIM, SOS = 10, 32, 4, 2, 2, 60, 2


def build():
    config = transformers.Speech2TextConfig(
        vocab_size=ODIM,
        input_feat_per_channel=IDIM,
        conv_channels=48,
        d_model=ADIM,
        encoder_layers=ELAYERS,
        decoder_layers=DLAYERS,
        encoder_attention_heads=AHEADS,
        decoder_attention_heads=AHEADS,
        encoder_ffn_dim=72,
        decoder_ffn_dim=72,
        max_source_positions=40,
        max_target_positions=20,
    )
    return transformers.Speech2TextForConditionalGeneration(config)


def inputs(rng):
    ys = rng.integers(4, ODIM, (2, 6))
    ys[:, 0] = SOS
    return {"fbank": 2 * rng.standard_normal((2, 37, IDIM)) - 3, "ys": ys}


def reference(job):
    std, mean = torch.std_mean(job.fbank, 1, correction=0, keepdim=True)
    return {"logp": job.model((job.fbank - mean) / std, decoder_input_ids=job.ys).logits.log_softmax(-1)}


def make_pad_mask(lengths, maxlen):
    return torch.arange(maxlen)[None, :] >= lengths[:, None]


def utterance_mvn(xs, ilens):
    padding, frames = make_pad_mask(ilens, xs.size(1))[..., None], ilens.view(-1, 1, 1)
    mean = xs.sum(dim=1, keepdim=True) / frames
    xs = (xs - mean).masked_fill(padding, 0.0)
    var = xs.pow(2).sum(dim=1, keepdim=True) / frames
    return xs / var.sqrt()


def positional_encoding(length):
    position = torch.arange(2, length + 2).unsqueeze(1)
    div_term = torch.logspace(0, -4, ADIM // 2)
    phase = position * div_term
    return torch.hstack([phase.sin(), phase.cos()])


class E2E:
    def __init__(self, state):
        self.state = {key.removeprefix("model."): value for key, value in state.items()}

    def pair(self, name):
        return self.state[name + ".weight"], self.state[name + ".bias"]

    def linear(self, name, xs):
        return F.linear(xs, *self.pair(name))

    def norm(self, name, xs):
        return F.layer_norm(xs, [ADIM], *self.pair(name), eps=1e-5)

    def subsample(self, xs, lens):
        xs = xs.transpose(1, 2)
        for i in range(2):
            doubled = F.conv1d(xs, *self.pair(f"encoder.conv.conv_layers.{i}"), stride=2, padding=2)
            content, gate = doubled.chunk(2, dim=1)
            xs = content * gate.sigmoid()
            lens = (lens + 1) // 2
            xs = xs.masked_fill(make_pad_mask(lens, xs.size(2))[:, None], 0.0)
        return xs.transpose(1, 2), lens

    def mha(self, name, query, source, hidden):
        n_batch, d_k = query.size(0), ADIM // AHEADS
        q = self.linear(name + ".q_proj", query).view(n_batch, -1, AHEADS, d_k).transpose(1, 2)
        k = self.linear(name + ".k_proj", source).view(n_batch, -1, AHEADS, d_k).transpose(1, 2)
        v = self.linear(name + ".v_proj", source).view(n_batch, -1, AHEADS, d_k).transpose(1, 2)
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(d_k)
        scores = scores.masked_fill(hidden.unsqueeze(1), torch.finfo(scores.dtype).min)
        weighted = torch.matmul(torch.softmax(scores, dim=-1), v)
        return self.linear(name + ".out_proj", weighted.transpose(1, 2).contiguous().view(n_batch, -1, ADIM))

    def feed_forward(self, name, xs):
        units = self.linear(name + ".fc1", self.norm(name + ".final_layer_norm", xs))
        return xs + self.linear(name + ".fc2", torch.relu(units))

    def encode(self, fbank, ilens):
        hs, hlens = self.subsample(utterance_mvn(fbank, ilens), ilens)
        hs = hs * math.sqrt(ADIM) + positional_encoding(hs.size(1))
        hs_mask = make_pad_mask(hlens, hs.size(1)).unsqueeze(1)
        for i in range(ELAYERS):
            name = f"encoder.layers.{i}"
            normed = self.norm(name + ".self_attn_layer_norm", hs)
            hs = self.feed_forward(name, hs + self.mha(name + ".self_attn", normed, normed, hs_mask))
        return self.norm("encoder.layer_norm", hs), hs_mask

    def decode(self, ys, memory, memory_mask, cache=None):
        """With a cache, each layer computes its last position only."""
        length, first = ys.size(1), ys.size(1) - 1 if cache else 0
        subsequent = torch.ones(1, length, length, dtype=torch.bool).triu(1)
        embedded = F.embedding(ys, self.state["decoder.embed_tokens.weight"])
        tgt = embedded * math.sqrt(ADIM) + positional_encoding(length)
        new_cache = []
        for i in range(DLAYERS):
            name = f"decoder.layers.{i}"
            history = self.norm(name + ".self_attn_layer_norm", tgt)
            x = tgt[:, first:] + self.mha(name + ".self_attn", history[:, first:], history, subsequent[:, first:])
            asking = self.norm(name + ".encoder_attn_layer_norm", x)
            x = x + self.mha(name + ".encoder_attn", asking, memory, memory_mask)
            x = self.feed_forward(name, x)
            tgt = torch.cat([cache[i], x], dim=1) if cache else x
            new_cache.append(tgt)
        final = self.norm("decoder.layer_norm", tgt[:, first:])
        return F.linear(final, self.state["lm_head.weight"]).log_softmax(dim=-1), new_cache


def lengths_of(fbank):
    return torch.tensor([len(utterance) for utterance in fbank])


def port(job):
    model = E2E(job.weights)
    return {"logp": model.decode(job.ys, *model.encode(job.fbank, lengths_of(job.fbank)))[0]}


def cached(job):
    model, states, steps = E2E(job.weights), None, []
    encoded = model.encode(job.fbank, lengths_of(job.fbank))
    for n in range(3, job.ys.size(1) + 1):
        logp, states = model.decode(job.ys[:, :n], *encoded, states)
        steps.append(logp)
    return {"logp": torch.cat(steps, dim=1)}


def padded(job):
    model, xs_pad = E2E(job.weights), F.pad(job.fbank, (0, 0, 0, 11))
    return {"logp": model.decode(job.ys, *model.encode(xs_pad, lengths_of(job.fbank)))[0]}


FORMS = port, cached, padded
HELPERS = "linear", "norm"

FAULTS = [
    Fault("port", "variance-not-normalised", "return xs / var.sqrt()", "return xs", used="doubled = F.conv1d("),
    Fault("port", "gate-first", "content, gate = ", "gate, content = ", used="gate.sigmoid()"),
    Fault("port", "frames-not-scaled", "hs * math.sqrt(ADIM)", "hs"),
    Fault(
        "port",
        "sines-interleaved",
        "torch.hstack([phase.sin(), phase.cos()])",
        "torch.dstack([phase.sin(), phase.cos()]).flatten(1)",
        used="hs = hs * math.sqrt(",
    ),
    Fault(
        "port",
        "usual-frequencies",
        "torch.logspace(0, -4, ADIM // 2)",
        "torch.exp(torch.arange(0, ADIM, 2) * -(math.log(10000.0) / ADIM))",
        used="hs = hs * math.sqrt(",
    ),
    Fault(
        "port",
        "decoder-positions-from-zero",
        "torch.arange(2, length + 2)",
        "torch.arange(length)",
        used="tgt = embedded *",
        call=1,
    ),
    Fault("port", "swish", "torch.relu(units)", "F.silu(units)", call=1),
    Fault("port", "scaled-by-width", "math.sqrt(d_k)", "math.sqrt(ADIM)", call=3),
    Fault("port", "no-norm-after-encoder", 'self.norm("encoder.layer_norm", hs)', "hs", used='".k_proj", source'),
    Fault("port", "keys-not-normed", "history, subsequent", "tgt, subsequent", used='".k_proj", source'),
    Fault("cached", "cache-of-wrong-layer", "[cache[i], x]", "[cache[-1], x]"),
    Fault("cached", "first-row-of-mask", "subsequent[:, first:]", "subsequent[:, : length - first]", "scores.masked_"),
    Fault("padded", "mean-counts-padding", "xs.sum(dim=1, keepdim=True) / frames", "xs.mean(dim=1, keepdim=True)"),
    Fault("padded", "lengths-rounded-down", "(lens + 1) // 2", "lens // 2", used="xs = xs.masked_fill("),
]
