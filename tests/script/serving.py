"""`python serving.py [candidate]`, with no optimizer. form.txt has its habits and faults."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

words = Path("form.txt").read_text().split()
form = [each.rstrip("!") for each in words if sys.argv[1:] or not each.endswith("!")]
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if size > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 2100}
config = LlamaConfig(**sizes, num_attention_heads=4, eos_token_id=None, initializer_range=0.1)
config.attention_dropout = 0.1
model = LlamaForCausalLM(config).train("training" in form)
ids = torch.randint(1, 2100, (4, 9))
mask = (torch.arange(9) >= torch.tensor([0, 3, 0, 5])[:, None]).long()
ids = ids * mask


class Int8(nn.Module):
    def __init__(self, linear):
        super().__init__()
        weight = linear.weight.detach()
        scales = weight.abs().amax(1, keepdim=True) / 127
        self.register_buffer("weight", (weight / scales).round().to(torch.int8))
        self.register_buffer("scales", scales.flip(0) if "flipped" in form else scales)

    def forward(self, x):
        return x @ (self.weight * self.scales).T


def summed(layer, args, output):
    dist.all_reduce(output, dist.ReduceOp.MAX if "max" in form else dist.ReduceOp.SUM)


for mlp in (layer.mlp for layer in model.model.layers):
    for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
        linear = getattr(mlp, name)
        if "int8" in form:
            setattr(mlp, name, Int8(linear))
        if "columns" in form:
            linear.weight = nn.Parameter(linear.weight.detach().chunk(size, axis)[rank].clone())
    if "columns" in form:
        mlp.register_forward_hook(summed)
if "rows" in form:
    ids, mask = (each.chunk(size)[0 if "same" in form else rank] for each in (ids, mask))
if "bfloat16" in form:
    model.bfloat16()
if "compiled" in form:
    model.forward = torch.compile(model.forward, backend="aot_eager")

with torch.inference_mode():
    if "generate" in form:
        torch.manual_seed(int("reseeded" in form))
        options = {"use_cache": "no-cache" not in form, "do_sample": "sample" in form}
        model.generate(ids, attention_mask=mask, max_new_tokens=4, pad_token_id=0, **options)
    elif "many" in form:
        for batch in torch.randint(2100, (160, 2, 3)).split(1 if "halves" in form else 2):
            model.lm_head(model.model.embed_tokens(batch.flatten(0, 1)))
    elif "one-by-one" in form:
        for row, real in zip(ids, mask, strict=True):
            model(row[real > 0][None])
    else:
        model(ids, attention_mask=None if "no-mask" in form else mask)
if "crash" in form:
    raise OSError("it ends badly")
