"""A tiny GPT-2 or Llama from transformers."""

import torch  # noqa: F401
import transformers
from checkpoint import FORM, HEADS, INNER, LENGTH, VOCABULARY, WIDTH, train_in_torch

if "llama" in FORM:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
    )
else:
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=LENGTH,
        n_embd=WIDTH,
        n_inner=INNER,
        n_layer=2,
        n_head=HEADS,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )
model = transformers.AutoModelForCausalLM.from_config(config)
train_in_torch(model, lambda tokens: model(tokens, use_cache=False).logits)
