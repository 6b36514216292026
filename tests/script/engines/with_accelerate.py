"""accelerate's usual loop. With --fast-schedule, the scheduler advances once for each process."""

import argparse

import small
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--fast-schedule", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=args.accumulate)
model, size = small.model(), accelerator.num_processes
loader = DataLoader(small.dataset(), small.BATCH // size // args.accumulate)
optimizer = torch.optim.AdamW(small.groups(model), lr=1e-2)
total = 10 * (1 if args.fast_schedule else size)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

for ids, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(small.loss_of(model(ids), labels))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
