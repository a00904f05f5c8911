"""Descriptions of a site that are equal for the same code in two runs. Folders and line numbers play no part."""

import itertools
import operator
from collections.abc import Callable, Hashable

from msgspec.structs import replace

from samebits.recording.records import Frame, Site

Place = Callable[[Site], Hashable]


def _line(frame: Frame) -> Hashable:
    return frame.function, frame.source or frame.line


def whole_stack(site: Site) -> Hashable:
    return site.module, tuple(map(_line, site.frames))


def own_line(site: Site) -> tuple[str | None, Hashable]:
    return site.module, _line(site.frames[0]) if site.frames else None


def module_or_line(site: Site) -> Hashable:
    return site.module or own_line(site)


def after(earlier: Site, later: Site) -> Site:
    """The later site, as seen from the innermost function that is running at both."""
    shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, earlier.frames[::-1], later.frames[::-1])))
    return replace(later, frames=later.frames[-shared - 1 :])
