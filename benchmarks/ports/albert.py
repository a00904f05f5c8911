"""ALBERT as in TensorFlow 1 code: variable scopes, tokens as the rows of one matrix, and lookups by one-hot product."""

import contextlib
import math

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

HPARAMS = {
    "vocab_size": 70,
    "embedding_size": 16,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_hidden_layers": 6,
    "num_hidden_groups": 2,
    "max_position_embeddings": 32,
}
SEP_ID = 3


def build():
    return transformers.AlbertForSequenceClassification(transformers.AlbertConfig(num_labels=5, **HPARAMS))


def inputs(rng):
    ids = rng.integers(5, HPARAMS["vocab_size"], (2, 12))
    ids[:, 0], ids[:, -1], ids[0, 4], ids[1, 7] = 2, SEP_ID, SEP_ID, SEP_ID
    segments = ids * 0
    segments[0, 5:] = segments[1, 8:] = 1
    return {"input_ids": ids, "segment_ids": segments}


def reference(job):
    return {"logits": job.model(job.input_ids, token_type_ids=job.segment_ids).logits}


class VariableStore:
    def __init__(self, checkpoint):
        self.checkpoint, self.path = checkpoint, []

    @contextlib.contextmanager
    def scope(self, name):
        self.path.append(name)
        yield
        self.path.pop()

    def get(self, name):
        return self.checkpoint[".".join([*self.path, name])]


def gelu(x):
    cdf = 0.5 * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))
    return x * cdf


def dense_layer(vs, input_tensor, name):
    return torch.addmm(vs.get(f"{name}.bias"), input_tensor, vs.get(f"{name}.weight").t())


def layer_norm(vs, input_tensor, name):
    variance, mean = torch.var_mean(input_tensor, dim=-1, correction=0, keepdim=True)
    inv = torch.rsqrt(variance + 1e-12) * vs.get(f"{name}.weight")
    return (input_tensor - mean) * inv + vs.get(f"{name}.bias")


def embedding_lookup(vs, ids, name):
    table = vs.get(f"{name}.weight")
    return F.one_hot(ids.reshape(-1), len(table)).float() @ table


def attention_layer(vs, layer_input, attention_mask):
    batch_size, seq_length, _ = attention_mask.shape
    size_per_head = HPARAMS["hidden_size"] // HPARAMS["num_attention_heads"]

    def transpose_for_scores(matrix):
        return matrix.reshape(batch_size, seq_length, -1, size_per_head).permute(0, 2, 1, 3)

    q = transpose_for_scores(dense_layer(vs, layer_input, "query"))
    k = transpose_for_scores(dense_layer(vs, layer_input, "key"))
    v = transpose_for_scores(dense_layer(vs, layer_input, "value"))
    attention_scores = torch.matmul(q, k.mT) * (1.0 / math.sqrt(size_per_head))
    adder = (1.0 - attention_mask[:, None]) * -10000.0
    attention_probs = torch.softmax(attention_scores + adder, dim=-1)
    context_layer = torch.matmul(attention_probs, v).permute(0, 2, 1, 3)
    return dense_layer(vs, context_layer.reshape(layer_input.shape), "dense")


def attention_ffn_block(vs, layer_input, attention_mask):
    with vs.scope("attention"):
        attention_output = attention_layer(vs, layer_input, attention_mask)
        attention_output = layer_norm(vs, attention_output + layer_input, "LayerNorm")
    intermediate_output = dense_layer(vs, attention_output, "ffn")
    ffn_output = dense_layer(vs, gelu(intermediate_output), "ffn_output")
    return layer_norm(vs, ffn_output + attention_output, "full_layer_layer_norm")


def albert_model(vs, input_ids, segment_ids, position_ids, attention_mask):
    with vs.scope("albert.embeddings"):
        output = embedding_lookup(vs, input_ids, "word_embeddings")
        output += embedding_lookup(vs, segment_ids, "token_type_embeddings")
        output += embedding_lookup(vs, position_ids, "position_embeddings")
        output = layer_norm(vs, output, "LayerNorm")
    with vs.scope("albert.encoder"):
        prev_output = dense_layer(vs, output, "embedding_hidden_mapping_in")
        for layer_idx in range(HPARAMS["num_hidden_layers"]):
            group_idx = layer_idx * HPARAMS["num_hidden_groups"] // HPARAMS["num_hidden_layers"]
            with vs.scope(f"albert_layer_groups.{group_idx}.albert_layers.0"):
                prev_output = attention_ffn_block(vs, prev_output, attention_mask)
    return prev_output.reshape(*input_ids.shape, -1)


