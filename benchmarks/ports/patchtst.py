"""PatchTST as a forecaster's notebook: NaN for missing readings, patches by index, and no reshaping into a batch."""

import torch
import torch.nn.functional as F
import transformers

from ports.planting import Fault

LOOKBACK, HORIZON, SENSORS = 45, 9, 3
PATCH_LEN, STRIDE, D_MODEL, N_HEADS, E_LAYERS = 8, 4, 24, 3, 3
READINGS = 39


def build():
    config = transformers.PatchTSTConfig(
        num_input_channels=SENSORS,
        context_length=LOOKBACK,
        prediction_length=HORIZON,
        patch_length=PATCH_LEN,
        patch_stride=STRIDE,
        d_model=D_MODEL,
        num_attention_heads=N_HEADS,
        num_hidden_layers=E_LAYERS,
        ffn_dim=40,
        pooling_type=None,
    )
    return transformers.PatchTSTForPrediction(config)


def inputs(rng):
    """Random walks that are shorter than the lookback, so that the oldest steps are missing."""
    walks = rng.standard_normal((2, READINGS, SENSORS)).cumsum(1) * (0.3, 1.0, 0.6) + (1.0, -2.0, 0.5)
    return {"history": walks}


def reference(job):
    margin = 0, 0, LOOKBACK - READINGS, 0
    values, observed = F.pad(job.history, margin), F.pad(torch.ones_like(job.history), margin)
    return {"forecast": job.model(values, past_observed_mask=observed).prediction_outputs}


def to_window(history):
    gap = torch.full((len(history), LOOKBACK - history.shape[1], history.shape[2]), torch.nan)
    return torch.cat([gap, history], dim=1)


def revin(window):
    level = window.nanmean(dim=1, keepdim=True)
    spread = ((window - level).pow(2).nanmean(dim=1, keepdim=True) + 1e-5).sqrt()
    z = (window.nan_to_num(0.0) - level) / spread
    return z, level, spread


def make_patches(z):
    leftover = (LOOKBACK - PATCH_LEN) % STRIDE
    starts = torch.arange(leftover, LOOKBACK - PATCH_LEN + 1, STRIDE)
    return z.transpose(1, 2)[:, :, starts[:, None] + torch.arange(PATCH_LEN)]


def fc(ckpt, name, z):
    return z @ ckpt[name + ".weight"].T + ckpt[name + ".bias"]


def bn(ckpt, name, z):
    stats = [ckpt[f"{name}.batchnorm.{key}"] for key in ("running_mean", "running_var", "weight", "bias")]
    return F.batch_norm(z.reshape(-1, D_MODEL), *stats).view(z.shape)


def attend(ckpt, name, z):
    Q = torch.stack(fc(ckpt, name + ".q_proj", z).chunk(N_HEADS, dim=-1))
    K = torch.stack(fc(ckpt, name + ".k_proj", z).chunk(N_HEADS, dim=-1))
    V = torch.stack(fc(ckpt, name + ".v_proj", z).chunk(N_HEADS, dim=-1))
    S = Q @ K.transpose(-1, -2) / (D_MODEL // N_HEADS) ** 0.5
    A = F.softmax(S, dim=-1)
    merged = torch.cat(list(A @ V), dim=-1)
    return fc(ckpt, name + ".out_proj", merged)


def backbone(ckpt, patches):
    z = fc(ckpt, "model.encoder.embedder.input_embedding", patches)
    z = z + ckpt["model.encoder.positional_encoder.position_enc"]
    for i in range(E_LAYERS):
        layer = f"model.encoder.layers.{i}."
        u = bn(ckpt, layer + "norm_sublayer1", z)
        z = z + attend(ckpt, layer + "self_attn", u)
        w = bn(ckpt, layer + "norm_sublayer3", z)
        act = F.gelu(fc(ckpt, layer + "ff.0", w))
        z = z + fc(ckpt, layer + "ff.3", act)
    return z


def predict(ckpt, window):
    z, level, spread = revin(window)
    encoded = backbone(ckpt, make_patches(z))
    flat = encoded.flatten(-2)
    y_hat = fc(ckpt, "head.projection", flat).transpose(1, 2)
    return y_hat * spread + level


def port(job):
    return {"forecast": predict(job.weights, to_window(job.history))}


def split(job):
    """The channels never meet, so each sensor can be forecast alone."""
    columns = [predict(job.weights, to_window(job.history[:, :, [s]])) for s in range(SENSORS)]
    return {"forecast": torch.cat(columns, dim=2)}


def padded(job):
    """The library's model on windows with NaN for padding."""
    table = to_window(job.history)
    seen = table.isfinite().float()
    return {"forecast": job.model(table.nan_to_num(), past_observed_mask=seen).prediction_outputs}


FORMS = port, split, padded
HELPERS = "fc", "bn"

FAULTS = [
    Fault("port", "mean-over-the-batch-too", "window.nanmean(dim=1, ", "window.nanmean(dim=(0, 1), "),
    Fault(
        "port",
        "gaps-filled-after-scaling",
        "(window.nan_to_num(0.0) - level) / spread",
        "((window - level) / spread).nan_to_num(0.0)",
    ),
    Fault("port", "variance-for-deviation", " + 1e-5).sqrt()", " + 1e-5)", used="z = (window."),
    Fault("port", "newest-step-dropped", "torch.arange(leftover, ", "torch.arange(0, ", used="starts[:, None] +"),
    Fault("port", "batch-statistics", "*stats)", "None, None, *stats[2:], training=True)"),
    Fault(
        "port",
        "layer-norm",
        "F.batch_norm(z.reshape(-1, D_MODEL), *stats)",
        "F.layer_norm(z, (D_MODEL,), *stats[2:])",
        call=3,
    ),
    Fault("port", "scaled-by-patch-count", "(D_MODEL // N_HEADS) ** 0.5", "K.shape[-2] ** 0.5", call=1),
    Fault("port", "softmax-over-sensors", "F.softmax(S, dim=-1)", "F.softmax(S, dim=2)"),
    Fault("port", "residual-from-normed", "z + attend(", "u + attend("),
    Fault("port", "relu", 'F.gelu(fc(ckpt, layer + "ff.0", w))', 'F.relu(fc(ckpt, layer + "ff.0", w))', call=2),
    Fault("port", "features-before-patches", "encoded.flatten(-2)", "encoded.mT.flatten(-2)", used='"head.projection"'),
    Fault("port", "level-added-before-scaling", "y_hat * spread + level", "(y_hat + level) * spread"),
    Fault(
        "split", "columns-reshaped", "torch.cat(columns, dim=2)", "torch.cat(columns, dim=1).view(-1, HORIZON, SENSORS)"
    ),
    Fault(
        "padded",
        "padding-counted-as-observed",
        "table.isfinite().float()",
        "table.nan_to_num().isfinite().float()",
        used="denominator = observed_indicator.sum(",
    ),
]
