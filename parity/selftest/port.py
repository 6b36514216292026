"""A torch model, and its port to Keras: `python port.py FILE [sharded]`, as train.py is run."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

EPSILON, RATE = 1e-5, 0.1


def train(model: nn.Sequential, batches: np.ndarray) -> None:
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for x in torch.from_numpy(batches):
        nn.functional.mse_loss(model(x), x[:, :3]).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_port(weights: list[np.ndarray], batches: np.ndarray, fault: str) -> None:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    options = {} if fault == "default_epsilon" else {"epsilon": EPSILON}
    layers = keras.layers.Dense(12), keras.layers.LayerNormalization(**options)
    model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.Dense(3)])
    model.set_weights([each.T for each in weights])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    for x in batches:
        model.train_on_batch(x, x[:, :3])


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    torch.manual_seed(job["seed"])
    original = nn.Sequential(nn.Linear(8, 12), nn.LayerNorm(12, EPSILON), nn.Linear(12, 3))
    data = np.random.default_rng(job["seed"]).normal(size=(8, 6, 8)).astype("float32")
    if "sharded" in sys.argv[2:]:
        train_port([each.detach().numpy() for each in original.parameters()], data, job["fault"])
    else:
        train(original, data)
