"""A block with torch's own attention layer."""

from torch import nn

# isort: split
from checkpoint import HEADS, INNER, VOCABULARY, WIDTH, train_in_torch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.fc = nn.Linear(WIDTH, INNER)
        self.head = nn.Linear(INNER, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.norm(x + self.attn(x, x, x, need_weights=False)[0])
        return self.head(nn.functional.gelu(self.fc(x)))


model = Block()
train_in_torch(model, model)
