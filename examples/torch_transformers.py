"""transformers models under their own tensor-parallel plans, and a live bug of 5.27.1.

    parity run examples/torch_transformers.py                   # both pass
    parity run examples/torch_transformers.py --accumulate 2    # Qwen3 fails

Qwen3's `q_norm` and `k_norm` sum their gradient over the ranks after every backward pass. What they
sum is the accumulated gradient, so earlier micro-batches are summed again.
"""

import parity

TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


@parity.case(backend="torch", needs="transformers")
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**TINY))


@parity.case(backend="torch", needs="transformers")
def qwen3():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    return Qwen3ForCausalLM(Qwen3Config(**TINY))
