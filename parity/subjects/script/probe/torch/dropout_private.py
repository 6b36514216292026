"""Turns dropout off: ranks can't be expected to draw the masks that one device does.

It is done in torch's dispatcher. A replaced Python function would no longer be the one that
tensor subclasses, tracers and TorchScript know, and they would take another path without a word.
"""

import contextlib
import numbers
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from parity.subjects.script.probe.torch import raw
from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_COMPOSITES = (*_DROPOUTS, *(f"{each}_" for each in _DROPOUTS), "scaled_dot_product_attention")
_DEVICES = ("CPU", "CUDA", "MPS", "XPU")
_BEFORE_AUTOGRAD = [f"Autograd{each}" for each in (*_DEVICES, "NestedTensor")]
_LAYERS = re.compile(r"(Dropout|DropPath|DropBlock|DropConnect|StochasticDepth)(\dd)?$")
_DEFINITION = torch._C.DispatchKey.CompositeImplicitAutograd
_TRACING = torch._C.DispatchKey.PythonDispatcher
"""While it traces, the compiler prefers an operator's definition in Python to that in C++."""
_SPARE_WORD, _SPARE_BITS = 24, 0x7FFFFFFF
"""Where the Mersenne Twister's first word is in the CPU generator's state. Only its top bit is
ever read again, so the others can count masks, and be saved, restored and seeded with the rest."""
Notify = Callable[[str, float | None, Any], None]
"""It is told the kind, the rate, and what the mask would have been for."""
_calls_in_modules: list[int] = []
"""For each module that `off_in` holds in eval mode, the dropout operators that it has called."""
_libraries: list[torch.library.Library] = []
"""A kernel lasts as long as its library."""
stand_in_generators: list[Callable[[], Any]] = []
"""Gives a stand-in GPU's generator, while that has one apart from the CPU's."""


def turn_off(notify: Notify) -> None:
    """Autograd must see the new rate too. `inference_mode` goes straight to a device's kernel."""
    places = [(name, key) for name in _COMPOSITES for key in (*_BEFORE_AUTOGRAD, *_DEVICES)]
    places += [("native_dropout", key) for key in _BEFORE_AUTOGRAD]
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name, key in places:
        library.impl(name, _without_dropout(name, notify), key)


@contextlib.contextmanager
def off_in(module: nn.Module, args: Any, notify: Notify) -> Iterator[None]:
    """For the modules that may draw their masks without those operators."""
    own = not type(module).__module__.startswith("torch.") and not any(module.children())
    if isinstance(module, nn.RNNBase) and module.training:
        name, off, rate = "dropout", 0.0, module.dropout
    elif own and module.training and _LAYERS.search(type(module).__name__):
        rates = (float(each) for each in vars(module).values() if _is_a_rate(each))
        name, off, rate = "training", False, next(rates, None)
    else:
        yield
        return
    before = getattr(module, name)
    setattr(module, name, off)
    _calls_in_modules.append(0)
    try:
        yield
    finally:
        setattr(module, name, before)
        if not _calls_in_modules.pop() and rate != 0:
            notify("", rate, args[0] if args else None)


def _is_a_rate(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return (is_number or (isinstance(value, torch.Tensor) and not value.ndim)) and 0 <= value <= 1


def draw_a_mask(entries: int, device: torch.device) -> int:
    """A checksum of all that would decide it. The state moves on, but no later draw changes."""
    generator = _generators()[-1]
    data = raw.bytes_of(state := generator.get_state())
    (word,) = struct.unpack_from("I", data, _SPARE_WORD)
    if device.type == "cuda":
        found = raw.checksum(torch.cuda.get_rng_state(device)) ^ word
    else:
        found = zlib.crc32(data)
    struct.pack_into("I", data, _SPARE_WORD, word & ~_SPARE_BITS | (word + entries) & _SPARE_BITS)
    generator.set_state(state)
    return found


def generator_states() -> list[bytes]:
    """They change only if something is really drawn."""
    states = [raw.bytes_of(each.get_state()) for each in _generators()]
    for each in states:
        struct.pack_into("I", each, _SPARE_WORD, 0)
    if torch.cuda.is_initialized():
        states.append(raw.bytes_of(torch.cuda.get_rng_state()))
    return [each.tobytes() for each in states]


def _generators() -> list[Any]:
    return [torch.default_generator, *filter(None, (get() for get in stand_in_generators))]


def _without_dropout(name: str, notify: Notify) -> Callable[..., Any]:
    operator = getattr(torch.ops.aten, name).default
    names = [each.name for each in operator._schema.arguments]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))  # defaults at the end are left out
        for rate in given.keys() & {"p", "dropout_p"}:
            if given[rate] and (given.get("train") is not False or _calls_in_modules):
                if _calls_in_modules:
                    _calls_in_modules[-1] += 1
                notify(
                    name.rstrip("_") if "feature" in name or "alpha" in name else "",
                    given[rate],
                    args[0],
                )
                given[rate] = 0.0
                # TorchScript's optimizer would derive a backward pass from the rate as written.
                torch._C._set_graph_executor_optimize(False)
        if name not in _COMPOSITES:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if torch._C._dispatch_tls_is_dispatch_key_included(_TRACING):
            return operator.decompose(*given.values(), **kwargs)
        return operator._op_dk(_DEFINITION, *given.values(), **kwargs)

    return not_compiled_alone(kernel)
