"""Joins the wrapper and its copy, so that the two act as one model.

The copy holds the attributes, and has the model's own methods. Where those reach Keras' `fit`,
`compile` and the like, the call comes back to the wrapper, which knows the mesh.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import keras

from tensor_parallel_keras import keras_private, runtimes, watching_private
from tensor_parallel_keras.exact import reading

Trainer: Any = runtimes.current().Trainer

RUNS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_HANDED_BACK = (
    *RUNS,
    *("compile", "get_metrics_result", "get_weights", "set_weights"),
    *("save", "save_weights", "load_weights", "export", "quantize"),
)
_HUB_WRITERS = (
    *("save_to_preset", "save_task_weights", "save_lora_weights"),
    "export_to_transformers",
)
_SHARED = ("name", "supports_jit")
_OF_THE_CALL = ("activity_regularizer", "autocast", "input_spec", "supports_masking")
"""The wrapper's own stay neutral, or they would apply twice."""


class _BeneathTheModel(keras.Model):
    """Comes after the model's own classes, and before Keras', in the bases of the copy."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = vars(self)[keras_private.WRAPPER]()
        if wrapper is None:
            return super().__call__(*args, **kwargs)
        return wrapper.runtime.on_replicas(self, super().__call__, args, kwargs)

    def stateless_call(self, *args: Any, **kwargs: Any) -> Any:
        with reading.forward_pass():
            return super().stateless_call(*args, **kwargs)


def _handed_back(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(keras.Model, name))
    def method(copy: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if (wrapper := vars(copy)[keras_private.WRAPPER]()) is None:
            raise RuntimeError(f"{copy.name} needs its wrapper for `{name}`, and that is gone.")
        return wrapper._standard(name, *args, **kwargs)

    return method


for _name in _HANDED_BACK:
    setattr(_BeneathTheModel, _name, _handed_back(_name))


class Forwarding(Trainer):
    """A model whose attributes are those of `sharded_model`, once `_join` has been called."""

    @property
    def loss(self) -> Any:
        """On TensorFlow a method of this name would be found before `__getattr__` is asked."""
        return vars(vars(self).get("sharded_model", self)).get("loss")

    @loss.setter
    def loss(self, value: Any) -> None:
        vars(vars(self).get("sharded_model", self))["loss"] = value

    def _catch_up(self, only_news: bool = False) -> None:
        raise NotImplementedError

    def _write(self, write: Callable[[keras.Model], Any]) -> None:
        raise NotImplementedError

    def _join(self, copy: keras.Model) -> None:
        own: Any = type(copy)
        names = {"__module__": own.__module__, keras_private.OWN_CLASS: own}
        bases = (_BeneathTheModel,) if own is keras.Model else (own, _BeneathTheModel)
        object.__setattr__(copy, "__class__", type(own)(own.__name__, bases, names))
        vars(copy)[keras_private.WRAPPER] = weakref.ref(self)
        self.sharded_model = copy  # so that Keras tracks it
        for name in (*watching_private.trainer_state(), *_SHARED):
            vars(copy).setdefault(name, self.__dict__.pop(name, None))
        self.__dict__.update(sharded_model=copy, _joined=True)

    def _own(self, name: str) -> Callable[..., Any] | None:
        """The model's version of one of Keras' methods, if it has one."""
        method = getattr(self.sharded_model, name)
        inherited = getattr(method, "__func__", None) is getattr(_BeneathTheModel, name)
        return None if inherited else method

    def __getattr__(self, name: str) -> Any:
        if not self._forwards(name):
            inherited = getattr(super(), "__getattr__", None)  # torch keeps submodules apart
            return inherited(name) if inherited else object.__getattribute__(self, name)
        if name.startswith("_") or not watching_private.is_setting(name):
            return getattr(self.sharded_model, name)
        self._catch_up(only_news=True)
        value = getattr(self.sharded_model, name)
        if isinstance(value, types.MethodType) and value.__self__ is self.sharded_model:
            return self._to_files(value) if name in _HUB_WRITERS else self._on_the_mesh(value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name in vars(self) or isinstance(getattr(type(self), name, None), property)
        if not self._forwards(name) or (ours and name not in _OF_THE_CALL):
            super().__setattr__(name, value)
            return
        if watching_private.is_setting(name):
            self._catch_up(only_news=True)
        if callable(getattr(type(self), name, None)):
            self._replace_method(name, value)
        else:
            setattr(self.sharded_model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self) or not self._forwards(name):
            super().__delattr__(name)
        else:
            delattr(self.sharded_model, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.sharded_model)})

    def _replace_method(self, name: str, method: Any) -> None:
        """It may call the method that it replaces, so it goes in front of that, on the wrapper."""
        steps = ("train_step", "test_step", "predict_step")
        if name == "call" or (name not in steps and any(map(self._own, steps))):
            raise AttributeError(
                f"The model's own code would not see another `{name}` on the wrapper. Set it "
                "before wrapping, or on the wrapper's `sharded_model`."
            )
        self.__dict__[name] = method

    def _forwards(self, name: str) -> bool:
        return "_joined" in vars(self) and not name.startswith(("__", *keras_private.CHECKPOINT))

    def _to_files(self, method: Callable[..., Any]) -> Callable[..., None]:
        """As `save` does: one process writes, from an unsplit model of the original class."""

        @functools.wraps(method)
        def write(*args: Any, **kwargs: Any) -> None:
            self._write(lambda model: getattr(model, method.__name__)(*args, **kwargs))

        return write

    def _on_the_mesh(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._catch_up(only_news=True)
            return self.runtime.run(method, *args, **kwargs)

        return run
