"""Finds the first step at which two runs do something that the differences before it cannot explain.

Training magnifies rounding. That takes many steps, with one exception: a unit that lies within rounding of the kink of
a ReLU, a max or a clamp falls on the other side, and the gradients are at once some hundredths apart. Such a flip
leaves the loss as it was, and is over by the next step, whose gradients differ only as far as the weights now do.
"""

import enum
from typing import NamedTuple

import numpy as np

from samebits.analysis.report import Growth
from samebits.analysis.steps.runs import Floats
from samebits.analysis.steps.series import RECENT, Flags, Series, recent_maximum
from samebits.numerics import CLEAR, DECISIVE, GROSS, NOTICEABLE, tolerance_for

_LARGEST_FLIP = 0.5  # of one unit for one sample, in a small net near its minimum
_SCATTER = 1.5  # of one step's distance about the median of its neighbours'
_LASTING = 3  # steps
_UNSETTLED = 10  # Adam's first steps divide each gradient by about its own size, which magnifies the smallest


class Quantity(enum.Enum):
    """What moved first, in the order in which a step comes to it."""

    PARAMETERS = enum.auto()  # the runs train other ones
    WEIGHTS_BEFORE = enum.auto()  # at the start, or between two steps
    DATA = enum.auto()
    DATA_ORDER = enum.auto()
    MODE = enum.auto()
    LOSS = enum.auto()
    SKIP = enum.auto()
    GRADIENTS = enum.auto()
    OPTIMIZERS = enum.auto()  # one run steps more of them
    SETTINGS = enum.auto()
    RATE = enum.auto()
    STATE = enum.auto()  # the optimizer's
    UPDATE = enum.auto()


class Jump(NamedTuple):
    row: int
    moved: Quantity
    distance: float | None
    level: float  # how far apart the runs were just before
    generator_row: int | None = None  # since when the generators have differed, if that may be the reason


class StepParting(NamedTuple):
    fault: Jump | None
    flip: Jump | None  # the first
    first_row: int | None  # with other bits
    beyond_row: int | None  # from which the distance stays beyond the tolerance of rounding


_BY_STAGE = {
    "weights before": Quantity.WEIGHTS_BEFORE,
    "data": Quantity.DATA,
    "loss": Quantity.LOSS,
    "gradients": Quantity.GRADIENTS,
    "settings": Quantity.RATE,
    "weights": Quantity.UPDATE,
}


def find_parting(series: Series, unit: float, weights_unit: float, among_replicas: bool) -> StepParting:
    """`unit` is the unit roundoff that the model computes with. Replicas have their own data and losses."""
    first_row = _first(series.differs["bits"])
    if first_row is None:
        return StepParting(None, None, None, None)
    tolerance, gradients = tolerance_for(unit), series.gradients
    level = np.maximum(recent_maximum(gradients), series.before - _previous(series.before))
    was_equal = np.arange(len(series)) == (first_row or -1)
    least = np.where(was_equal, tolerance / CLEAR, tolerance)
    is_jump = (gradients > least) & (gradients > DECISIVE * np.maximum(level, unit / NOTICEABLE))
    flips = [row for row in np.flatnonzero(is_jump).tolist() if not was_equal[row] and _is_flip(series, row, unit)]
    is_jump |= _is_rescaled(series, level, least)
    is_jump[flips] = False
    signs = _of_weights(series, weights_unit, unit) | _of_settings(series, level)
    signs[Quantity.GRADIENTS] = is_jump, gradients
    if not among_replicas:
        signs |= _of_forward_pass(series, unit, level, least)
    signs |= {moved: (series.differs[stage], None) for stage, moved in _BY_STAGE.items() if series.differs[stage].any()}
    found = [(row, moved.value, moved) for moved, (flags, _) in signs.items() if (row := _first(flags)) is not None]
    fault = None
    if found:
        row, _, moved = min(found)
        distances = signs[moved][1]
        before = float(max(gradients[max(0, row - RECENT) : row], default=0.0))
        generator_row = None if among_replicas else _generator_row(series, row, moved)
        fault = Jump(row, moved, None if distances is None else float(distances[row]), before, generator_row)
    flip = next((Jump(row, Quantity.GRADIENTS, float(gradients[row]), float(level[row])) for row in flips), None)
    is_beyond = _lasting(gradients) > tolerance
    return StepParting(fault, flip, first_row, _first(is_beyond if is_beyond.any() else series.weights > tolerance))


