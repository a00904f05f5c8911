"""PyTorch against its ONNX export."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from exported_models import Net, export, images, in_pytorch, in_runtime, is_clean, places, reports, set_attributes
from onnxruntime import quantization
from torch import nn

import samebits

with_and_without_norms = pytest.mark.parametrize("has_norms", [pytest.param(False, marks=pytest.mark.slow), True])


@pytest.fixture(autouse=True)
def raising_failures(monkeypatch):
    monkeypatch.setenv("SAMEBITS_DEBUG", "1")


def normalised(x):
    peak = float(x.max())
    return x / peak  # culprit


def branching(x):
    if x.mean() > 1:
        return x.tanh()
    return x.sigmoid()  # culprit


def resized(**options):
    return lambda x: F.interpolate(x, scale_factor=2, **options)  # culprit


def padded(*pad, mode="constant"):
    return lambda x: F.pad(x, pad, mode=mode)  # culprit


def compared(folder, model, path, fed=None):
    x = images()
    return reports(folder, lambda: in_pytorch(model, x), lambda: in_runtime(path, x if fed is None else fed))


def check_located(found, cause, mark, node, says=""):
    for report in found:
        first = report.findings[0]
        line, name = places(first)
        assert (report.verdict, first.cause) == ("diverged", cause), report
        assert line.endswith(mark) and name.startswith(node) and says in f"{first.title} {first.evidence}", report
        shown = " ".join(repr(report).split())
        assert name in shown and " ".join(line.split()) in shown, report


# The step, what is exported in its place, the scale of the example that is traced, and the answer.
STEPS = {
    "constant": (normalised, normalised, 3, "arguments", "/Div"),
    "nearly the same constant": (normalised, normalised, 1.02, "arguments", "/Div"),
    "branch": (branching, branching, 30, "code-path", "/Tanh"),
    "corners": (resized(mode="bilinear"), resized(mode="bilinear", align_corners=True), 1, "arguments", "/Resize"),
    "nearest": (resized(mode="bilinear"), resized(mode="nearest"), 1, "code-path", "/Resize"),
    "edges": (padded(2, 2, 2, 2, mode="reflect"), padded(2, 2, 2, 2, mode="replicate"), 1, "code-path", "/Pad"),
    "ends": (padded(0, 1, 0, 1), padded(1, 0, 1, 0), 1, "arguments", "/Pad"),
}


@with_and_without_norms
@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_the_export_has_otherwise_and_its_twin(tmp_path, name, has_norms):
    step, other, scale, cause, node = STEPS[name]
    model = Net(step, has_norms)
    faulty = export(Net(other, has_norms), scale * images(), tmp_path / "faulty.onnx")
    check_located(compared(tmp_path, model, faulty), cause, "# culprit", node)
    assert all(map(is_clean, compared(tmp_path, model, export(model, images(), tmp_path / "right.onnx"))))


def test_a_convention_that_pytorch_lacks(tmp_path):
    model = Net(resized(mode="bilinear"))
    path = export(model, images(), tmp_path / "model.onnx")
    set_attributes(path, "Resize", coordinate_transformation_mode="asymmetric")
    check_located(compared(tmp_path, model, path), "arguments", "# culprit", "/Resize", "asymmetric")


@with_and_without_norms
def test_a_convolution_that_pads_at_other_ends(tmp_path, has_norms):
    model = Net(has_norms=has_norms)
    path = export(model, images(), tmp_path / "model.onnx")
    set_attributes(path, "Conv", pads=[0, 0, 2, 2])
    check_located(compared(tmp_path, model, path), "code-path" if has_norms else "arguments", "# second", "/mid/Conv")


@with_and_without_norms
@pytest.mark.parametrize("fault", [lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape), lambda x: x[:, ::-1].copy()])
def test_an_input_in_another_layout(tmp_path, fault, has_norms):
    model = Net(has_norms=has_norms)
    path = export(model, images(), tmp_path / "model.onnx")
    check_located(compared(tmp_path, model, path, fault(images())), "input", "# first", "/stem/Conv", "laid out")


@with_and_without_norms
def test_a_model_that_takes_its_channels_last(tmp_path, has_norms):
    class ChannelsLast(nn.Sequential):
        def forward(self, x):
            return self[0](x.permute(0, 3, 1, 2))

    model, fed = Net(has_norms=has_norms), images().transpose(0, 2, 3, 1).copy()
    path = export(ChannelsLast(model).eval(), fed, tmp_path / "model.onnx")
    assert all(map(is_clean, compared(tmp_path, model, path, fed)))
    wrong = images().reshape(fed.shape)
    check_located(compared(tmp_path, model, path, wrong), "input", "# first", "/0/stem/Conv", "laid out")


@with_and_without_norms
@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_statically_quantised_layer(tmp_path, form, has_norms):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": images()}])

        def get_next(self):
            return next(self.batches, None)

    model = Net(has_norms=has_norms)
    path = export(model, images(), tmp_path / "model.onnx")
    options = {"activation_type": quantization.QuantType.QUInt8, "nodes_to_quantize": ["/mid/Conv"]}
    quantization.quantize_static(path, path, Calibration(), quant_format=form, **options)
    check_located(compared(tmp_path, model, path), "low-precision", "# second", "/mid/Conv")


def test_a_model_that_is_quantised_throughout(tmp_path):
    model = Net(has_norms=True)
    path = export(model, images(), tmp_path / "model.onnx")
    quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    for report in compared(tmp_path, model, path):
        faults = [finding for finding in report.findings if finding.cause != "rounding"]
        assert {finding.cause for finding in faults} == {"low-precision"}, report
        assert "/stem/Conv_quant" in [places(finding)[1] for finding in faults], report


def test_a_model_left_in_training_mode(tmp_path):
    model = Net(has_norms=True)
    path = export(model, images(), tmp_path / "model.onnx")
    check_located(compared(tmp_path, model.train(), path), "train-mode", ".relu())", "/stem/Conv")


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.TransformerEncoderLayer(32, 4, 64, activation=lambda x: F.gelu(x)) for _ in range(2))
        self.layers, self.recurrent = nn.Sequential(*layers), nn.LSTM(32, 16)
        self.eval()

    def forward(self, x):
        return self.recurrent(self.layers(x))[0].softmax(-1)


@pytest.mark.slow
def test_attention_and_a_recurrent_layer_and_one_quantised_product(tmp_path):
    model, x = Sequence(), images().reshape(9, 3, 32)
    path = export(model, x, tmp_path / "model.onnx")
    programs = lambda: in_pytorch(model, x), lambda: in_runtime(path, x)
    assert all(map(is_clean, reports(tmp_path, *programs)))
    quantization.quantize_dynamic(path, path, nodes_to_quantize=["/layers/layers.1/linear1/MatMul"])
    for report in reports(tmp_path, *programs):
        first = report.findings[0]
        assert (first.cause, {side.site.module for side in first.sides}) == ("low-precision", {"layers.1.linear1"})


@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.parametrize("ending", ["torch", "numpy"])
def test_work_before_and_after_the_session(tmp_path, ending, scale):
    """The session's inputs and outputs are no results that the other run lacks, and no new data."""
    model = Net(normalised)
    path = export(model, scale * np.tanh(images()), tmp_path / "model.onnx")

    def program(is_exported):
        x = torch.from_numpy(images()).tanh()
        scores = in_runtime(path, x.numpy()) if is_exported else model(x).detach()
        if is_exported and ending == "numpy":
            print("mean:", scores.mean())
        else:
            print("mean:", torch.as_tensor(scores).mean().item())

    found = reports(tmp_path, lambda: program(False), lambda: program(True))
    if scale == 1:
        assert all(map(is_clean, found)), found
    else:
        check_located(found, "arguments", "# culprit", "/Div")
        assert all(report.findings[0].reaches_results and report.findings[0].share > 0.9 for report in found)
        assert all({each.cause for each in report.findings} <= {"arguments", "rounding"} for report in found), found


