"""What samebits knows about operators, by their recorded names. Nothing here imports torch."""

import functools
import math
from dataclasses import dataclass

from samebits.operators import onnx, products
from samebits.recording import records


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


RECEIVED = "samebits.received"  # data that another process of the job made

# One name for what devices, versions and optimiser implementations call differently.
_FAMILIES = {
    "batch_norm": "native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_legit "
    "native_batch_norm_legit_no_training batch_norm_with_update batch_norm_no_update",
    "batch_norm_backward": "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
    "attention": "scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention "
    "scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention "
    "scaled_dot_product_attention_math_for_mps",
    "attention_backward": "scaled_dot_product_flash_attention_for_cpu_backward "
    "scaled_dot_product_flash_attention_backward scaled_dot_product_efficient_attention_backward "
    "scaled_dot_product_cudnn_attention_backward",
    "scaled_mm": "scaled_mm_v2",
    "softmax": "safe_softmax",
    "linalg_vector_norm": "norm",
    "copy": "to_copy clone lift_fresh_copy pin_memory copy_from received handover",
    "buffer": "uninitialised outside_write",
}
_IN_WORDS = {
    records.COMPILED: "a compiled region",
    records.SESSION: "an ONNX Runtime session",
    records.OPTIMISED: "ONNX Runtime's optimised graph",
    records.HANDOVER: "a handover through NumPy",
    records.INPUT: "input data",
    records.OUTSIDE_WRITE: "a native write",
    records.UNINITIALISED: "uninitialised memory",
    RECEIVED: "data from another process",
    records.EXIT: "a read of values",
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}


def family_of(name: str) -> str:
    """Of one of PyTorch's own operators, named without its namespace and overload."""
    plain = name.removeprefix("_foreach_").strip("_")
    return _FAMILY_OF.get(plain, plain)


