"""The model and the data of the scripts that bring none of their own."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH = 8


def model():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 33, batch_first=True)
    return nn.Sequential(nn.Embedding(31, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 31))


def dataset():
    ids = torch.randint(31, (128, 7), generator=torch.Generator().manual_seed(1))
    return TensorDataset(ids, ids.flip(1))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def groups(model):
    """Only the matrices decay."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == m] for m in (True, False))
    return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