def test_a_gross_fault_in_an_output_that_numpy_goes_on_from(tmp_path):
    path = export(nn.Sequential(Net(), nn.Sigmoid()), images(), tmp_path / "model.onnx")
    model, x = nn.Sequential(Net(), nn.Tanh()), torch.from_numpy(images())
    programs = lambda: print("mean:", model(x).mean().item()), lambda: print("mean:", in_runtime(path, images()).mean())
    for report in reports(tmp_path, *programs):
        first = report.findings[0]
        assert (first.cause, first.reaches_results, places(first)[1]) == ("code-path", True, "/1/Sigmoid"), report


@pytest.mark.parametrize("scale", [1, 3])
def test_without_onnx_a_session_is_one_operation(tmp_path, monkeypatch, scale):
    model = Net(normalised)
    path = export(model, scale * images(), tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    for report in compared(tmp_path, model, path):
        assert "pip install onnx" in " ".join(report.unseen)
        assert is_clean(report) == (scale == 1), report
        assert scale == 1 or report.findings[0].op == "samebits.session", report


def test_a_session_whose_results_are_not_those_of_its_nodes(tmp_path):
    """The program's session gets another weight than the file has, as if a provider had changed it."""
    model = Net()
    path = export(model, images(), tmp_path / "model.onnx")
    bias = onnxruntime.OrtValue.ortvalue_from_numpy(model.head.bias.detach().numpy() + 0.5)
    options = onnxruntime.SessionOptions()
    options.add_initializer("head.bias", bias)
    session = onnxruntime.InferenceSession(path, options)
    for report in reports(tmp_path, lambda: in_pytorch(model, images()), lambda: session.run(None, {"x": images()})):
        assert (report.verdict, report.findings[0].op) == ("diverged", "samebits.optimised"), report
        assert "beyond rounding" in " ".join(report.unseen)


def test_two_exports_against_each_other(tmp_path):
    right, faulty = (export(Net(normalised), n * images(), tmp_path / f"{n}.onnx") for n in (1, 3))
    same, _ = reports(tmp_path, *[lambda: in_runtime(right, images())] * 2)
    other, _ = reports(tmp_path, *(lambda path=path: in_runtime(path, images()) for path in (right, faulty)))
    assert same.verdict == "identical"
    assert (other.findings[0].cause, other.findings[0].frames[0].function) == ("arguments", "/Div"), other


def test_compare_says_that_it_cannot_swap_a_nodes_values(tmp_path):
    model = Net(normalised)
    path = export(model, 3 * images(), tmp_path / "model.onnx")
    report = samebits.compare(lambda: in_pytorch(model, images()), lambda: in_runtime(path, images()))
    assert (report.findings[0].cause, report.findings[0].confirmed, report.runs) == ("arguments", None, 2), report
    assert "exported" in repr(report)


def resnet():
    from transformers import AutoModelForImageClassification

    pixels = F.interpolate(torch.from_numpy(images()[:1]), 224, mode="bicubic")
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), {"pixel_values": pixels}


