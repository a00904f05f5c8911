"""HuBERT Large for CTC as a speech recogniser's runtime: stages bound to their weights, on (batch, channel, time)."""

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

KERNELS, HOPS, FILTERS = (10, 3, 2), (5, 2, 2), 20
MODEL_DIM, N_HEADS, N_BLOCKS, POS_KERNEL, POS_GROUPS = 32, 4, 3, 8, 4
SAMPLES_PER_FRAME, RECEPTIVE_FIELD = 20, 30


def build():
    config = transformers.HubertConfig(
        vocab_size=29,
        hidden_size=MODEL_DIM,
        num_hidden_layers=N_BLOCKS,
        num_attention_heads=N_HEADS,
        intermediate_size=56,
        conv_dim=[FILTERS] * 3,
        conv_kernel=KERNELS,
        conv_stride=HOPS,
        conv_bias=True,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        num_conv_pos_embeddings=POS_KERNEL,
        num_conv_pos_embedding_groups=POS_GROUPS,
    )
    return transformers.HubertForCTC(config)


def inputs(rng):
    return {"audio": 0.01 + 0.02 * rng.standard_normal((2, 370))}


def reference(job):
    centred = job.audio - job.audio.mean(1, keepdim=True)
    values = centred / (job.audio.var(1, correction=0, keepdim=True) + 1e-7).sqrt()
    return {"emissions": job.model(values).logits.log_softmax(-1)}


def over_channels(signal, gamma, beta):
    return F.layer_norm(signal.mT, gamma.shape, gamma, beta).mT


def project(signal, matrix, offset):
    return matrix @ signal + offset[:, None]


def within(lengths, size):
    return (torch.arange(size) < lengths[:, None])[:, None]


def standardise(audio, lengths):
    valid, count = within(lengths, audio.shape[1])[:, 0], lengths[:, None]
    deviation = (audio - audio.sum(1, keepdim=True) / count) * valid
    power = deviation.square().sum(1, keepdim=True) / count
    return deviation * torch.rsqrt(power + 1e-7)


