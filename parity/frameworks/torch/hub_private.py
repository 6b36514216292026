"""Models of Hugging Face's transformers, and the one private name of theirs that is needed."""

import importlib.util
from typing import Any

import torch

from parity.core.errors import UsageError


def load_if_it_has_a_plan(location: str) -> Any:
    """The model at `hf://owner/name` in float32; None unless it has a tensor-parallel plan."""
    if not importlib.util.find_spec("transformers"):
        return None
    import transformers

    name = location.removeprefix("hf://")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (
        OSError,
        ValueError,
    ):  # it may be a preset of keras-hub's, which then says what is wrong
        return None
    if not config.get_text_config().base_model_tp_plan:
        return None
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    try:
        return kind.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # the client, the converters and safetensors each have their own
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"can't load {location}: {type(error).__name__}: {cause}") from error


def attention_of(model: Any) -> str | None:
    """The kind of attention, which is not saved with the model."""
    return model.config._attn_implementation
