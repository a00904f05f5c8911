"""Float32 tensors, TF32 arithmetic."""

from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis, Pointer, Reason
from samebits.analysis.causes.side import Side
from samebits.numerics import CLEAR, DECISIVE, NOTICEABLE
from samebits.numerics.own_errors import TF32_ERRORS, has_size_of_tf32
from samebits.operators import FUSED_PRODUCTS, PRODUCTS


class TF32(Reason, tag="tf32"):
    products: list[Side]  # of each side that uses it


def diagnose(clue: Clue) -> Diagnosis | None:
    if clue.is_stretch:
        return _in_a_stretch(clue)
    products = [side for side in clue.sides if _uses_tf32(side)]
    # The root of a squared distance near zero magnifies its error without limit.
    if not products or (clue.jump > DECISIVE and clue.family != "euclidean_dist"):
        return None
    claim = clue.share_of_error(max(side.grade.error for side in products if side.grade is not None))
    if len(products) == 1:
        return Diagnosis(TF32(products), claim)
    # Where both sides use it, they make much the same errors: only what the inputs do not explain is its doing.
    return Diagnosis(TF32(products), min(clue.excess, claim), is_conditional=True)


def _in_a_stretch(clue: Clue) -> Diagnosis | None:
    """A layer that is fused on one side and spelt out on the other."""
    if clue.jump <= NOTICEABLE or clue.relative > CLEAR * TF32_ERRORS[1]:
        return None
    for side in clue.sides:
        for part in filter(_uses_tf32, side.parts()):
            return Diagnosis(TF32([part]), clue.excess, Pointer((side, part.index)))
    return None


def _uses_tf32(side: Side) -> bool:
    grade, family = side.grade, side.kind.family
    if grade is None or side.layout.dtype != "float32" or not (family in PRODUCTS or family in FUSED_PRODUCTS):
        return False
    if any(layout.dtype in ("float16", "bfloat16") for layout in side.input_layouts):
        return False  # 16-bit kernels have float32 outputs too, such as attention's log-sum
    if grade.operands is not None:
        return grade.operands == "tf32"
    return has_size_of_tf32(side.name, family, side.device_type, side.facts, grade.error, grade.cancellation)
