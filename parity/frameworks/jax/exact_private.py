"""Has jax's private conversion, in which every cast and most factories end, give other dtypes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from jax._src.lax import lax


def converting(dtype_for: Callable[[Any, Any], Any]) -> AbstractContextManager[Any]:
    """`dtype_for(operand, dtype)` gives the dtype of each conversion in place of that one."""
    real = lax._convert_element_type

    def convert(operand: Any, new_dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(operand, dtype_for(operand, new_dtype), *args, **kwargs)

    return patch.object(lax, "_convert_element_type", convert)
