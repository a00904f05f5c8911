"""Correct programs, on the CPU against the device: no finding but rounding, TF32 or other random streams."""

import contextlib
import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import samebits
import standin

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EXPECTED_CAUSES = {"rounding", "tf32", "random-stream"}
WITH_A_CUT_OFF = "pinverse", "linalg.pinv", "linalg.matrix_rank"
MODES = {"plain": contextlib.nullcontext, "exact": samebits.exact}


def trouble(folder, name, mode, program):
    """`program(device)` prepares a run, unrecorded, and returns it."""
    paths = []
    for device in ("cpu", standin.device()):
        run = program(device)
        paths.append(folder / f"{name}-{device}.bits")
        torch.manual_seed(0)
        with samebits.record(paths[-1]), MODES[mode]():
            run()
    report = samebits.diff(*paths)
    if mode == "exact":
        # transformers takes other ways through the experts on CUDA, and PyTorch holds tolerances in float32 on MPS.
        takes_other_ways = name == "mixtral" or (standin.device() == "mps" and name.startswith(WITH_A_CUT_OFF))
        is_the_programs_doing = takes_other_ways and report.verdict == "rounding" and not report.results
        return (
            []
            if report.verdict == "identical" or is_the_programs_doing
            else [report.verdict, *(each.title for each in report.findings[:2])]
        )
    found = [f"{each.cause}: {each.title}" for each in report.findings if each.cause not in EXPECTED_CAUSES]
    return found or (["incomplete"] if report.verdict == "incomplete" else [])


TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SEQ2SEQ = {f"{half}_{key}": 2 for half in ("encoder", "decoder") for key in ("layers", "attention_heads")}
SEQ2SEQ |= {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "vocab_size": 99, "pad_token_id": 0}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
ARCHITECTURES = {
    "gpt2": ("CausalLM", {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": ("CausalLM", TEXT | {"num_key_value_heads": 2}),
    "mixtral": ("CausalLM", TEXT | {"num_key_value_heads": 2, "num_local_experts": 3}),
    "mamba": ("CausalLM", {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "bert": ("MaskedLM", TEXT),
    "t5": (
        "Seq2SeqLM",
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "vit": ("ImageClassification", TEXT | {"image_size": 32, "patch_size": 8}),
    "swin": (
        "ImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    ),
    "resnet": ("ImageClassification", STAGES | {"embedding_size": 8}),
    "convnext": ("ImageClassification", STAGES | {"num_stages": 2}),
    "segformer": ("SemanticSegmentation", STAGES | {"num_encoder_blocks": 2, "decoder_hidden_size": 16}),
    "whisper": (
        "SpeechSeq2Seq",
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1},
    ),
    "wav2vec2": (
        "CTC",
        TEXT
        | {
            "conv_dim": [8, 8],
            "conv_stride": [4, 4],
            "conv_kernel": [8, 8],
            "mask_time_prob": 0.0,
            "num_conv_pos_embeddings": 16,
        },
    ),
}


def built(name):
    import transformers

    task, options = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **options)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)  # other random streams would hide all that comes after them
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    tokens, images = torch.randint(1, 99, (3, 10)), torch.randn(3, 3, 32, 32)
    text = {"input_ids": tokens, "attention_mask": (torch.arange(10) < torch.tensor([[10], [7], [10]])).long()}
    return model, {
        "ImageClassification": {"pixel_values": images, "labels": torch.tensor([0, 1, 1])},
        "SemanticSegmentation": {"pixel_values": images, "labels": torch.randint(2, (3, 32, 32))},
        "SpeechSeq2Seq": {"input_features": torch.randn(3, 8, 20), "labels": tokens},
        "CTC": {"input_values": torch.randn(3, 400), "labels": tokens[:, :4]},
    }.get(task, text | {"labels": tokens})


@standin.needs("cuda", "mps")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("work", ["inference", "training"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(tmp_path, name, work, mode):
    original, batch = built(name)

    def program(device):
        model = copy.deepcopy(original).to(device).train(work == "training")
        inputs = {key: tensor.to(device) for key, tensor in batch.items()}

        @torch.inference_mode()
        def inference():
            samebits.watch("logits", model(**inputs).logits)

        def training():
            optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
            for _ in range(2):
                optimiser.zero_grad()
                (loss := model(**inputs).loss).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimiser.step()
                samebits.watch("loss", loss)

        return training if work == "training" else inference

    assert trouble(tmp_path, name, mode, program) == []


# They return uninitialised memory, or hand the host a device's pointers, which only the stand-in minds.
LEFT_OUT = ("empty", "new_empty", "resize_", "linalg.lstsq", "sparse", "to_sparse")
KNOWN_DIFFERENCES = {
    # One sample normalises a single value. Its gradient is zero, and what rounding leaves of that is all of the result.
    ("nn.functional.rms_norm", "plain"): ["unstable: Rounding is all that is left of this add"],
    # PyTorch's derivative takes the norm in float64 on a CPU only.
    ("renorm", "exact"): ["rounding", "Rounding in _to_copy"],
}
SAMPLES_OF_EACH, PARTS = 3, 4


def moved(value, device):
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not torch.is_tensor(value):
        return value
    target = torch.empty_like(value, device=device)
    return target.copy_(value.detach()).requires_grad_(value.requires_grad)


def both_passes(op, inputs):
    results = [each for each in tree_leaves(op(inputs[0], *inputs[1], **inputs[2])) if torch.is_tensor(each)]
    sources = [each for each in tree_leaves(inputs) if torch.is_tensor(each) and each.requires_grad]
    outputs = [each for each in results if each.requires_grad and each.is_floating_point()]
    if outputs and sources:
        weights = [
            (torch.arange(each.numel(), device=each.device) % 7 + 1.0).view(each.shape).to(each.dtype)
            for each in outputs
        ]
        results += [
            each for each in torch.autograd.grad(outputs, sources, weights, allow_unused=True) if each is not None
        ]
    samebits.watch("results", results)


def runs(op, inputs, device, mode):
    try:
        with MODES[mode]():
            both_passes(op, tree_map(lambda value: moved(value, device), inputs))
    except Exception:
        return False
    return True


@standin.needs("cuda", "mps")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("part", range(PARTS))
def test_pytorchs_samples_of_every_operator(tmp_path, mode, part):
    from torch.testing._internal.common_methods_invocations import op_db

    found, compared = {}, 0
    for op in op_db[part::PARTS]:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(LEFT_OUT):
            continue
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        torch.manual_seed(0)
        samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", torch.float32, op.supports_autograd)]
        samples = samples[:: -(-len(samples) // SAMPLES_OF_EACH) or 1]
        # A sample counts if the device takes it plainly, and the CPU in this mode.
        samples = [
            each for each in samples if runs(op, each, "cpu", mode) and runs(op, each, standin.device(), "plain")
        ]

        def program(device, op=op, samples=samples):
            inputs = tree_map(lambda value: moved(value, device), samples)
            return lambda: [both_passes(op, each) for each in inputs]

        try:
            found[name] = trouble(tmp_path, name, mode, program) if samples else []
        except Exception as error:
            found[name] = [repr(error)[:200]]
        compared += bool(samples)
    assert {name: each for name, each in found.items() if each not in ([], KNOWN_DIFFERENCES.get((name, mode)))} == {}
    assert compared > 400 / PARTS
