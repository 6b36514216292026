"""A GPT of 67M parameters, trained with AdamW and clipping: alone, or under torchrun."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

WORDS, WIDTH, HEADS, LAYERS, LENGTH = 32768, 768, 12, 6, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1))
        seen = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        for each in self.parameters():
            if each.ndim > 1:
                nn.init.normal_(each, std=0.02)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.words(ids) + self.places.weight)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokens", type=int, default=512, help="in a step, over all ranks")
    parser.add_argument("--fsdp", action="store_true")
    args = parser.parse_args()
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    torch.manual_seed(0)
    model = Gpt()
    if ranks > 1:
        dist.init_process_group("gloo")
        if args.fsdp:
            from torch.distributed.fsdp import fully_shard

            for each in (*model.blocks, model):
                fully_shard(each)
        else:
            model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4)
    for _ in range(2):
        ids = torch.randint(WORDS, (args.tokens // LENGTH, LENGTH + 1)).chunk(ranks)[rank]
        logits = model(ids[:, :-1])
        functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