CONVOLUTIONS = frozenset(map(family_of, products.CONVOLUTION_OPERANDS))
RECURRENT = words("mkldnn_rnn_layer mkldnn_rnn_layer_backward cudnn_rnn cudnn_rnn_backward lstm_mps lstm_mps_backward")
# One product, whose operands a grade sees; and several in one kernel, where it does not.
PRODUCTS = frozenset(map(family_of, products.OPERANDS)) | words("int_mm grouped_mm linear linear_backward")
FUSED_PRODUCTS = (
    frozenset(map(family_of, products.MADE_OF_PRODUCTS)) - PRODUCTS | RECURRENT | words("attention attention_backward")
)
MATRIX_PRODUCTS = words("mm bmm addmm baddbmm")
LOOKUPS = words("embedding index index_select")
DECOMPOSITIONS = words("linalg_svd linalg_eigh linalg_eig linalg_qr geqrf linalg_lstsq")
SELECTORS = words("argmax argmin max min topk sort kthvalue median nanmedian mode cummax cummin unique2 unique_dim")
SCATTERS = words("scatter index_put index_put_impl index_copy put max_unpool2d max_unpool3d")
STEPS = words("floor ceil round trunc sign sgn heaviside floor_divide quantize_per_tensor")
SUMS = words("sum nansum mean cumsum")
NORMS = words("batch_norm native_layer_norm native_group_norm fused_rms_norm")
# These apply a weight that no other layer has, which identifies them in any implementation.
WEIGHTED = PRODUCTS | LOOKUPS | NORMS | words("transformer_encoder_layer_fwd native_multi_head_attention")
# Any formula is made of these, so that two runs both have one says little.
ARITHMETIC = words("add sub rsub mul div neg pow copy cat")
IN_ANY_FORMULA = words("sum mean sqrt rsqrt reciprocal addcmul addcdiv lerp index_add")
LOSSES = words(
    "nll_loss_forward nll_loss_backward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
COUNTERS = words("arange cumsum")
MASKS = words("masked_fill where tril triu")
# What a fused operator is made of when it is written out.
PARTS = {
    "attention": words("bmm mm baddbmm softmax exp sum amax max") | MASKS,
    "softmax": words("exp sum amax max"),
    "log_softmax": words("exp sum amax max log logsumexp"),
    "native_layer_norm": words("mean var var_mean std sum sqrt rsqrt"),
    "native_group_norm": words("mean var var_mean std sum sqrt rsqrt"),
    "relu": words("clamp clamp_min maximum"),
    "hardtanh": words("clamp"),
    "fused_rms_norm": words("mean sum sqrt rsqrt linalg_vector_norm"),
    "batch_norm": words("sqrt rsqrt"),
    "gelu": words("tanh erf"),
    "silu": words("sigmoid exp"),
    "addmm": words("mm bmm linear"),
    "mm": words("addmm bmm linear linear_backward"),
    "linear": words("addmm mm bmm"),
    "linear_backward": words("mm bmm sum"),
    "bmm": words("addmm mm"),
    "convolution": words("im2col mm bmm addmm constant_pad_nd"),
    "embedding": words("index index_select"),
}
# Arguments that are constants of a formula, and whether their name says what they are.
CONSTANT_ARGUMENTS = dict.fromkeys(
    words("eps scale correction negative_slope beta min max min_val max_val"), True
) | dict.fromkeys(words("other self exponent alpha value fill_value s"), False)
# The first of each identifies the form.
GELU_CONSTANTS = {"tanh": (0.044715, math.sqrt(2 / math.pi)), "erf": (math.sqrt(0.5),), "sigmoid": (1.702,)}
ROUNDING_REDUCTIONS = words("sum nansum mean prod var std var_mean std_mean linalg_vector_norm logsumexp")
REDUCTIONS = ROUNDING_REDUCTIONS | SUMS | words("amax max min")
SOFTMAXES = words("softmax log_softmax softmax_backward_data log_softmax_backward_data")
SCANS = words("cumsum cumprod logcumsumexp")
COMPARISONS = words("lt le gt ge eq ne isnan isinf isposinf isneginf logical_not logical_and logical_or")
# An output row depends on other rows of the input, and so on what else is in the batch.
MIX_ROWS = (
    REDUCTIONS
    | FUSED_PRODUCTS
    | words("bmm baddbmm softmax batch_norm native_group_norm linalg_cross convolution")
    | LOSSES
    | words("avg_pool2d adaptive_avg_pool2d flip")
)
# Two of these that pad at other ends give the same elements in another order, and that is a difference.
PADS = words("constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d")
# These keep every element, as a cache or a repeated head does.
MOVES_ONLY = words("cat stack copy repeat index_copy index_put slice_scatter select_scatter constant_pad_nd")
# These only pick or move elements.
REARRANGES = MOVES_ONLY | words("roll flip index index_select gather im2col pixel_shuffle")
# The size of the output depends on the values of the input.
SIZED_BY_DATA = words("nonzero masked_select unique2 unique_dim unique_consecutive torchvision.nms")
# Each output element is an input element, with no rounding.
SELECTIONS = words(
    "cat stack where masked_fill index index_select gather embedding take neg abs relu clamp clamp_min clamp_max "
    "hardtanh maximum minimum amax amin flip roll repeat tril triu constant_pad_nd reflection_pad1d reflection_pad2d "
    "replication_pad2d max_pool2d max_pool2d_with_indices max_pool3d_with_indices upsample_nearest2d select_backward "
    "slice_backward pixel_shuffle im2col narrow exit watch"
)
MAY_DROP_ELEMENTS = SCATTERS | words("where masked_fill index index_select gather embedding take tril triu")
# A difference passes through these and never grows.
MOVES = SELECTIONS | words("copy leaky_relu avg_pool2d adaptive_avg_pool2d upsample_bilinear2d")
_DATA_COMES_SECOND = LOOKUPS | words("addmm addmv baddbmm addbmm addmm_activation")
# Arguments whose absolute difference adds to the output's. The others count by their relative difference.
_ALL = frozenset({"*"})
_ADDED = {
    **dict.fromkeys(MOVES | SUMS | SCATTERS | words("add sub rsub lerp index_add scatter_add max min"), _ALL),
    **dict.fromkeys(words("addmm addmv baddbmm addbmm addcmul addcdiv fused_adam fused_adamw"), words("self")),
    **dict.fromkeys(NORMS | {"convolution"}, words("bias")),
    "threshold_backward": words("grad_output"),
}


@functools.cache
def holds_products(name: str) -> bool:
    """Whether a device might use narrower arithmetic than float32 in this operator. Unlisted ones go by their names."""
    is_listed = family_of(name) in PRODUCTS | FUSED_PRODUCTS
    return is_listed or any(part in name for part in ("attention", "_rnn", "convolution"))


@dataclass(frozen=True)
class Kind:
    short_name: str  # "addmm", for people
    family: str
    is_in_place: bool
    is_source: bool
    is_weighted: bool
    is_arithmetic: bool
    is_result: bool
    is_extension: bool
    is_collective: bool
    is_opaque: bool  # it stands for many operations, whose constants and types were not seen
    is_of_a_graph: bool  # a node of an exported model, or all of one
    has_auxiliary_outputs: bool
    added: frozenset[str]
    data_operand: int  # the place of the operand that is no weight or bias

    def adds(self, argument: str) -> bool:
        return self.added is _ALL or argument in self.added


@functools.cache
def kind_of(name: str) -> Kind:
    namespace, _, rest = name.partition(".")
    short_name = rest.partition(".")[0] or name
    family = family_of(short_name)
    is_pytorch = namespace in ("aten", "samebits", "prims", "quantized", "mkldnn", "mkl", "onednn", "higher_order")
    is_collective = "c10d" in namespace
    is_node = namespace == onnx.NAMESPACE
    if is_node:
        family = onnx.form_of(rest).family
    elif namespace not in ("aten", "samebits"):
        short_name = family = f"{namespace}.{short_name}"
    return Kind(
        short_name=_IN_WORDS.get(name, short_name),
        family=family,
        is_in_place=short_name.endswith("_"),
        is_weighted=family in WEIGHTED and not family.endswith("_backward"),
        is_arithmetic=family in ARITHMETIC,
        is_source=name in records.SOURCES,
        is_result=name in (records.EXIT, records.WATCH),
        is_extension=not (is_pytorch or is_collective or is_node),
        is_collective=is_collective,
        is_opaque=name in (records.COMPILED, records.SESSION),
        is_of_a_graph=is_node or name == records.SESSION,
        has_auxiliary_outputs=family in NORMS | FUSED_PRODUCTS or family.endswith(("_forward", "_with_indices")),
        data_operand=int(family in _DATA_COMES_SECOND),
        added=_ALL if is_collective else _ADDED.get(family, frozenset()),
    )
