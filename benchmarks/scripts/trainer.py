"""Two steps of a tiny Llama under transformers' Trainer, whose time is nearly all imports."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (64, 16))]
arguments = TrainingArguments(
    "checkpoints", per_device_train_batch_size=4, max_steps=2, use_cpu=True, save_strategy="no"
)
Trainer(model, arguments, train_dataset=rows).train()
