"""Pretrained models, judged whole: the time, and the peak memory over all processes.

    python benchmarks/pretrained.py distilgpt2 jax
    python benchmarks/pretrained.py smollm2 torch
    python benchmarks/pretrained.py smollm2-transformers torch    # needs `transformers`

The first two go through keras-hub and our engine, and the last is a `TorchModule`.
"""

import argparse
import contextlib

from usage import Usage

import parity
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh
from parity.session.executor import Executor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A sharded model should compute what the model on one device computes, up to rounding errors.",
    "The capital of France is Paris, and the river that flows through it is called the Seine.",
]


def smollm2():
    import torch
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel as Column
    from torch.distributed.tensor.parallel import RowwiseParallel as Row
    from torch.distributed.tensor.parallel import parallelize_module
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def parallelize(copy, mesh):
        plan = {
            "model.embed_tokens": Row(input_layouts=Replicate()),
            "model.layers.*.self_attn.[qkv]_proj": Column(),
            "model.layers.*.self_attn.o_proj": Row(),
            "model.layers.*.mlp.gate_proj": Column(),
            "model.layers.*.mlp.up_proj": Column(),
            "model.layers.*.mlp.down_proj": Row(),
            "lm_head": Column(output_layouts=Replicate()),
        }
        parallelize_module(copy, mesh, plan)
        copy.lm_head.weight = copy.model.embed_tokens.weight  # parallelize_module unties them
        return copy

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(TEXTS, max_length=16, truncation=True, return_tensors="pt").input_ids
    return parity.TorchModule(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False),
        parallelize,
        inputs={"input_ids": ids, "labels": ids, "use_cache": False},
        loss=lambda output: output.loss,
    )


def judged(model, backend):
    if model == "smollm2-transformers":
        return parity.check(smollm2, backend=backend, world_size=3, timeout=3600)
    name, ranks = {"distilgpt2": ("distilbert/distilgpt2", 2), "smollm2": (MODEL, 3)}[model]
    case = Case("", name, name, name, Source("hub", f"hf://{name}"))
    with contextlib.closing(Executor(timeout=3600)) as executor:
        return executor.run(Job(case, backend, mesh=Mesh.of_size(ranks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=["distilgpt2", "smollm2", "smollm2-transformers"])
    parser.add_argument("backend", choices=["jax", "tensorflow", "torch"])
    options = parser.parse_args()
    with Usage() as usage:
        result = judged(options.model, options.backend)
    print(result)
    print(usage)
    raise SystemExit(result.status != "pass")


if __name__ == "__main__":
    main()
