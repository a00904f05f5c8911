import torch
import torch.nn.functional as F
from cause_cases import after, before, case, near_miss
from pairs import data


@case("arguments", "eps")
def test_a_default_that_changed(b, fixed):
    return after(F.layer_norm(before() * 0.1, (96,), eps=1e-6 if b and not fixed else 1e-5))  # culprit


@case("arguments", "approximate")
def test_another_gelu(b, fixed):
    return after(F.gelu(before() * 3, approximate="tanh" if b and not fixed else "none"))  # culprit


@case("arguments", "align_corners")
def test_corners_aligned_on_one_side(b, fixed):
    image = before().view(1, 4, 30, 32)
    return F.interpolate(image, size=(45, 45), mode="bilinear", align_corners=b and not fixed)  # culprit


@case("arguments", "other slices")
def test_another_slice(b, fixed):
    return before()[1 if b and not fixed else 0].exp()  # culprit


@case("arguments", "`k`")
def test_another_number_of_candidates(b, fixed):
    return before().topk(9 if b and not fixed else 5).values.mean(1)  # culprit


@case("arguments", "`dim`")
def test_choice_along_another_dimension(b, fixed):
    return before(96).argmax(1 if b and not fixed else 0)  # culprit


@case("arguments", "`other`")
def test_another_threshold(b, fixed):
    return (before() > (0.6 if b and not fixed else 0.5)).sum()  # culprit


@near_miss("arguments", "rounding")
def test_another_value_for_a_mask(b):
    return before().masked_fill(data(40, 96) > 0.5, -1e9 if b else -torch.inf).softmax(1)


@case("arguments", "`finfo.eps` of float32 on a and of float64 on b")
def test_floor_that_follows_the_type(b, fixed):
    x = before().to(torch.float64 if b else torch.float32).abs() * 1e-7
    return after(x.clamp(min=1e-7 if fixed else torch.finfo(x.dtype).eps) * 1e7)  # culprit


@near_miss("arguments", "rounding")
def test_another_spelling_of_a_dimension(b):
    return before().softmax(-1 if b else 1)


@near_miss("arguments", "rounding")
def test_scale_that_left_pytorch_and_came_back(b):
    x = before(400, 3000)
    return x / x.square().sum().item()


@case("arguments", "as [1, 4, 30, 32] on a and as [1, 4, 32, 30] on b")
def test_height_taken_for_width(b, fixed):
    image = before().view(1, 4, *((32, 30) if b and not fixed else (30, 32)))
    return F.conv2d(image, data(4, 4, 3, 3, seed=5), padding=1).flatten().tanh()  # culprit


@case("arguments", "other slices")
def test_other_rows_of_a_value_that_the_sides_hold_in_other_shapes(b, fixed):
    weight = data(96, 96, seed=5)
    if not b:
        return before().view(4, 10, 96).tanh()[:, 0] @ weight  # culprit
    rows = before().view(1, 40, 96).tanh()
    return (rows[0, ::10] if fixed else rows[0, :4]) @ weight  # culprit
