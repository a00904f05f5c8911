"""Ports of small transformers models, and the faults to plant in them.

Each architecture's file has `build()` for the model, `inputs(rng)`, `reference(job)`, and the `FORMS` that should give
the reference's results. A `job` holds the `model`, a copy of its `weights`, and the inputs. The files share no code on
purpose: each is written in another porter's style. They are correct as they stand, and end in a table of `FAULTS`.
`HELPERS` names functions of one step, such as a norm. A place inside one counts as the line that called it, too.
"""

TUNING = (
    *("gpt2", "llama", "bert", "t5", "vit", "resnet", "whisper", "mistral", "neox", "convnext", "swin", "wav2vec2"),
    *("bloom", "mobilenet", "clip", "mixtral", "gemma2", "segformer", "bart", "mamba", "falcon", "deberta", "dinov2"),
    *("rwkv", "gptj", "mpnet", "cvt", "speech2text", "stablelm", "albert", "regnet", "hubert"),
)
HELD_OUT = "qwen3", "modernbert", "levit", "patchtst"
