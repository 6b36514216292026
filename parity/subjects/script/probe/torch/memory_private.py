"""Fills the memory that a script allocates with NaN, until its training begins.

Freed memory often holds just the values that a weight was to get, so nothing else would show that
it was never initialised. torch does the filling, as a part of its deterministic mode.
"""

from collections.abc import Callable
from typing import Any

import torch


class Filling:
    def __init__(self) -> None:
        self._wanted: tuple[bool, bool] | None = (False, False)
        """The mode that the script has asked for; None once it has it."""
        _set_mode(True, True)

    def asked(
        self, use_deterministic_algorithms: Callable[..., Any], *args: Any, **kw: Any
    ) -> None:
        use_deterministic_algorithms(*args, **kw)
        if self._wanted is not None:
            is_on = torch.are_deterministic_algorithms_enabled()
            self._wanted = is_on, torch.is_deterministic_algorithms_warn_only_enabled()
            if not is_on:
                _set_mode(True, True)

    def end(self) -> None:
        if self._wanted is not None:
            _set_mode(*self._wanted)
            self._wanted = None


def _set_mode(on: bool, warn_only: bool) -> None:
    """The public function would import the compiler."""
    torch._C._set_deterministic_algorithms(on, warn_only=warn_only)