def classify(vs, first_token_tensor):
    pooled_output = torch.tanh(dense_layer(vs, first_token_tensor, "albert.pooler"))
    return dense_layer(vs, pooled_output, "classifier")


def create_segment_ids(input_ids):
    is_sep = (input_ids == SEP_ID).long()
    return (is_sep.cumsum(1) - is_sep).clamp(max=1)


def create_model(checkpoint, input_ids):
    vs, seq_length = VariableStore(checkpoint), input_ids.shape[1]
    input_mask = (input_ids != 0).float()
    attention_mask = input_mask[:, None, :].expand(-1, seq_length, -1)
    position_ids = torch.arange(seq_length).expand_as(input_ids)
    sequence_output = albert_model(vs, input_ids, create_segment_ids(input_ids), position_ids, attention_mask)
    return classify(vs, sequence_output[:, 0])


def port(job):
    return {"logits": create_model(job.weights, job.input_ids)}


def padded(job):
    return {"logits": create_model(job.weights, F.pad(job.input_ids, (0, 8)))}


def packed(job):
    vs, (count, length) = VariableStore(job.weights), job.input_ids.shape
    slots = torch.arange(count * length)[None]
    example_ids, offsets = slots // length, slots % length
    same_example = (example_ids[:, :, None] == example_ids[:, None, :]).float()
    row = albert_model(vs, job.input_ids.view(1, -1), job.segment_ids.view(1, -1), offsets, same_example)
    return {"logits": classify(vs, row[0, ::length])}


FORMS = port, padded, packed
HELPERS = "gelu", "dense_layer", "layer_norm", "embedding_lookup", "transpose_for_scores"

FAULTS = [
    Fault("port", "separator-in-second-segment", "(is_sep.cumsum(1) - is_sep)", "is_sep.cumsum(1)", "vs, segment_ids,"),
    Fault("port", "unbiased-variance", "correction=0, ", ""),
    Fault(
        "port",
        "positions-overwrite",
        "output += embedding_lookup(vs, position_ids",
        "output = embedding_lookup(vs, position_ids",
        used='layer_norm(vs, output, "LayerNorm")',
    ),
    Fault(
        "port",
        "activation-after-mapping",
        'dense_layer(vs, output, "embedding_hidden_mapping_in")',
        'gelu(dense_layer(vs, output, "embedding_hidden_mapping_in"))',
    ),
    Fault(
        "port",
        "groups-alternate",
        'layer_idx * HPARAMS["num_hidden_groups"] // HPARAMS["num_hidden_layers"]',
        'layer_idx % HPARAMS["num_hidden_groups"]',
        used='layer_input, "query")',
    ),
    Fault("port", "no-square-root", "1.0 / math.sqrt(size_per_head)", "1.0 / size_per_head"),
    Fault(
        "port",
        "keys-by-query-weights",
        'dense_layer(vs, layer_input, "key")',
        'dense_layer(vs, layer_input, "query")',
        call=2,
    ),
    Fault(
        "port",
        "heads-not-moved-back",
        "torch.matmul(attention_probs, v).permute(0, 2, 1, 3)",
        "torch.matmul(attention_probs, v)",
        used="context_layer.reshape(",
        call=1,
    ),
    Fault("port", "exact-gelu", "gelu(intermediate_output)", "F.gelu(intermediate_output)"),
    Fault("port", "residual-from-layer-input", "ffn_output + attention_output", "ffn_output + layer_input", call=3),
    Fault(
        "port",
        "pooler-without-tanh",
        'torch.tanh(dense_layer(vs, first_token_tensor, "albert.pooler"))',
        'dense_layer(vs, first_token_tensor, "albert.pooler")',
        used='pooled_output, "classifier")',
    ),
    Fault(
        "padded",
        "mask-over-queries",
        "input_mask[:, None, :].expand(-1, seq_length, -1)",
        "input_mask[:, :, None].expand(-1, -1, seq_length)",
        used="attention_scores + adder",
    ),
    Fault("packed", "positions-run-on", "slots % length", "slots", used="embedding_lookup(vs, position_ids"),
    Fault("packed", "pools-first-rows", "row[0, ::length]", "row[0, :count]", used='"albert.pooler"'),
]
