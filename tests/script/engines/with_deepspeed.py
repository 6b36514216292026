"""Plain torch, or DeepSpeed at a stage of ZeRO. Gradients are clipped at every step.

With --divide-again, the loss is divided by the number of micro-batches, which the engine does too.
"""

import argparse

import small
import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int)
parser.add_argument("--divide-again", action="store_true")
parser.add_argument("--build", action="store_true")
args = parser.parse_args()

model, loader = small.model(), DataLoader(small.dataset(), small.BATCH)
optimizer = torch.optim.AdamW(small.groups(model), lr=1e-2)
if args.stage is None:
    for ids, labels in loader:
        small.loss_of(model(ids), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
else:
    import deepspeed

    if not args.build:  # its all-reduce through shared memory takes a minute to compile
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl")
    config = {
        "train_batch_size": small.BATCH,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.05,
        "zero_optimization": {
            "stage": args.stage,
            **dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 100_000),
        },
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    mine = slice(engine.global_rank, None, engine.world_size)
    for ids, labels in loader:
        for x, y in zip(ids[mine].chunk(2), labels[mine].chunk(2), strict=True):
            engine.backward(small.loss_of(engine(x), y) / (2 if args.divide_again else 1))
            engine.step()
