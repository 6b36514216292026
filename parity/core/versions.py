"""The releases whose private names are known, and what to say when such a name has moved."""

import importlib.metadata
import traceback
from pathlib import Path

_PACKAGES = ("parity", "tensor_parallel_keras")
_LIBRARIES = ("jax", "keras", "tensorflow", "torch", "transformers")


def moved_name(error: BaseException) -> str:
    """One line, if a module of ours missed a private name in a release that is not tested."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name != "__getattr__"]
    if not frames or not isinstance(error, ImportError | AttributeError):
        return ""
    file = Path(frames[-1].filename)
    if "private" not in file.stem or not set(_PACKAGES) & set(file.parts):
        return ""
    if __name__.partition(".")[0] not in _PACKAGES:  # a probe, in an environment that is not ours
        return ""
    from packaging.requirements import Requirement

    owner = getattr(error, "obj", None)
    module = (
        getattr(owner, "__name__", type(owner).__module__) if owner else getattr(error, "name", "")
    )
    named = [str(module).partition(".")[0], *reversed(file.parts), *file.stem.split("_")]
    if not (library := next((each for each in named if each in _LIBRARIES), None)):
        return ""
    required = map(Requirement, importlib.metadata.requires("keras-parity") or ())
    tested = next(each.specifier for each in required if each.name == library)
    if (installed := importlib.metadata.version(library)) in tested:
        return ""
    return (
        f"{library} {installed} lacks a private name that keras-parity uses "
        f"({str(error).partition(' (')[0]}): pip install '{library}{tested}'"
    )
