"""One rule per cause. Each looks at the evidence about one difference, and answers only if it fits."""

from samebits.analysis.causes import (
    arguments,
    batch_dependent,
    code_path,
    constants,
    data,
    decision,
    gradient_scale,
    lost_state,
    low_precision,
    non_unique,
    not_located,
    out_of_range,
    outside_write,
    random_stream,
    recomputation,
    reordered,
    skipped_step,
    tf32,
    tie,
    train_mode,
    type_limit,
    uninitialised,
    unknown,
    wrong_kernel,
)
from samebits.analysis.causes.clue import Clue
from samebits.analysis.causes.diagnosis import Diagnosis

# Where several fit, the first wins. `unstable` and `rounding` are what blame makes of the rest.
_RULES = (
    uninitialised,
    outside_write,
    skipped_step,
    out_of_range,
    tie,
    non_unique,
    recomputation,
    train_mode,
    lost_state,
    random_stream,
    tf32,
    low_precision,
    type_limit,
    gradient_scale,
    not_located,
    arguments,
    constants,
    reordered,
    batch_dependent,
    data,
    code_path,
    wrong_kernel,
    decision,
    unknown,
)


def diagnose(clue: Clue) -> Diagnosis | None:
    for rule in _RULES:
        diagnosis: Diagnosis | None = rule.diagnose(clue)
        if diagnosis is not None:
            return diagnosis
    return None
