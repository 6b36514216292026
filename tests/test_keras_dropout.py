"""The switch that cases and scripts share."""

import numpy as np
import pytest

pytestmark = pytest.mark.on_backends("torch")


def test_a_script_is_told_each_rate_that_was_switched_off():
    import keras

    from parity.subjects.script.probe.keras.trainer_private import turn_dropout_off

    layers = keras.layers
    dropout, noise = layers.Dropout(0.2), layers.GaussianNoise(1)
    lstm = layers.LSTM(3, dropout=0.1, recurrent_dropout=0.3)
    dense = layers.Dense(2)
    dense.rate = 0.5  # it draws nothing, so this is no dropout
    model = keras.Sequential(
        [keras.Input((4, 3)), dropout, layers.Dropout(0.0), noise, lstm, dense]
    )

    watched = [model, dropout, noise, lstm, dense]
    assert turn_dropout_off(watched) == {1: [0.2], 2: [1.0], 3: [0.1, 0.3]}
    assert (turn_dropout_off(watched), dense.rate) == ({}, 0.5)
    x = np.ones((2, 4, 3), np.float32)
    assert keras.ops.all(model(x, training=True) == model(x))


def test_a_case_also_silences_a_layer_that_has_no_rate():
    import keras

    from parity.frameworks.keras import dropout

    drawing = [keras.layers.RandomFlip(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4, 4, 1)), *drawing, keras.layers.Dropout(0.0)])
    assert set(dropout.random_layers(model)) == set(drawing)

    dropout.silence_random_layers(model)
    x = np.arange(128, dtype=np.float32).reshape(8, 4, 4, 1)
    assert keras.ops.all(model(x, training=True) == x)