def minilm():
    from transformers import AutoModel, AutoTokenizer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Two runs part.", "Where do these two runs part, and why?"]
    encoded = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name), {key: encoded[key] for key in ("input_ids", "attention_mask")}


class ByPosition(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, list(names)
        self.eval()

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs))).to_tuple()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("load", "layer"),
    [(resnet, "resnet.encoder.stages.2.layers.3.layer.1.convolution"), (minilm, "encoder.layer.3.intermediate.dense")],
)
def test_a_pretrained_model_and_one_quantised_layer(tmp_path, load, layer):
    import onnx

    (model, inputs), path = load(), tmp_path / "model.onnx"
    torch.onnx.export(ByPosition(model, inputs), tuple(inputs.values()), path, input_names=list(inputs), dynamo=False)

    def eager():
        with torch.no_grad():
            print("first:", model(**inputs)[0].numpy().ravel()[:4])

    def exported():
        feed = {name: tensor.numpy() for name, tensor in inputs.items()}
        print("first:", onnxruntime.InferenceSession(path).run(None, feed)[0].ravel()[:4])

    for report in reports(tmp_path, eager, exported):
        assert report.verdict == "rounding" and is_clean(report), report
    nodes = [node.name for node in onnx.load(path).graph.node if node.op_type in ("Conv", "MatMul")]
    (node,) = (name for name in nodes if layer in name.replace("/layer/", "/").replace("/", "."))
    quantization.quantize_dynamic(path, path, nodes_to_quantize=[node], weight_type=quantization.QuantType.QUInt8)
    for report in reports(tmp_path, eager, exported):
        first = report.findings[0]
        assert (report.verdict, first.cause) == ("diverged", "low-precision"), report
        assert all(side.site.module.endswith(layer) for side in first.sides), report
        assert {each.cause for each in report.findings[1:]} <= {"rounding"}, report


def test_exact_mode_is_not_advised_since_onnx_runtime_has_none(tmp_path):
    model = Net()
    for report in compared(tmp_path, model, export(model, images(), tmp_path / "model.onnx")):
        assert report.findings and not any("--exact" in finding.advice for finding in report.findings), report
