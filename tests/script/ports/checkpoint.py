"""What both sides of a port share: the words that choose their form, the weights and the data.

Import it after the framework: later runs are copies of the first as it was then.
"""

import zlib
from pathlib import Path

import numpy as np

FORM = set(Path("form.txt").read_text().split())
VOCABULARY, LENGTH, WIDTH, HEADS, INNER, RATE = 40, 6, 16, 4, 24, 0.05
HEAD = WIDTH // HEADS
EPSILON = 1e-8 if "usual-epsilon" in FORM else 1e-30
_rng = np.random.default_rng(0)
TOKENS, TARGETS = _rng.integers(1, VOCABULARY, (2, 8, 5, LENGTH))


def stored(name, *shape):
    """As from a file, under torch's name and in its layout. A `fresh` model has constants."""
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.2, shape)
    if "fresh" in FORM and len(shape) == 1:
        values *= 0
    is_scale = len(shape) == 1 and name.endswith("weight")
    return (values + is_scale).astype("float32")


def train_in_torch(model, logits_of):
    import torch

    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.from_numpy(stored(name, *weight.shape)))
    if "adam" in FORM:
        optimizer = torch.optim.Adam(model.parameters(), RATE, eps=EPSILON)
    else:
        optimizer = torch.optim.SGD(model.parameters(), RATE)
    for tokens, targets in zip(torch.from_numpy(TOKENS), torch.from_numpy(TARGETS), strict=True):
        optimizer.zero_grad()
        logits = logits_of(tokens)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        optimizer.step()


def train_in_keras(model):
    import keras

    rate = RATE * (1.1 if "fast" in FORM else 1)
    if "adam" in FORM:
        optimizer = keras.optimizers.Adam(rate, epsilon=EPSILON)
    else:
        optimizer = keras.optimizers.SGD(rate)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for tokens, targets in zip(TOKENS, TARGETS, strict=True):
        model.train_on_batch(tokens, targets)
