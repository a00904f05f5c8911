"""Notices the line that last set the default generator, which dispatches no operation."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits.intercept.patches import wrapped
from samebits.intercept.sites import current_site
from samebits.recording.records import Site


class Seeding:
    def __init__(self) -> None:
        self._site: Site | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def setting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._site = current_site()
            return original(*args, **kwargs)

        with contextlib.ExitStack() as patches:
            for owner, name in itertools.product((torch, torch.random), ("manual_seed", "seed")):
                patches.enter_context(wrapped(owner, name, setting))
            yield

    def take(self) -> Site | None:
        """Where the generator was set, for the first draw after that."""
        site, self._site = self._site, None
        return site
