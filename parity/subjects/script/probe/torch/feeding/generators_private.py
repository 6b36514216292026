"""Shows a function each draw of torch's, NumPy's and Python's generators, and takes its answer.

torch's are met in its dispatcher, so that its functions stay those that compilers know.
"""

import base64
import functools
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from parity.subjects.script.probe.torch.compiler_private import not_compiled_alone

See = Callable[[str, Any, bool], Any]
"""It is told the function's name, the result, and whether a global generator has drawn that."""

_OPERATORS = (
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "log_normal_", "geometric_"),
    *("normal", "multinomial", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
    "randperm",
)
"""`rand`, `randn_like`, `randint` and the rest end in one of these."""
_OF_NUMPY = (
    *("integers", "randint", "random", "rand", "randn", "random_sample", "uniform", "normal"),
    *("standard_normal", "choice", "beta", "binomial", "poisson", "exponential", "lognormal"),
)
_LAST_STOP = torch._C.DispatchKey.BackendSelect
"""Every call passes it on its way to a device's kernel."""
_libraries: list[torch.library.Library] = []
_drawing = threading.local()


def tap(see: See) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for packet in (getattr(torch.ops.aten, name) for name in _OPERATORS):
        for operator in (getattr(packet, name) for name in packet.overloads()):
            if _has_a_kernel(operator):
                library.impl(operator, _kernel(operator, see), _LAST_STOP.name, with_keyset=True)
    _tap_python(see)
    if (
        "numpy" in sys.modules and "numba" not in sys.modules
    ):  # that knows the functions as they are
        _tap_numpy(see)


def global_states() -> dict[str, Any]:
    """As plain data."""
    states: dict[str, Any] = {"python": random.getstate()}
    states["torch"] = base64.b64encode(bytes(torch.get_rng_state().tolist())).decode()
    if module := sys.modules.get("numpy.random"):
        name, keys, *rest = module.get_state()
        states["numpy"] = [name, keys.tolist(), *rest]
    return states


def set_global_states(states: dict[str, Any]) -> None:
    if "python" in states:
        version, words, spare = states["python"]
        random.setstate((version, tuple(words), spare))
    if "torch" in states:
        state = bytearray(base64.b64decode(states["torch"]))
        torch.set_rng_state(torch.frombuffer(state, dtype=torch.uint8))
    if "numpy" in states and (module := sys.modules.get("numpy.random")):
        module.set_state(tuple(states["numpy"]))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _has_a_kernel(operator: Any) -> bool:
    name = operator.name()
    known = torch._C._dispatch_has_kernel(name)
    return bool(known and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"))


def _seen(see: See, name: str, is_global: bool, draw: Callable[[], Any]) -> Any:
    """One draw may be made of others, which are not shown."""
    if getattr(_drawing, "now", False):
        return draw()
    _drawing.now = True
    try:
        return see(name, draw(), is_global)
    finally:
        _drawing.now = False


def _kernel(operator: Any, see: See) -> Callable[..., Any]:
    name = operator.overloadpacket.__name__

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = None

        def draw() -> Any:
            nonlocal own
            return (own := operator.redispatch(keys.remove(_LAST_STOP), *args, **kwargs))

        given = (*args, *kwargs.values())
        is_global = not any(isinstance(each, torch.Generator) for each in given)
        result = _seen(see, name, is_global, draw)
        assert own is not None
        return own if result is own else own.resize_(result.shape).copy_(result)

    return not_compiled_alone(kernel)


def _tapped(plain: Any, see: See, is_global: Callable[..., bool]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        return _seen(see, plain.__name__, is_global(*args), lambda: plain(*args, **kwargs))

    return not_compiled_alone(tapped)


def _tap_python(see: See) -> None:
    """`randint`, `randrange`, `choice` and `shuffle` all end in `_randbelow`."""
    module: Any = random
    below = module.Random._randbelow
    module.Random._randbelow = _tapped(below, see, lambda self, *_: self is module._inst)
    for name in ("random", "uniform", "gauss"):
        setattr(module, name, _tapped(getattr(module, name), see, lambda *_: True))


def _tap_numpy(see: See) -> None:
    """Its generators' classes can't be changed, so each gets a subclass that passes for it."""
    module = sys.modules["numpy"].random
    for name in (each for each in _OF_NUMPY if hasattr(module, each)):
        setattr(module, name, _tapped(getattr(module, name), see, lambda *_: True))

    class PassesForItsBase(type):
        def __instancecheck__(cls, value: Any) -> bool:
            is_ours = cls in (module.Generator, module.RandomState)
            return (
                isinstance(value, cls.__mro__[1]) if is_ours else super().__instancecheck__(value)
            )

    for base in (module.Generator, module.RandomState):
        methods = (getattr(base, each) for each in _OF_NUMPY if hasattr(base, each))
        body = {each.__name__: _tapped(each, see, lambda *_: False) for each in methods}
        body["__module__"] = module.__name__
        setattr(module, base.__name__, PassesForItsBase(base.__name__, (base,), body))
    default_rng = module.default_rng

    @functools.wraps(default_rng)
    def tapped_rng(seed: Any = None) -> Any:
        made = default_rng(seed)
        return made if made is seed else module.Generator(made.bit_generator)

    module.default_rng = tapped_rng