_Signs = dict[Quantity, tuple[Flags, Floats | None]]


def _of_forward_pass(series: Series, unit: float, level: Floats, least: Floats) -> _Signs:
    """Each counts only if the gradients show an effect. Data may come from a model, and then drifts with it."""
    gradients, loss, is_first = series.gradients, series.loss, np.arange(len(series)) == 0
    slight = np.where(is_first, least, max(tolerance_for(unit) / CLEAR, NOTICEABLE * unit))
    # Where a digest says outright that something differs, a small effect is enough to confirm it.
    usual = _recent_median(gradients)
    has_effect = gradients > np.maximum(slight, np.clip(_LARGEST_FLIP, usual * _SCATTER, usual * NOTICEABLE))
    has_effect_on_loss = has_effect & ((loss > NOTICEABLE * _recent_median(loss)) | (gradients > GROSS))
    generator = series.differs["generator"]
    has_just_drawn = generator & (_previous(_previous(~generator)) + _previous(~generator) > 0)

    earlier = recent_maximum(loss)
    loss_jumps = (loss > np.maximum(DECISIVE * earlier, NOTICEABLE * series.before)) & (gradients > slight / CLEAR)
    loss_jumps &= (gradients > NOTICEABLE * _previous(gradients)) | (loss > gradients)
    both_jump = (loss > CLEAR * earlier) & (gradients > np.maximum(CLEAR * level, GROSS))
    signs: _Signs = {
        Quantity.MODE: (series.differs["mode"] & has_effect, None),
        Quantity.LOSS: (((loss_jumps | both_jump) & (loss > slight)) | (has_just_drawn & has_effect_on_loss), loss),
    }
    for moved, distances in ((Quantity.DATA, series.data), (Quantity.DATA_ORDER, series.order)):
        is_new = (distances > least / CLEAR) & (distances > DECISIVE * recent_maximum(distances))
        counts = has_effect | (~is_first & (gradients > 0)) if moved is Quantity.DATA else has_effect_on_loss
        signs[moved] = is_new & counts, distances
    return signs


def _of_weights(series: Series, weights_unit: float, unit: float) -> _Signs:
    least, gradients, rewrite = tolerance_for(weights_unit) / CLEAR, series.gradients, series.rewrite
    earlier = _previous(series.weights)
    is_rewritten = (series.before > DECISIVE * earlier) | (
        (rewrite > GROSS) & (rewrite > CLEAR * recent_maximum(rewrite))
    )
    recent = np.maximum(recent_maximum(gradients), gradients)
    is_settled = np.arange(len(series)) >= _UNSETTLED
    explained = np.where(is_settled, NOTICEABLE * np.maximum(recent, recent_maximum(series.update)), np.inf)
    explained = np.minimum(explained, DECISIVE * np.maximum(recent, unit * (recent > 0)))
    # The sketches are rounded, so the distance of an update that hardly moves the weights is noise.
    has_moved = series.weights > series.before + NOTICEABLE * weights_unit * (1 + DECISIVE * ~is_settled * (recent > 0))
    is_other_update = has_moved & (series.update > np.maximum(explained, GROSS / CLEAR))
    is_other_update &= (series.weights > DECISIVE * series.before) | (series.update > GROSS)
    shows_later = np.append(gradients[1:], 0.0) > DECISIVE * np.maximum(recent, unit)
    is_unexplained = (series.weights > np.maximum(least, DECISIVE * series.before)) & (gradients <= least)
    is_unexplained &= (is_settled & shows_later) | (recent == 0)
    return {
        Quantity.PARAMETERS: (series.differs["parameters"] & (series.loss > tolerance_for(unit)), None),
        Quantity.WEIGHTS_BEFORE: (is_rewritten & (series.before > least), series.before),
        Quantity.UPDATE: (is_other_update | is_unexplained | np.isinf(series.weights), series.weights),
    }


def _of_settings(series: Series, level: Floats) -> _Signs:
    """Runs that are far apart overflow at other steps, as a matter of course."""
    differs = series.differs
    return {
        Quantity.SKIP: (differs["skip"] & (level < GROSS), None),
        Quantity.OPTIMIZERS: (differs["optimizers"], None),
        Quantity.SETTINGS: (differs["settings"] & differs["bits"], None),
        Quantity.STATE: (differs["age"] & differs["bits"] & ~np.logical_or.accumulate(differs["skip"]), None),
        Quantity.RATE: (differs["rate"] & differs["bits"], None),
    }


