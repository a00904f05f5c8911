"""What each operator means to the recorder."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samebits.capture import collectives, decisions, duplicates
from samebits.capture.grading import Grader, grader_for
from samebits.intercept.autograd_nodes import wanted_gradients
from samebits.intercept.operators import Operator, names
from samebits.operators import holds_products

_ALLOCATORS = names(
    "empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided "
    "_empty_affine_quantized _empty_per_channel_affine_quantized"
)
_BLANKERS = names("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero_ fill_")
_OVERWRITERS = names(
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ geometric_ log_normal_ cauchy_"
)
# These overwrite some places of `self`, and keep the rest.
_FILLERS = names(
    "index_put index_put_impl unsafe_index_put index_copy index_fill scatter put masked_scatter masked_fill "
    "select_scatter slice_scatter diagonal_scatter as_strided_scatter scatter_reduce index_reduce"
)
_SELECTORS = names("index index_select gather embedding take masked_select where tril triu")
# Beside products: where one run's samples and tokens are best found in another's.
_LANDMARKS = names(
    "embedding index index_select native_layer_norm _fused_rms_norm native_group_norm native_batch_norm "
    "cudnn_batch_norm _log_softmax cos sin"
)
_SCALE_SELF_BY_BETA = names("addmm addmm_ addmv addmv_ addr addr_ addbmm addbmm_ baddbmm baddbmm_")
_OVER_LISTS = names("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ _amp_foreach_non_finite_check_and_unscale_")
_COPIES = names("_to_copy copy_")
_MOVES = _COPIES | names("clone _pin_memory _local_scalar_dense _cudnn_rnn_flatten_weight")
_IGNORED_PREFIXES = (
    "prim.",
    "profiler.",
    "_c10d_functional.wait_tensor",
    "_c10d_functional._wrap_tensor_autograd",
    "fsdp.",  # these only call other operators, which are recorded
)
_WITHOUT_VALUES = names(
    "is_pinned is_same_size is_set_to is_coalesced record_stream sparse_dim dense_dim _nnz _coalesced_ q_scale "
    "q_zero_point qscheme q_per_channel_axis _fused_sdp_choice _has_same_storage_numel _efficientzerotensor "
    "_linalg_check_errors _assert_async _assert_scalar _assert_tensor_metadata _use_cudnn_ctc_loss "
    "_use_miopen_ctc_loss _use_cudnn_rnn_flatten_weight cudnn_is_acceptable "
    "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _nested_get_jagged_dummy"
)
# Outputs that are scratch space for the backward pass. They may hold anything, so they are never compared.
_SCRATCH_OUTPUTS = {
    "_ctc_loss": {1},
    "_cudnn_ctc_loss": {1},
    "_cudnn_init_dropout_state": {0},
    "_cudnn_rnn": {3},
    "_embedding_bag": {1, 2, 3},
    "_embedding_bag_forward_only": {1, 2, 3},
    "_efficient_attention_forward": {1, 2, 3},
    "_flash_attention_forward": {1, 2, 3, 4},
    "_scaled_dot_product_cudnn_attention": {1, 2, 3, 4, 5, 6},
    "_scaled_dot_product_efficient_attention": {1, 2, 3},
    "_scaled_dot_product_flash_attention": {1, 2, 3, 4, 5, 6},
    "_lstm_mps": {3, 4, 5},
    "_batch_norm_with_update": {3},
    "_batch_norm_no_update": {1, 2, 3},
    "cudnn_batch_norm": {3},
    "log_sigmoid_forward": {1},
    "miopen_rnn": {3},
    "mkldnn_rnn_layer": {3},
}
# These repeat the weights, or are state of the library's own that changes with no operation to show for it.
_RECURRENT = names("_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward")
_RECURRENT_SCRATCH = names("weight_buf dropout_state")
# SyncBatchNorm's, whose schemas do not say that they update the running statistics.
_GATHER_STATISTICS = names("batch_norm_gather_stats batch_norm_gather_stats_with_counts")


def _time_first(named: dict[str, Any], result: Any) -> Any:
    """As the CPU's recurrent layers compute a sequence or its gradient, before they transpose it."""
    first = result[0]
    return [
        first.transpose(0, 1) if named["batch_first"] and first is not None and first.dim() == 3 else first,
        *result[1:],
    ]


