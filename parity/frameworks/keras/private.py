"""Every use of Keras' private names by the harness."""

import random
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import keras
import numpy as np
from keras.src import backend
from keras.src.backend.common import global_state, masking
from keras.src.initializers import random_initializers
from keras.src.random import seed_generator
from keras.src.utils import rng_utils


def restore_names_for_keras_hub() -> None:
    """keras-hub 0.32 imports these from where they were before Keras 3.16."""
    for name in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(name, getattr(masking, name))


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    return list(model._flatten_layers())


def all_metrics(model: keras.Layer) -> list[keras.Metric]:
    return [*model.metrics, *(each for layer in all_layers(model) for each in layer._metrics)]


def attributes(layer: keras.Layer) -> dict[str, Any]:
    """Without TensorFlow's records for its checkpoints, which list the others again."""
    return {name: value for name, value in vars(layer).items() if not name.startswith("_self_")}


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_seeds(layer: keras.Layer) -> list[keras.Variable]:
    return [generator.state for generator in layer._seed_generators]


def untracked_slots(optimizer: keras.Optimizer) -> list[tuple[str, keras.Variable]]:
    """Inside a LossScaleOptimizer, Keras loses track of a bare variable, such as Nadam's."""
    tracked = set(map(id, optimizer.variables))
    return [
        (name.lstrip("_"), value)
        for name, value in vars(getattr(optimizer, "inner_optimizer", optimizer)).items()
        if isinstance(value, keras.Variable) and id(value) not in tracked
    ]


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def has_schedule(optimizer: keras.Optimizer) -> bool:
    return not isinstance(optimizer._learning_rate, keras.Variable)


def consumers(tensor: keras.KerasTensor) -> list[Any]:
    """The operations that take a functional model's input."""
    history = getattr(tensor, "_keras_history", None)
    return [node.operation for node in history.operation._outbound_nodes] if history else []


def keep_mask(source: Any, target: Any) -> None:
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(target, mask)


def loss_weights(model: keras.Model) -> Any:
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def build_symbolically(model: keras.Model, batch: tuple[Any, ...]) -> None:
    model._symbolic_build(data_batch=batch)


def finish_building(model: keras.Model) -> None:
    """On torch, weights that were added late become parameters here, or are never zeroed."""
    model._post_build()


def reset_global_seed() -> None:
    """What `set_random_seed` does to Keras' own generator. The rest of it is slow."""
    random.seed(0)
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, None)


def use_as_global(generator: keras.random.SeedGenerator) -> None:
    """For the draws that are given no seed."""
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, generator)


def set_global_seed(seed: int) -> None:
    """Keras' own part of `set_random_seed`: the other generators go on from where they are."""
    global_state.set_global_attribute(rng_utils.GLOBAL_RANDOM_SEED, seed)
    global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, None)


def takes_training(layer: keras.Layer) -> bool:
    return bool(layer._call_has_training_arg)


def training_loss(model: keras.Model, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any]:
    """The loss and the outputs, computed as in `train_step`."""
    outputs = model(x, training=True) if takes_training(model) else model(x)
    loss = model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=True)
    return loss, outputs


def recast(variable: keras.Variable, dtype: str) -> None:
    value = keras.ops.convert_to_numpy(variable.value).astype(dtype)
    variable._dtype, variable._value = dtype, None
    variable._initialize(value)


def float64_kept() -> AbstractContextManager[Any]:
    """`ops.cast(x, "float32")` leaves a float64 tensor as it is: its authors meant to widen."""
    real, name = backend.ops.core.cast, keras.backend.standardize_dtype

    def cast(x: Any, dtype: Any) -> Any:
        is_tensor = isinstance(x, keras.Variable) or keras.ops.is_tensor(x)
        narrows = is_tensor and (name(x.dtype), name(dtype)) == ("float64", "float32")
        return real(x, "float64" if narrows else dtype)

    return patch.object(backend.ops.core, "cast", cast)


def assign_unchecked(variable: keras.Variable, tensor: Any) -> None:
    """Nothing that watches the variable's assignments sees it."""
    type(variable)._direct_assign(variable, tensor)


def forget_last_step(model: keras.Model) -> None:
    """On jax, a model keeps the arrays that its last step returned."""
    if getattr(model, "_jax_state", None):
        model._jax_state = None


class _NumpyDraws:
    """Stands in for `keras.random` in the initialisers."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return _tensor(_generator(seed).standard_normal(shape, np.float32) * stddev + mean, dtype)

    def truncated_normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        rng = _generator(seed)
        values = np.asarray(rng.standard_normal(shape, np.float32))
        while count := int((far := np.abs(values) > 2).sum()):
            values[far] = rng.standard_normal(count, np.float32)
        return _tensor(values * stddev + mean, dtype)

    def uniform(
        self, shape: Any, minval: Any = 0.0, maxval: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return _tensor(
            _generator(seed).random(shape, np.float32) * (maxval - minval) + minval, dtype
        )


class _NoDraws(_NumpyDraws):
    def normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = None, seed: Any = None
    ) -> Any:
        return keras.ops.zeros(shape, dtype)

    truncated_normal = normal


def _generator(seed: Any) -> np.random.Generator:
    if isinstance(seed, keras.random.SeedGenerator):
        return np.random.default_rng(np.abs(keras.ops.convert_to_numpy(seed.next())))
    return np.random.default_rng(np.random.randint(2**31) if seed is None else abs(seed))


def _tensor(values: Any, dtype: Any) -> Any:
    dtype = keras.backend.standardize_dtype(dtype)
    return keras.ops.convert_to_tensor(np.asarray(values).astype(dtype), dtype)


def numpy_initialisers(blank: bool = False) -> AbstractContextManager[Any]:
    """Draw new weights in NumPy: they are the same on every backend, and jax compiles nothing.

    `blank` is for weights that will all be overwritten.
    """
    draws = (_NoDraws if blank else _NumpyDraws)(random_initializers.random)
    return patch.object(random_initializers, "random", draws)
