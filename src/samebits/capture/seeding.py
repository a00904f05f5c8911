"""Notices the line that last set the default generator, which dispatches no operation.

The methods of `torch.Generator` are not watched: it is a native type, which could be patched only behind Python's back.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits.intercept.patches import wrapped
from samebits.intercept.sites import current_site, is_called_by_pytorch
from samebits.recording.records import Site


class Seeding:
    def __init__(self) -> None:
        self._site: Site | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def seeding(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._site = current_site()
            return original(*args, **kwargs)

        def restoring(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """`fork_rng` and activation checkpointing only put back what they found."""
            if not torch.compiler.is_compiling():
                self._site = None if is_called_by_pytorch() else current_site()
            return original(*args, **kwargs)

        with contextlib.ExitStack() as patches:
            functions = ("manual_seed", seeding), ("seed", seeding), ("set_rng_state", restoring)
            for owner, (name, around) in itertools.product((torch, torch.random), functions):
                patches.enter_context(wrapped(owner, name, around))
            yield

    def take(self) -> Site | None:
        """Where the generator was set, for the first draw after that."""
        site, self._site = self._site, None
        return site
