"""Where in the user's own code a call comes from."""

import functools
import os
import traceback

from parity.core.frames import is_own


def calling_line() -> str:
    """Such as `train.py:12`, or nothing if only libraries are running."""
    for frame, line in traceback.walk_stack(None):
        if shown := _if_users(frame.f_code.co_filename):
            return f"{shown}:{line}"
    return ""


@functools.cache
def _if_users(path: str) -> str:
    if not is_own(path):
        return ""
    shown = os.path.relpath(path)
    return os.path.basename(path) if shown.startswith("..") else shown
