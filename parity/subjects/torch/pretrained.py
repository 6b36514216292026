"""A transformers model as a subject, sharded by the plans that it comes with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import cross_entropy

from parity.core.errors import CaseError
from parity.frameworks.torch.groups import from_every_rank
from parity.frameworks.torch.hub_private import attention_of
from parity.processes.scratch import scratch_folder

_SAMPLES, _TOKENS = 8, 12


def fields_for(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a `TorchModule`. What is `given` stands."""
    fields = {"parallelize": by_own_plan, **given}
    predicts_next = model.can_generate() and not model.config.is_encoder_decoder
    if "inputs" not in fields:
        fields["inputs"] = _drawn_inputs(model)
        if predicts_next and not {"loss", "target"} & fields.keys():
            fields |= {"loss": _next_token_loss, "target": fields["inputs"]["input_ids"]}
    elif isinstance(fields["inputs"], Mapping) and "labels" in fields["inputs"]:
        fields.setdefault("loss", _own_loss)
    return fields


def by_own_plan(copy: Any, mesh: DeviceMesh) -> Any:
    """transformers shards a model as it loads it, from a folder that all ranks share."""
    from transformers.distributed import DistributedConfig

    names = mesh.mesh_dim_names or ("model",)
    if names not in (("model",), ("data",), ("data", "model")):
        raise CaseError("transformers' plans take the mesh axes data and model, in that order")
    sizes = dict(zip(names, mesh.shape, strict=True))
    plan = DistributedConfig(tp_size=sizes.get("model", 1), fsdp_size=sizes.get("data", 1))
    with scratch_folder("pretrained") as own:
        folder = from_every_rank(own)[0]
        copy.save_pretrained(folder)  # it writes on rank 0 alone
        dist.barrier()
        sharded = type(copy).from_pretrained(
            folder,
            distributed_config=plan,
            dtype=copy.dtype,
            attn_implementation=attention_of(copy),
        )
        dist.barrier()
    for name, parameter in sharded.named_parameters():
        parameter.requires_grad_(copy.get_parameter(name).requires_grad)
    for name, buffer in copy.named_buffers():  # those that are not saved have been made anew
        owner, _, attribute = name.rpartition(".")
        if (made := sharded.get_buffer(name)).dtype != buffer.dtype:
            setattr(sharded.get_submodule(owner), attribute, made.to(buffer.dtype))
    return sharded.train(copy.training)


def _drawn_inputs(model: Any) -> dict[str, Any]:
    if model.main_input_name != "input_ids":
        raise CaseError(f"only token ids are drawn: pass inputs= with {model.main_input_name}")
    vocabulary = model.config.get_text_config().vocab_size
    ids = np.random.default_rng(0).integers(vocabulary, size=(_SAMPLES, _TOKENS))
    decoder = {"decoder_input_ids": ids[:, ::-1].copy()} if model.config.is_encoder_decoder else {}
    cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    return {"input_ids": ids, **decoder, **cache}


def _next_token_loss(output: Any, target: torch.Tensor) -> torch.Tensor:
    return cross_entropy(output.logits[:, :-1].flatten(0, 1), target[:, 1:].flatten())


def _own_loss(output: Any) -> torch.Tensor:
    return output.loss
