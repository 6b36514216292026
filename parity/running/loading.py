"""Builds a job's subject from its source."""

import contextlib
import importlib
import pickle
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from parity.errors import CaseError, UsageError
from parity.files.layout import read_layout
from parity.jobs import Job, Source
from parity.keras_models import private
from parity.keras_models.specs import as_arrays
from parity.subjects import KerasModel, Subject
from parity.workers import hygiene
from parity.workers.packing import cannot_travel


def import_file(path: Path) -> ModuleType:
    """Run a case file afresh, as a script is run: its folder comes first on the path."""
    hygiene.forget_users_modules()
    name = f"_parity_case_{zlib.crc32(bytes(path))}"
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path[:] = dict.fromkeys([str(path.parent), *sys.path])
    importlib.invalidate_caches()
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        text = error.msg if isinstance(error, SyntaxError) else str(error).strip().split("\n")[0]
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        raise UsageError(f"{path}, line {line}: it does not import: {kind}{text}") from None
    return module


def build_subject(
    job: Job,
    dtype: str | None = None,
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    weights: bool = True,
) -> Subject:
    """A new subject that shares nothing with earlier ones, and is the same in every process.

    Without `weights`, the caller will assign every variable, so a pretrained model's are not read.
    """
    dtype = dtype or job.dtype
    keras.backend.clear_session(free_memory=False)  # layer names count from the start again
    keras.utils.set_random_seed(job.seed_for("build"))
    with scope(), _policy(dtype), private.numpy_initialisers():
        subject = _load(job.case.source, weights)
        if isinstance(subject, keras.Model):
            subject = KerasModel(subject)
        if not isinstance(subject, Subject):
            raise CaseError(
                f"{job.case.name} gave {type(subject).__name__}; a subject is a Keras model, or a "
                "parity.KerasModel, TorchModule, Pair or Derivatives"
            )
        return _complete(job, subject, dtype) if isinstance(subject, KerasModel) else subject


def _load(source: Source, weights: bool) -> Any:
    if source.kind == "pickle":
        try:
            subject = pickle.loads(source.payload)
        except Exception as error:
            raise UsageError(cannot_travel(error)) from None
        return subject if isinstance(subject, Subject | keras.Model) else subject()
    if source.kind == "hub":
        from parity.keras_models import hub

        return hub.load(source.location, weights)
    if source.kind == "keras":
        return _load_saved(source)
    function = getattr(import_file(Path(source.location)), source.function)
    pinned = {} if source.example is None else function.parity_case.examples[source.example]
    return function(**{**pinned, **source.arguments})


def _load_saved(source: Source) -> keras.Model:
    try:
        return keras.saving.load_model(source.location, safe_mode=source.safe_mode)
    except Exception as error:
        text = " ".join(str(error).split())
        if "safe_mode" in text:
            cause = "it holds Python code, such as a Lambda layer's; pass --unsafe if you trust it"
        elif "Could not locate" in text:
            missing = text[text.rindex("Could not locate") :].split(". ")[0]
            cause = f"{missing}; load it in a function beside that class, and run file.py:function"
        else:
            cause = f"Keras can't load it: {text[:300]}"
        raise UsageError(f"{source.location}: {cause}") from None


def _complete(job: Job, subject: KerasModel, dtype: str) -> KerasModel:
    model = subject.model
    if not isinstance(model, keras.Model):
        raise CaseError(f"parity.KerasModel takes a keras.Model, not {type(model).__name__}")
    layers = private.all_layers(model)
    if subject.x is not None and not all(layer.built for layer in layers):
        model(as_arrays(subject.x))
    # A model that was loaded, and not built under the policy, takes no notice of it.
    if dtype.startswith("mixed_") and all(each.dtype_policy.name != dtype for each in layers):
        for layer in layers:
            if layer.dtype_policy.name == "float32" and not isinstance(
                layer, keras.layers.InputLayer
            ):
                layer.dtype_policy = dtype
    return subject if job.layout is None else replace(subject, layout=read_layout(job.layout))


@contextlib.contextmanager
def _policy(name: str) -> Iterator[None]:
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(keras.config.floatx())
