"""The catalogue keeps up with Keras, and its cases are well formed."""

import ast
import functools
import importlib.util
import inspect
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

import parity
from parity.core.axes import installed_backends

CASES = Path(__file__).parents[1] / "cases"
# Any backend would do, but torch builds a model without compiling anything.
on_one_backend = pytest.mark.on_backends(
    "torch" if "torch" in installed_backends() else next(iter(installed_backends()), "torch")
)
NO_CASE = {"FlaxLayer": "a JaxLayer that needs flax, which is not a dependency"}


def catalogue():
    """Every case function."""
    with mock.patch.object(sys, "path", [str(CASES), *sys.path]):
        files = [runpy.run_path(str(path)) for path in sorted(CASES.glob("[!_]*.py"))]
    values = [value for names in files for value in names.values() if inspect.isfunction(value)]
    return [value for value in values if hasattr(value, "parity_case")]


def catalogue_ops():
    return {function.parity_case.op for function in catalogue()}


def subclasses_in(module, base):
    classes = {value for value in vars(module).values() if inspect.isclass(value)}
    return {cls.__name__: cls for cls in classes if issubclass(cls, base) and cls is not base}


@functools.cache
def class_nodes(module):
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def calls_in(cls):
    """(callee, keywords) of each call in this layer's own source, and in its bases' below Layer."""
    import keras

    for base in set(cls.__mro__) - set(keras.Layer.__mro__):
        for node in ast.walk(class_nodes(base.__module__)[base.__name__]):
            if isinstance(node, ast.Call):
                callee = ast.unparse(node.func).rpartition(".")[2]
                yield callee, {each.arg: ast.unparse(each.value) for each in node.keywords}


def layers_with_weights():
    """Read from their source, since no one set of arguments builds them all."""
    import keras

    classes = subclasses_in(keras.layers, keras.Layer)
    calls = {name: list(calls_in(cls)) for name, cls in classes.items()}
    owners = {
        name
        for name in classes
        for callee, keywords in calls[name]
        if callee in ("add_weight", "Variable") and keywords.get("trainable") != "False"
    }
    makers = {name for name in classes if any(callee in owners for callee, _ in calls[name])}
    wrappers = {
        name
        for name, cls in classes.items()
        for base in cls.__mro__
        if {"layer", "cell", "cells"} & set(inspect.signature(base.__init__).parameters)
    }
    abstract = {name for name, cls in classes.items() if cls.call is keras.Layer.call}
    return (owners | makers | wrappers) - abstract


def layer_names(layer):
    return {type(each).__name__ for each in layer._flatten_layers()}


@on_one_backend
def test_every_layer_with_trainable_weights_has_a_case():
    found = layers_with_weights()
    assert {"Dense", "Conv3D", "MultiHeadAttention", "ConvLSTM2D", "Bidirectional"} <= found
    assert not {"Dropout", "Normalization", "Wrapper"} & found
    assert found - catalogue_ops() == set(NO_CASE)


@on_one_backend
def test_every_optimizer_has_a_case():
    import keras

    found = set(subclasses_in(keras.optimizers, keras.Optimizer))
    assert {"SGD", "Muon"} <= found
    assert found - catalogue_ops() == set()


@on_one_backend
def test_there_are_sixty_ops_and_each_case_has_strategies_and_an_example():
    assert len(catalogue_ops()) >= 60
    for function in catalogue():
        case = function.parity_case
        assert case.strategies and case.examples, function.__name__


@on_one_backend
def test_every_pinned_case_builds_and_holds_the_class_that_its_op_names(backend):
    import keras

    layers = subclasses_in(keras.layers, keras.Layer)
    optimizers = subclasses_in(keras.optimizers, keras.Optimizer)
    built = 0
    for function in catalogue():
        case = function.parity_case
        if backend not in (case.options.backends or [backend]):
            continue
        if not all(map(importlib.util.find_spec, case.options.needs)):
            continue
        for arguments in [{}, *case.examples]:
            subject = function(**arguments)
            if isinstance(subject, keras.Model):
                subject = parity.KerasModel(subject)
            if not isinstance(subject, parity.KerasModel):
                continue
            label = f"{function.__name__}({arguments})"
            assert subject.model.built and subject.model.trainable_weights, label
            assert case.op not in layers or case.op in layer_names(subject.model), label
            assert case.op not in optimizers or type(subject.optimizer).__name__ == case.op, label
            built += 1
    assert built >= 120


@pytest.mark.parametrize("location", ["hf://gpt2", "hf://a/b/c", "hf://"])
def test_a_hub_location_needs_an_owner_and_a_name(location):
    from parity.frameworks.keras import hub

    with pytest.raises(parity.UsageError, match="hf://owner/name"):
        hub.load(location)


def test_without_keras_hub_the_error_names_the_extra(monkeypatch):
    from parity.frameworks.keras import hub

    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(parity.UsageError, match=r"keras-parity\[hub\]"):
        hub.load("hf://owner/name")
