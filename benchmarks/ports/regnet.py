"""RegNetY in the manner of pycls: in-place ReLUs, linear squeeze-and-excitation, and weights matched by order."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from ports.planting import Fault

STEM_W, WS, DS, GROUP_W, SE_R, NUM_CLASSES = 16, (16, 24, 40), (1, 2, 2), 8, 0.25, 12
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP = 40


def build():
    config = transformers.RegNetConfig(
        embedding_size=STEM_W, hidden_sizes=list(WS), depths=list(DS), groups_width=GROUP_W, num_labels=NUM_CLASSES
    )
    return transformers.RegNetForImageClassification(config)


def inputs(rng):
    return {"ims": rng.random((3, 3, 46, 52))}


def reference(job):
    pixels = (job.ims[:, :, 3:43, 6:46] - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    return {"logits": job.model(pixels).logits}


def center_crop(ims):
    h, w = ims.shape[-2:]
    y, x = (h - CROP) // 2, (w - CROP) // 2
    return ims[..., y : y + CROP, x : x + CROP]


def color_norm(ims):
    out = torch.empty(ims.shape)
    for c, (mean, std) in enumerate(zip(MEAN, STD)):
        out[:, c] = (ims[:, c] - mean) / std
    return out


def conv2d(w_in, w_out, k, stride=1, groups=1):
    return nn.Conv2d(w_in, w_out, k, stride=stride, padding=(k - 1) // 2, groups=groups, bias=False)


def norm2d(w):
    return nn.BatchNorm2d(w, eps=1e-5)


class SE(nn.Module):
    def __init__(self, w_in, w_se):
        super().__init__()
        self.squeeze, self.excite = nn.Linear(w_in, w_se), nn.Linear(w_se, w_in)

    def forward(self, x):
        summary = x.mean((2, 3))
        hidden = F.relu(self.squeeze(summary))
        gate = torch.sigmoid(self.excite(hidden))
        return x * gate[:, :, None, None]


class BottleneckTransform(nn.Module):
    def __init__(self, w_in, w_out, stride):
        super().__init__()
        stride_a, stride_b = 1, stride
        self.a, self.a_bn = conv2d(w_in, w_out, 1, stride_a), norm2d(w_out)
        self.b, self.b_bn = conv2d(w_out, w_out, 3, stride_b, w_out // GROUP_W), norm2d(w_out)
        self.se = SE(w_out, round(w_in * SE_R))
        self.c, self.c_bn = conv2d(w_out, w_out, 1), norm2d(w_out)

    def forward(self, x):
        x = self.a(x)
        x = F.relu_(self.a_bn(x))
        x = self.b(x)
        x = self.b_bn(x)
        x = self.se(F.relu_(x))
        x = self.c(x)
        return self.c_bn(x)


class ResBottleneckBlock(nn.Module):
    def __init__(self, w_in, w_out, stride):
        super().__init__()
        self.has_proj = w_in != w_out or stride != 1
        if self.has_proj:
            self.proj, self.bn = conv2d(w_in, w_out, 1, stride), norm2d(w_out)
        self.f = BottleneckTransform(w_in, w_out, stride)

    def forward(self, x):
        x_p = self.bn(self.proj(x)) if self.has_proj else x
        total = x_p + self.f(x)
        return F.relu_(total)


class AnyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.stem_bn = conv2d(3, STEM_W, 3, 2), norm2d(STEM_W)
        self.blocks, w_in = nn.ModuleList(), STEM_W
        for w, d in zip(WS, DS):
            for i in range(d):
                self.blocks.append(ResBottleneckBlock(w_in, w, 1 if i else 2))
                w_in = w
        self.fc = nn.Linear(w_in, NUM_CLASSES)

    def forward(self, ims):
        x = self.stem(ims)
        x = F.relu_(self.stem_bn(x))
        for block in self.blocks:
            x = block(x)
        x = F.adaptive_avg_pool2d(x, 1).flatten(1)
        return self.fc(x)


def load_checkpoint(weights):
    model = AnyNet()
    for (name, ours), theirs in zip(model.state_dict().items(), weights.values(), strict=True):
        if not name.endswith("num_batches_tracked"):
            ours.copy_(theirs.view_as(ours))
    return model.eval()


def port(job):
    return {"logits": load_checkpoint(job.weights)(color_norm(center_crop(job.ims)))}


def split(job):
    """Minibatches of two through one staging buffer, as a loader with pinned memory has it."""
    staging, logits = torch.zeros(2, 3, CROP, CROP), torch.zeros(len(job.ims), NUM_CLASSES)
    for cur_iter, minibatch in enumerate(job.ims.split(2)):
        size = len(minibatch)
        staging[:size] = color_norm(center_crop(minibatch))
        preds = job.model(staging).logits
        first = cur_iter * len(staging)
        logits[first : first + size] = preds[:size]
    return {"logits": logits}


def batched(job):
    """Each image is scored along with its mirror image, and the plain view's logits are kept."""
    plain = color_norm(center_crop(job.ims))
    views = torch.stack([plain, plain.flip(3)], dim=1).flatten(0, 1)
    by_view = load_checkpoint(job.weights)(views).view(-1, 2, NUM_CLASSES)
    return {"logits": by_view[:, 0].clone()}


FORMS = port, split, batched

FAULTS = [
    Fault("port", "crop-axes-swapped", "y, x = (h", "x, y = (h", used="(ims[:, c] - mean)"),
    Fault("port", "statistics-in-bgr-order", "zip(MEAN, STD)", "zip(MEAN[::-1], STD[::-1])", used="(ims[:, c] - mean)"),
    Fault("port", "tensorflow-eps", "eps=1e-5", "eps=1e-3", used="self.stem_bn(x)"),
    Fault("port", "left-in-training-mode", "return model.eval()", "return model", used="self.stem_bn(x)"),
    Fault(
        "port",
        "statistics-not-loaded",
        'name.endswith("num_batches_tracked")',
        'name.endswith(("num_batches_tracked", "running_mean", "running_var"))',
        used="self.stem_bn(x)",
    ),
    Fault("port", "stride-in-first-convolution", "stride_b = 1, stride", "stride_b = stride, 1", used="self.a(x)"),
    Fault("port", "wrong-batch-norm", "self.b_bn(x)", "self.a_bn(x)", call=3),
    Fault("port", "excited-before-relu", "self.se(F.relu_(x))", "F.relu_(self.se(x))"),
    Fault("port", "squeeze-sums", "x.mean((2, 3))", "x.sum((2, 3))", call=1),
    Fault("port", "swish-in-squeeze", "F.relu(self.squeeze(summary))", "F.silu(self.squeeze(summary))"),
    Fault("port", "hard-sigmoid", "torch.sigmoid(self.excite(hidden))", "F.hardsigmoid(self.excite(hidden))"),
    Fault("port", "shortcut-not-normed", "self.bn(self.proj(x))", "self.proj(x)", used="x_p + self.f(x)", call=1),
    Fault("split", "offset-by-last-size", "cur_iter * len(staging)", "cur_iter * size", used="logits[first :"),
    Fault("batched", "views-not-interleaved", "plain.flip(3)], dim=1)", "plain.flip(3)], dim=0)", used="by_view[:, 0]"),
]
