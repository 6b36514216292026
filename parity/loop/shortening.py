"""`--layers`: a copy of a model on the hub that has only its first and last blocks."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors asks NumPy for "bfloat16" by name)
from safetensors import safe_open
from safetensors.numpy import save_file

from parity.core.errors import UsageError
from parity.core.files.cache import cache_folder

_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_IN_A_BLOCK = re.compile(r"((?:[^.]*[^.\d][^.]*\.)+)(\d+)(\..+)")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def shortened(location: str, layers: int) -> Path:
    """The folder of the copy, which is made once. Only the files that it needs are downloaded."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UsageError(
            "--layers needs huggingface-hub: pip install 'keras-parity[hub]'"
        ) from None

    def fetch(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(location.removeprefix("hf://"), name))
        except errors.EntryNotFoundError:
            return None
        except OSError as error:
            raise UsageError(
                f"can't load {location}: {' '.join(str(error).split())[:300]}"
            ) from None

    if not (config := fetch("config.json")):
        raise UsageError(f"can't load {location}: it has no config.json that can be reached")
    mark = hashlib.sha256(bytes(config)).hexdigest()[:12]  # the path has the revision in it
    folder = cache_folder("models") / f"{location.rpartition('/')[2]}-{layers}-{mark}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            write_copy(fetch, layers, draft)
            if not folder.exists():  # another worker may have been quicker
                draft.rename(folder)
        except UsageError as error:
            raise UsageError(f"{location}: {error}") from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def write_copy(fetch: Callable[[str], Path | None], layers: int, folder: Path) -> None:
    def needed(name: str) -> Path:
        if not (path := fetch(name)):
            raise UsageError(f"--layers needs its {name}")
        return path

    config = json.loads(needed("config.json").read_bytes())
    if index := fetch(_INDEX):
        files = json.loads(index.read_bytes())["weight_map"]
    else:
        files = dict.fromkeys(safe_open(needed(_WHOLE), "numpy").keys(), _WHOLE)
    own = config.get("text_config", config)
    if not (depth := next((own[name] for name in _DEPTHS if name in own), None)):
        raise UsageError(f"its config.json has none of {', '.join(_DEPTHS)}")
    if layers >= depth:
        raise UsageError(f"it has only {depth} blocks: leave out --layers {layers}")
    kept = [*range(layers - layers // 2), *range(depth - layers // 2, depth)]
    own |= _settings_for(own, depth, kept)
    names = _new_names(files, depth, kept)
    written: dict[str, str] = {}
    for number, file in enumerate(dict.fromkeys(files[name] for name in names)):
        stored, part = safe_open(needed(file), "numpy"), f"part-{number}.safetensors"
        tensors = {new: stored.get_tensor(old) for old, new in names.items() if files[old] == file}
        save_file(tensors, folder / part, stored.metadata())
        written |= dict.fromkeys(tensors, part)
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": written}))
    (folder / "config.json").write_text(json.dumps(config))


def _settings_for(config: dict[str, Any], depth: int, kept: list[int]) -> dict[str, Any]:
    """The numbers of blocks, and lists such as `layer_types` that have an entry for each."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        if value == depth and re.fullmatch(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers", name):
            found[name] = len(kept)
        elif isinstance(value, list) and len(value) == depth and "layer" in name:
            found[name] = [value[number] for number in kept]
    return found


def _new_names(names: Iterable[str], depth: int, kept: list[int]) -> dict[str, str]:
    """Of the weights that stay. A stack of another depth, such as a vision tower, stays whole."""
    parts = {name: _IN_A_BLOCK.fullmatch(name) for name in names}
    numbers: dict[str, set[int]] = {}
    for match in filter(None, parts.values()):
        numbers.setdefault(match[1], set()).add(int(match[2]))
    stacks = {prefix for prefix, each in numbers.items() if len(each) == depth}
    if not stacks:
        raise UsageError(f"its weights show no stack of {depth} numbered blocks")
    renamed = {}
    for name, found in parts.items():
        if not found or found[1] not in stacks:
            renamed[name] = name
        elif int(found[2]) in kept:
            renamed[name] = f"{found[1]}{kept.index(int(found[2]))}{found[3]}"
    return renamed