def _is_rescaled(series: Series, level: Floats, least: Floats) -> Flags:
    """A lasting change in the size of some gradients, which shows even where the runs are too far apart for a jump."""
    norms, gradients, earlier = _lasting(series.norms), _lasting(series.gradients), recent_maximum(series.norms)
    is_clear = (norms > CLEAR * np.maximum(earlier, level / NOTICEABLE)) & (np.minimum(norms, gradients) > least)
    is_gross = (
        (np.minimum(norms, gradients) > GROSS) & (norms > NOTICEABLE * earlier) & (gradients > NOTICEABLE * level)
    )
    is_sudden = series.gradients > CLEAR * _recent_median(series.gradients)
    return (is_clear | (is_gross & is_sudden)) & (level > 0)


def _is_flip(series: Series, row: int, unit: float) -> bool:
    jump, after = series.gradients[row], slice(row + 1, row + 1 + _LASTING)
    if not jump < _LARGEST_FLIP or series.unscaled[row] < jump / CLEAR or series.loss[row] > tolerance_for(unit):
        return False
    if len(series.gradients[after]) < _LASTING:
        return bool(row) or len(series) > 1
    if series.gradients[row + 1 : row + 1 + 2 * _LASTING].min() < jump / _SCATTER**2:
        return True
    # It lasts. That is still no more than the weights' doing, if they move the gradients as much as they used to.
    earlier = slice(max(0, row - RECENT), row)
    sensitivity = series.gradients / np.maximum(series.before, unit)
    return bool(row) and bool(np.median(sensitivity[after]) < NOTICEABLE * np.median(sensitivity[earlier]))


def _generator_row(series: Series, row: int, moved: Quantity) -> int | None:
    """A state is taken at the end of each step. One that has differed for long without effect is no suspect."""
    differs = series.differs["generator"][: row + 1]
    if moved not in (Quantity.DATA, Quantity.DATA_ORDER, Quantity.LOSS) or not differs[-1]:
        return None
    since = len(differs) - (_first(~differs[::-1]) or len(differs))
    return since if since or row < RECENT else None


def _first(flags: Flags) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _previous(values: Floats | Flags) -> Floats:
    return np.concatenate([[0.0], values[:-1]])


def _recent_median(values: Floats) -> Floats:
    """Over the steps before each. The first steps, which have few before them, count the very first several times."""
    padded = np.concatenate([np.full(RECENT, values[0]), values])[:-1]
    medians: Floats = np.median(np.lib.stride_tricks.sliding_window_view(padded, RECENT), 1)
    medians[0] = 0.0
    return medians


def _lasting(values: Floats) -> Floats:
    """The least of each step and the next few."""
    padded = np.concatenate([values, np.zeros(_LASTING)])
    return np.lib.stride_tricks.sliding_window_view(padded, _LASTING + 1).min(1)  # type: ignore[no-any-return]


def growth(series: Series, parting: StepParting, first_step: int) -> Growth | None:
    """Of the gradients' distance, from the first step that has one to where it levels off."""
    distances = np.minimum(np.where(series.gradients > 0, series.gradients, series.weights), 1 / GROSS)
    rows = np.flatnonzero(distances)
    if len(rows) < 2:
        return None
    steps, fault = series.places + first_step, parting.fault
    end = next(iter(rows[_lasting(distances)[rows] > GROSS]), rows[-1])
    jump_step = jump_factor = None
    if fault is not None:
        end = min(end, max(rows[0], fault.row - 1))
        jump_step, after = int(steps[fault.row]), distances[fault.row : fault.row + 2].max()
        jump_factor = float(after / fault.level) if fault.level else None
    ends = (np.median(distances[chosen]) for chosen in (rows[:_LASTING], rows[rows <= end][-_LASTING:]))
    start, top = ends
    factor = float((top / start) ** (1 / max(1, steps[end] - steps[rows[0]])))
    last = float(distances[rows[-1]])
    return Growth(
        int(steps[-1]) + 1,
        int(steps[rows[0]]),
        float(distances[rows[0]]),
        last,
        factor,
        int(steps[end]),
        jump_step,
        jump_factor,
    )
