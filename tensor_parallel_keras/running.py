"""Keras' methods for training and saving, on a copy that is split."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import keras
import numpy as np

from tensor_parallel_keras import keras_private, saving, streaming, watching_private
from tensor_parallel_keras.following import AfterOtherCallbacks
from tensor_parallel_keras.forwarding import RUNS, Forwarding

_MAKERS = ("make_train_function", "make_test_function", "make_predict_function")


def _as_the_model_does(name: str) -> Callable[..., Any]:
    """It goes through the model's own version, if any, and from there to `_standard`."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: "Running", *args: Any, **kwargs: Any) -> Any:
        if name == "compile":
            self._follows_compile = False
        if name in ("set_weights", "load_weights"):
            self._follower.forget_assignments()
        self._catch_up()
        result = getattr(self.sharded_model, name)(*args, **kwargs)
        if name == "compile":
            self._adapt_held_optimizers()
        return result

    return method


def _of_the_copy(name: str) -> property:
    return property(
        lambda self: getattr(self._current, name),
        lambda self, value: setattr(self._current, name, value),
    )


class Running(Forwarding):
    compile = _as_the_model_does("compile")
    fit = _as_the_model_does("fit")
    evaluate = _as_the_model_does("evaluate")
    predict = _as_the_model_does("predict")
    train_on_batch = _as_the_model_does("train_on_batch")
    test_on_batch = _as_the_model_does("test_on_batch")
    predict_on_batch = _as_the_model_does("predict_on_batch")
    get_weights = _as_the_model_does("get_weights")
    set_weights = _as_the_model_does("set_weights")
    save = _as_the_model_does("save")
    save_weights = _as_the_model_does("save_weights")
    load_weights = _as_the_model_does("load_weights")
    export = _as_the_model_does("export")

    layers = _of_the_copy("layers")
    variables = _of_the_copy("variables")
    weights = _of_the_copy("weights")
    trainable_variables = _of_the_copy("trainable_variables")
    non_trainable_variables = _of_the_copy("non_trainable_variables")
    trainable_weights = _of_the_copy("trainable_weights")
    non_trainable_weights = _of_the_copy("non_trainable_weights")
    metrics = _of_the_copy("metrics")
    trainable = _of_the_copy("trainable")
    dtype_policy = _of_the_copy("dtype_policy")

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._in_a_run = self._catching_up = False
        self._follows_compile = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._catch_up(only_news=True)
        return super().__call__(*args, **kwargs)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        with self.runtime.host():  # the next use puts it on the mesh
            return self._current.add_weight(*args, **kwargs)

    def reset_metrics(self) -> None:
        self.sharded_model.reset_metrics()

    def get_metrics_result(self) -> dict[str, Any]:
        return self.sharded_model.get_metrics_result()

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        arguments = x, y, y_pred, sample_weight, training
        return keras_private.loss_through(self._current, self, *arguments)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self.sharded_model.compute_metrics(x, y, y_pred, sample_weight)

    def train_step(self, *args: Any) -> Any:
        return (self._own("train_step") or super().train_step)(*args)

    def test_step(self, *args: Any) -> Any:
        return (self._own("test_step") or super().test_step)(*args)

    def predict_step(self, *args: Any) -> Any:
        return (self._own("predict_step") or super().predict_step)(*args)

    def make_train_function(self, force: bool = False) -> Any:
        self.runtime.check_trainable(self.sharded_model)
        for optimizer in saving.held_optimizers(self.sharded_model):
            self._check_optimizer(optimizer)
        self._adapt_held_optimizers()
        return super().make_train_function(force)

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("A split model cannot be quantised. Use its `original_model`.")

    @property
    def _current(self) -> keras.Model:
        """The copy. In a run Keras reads it at times when it must not change."""
        if not self._in_a_run:
            self._catch_up()
        return self.sharded_model

    def _catch_up(self, only_news: bool = False) -> None:
        """`only_news` spares the steps of a run from looking through the whole original."""
        if self._catching_up or watching_private.inside_a_call():
            return
        if not (only_news and self._in_a_run) or self._follower.has_news:
            with keras_private.attribute(self, "_catching_up", True):
                self._take_changes()

    def _take_changes(self) -> None:
        raise NotImplementedError

    def _standard(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Keras' own method, as it must be done on the mesh."""
        if name in RUNS:
            return self._run(name, *args, **kwargs)
        if name in ("save", "save_weights", "export"):
            write = self._write if name == "export" else functools.partial(streaming.write, self)
            return write(lambda model: getattr(keras.Model, name)(model, *args, **kwargs))
        methods: dict[str, Callable[..., Any]] = {
            "compile": self._compile,
            "get_metrics_result": super().get_metrics_result,
            "get_weights": self._get_weights,
            "set_weights": self._set_weights,
            "load_weights": self._load_weights,
            "quantize": self.quantize,
        }
        return methods[name](*args, **kwargs)

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if makers := [each for each in _MAKERS if self._own(each)]:
            raise NotImplementedError(
                f"{self.name} has a `{makers[0]}` of its own, which knows nothing of the shards. "
                "Put that code in its `train_step`, `test_step` or `predict_step`."
            )
        self._catch_up()
        run = getattr(super(), name)
        with keras_private.attribute(self, "_in_a_run", True):
            if name.endswith("on_batch"):
                return run(*args, **kwargs)
            given = inspect.signature(getattr(keras.Model, name)).bind(self, *args, **kwargs)
            with self._following(given.arguments.get("callbacks")) as callbacks:
                given.arguments["callbacks"] = callbacks
                return run(*given.args[1:], **given.kwargs)

    @contextmanager
    def _following(self, callbacks: Any) -> Iterator[Any]:
        ours = AfterOtherCallbacks(self)
        if not isinstance(callbacks, keras.callbacks.CallbackList):
            yield [*keras.tree.flatten(callbacks or []), ours]
        elif any(isinstance(each, AfterOtherCallbacks) for each in callbacks.callbacks):
            yield callbacks  # `fit` hands its own to `evaluate`
        else:
            with keras_private.with_callback(callbacks, ours):
                yield callbacks

    def _compile(self, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> None:
        if isinstance(optimizer, keras.Optimizer):
            self._check_optimizer(optimizer)
            for each in saving.optimizers_in(optimizer):
                keras_private.copy_decay_exclusions(each, each, self._follower.variables)
        super().compile(optimizer, *args, **kwargs)
        self._follows_compile = False
        self._follower.follow_optimizer(None, self.optimizer)

    def _adapt_held_optimizers(self) -> None:
        for optimizer in saving.held_optimizers(self.sharded_model):
            self.runtime.adapt(optimizer)

    def _check_optimizer(self, optimizer: keras.Optimizer) -> None:
        ours = set(map(id, self.variables))
        if any(id(v) not in ours for v in keras_private.optimized_variables(optimizer)):
            raise ValueError(
                f"The optimizer {optimizer.name} was built for another model's variables. Pass a "
                "new one. To go on from its state, wrap the compiled model and skip `compile`."
            )

    def _get_weights(self) -> list[np.ndarray]:
        return [self.runtime.fetch(weight.value) for weight in self.weights]

    def _set_weights(self, weights: Sequence[np.ndarray]) -> None:
        with self.runtime.scope():
            super().set_weights(weights)

    def _load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Read any file of the wrapped model, and its optimizer state if this one is compiled."""
        if self.compiled and self.optimizer is not None and not self.optimizer.built:
            with self.runtime.scope():
                self.optimizer.build(self.trainable_variables)
        streaming.read(self, lambda it: keras.Model.load_weights(it, filepath, *args, **kwargs))

    def _write(self, write: Callable[[keras.Model], Any]) -> None:
        """An ordinary file of the wrapped model. Every process must call it."""
        model = saving.unsplit(self)
        try:
            if 0 in self.runtime.ranks:
                with self.runtime.host():
                    write(model)
        finally:
            self.runtime.barrier()
