"""Gives transformers the stand-in once a model is asked for `flash_attention_2`."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from parity.subjects.script.probe.torch.stand_in.patching import Function, around

MODELS = "transformers.modeling_utils"
_NAME = "flash_attention_2"


def when_asked_for(models: ModuleType, provide: Callable[[], None]) -> None:
    def check(
        plain: Function, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if attn_implementation != _NAME or not getattr(model, "_supports_flash_attn", False):
            return plain(model, attn_implementation, *args, **kwargs)
        provide()
        loader: Any = importlib.import_module("transformers.modeling_flash_attention_utils")
        loader.is_flash_attn_2_available = lambda *args, **kwargs: True
        loader.lazy_import_flash_attention(_NAME)
        return _NAME

    around(models.PreTrainedModel, "_check_and_adjust_attn_implementation", check)
