"""A small convolutional network, in the framework that its argument names."""

import sys

import numpy as np
import torch
from checkpoint import FORM, RATE, stored

IMAGES = np.random.default_rng(1).standard_normal((8, 5, 3, 6, 6), np.float32)
KERNEL, HEAD = stored("conv.weight", 8, 3, 3, 3), stored("head.weight", 2, 8)

if sys.argv[1] == "torch":
    from torch import nn

    conv, head = nn.Conv2d(3, 8, 3, bias=False), nn.Linear(8, 2, bias=False)
    conv.weight.data, head.weight.data = torch.tensor(KERNEL), torch.tensor(HEAD)
    model = nn.Sequential(conv, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for images in torch.from_numpy(IMAGES):
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
else:
    import keras
    from keras import layers

    conv, head = (
        layers.Conv2D(8, 3, activation="tanh", use_bias=False),
        layers.Dense(2, use_bias=False),
    )
    model = keras.Sequential([keras.Input((6, 6, 3)), conv, layers.GlobalAvgPool2D(), head])
    model.set_weights([KERNEL.T if "mirrored" in FORM else KERNEL.transpose(2, 3, 1, 0), HEAD.T])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    for images in IMAGES:
        model.train_on_batch(images.transpose(0, 2, 3, 1), np.zeros((5, 2), "float32"))
