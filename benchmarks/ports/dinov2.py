"""DINOv2 in the manner of timm: fused qkv, a packed SwiGLU, a checkpoint filter, and images packed into one run."""

import re

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from ports.planting import Fault

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RENAMES = (
    (r"^dinov2\.(embeddings\.|encoder\.)?", ""),
    (r"patch_embeddings\.projection", "patch_embed"),
    (r"position_embeddings", "pos_embed"),
    (r"^layer\.", "blocks."),
    (r"attention\.", "attn."),
    (r"o_proj", "proj"),
    (r"down_proj", "fc2"),
    (r"layer_scale(\d)\.lambda1", r"gamma_\1"),
    (r"^layernorm", "norm"),
    (r"classifier", "head"),
)


def build():
    config = transformers.Dinov2Config(
        hidden_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        mlp_ratio=3,
        image_size=24,
        patch_size=6,
        use_swiglu_ffn=True,
        use_mask_token=False,
        num_labels=12,
    )
    return transformers.Dinov2ForImageClassification(config)


def inputs(rng):
    return {"images": rng.random((3, 3, 30, 18))}


def reference(job):
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    return {"logits": job.model((job.images - mean) / std).logits}


def preprocess(images):
    shift = images.new_tensor(MEAN).view(-1, 1, 1)
    spread = images.new_tensor(STD).view(-1, 1, 1)
    return images.sub(shift).div(spread)


def resample_pos_embed(pos_embed, new_size, old_size=(4, 4)):
    prefix, grid = pos_embed[:, :1], pos_embed[:, 1:]
    grid = grid.transpose(1, 2).unflatten(2, old_size)
    grid = F.interpolate(grid, size=new_size, mode="bicubic")
    return torch.cat([prefix, grid.flatten(2).transpose(1, 2)], dim=1)


class Attention(nn.Module):
    def __init__(self, dim, num_heads):
        super().__init__()
        self.num_heads = num_heads
        self.scale = (dim // num_heads) ** -0.5
        self.qkv = nn.Linear(dim, dim * 3)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x, attn_bias):
        B, N, C = x.shape
        q, k, v = self.qkv(x).reshape(B, N, 3, self.num_heads, -1).permute(2, 0, 3, 1, 4)
        q = q * self.scale
        attn = q @ k.transpose(-2, -1)
        if attn_bias is not None:
            attn = attn + attn_bias
        attn = attn.softmax(dim=-1)
        x = (attn @ v).transpose(1, 2).reshape(B, N, C)
        return self.proj(x)


class GluMlp(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden * 2)
        self.act = nn.SiLU()
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x):
        x1, x2 = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(self.act(x1) * x2)


class Block(nn.Module):
    def __init__(self, dim, num_heads):
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps=1e-6)
        self.attn = Attention(dim, num_heads)
        self.norm2 = nn.LayerNorm(dim, eps=1e-6)
        self.mlp = GluMlp(dim, dim * 2)
        self.gamma_1 = nn.Parameter(torch.ones(dim))
        self.gamma_2 = nn.Parameter(torch.ones(dim))

    def forward(self, x, attn_bias):
        x = x + self.gamma_1 * self.attn(self.norm1(x), attn_bias)
        return x + self.gamma_2 * self.mlp(self.norm2(x))


class VisionTransformer(nn.Module):
    def __init__(self, dim=48, depth=3, num_heads=4, patch_size=6, num_classes=12):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, dim, patch_size, patch_size)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.zeros(1, 17, dim))
        self.blocks = nn.ModuleList(Block(dim, num_heads) for _ in range(depth))
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.head = nn.Linear(dim * 2, num_classes)

    def prepare_tokens(self, images):
        patches = self.patch_embed(images)
        H, W = patches.shape[2:]
        x = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(2).transpose(1, 2)], dim=1)
        return x + resample_pos_embed(self.pos_embed, (H, W))

    def forward_features(self, x, attn_bias=None):
        for block in self.blocks:
            x = block(x, attn_bias)
        return self.norm(x)

    def forward_head(self, x):
        average = x[:, 1:].mean(dim=1)
        return self.head(torch.cat([x[:, 0], average], dim=-1))


def checkpoint_filter(state_dict):
    out = {}
    for key, value in state_dict.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        out[key] = value
    for fused, parts in (("qkv", ("q_proj", "k_proj", "v_proj")), ("fc1", ("gate_proj", "up_proj"))):
        for first in [key for key in out if parts[0] in key]:
            out[first.replace(parts[0], fused)] = torch.cat([out.pop(first.replace(parts[0], p)) for p in parts])
    return out


def create_model(state_dict):
    model = VisionTransformer().eval()
    model.load_state_dict(checkpoint_filter(state_dict), strict=False)
    return model


def port(job):
    model = create_model(job.weights)
    return {"logits": model.forward_head(model.forward_features(model.prepare_tokens(preprocess(job.images))))}


def packed(job):
    """All images as one sequence under a block-diagonal bias, as crops of several sizes are trained."""
    model = create_model(job.weights)
    crops = [model.prepare_tokens(image[None]) for image in preprocess(job.images)]
    lengths = [crop.shape[1] for crop in crops]
    same_image = torch.block_diag(*(torch.ones(n, n) for n in lengths))
    features = model.forward_features(torch.cat(crops, dim=1), same_image.log())
    return {"logits": torch.cat([model.forward_head(part) for part in features.split(lengths, dim=1)])}


def split(job):
    outputs = []
    for chunk in job.images.split(2):
        pixel_values = preprocess(chunk)
        outputs.append(job.model(pixel_values).logits)
    return {"logits": torch.cat(outputs)}


FORMS = port, packed, split

FAULTS = [
    Fault("port", "clip-statistics", "new_tensor(STD)", "new_tensor((0.2686, 0.2613, 0.2758))", used=".div(spread)"),
    Fault("port", "bilinear-positions", 'mode="bicubic"', 'mode="bilinear"'),
    Fault("port", "antialiased-positions", "size=new_size,", "size=new_size, antialias=True,"),
    Fault("port", "width-before-height", "H, W = patches", "W, H = patches", used="F.interpolate("),
    Fault(
        "port",
        "default-eps",
        "self.norm1 = nn.LayerNorm(dim, eps=1e-6)",
        "self.norm1 = nn.LayerNorm(dim)",
        used="self.norm1(x)",
    ),
    Fault("port", "layer-scale-not-loaded", r'r"gamma_\1"', r'r"ls\1.gamma"', used="x + self.gamma_1 *"),
    Fault("port", "no-qkv-bias", "nn.Linear(dim, dim * 3)", "nn.Linear(dim, dim * 3, bias=False)", used="self.qkv(x)"),
    Fault("port", "scaled-twice", "q @ k.transpose(-2, -1)", "q @ k.transpose(-2, -1) * self.scale", call=1),
    Fault("port", "gate-last", "self.act(x1) * x2", "x1 * self.act(x2)"),
    Fault("port", "first-scale-reused", "self.gamma_2 * self.mlp(", "self.gamma_1 * self.mlp("),
    Fault("port", "wrong-norm", "self.norm2(x)", "self.norm1(x)", call=2),
    Fault("port", "class-token-averaged-in", "x[:, 1:].mean(dim=1)", "x.mean(dim=1)"),
    Fault("packed", "mask-added-as-ones", "same_image.log()", "same_image", used="attn = attn + attn_bias"),
    Fault("split", "rescaled-twice", "preprocess(chunk)", "preprocess(chunk / 255)"),
]
