"""Keeps the probe's own code out of what `torch.compile` compiles."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

MODULE = "torch._dynamo"
F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Compiled code pauses for it, and it runs as Python, with all that it calls.

    Unlike `torch.compiler.disable`, this imports the compiler only at the first call.
    """
    return torch._disable_dynamo(function)


def not_compiled_alone(function: F) -> F:
    """It may be traced as a part of its caller, but is no place for the compiler to start."""
    if hasattr(eval_frame, "skip_code"):  # before 2.7
        eval_frame.skip_code(function.__code__)
        return function
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def with_compiler_paused(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `never_compiled`, for what no compiler traces. None of its frames comes on the stack."""

    def paused(*args: Any, **kwargs: Any) -> Any:
        callback = eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            eval_frame.set_eval_frame(callback)

    return not_compiled_alone(paused)


@not_compiled_alone
def inside_compiled_code() -> bool:
    """In the Python that runs between its graphs."""
    # In 2.6, `get_eval_frame_callback` frees what it returns.
    eval_frame.set_eval_frame(callback := eval_frame.set_eval_frame(None))
    return callback is not None


def run_eagerly() -> None:
    """Also what torch compiles by itself, or is asked to without `torch.compile`."""
    if hasattr(torch.compiler, "set_stance"):  # from 2.6 on
        torch.compiler.set_stance("force_eager")
