"""Has jax's private conversion, in which every cast and most factories end, give other dtypes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from jax._src.lax import lax


@contextlib.contextmanager
def converting(dtype_for: Callable[[Any, Any], Any]) -> Iterator[None]:
    """`dtype_for(operand, dtype)` gives the dtype of each conversion in place of that one."""
    real = lax._convert_element_type

    def convert(operand: Any, new_dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(operand, dtype_for(operand, new_dtype), *args, **kwargs)

    lax._convert_element_type = convert
    try:
        yield
    finally:
        lax._convert_element_type = real