class Recogniser:
    def __init__(self, tensors):
        self.tensors = {key.removeprefix("hubert."): tensor for key, tensor in tensors.items()}

    def stage(self, function, key, **options):
        weight, bias = self.tensors[f"{key}.weight"], self.tensors[f"{key}.bias"]
        return lambda signal: function(signal, weight, bias, **options)

    def front_end(self, wave):
        signal = wave[:, None]
        for n, hop in enumerate(HOPS):
            convolve = self.stage(F.conv1d, f"feature_extractor.conv_layers.{n}.conv", stride=hop)
            level = self.stage(over_channels, f"feature_extractor.conv_layers.{n}.layer_norm")
            filtered = convolve(signal)
            signal = F.gelu(level(filtered))
        return signal

    def position_code(self, frames):
        key = "encoder.pos_conv_embed.conv"
        magnitude, direction = (self.tensors[f"{key}.parametrizations.weight.original{n}"] for n in (0, 1))
        kernel = direction * (magnitude / torch.linalg.vector_norm(direction, dim=(0, 1)))
        code = F.conv1d(frames, kernel, self.tensors[f"{key}.bias"], padding=POS_KERNEL // 2, groups=POS_GROUPS)
        return F.gelu(code[..., :-1])

    def self_attention(self, key, frames, live):
        to_q, to_k, to_v, to_out = (self.stage(project, f"{key}.{part}_proj") for part in ("q", "k", "v", "out"))
        q = to_q(frames).unflatten(1, (N_HEADS, -1))
        k = to_k(frames).unflatten(1, (N_HEADS, -1))
        v = to_v(frames).unflatten(1, (N_HEADS, -1))
        affinity = torch.einsum("bhct,bhcs->bhts", q, k) / q.shape[2] ** 0.5
        alignment = torch.where(live[:, None], affinity, -torch.inf).softmax(-1)
        gathered = torch.einsum("bhts,bhcs->bhct", alignment, v)
        return to_out(gathered.flatten(1, 2))

    def block(self, key, frames, live):
        before_attention = self.stage(over_channels, f"{key}.layer_norm")
        before_ffn = self.stage(over_channels, f"{key}.final_layer_norm")
        widen = self.stage(project, f"{key}.feed_forward.intermediate_dense")
        narrow = self.stage(project, f"{key}.feed_forward.output_dense")
        frames = frames + self.self_attention(f"{key}.attention", before_attention(frames), live)
        wide = F.gelu(widen(before_ffn(frames)))
        return frames + narrow(wide)

    def emissions(self, features, frame_counts):
        live = within(frame_counts, features.shape[2])
        levelled = self.stage(over_channels, "feature_projection.layer_norm")(features)
        frames = self.stage(project, "feature_projection.projection")(levelled)
        frames = frames + self.position_code(frames * live)
        for n in range(N_BLOCKS):
            frames = self.block(f"encoder.layers.{n}", frames, live)
        frames = self.stage(over_channels, "encoder.layer_norm")(frames)
        scores = self.stage(project, "lm_head")(frames)
        return scores.log_softmax(1).mT


def count_frames(lengths):
    return (lengths - RECEPTIVE_FIELD) // SAMPLES_PER_FRAME + 1


def full_lengths(audio):
    return torch.full((len(audio),), audio.shape[1])


def recognise(tensors, audio, lengths):
    recogniser = Recogniser(tensors)
    return recogniser.emissions(recogniser.front_end(standardise(audio, lengths)), count_frames(lengths))


def port(job):
    return {"emissions": recognise(job.weights, job.audio, full_lengths(job.audio))}


def padded(job):
    bucket = F.pad(job.audio, (0, 480 - job.audio.shape[1]))
    return {"emissions": recognise(job.weights, bucket, full_lengths(job.audio))[:, : count_frames(job.audio.shape[1])]}


def split(job):
    """The front end takes the audio as it arrives, and holds back the samples that the next frame still needs."""
    recogniser, sizes = Recogniser(job.weights), full_lengths(job.audio)
    held, pieces = job.audio[:, :0], []
    for packet in standardise(job.audio, sizes).split(135, dim=1):
        pending = torch.cat([held, packet], dim=1)
        pieces.append(recogniser.front_end(pending))
        held = pending[:, pieces[-1].shape[2] * SAMPLES_PER_FRAME :]
    features = torch.cat(pieces, dim=2)
    return {"emissions": recogniser.emissions(features, count_frames(sizes))}


FORMS = port, padded, split
HELPERS = "over_channels", "project", "<lambda>"

FAULTS = [
    Fault("port", "layer-norm-eps-on-audio", "power + 1e-7", "power + 1e-5"),
    Fault("port", "activation-before-norm", "F.gelu(level(filtered))", "level(F.gelu(filtered))", call=1),
    Fault(
        "port",
        "group-norm-of-base-model",
        "F.layer_norm(signal.mT, gamma.shape, gamma, beta).mT",
        "F.group_norm(signal, len(gamma), gamma, beta)",
        call=0,
    ),
    Fault(
        "port",
        "magnitude-ignored",
        "direction * (magnitude / torch.linalg.vector_norm(direction, dim=(0, 1)))",
        "direction",
        used="code = F.conv1d(",
    ),
    Fault("port", "first-frame-trimmed", "code[..., :-1]", "code[..., 1:]"),
    Fault("port", "no-position-bias", 'self.tensors[f"{key}.bias"], padding', "None, padding"),
    Fault("port", "fairseq-order-of-projections", '("q", "k", "v", "out")', '("k", "v", "q", "out")', "q = to_q("),
    Fault("port", "scaled-by-frames", "q.shape[2] ** 0.5", "q.shape[-1] ** 0.5"),
    Fault(
        "port",
        "alignment-transposed",
        'torch.einsum("bhts,bhcs->bhct", alignment, v)',
        'torch.einsum("bhst,bhcs->bhct", alignment, v)',
        call=1,
    ),
    Fault("port", "first-norm-reused", "before_ffn(frames)", "before_attention(frames)", call=2),
    Fault("port", "softmax-over-time", "scores.log_softmax(1)", "scores.log_softmax(-1)"),
    Fault("padded", "padding-in-variance", " / count) * valid", " / count)", used="power = deviation"),
    Fault("padded", "padding-in-position-code", "(frames * live)", "(frames)", used="code = F.conv1d("),
    Fault(
        "split",
        "fixed-overlap",
        "pending[:, pieces[-1].shape[2] * SAMPLES_PER_FRAME :]",
        "pending[:, -SAMPLES_PER_FRAME:]",
        used="pending = torch.cat(",
    ),
]
