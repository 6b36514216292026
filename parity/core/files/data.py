"""`--data`: named arrays in a .npz, .npy or .safetensors file. None of them can run code."""

import re
import tokenize
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from parity.core.errors import UsageError
from parity.core.files.text import require_file

MAX_BYTES = 1 << 30


def read_data(path: Path) -> dict[str, np.ndarray]:
    """The inputs by name, and `y`. A .npy file holds the only input."""
    require_file(path)
    kind = path.suffix.lower()
    if kind not in (".npz", ".npy", ".safetensors"):
        raise UsageError(f"{path}: data must be a .npz, .npy or .safetensors file")
    try:
        arrays = _load(path, kind)
    except UsageError:
        raise
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        OverflowError,
        RuntimeError,  # an encrypted archive, or one compressed in an unknown way
        SyntaxError,
        TypeError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        cause = "it holds Python objects, or no arrays" if "pickle" in str(error) else error
        raise UsageError(f"{path}: it can't be read as a {kind} file: {cause}") from None

    if not arrays.keys() - {"y"}:
        raise UsageError(f"{path}: it holds no input")
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or not (
            array.dtype.kind in "biuf" or array.dtype == ml_dtypes.bfloat16
        ):
            raise UsageError(f"{path}: {name} is not an array of real numbers")
        if not array.ndim or not array.size:
            raise UsageError(f"{path}: {name} has shape {array.shape}, and so no samples")
        if np.isnan(array).any():
            raise UsageError(f"{path}: {name} holds NaN")
    if len(set((lengths := {name: len(array) for name, array in arrays.items()}).values())) > 1:
        raise UsageError(f"{path}: its arrays hold different numbers of samples: {lengths}")
    return {name: np.asarray(a, a.dtype.newbyteorder("=")) for name, a in arrays.items()}


def _load(path: Path, kind: str) -> dict[str, np.ndarray]:
    size = path.stat().st_size
    if zipfile.is_zipfile(path) and kind == ".npz":
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise UsageError(
            f"{path}: it holds {size / 2**30:.1f} GiB; the limit is 1 GiB, as one batch"
        )
    if kind == ".safetensors":
        with safetensors.safe_open(path, "numpy") as stored:
            for name in stored.keys():  # noqa: SIM118
                if not re.fullmatch(
                    r"BOOL|BF16|[FIU](16|32|64)|[IU]8", kind := stored.get_slice(name).get_dtype()
                ):
                    raise UsageError(f"{path}: {name} has the dtype {kind}: save it as float32")
        return safetensors.numpy.load_file(path)
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
