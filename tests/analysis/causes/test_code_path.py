import torch
import torch.nn.functional as F
from cause_cases import after, before, case, near_miss
from pairs import compare, data
from torch import nn


@case("code-path", "sigmoid")
def test_another_formula(b, fixed):
    x = before() * 3
    return after(x * (1.702 * x).sigmoid() if b and not fixed else F.gelu(x))  # culprit


@case("code-path", "clamp")
def test_an_extra_operation(b, fixed):
    x = before()
    if b and not fixed:
        x = x.clamp(-0.9, 0.9)  # culprit
    return after(x)


@case("code-path")
def test_formula_that_switches_with_the_number_of_rows(b, fixed):
    points = before(30) * 0.01 + 40
    mode = "use_mm_for_euclid_dist" if b and not fixed else "donot_use_mm_for_euclid_dist"
    return torch.cdist(points, points, compute_mode=mode)  # culprit


@case("code-path", "euclidean_dist")
def test_formula_that_switches_with_the_batch_size(b, fixed):
    points, nearest = before(40) * 0.01 + 40, []
    mode = "donot_use_mm_for_euclid_dist" if fixed else "use_mm_for_euclid_dist_if_necessary"
    for batch in points.split(8 if b else 40):
        nearest.append(torch.cdist(batch, points[:20] + 0.01, compute_mode=mode).amin(1))  # culprit
    return torch.cat(nearest)


@near_miss("code-path", "rounding")
def test_fused_against_plain_attention(b):
    q = before().view(1, 2, 40, 48)
    backend = nn.attention.SDPBackend.MATH if b else nn.attention.SDPBackend.FLASH_ATTENTION
    with nn.attention.sdpa_kernel(backend):
        return after(F.scaled_dot_product_attention(q, q, q, is_causal=True))


@near_miss("code-path", "rounding")
def test_fused_against_plain_transformer_layer(b):
    layer = nn.TransformerEncoderLayer(96, 4, 128, batch_first=True).eval()
    with torch.set_grad_enabled(b):
        return layer(before().view(2, 20, 96)).detach()


@near_miss("code-path", "rounding")
def test_copy_of_a_transposed_view(b):
    square = before(96).t()
    return after((square.contiguous() if b else square).sin())


@near_miss("code-path", "rounding")
def test_product_computed_transposed(b):
    x, weight = before(), data(96, 50, scale=0.1)
    return after((torch.einsum("ji,kj->ik", weight, x).t() if b else x @ weight).sin())


@near_miss("code-path", "low-precision")
def test_cast_of_a_transposed_view(b):
    x = before().t()
    return after((x.bfloat16().float() if b else x).sin())  # culprit


@near_miss("code-path", "low-precision")
def test_cast_after_a_write_to_a_part(b):
    with torch.autocast("cpu", enabled=b):
        return F.cross_entropy(
            (before() @ before().t() / 9).fill_diagonal_(-9), torch.arange(40).roll(1), reduction="none"
        )


@near_miss("code-path", "rounding")
def test_terms_added_in_another_order(b):
    x = before()
    first, second, third = x.sin(), x.cos(), x.tanh()
    return after(sum([third, first, second] if b else [first, second, third]))


@near_miss("arguments", "input")
def test_sizes_that_follow_from_a_selection(b):
    scores = data(300, seed=int(b))
    kept = scores[scores > 0]
    return torch.ones_like(kept).sum() + torch.arange(len(kept)).sum()


@near_miss("input", "train-mode")
def test_dropout_on_a_parameter(b):
    layer = nn.Linear(96, 70)
    return (layer(before()) @ F.dropout(layer.weight, training=b)).detach()


@case("code-path", "rand")
def test_stochastic_depth_on_one_side(b, fixed):
    x = before()
    return after(x * (torch.rand(40, 1) + 0.7).floor() if b and not fixed else x)  # culprit


@near_miss("arguments", "rounding")
def test_scale_shared_out_otherwise(b):
    x = before()
    return after((x * (0.3 if b else 0.6)) @ (x * (0.6 if b else 0.3)).t())


@case("code-path")
def test_copy_that_transposes_on_one_side(b, fixed):
    square = before(96)
    return after((square.t().contiguous() if b and not fixed else square).sin())  # culprit


@near_miss("code-path", "rounding")
def test_another_memory_layout(b):
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(2912, 9)).eval()
    layout = torch.channels_last if b else torch.contiguous_format
    return model.to(memory_format=layout)(before().view(2, 8, 15, 16).contiguous(memory_format=layout)).detach()


def test_a_gross_difference_that_is_undone_is_not_called_rounding(tmp_path):
    def program(b):
        turn = 3 if b else 1
        return data(40, 96).roll(turn, 0).exp().roll(-turn, 0)

    report = compare(tmp_path, program)
    assert (report.verdict, report.findings) == ("rounding", []), report