def _without_weight_buffer(named: dict[str, Any], result: Any) -> Any:
    return _time_first(named, result[:4])


def _wanted_gradients_only(named: dict[str, Any], result: Any) -> Any:
    """As the CPU's kernel returns them."""
    wanted = wanted_gradients()
    return [each for each, is_wanted in zip(result, wanted) if is_wanted] if wanted and len(wanted) == 3 else result


_REAL_OUTPUTS = {
    "_cudnn_rnn": _without_weight_buffer,
    "miopen_rnn": _without_weight_buffer,
    "_cudnn_rnn_backward": _time_first,
    "miopen_rnn_backward": _time_first,
    "_lstm_mps": _time_first,
    "lstm_mps_backward": _time_first,
    "cudnn_batch_norm_backward": _wanted_gradients_only,
    "miopen_batch_norm_backward": _wanted_gradients_only,
}
_WITH_SPECIAL_OUTPUTS = frozenset({*_REAL_OUTPUTS, *_SCRATCH_OUTPUTS, *_GATHER_STATISTICS, *_BLANKERS})


@dataclass(frozen=True)
class Role:
    is_ignored: bool
    allocates: bool
    blanks: bool
    copies: bool
    moves: bool  # see moves.py
    fills_places: bool
    selects_places: bool
    scales_self_by_beta: bool
    is_per_tensor: bool
    is_collective: bool
    is_random: bool
    is_landmark: bool
    may_add_a_bias: bool  # and so end a layer that is written out, which makes it a landmark
    has_plain_output: bool  # if it returns one tensor, that is all it wrote and nothing about it is special
    written_names: tuple[str, ...]
    real_outputs: Callable[[dict[str, Any], Any], Any] | None  # a device's result as the CPU would give it
    unread: frozenset[str]  # arguments that are overwritten, or looked at only for their shape
    scratch_outputs: frozenset[int]
    grader: Grader | None
    margins: decisions.Margins | None
    places: duplicates.Places | None


@functools.cache
def role_of(operator: Operator) -> Role:
    name = operator.name.removeprefix("_foreach_")
    is_aten = operator.full_name.startswith("aten.")
    unread = set(operator.out_names)
    if is_aten and (name in _OVERWRITERS or name.endswith("_like") or name.startswith(("new_", "_new_"))):
        unread.add("self")
    if name.rstrip("_") == "rrelu_with_noise":
        unread.add("noise")
    if name in _RECURRENT:
        unread |= _RECURRENT_SCRATCH
    return Role(
        is_ignored=operator.full_name.startswith(_IGNORED_PREFIXES) or (is_aten and name in _WITHOUT_VALUES),
        allocates=is_aten and name in _ALLOCATORS,
        blanks=is_aten and name in _BLANKERS,
        copies=is_aten and operator.name in _COPIES,
        moves=is_aten and operator.name in _MOVES,
        fills_places=is_aten and name.strip("_") in _FILLERS,
        selects_places=is_aten and name in _SELECTORS,
        scales_self_by_beta=operator.name in _SCALE_SELF_BY_BETA,
        is_per_tensor=operator.is_foreach or (is_aten and name in _OVER_LISTS),
        is_collective=collectives.is_collective(operator),
        is_random="nondeterministic_seeded" in operator.tags,
        is_landmark=name in _LANDMARKS or holds_products(name),
        may_add_a_bias=operator.full_name == "aten.add.Tensor",
        has_plain_output=is_aten and operator.written_names in ((), ("self",)) and name not in _WITH_SPECIAL_OUTPUTS,
        written_names=("running_mean", "running_var") if name in _GATHER_STATISTICS else operator.written_names,
        real_outputs=_REAL_OUTPUTS.get(name),
        unread=frozenset(unread),
        scratch_outputs=frozenset(_SCRATCH_OUTPUTS.get(name, ())),
        grader=grader_for(operator),
        margins=decisions.margins_for(operator),
        places=duplicates.places_for(operator),
    )
