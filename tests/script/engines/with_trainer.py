"""A small Llama under transformers' Trainer. The batch is 8 sequences of unequal lengths.

With --mean-of-means, the loss is a mean over each micro-batch's own tokens.
"""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--mean-of-means", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--resume")
parser.add_argument("--only-model", action="store_true")
parser.add_argument("--evaluate", action="store_true")
args = parser.parse_args()

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
model = LlamaForCausalLM(
    LlamaConfig(**sizes, **heads, pad_token_id=0, attn_implementation=args.attention)
)
data = [torch.randint(1, 99, (int(length),)) for length in torch.randint(4, 16, (64,))]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0).long(),
        "labels": ids.where(ids > 0, -100),
    }


arguments = TrainingArguments(
    output_dir="checkpoints",
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)) // args.accumulate,
    gradient_accumulation_steps=args.accumulate,
    learning_rate=1e-3,
    weight_decay=0.1,
    max_steps=6,
    save_steps=1,
    save_only_model=args.only_model,
    eval_strategy="steps" if args.evaluate else "no",
    eval_steps=1,
    per_device_eval_batch_size=4,
    bf16=args.bf16,
    tf32=args.bf16,
    report_to=[],
    remove_unused_columns=False,
)
trainer = Trainer(model, arguments, collate, data, data[:11])
trainer.model_accepts_loss_kwargs = not args.mean_of_means
trainer.train(args.resume)
