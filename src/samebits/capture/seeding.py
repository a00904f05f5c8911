"""Notices the line that last set a generator, which dispatches no operation."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from samebits.capture.decisions import state_details
from samebits.intercept.native_types import Writable
from samebits.intercept.patches import wrapped
from samebits.intercept.sites import current_site, is_called_by_pytorch, is_hidden
from samebits.recording.records import Site

_MOST_WAITING = 1000  # generators that were set and have not drawn yet


class Seeding:
    def __init__(self) -> None:
        self._of_default: Site | None = None
        self._by_state: dict[int, Site] = {}  # of the program's own generators, which take no weak references

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def seeding(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._of_default = current_site()
            return original(*args, **kwargs)

        def restoring(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """`fork_rng` and activation checkpointing only put back what they found."""
            if not torch.compiler.is_compiling():
                self._of_default = None if is_called_by_pytorch() else current_site()
            return original(*args, **kwargs)

        def setting(original: Callable[..., Any], generator: torch.Generator, *args: Any, **kwargs: Any) -> Any:
            result = original(generator, *args, **kwargs)
            # Above this frame is the wrapper's, and then the caller's, which may be PyTorch's or samebits' own.
            if not torch.compiler.is_compiling() and not is_hidden(sys._getframe(2).f_code.co_filename):
                self._note(generator)
            return result

        with contextlib.ExitStack() as patches:
            functions = ("manual_seed", seeding), ("seed", seeding), ("set_rng_state", restoring)
            for owner, (name, around) in itertools.product((torch, torch.random), functions):
                patches.enter_context(wrapped(owner, name, around))
            for name in ("manual_seed", "seed", "set_state"):
                patches.enter_context(wrapped(Writable(torch.Generator), name, setting))
            yield

    def take(self, state: int, is_default: bool) -> Site | None:
        """Where the generator was set, for the first draw after that. `state` is the draw's checksum of it."""
        if not is_default:
            return self._by_state.pop(state, None)
        site, self._of_default = self._of_default, None
        return site

    def _note(self, generator: torch.Generator) -> None:
        if generator is torch.default_generator:
            self._of_default = current_site()
            return
        if len(self._by_state) > _MOST_WAITING:
            self._by_state.clear()
        self._by_state[state_details(generator.get_state(), generator.device)["generator"]] = current_site()
