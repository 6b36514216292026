"""Which tensor of a step is meant. A key's name is for people, and is never taken apart."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # a script's probe uses keys, and has no pydantic
    from parity.core.records import Check

Role = Literal[
    "layer",
    "output",
    "training output",
    "loss",
    "input",
    "weight",
    "buffer",
    "seed",
    "slot",
    "named",
]
"""A `weight` is trainable, and a `buffer` is any other variable but a seed. The user has `named` a
tensor of which nothing else is known."""


@dataclass(frozen=True, order=True, slots=True)
class Key:
    check: "Check"
    name: str
    layer: str
    role: Role
    weight: str = ""
    """The name of the weight, for a weight and for its slots."""
    part: str = ""
    """Which of several outputs (such as `:logits`), which input, or which slot."""

    @classmethod
    def of_layer(cls, layer: str, call: int = 1, part: str = "") -> "Key":
        shown = f"self.{layer}" if layer in ("output", "output (training)") else layer
        return cls("forward", f"{shown}{f'#{call}' * (call > 1)}{part}", layer, "layer", part=part)

    @classmethod
    def of_output(cls, part: str = "", training: bool = False) -> "Key":
        """`training` is for a model whose output in inference is judged too."""
        layer = "output (training)" if training else "output"
        role: Role = "training output" if training else "output"
        return cls("forward", layer + part, layer, role, part=part)

    @classmethod
    def of_input(cls, name: str) -> "Key":
        """The gradient of an input."""
        return cls("gradient", f"input:{name}", f"input:{name}", "input", part=name)

    @classmethod
    def of_variable(cls, name: str, layer: str, role: Role) -> "Key":
        if role == "weight":
            return cls("update", name, layer or name, role, weight=name)
        return cls("state", name, layer or name, role)

    @classmethod
    def named(cls, check: "Check", name: str) -> "Key":
        """A name that the user chose is all that there is to tell its layer by."""
        if check in ("forward", "outputs"):
            layer = name.partition(":")[0].partition("#")[0]
        elif check == "loss" or name.startswith("input:"):
            layer = name
        else:
            layer = name.rpartition("/" if "/" in name else ".")[0] or name
        return cls(check, name, layer, "named")

    def slot(self, name: str) -> "Key":
        """One of this weight's optimizer slots."""
        return Key("state", f"{self.name}:{name}", self.layer, "slot", self.name, name)

    def under(self, check: "Check", remark: str = "") -> "Key":
        return replace(self, check=check, name=f"{self.name} ({remark})" if remark else self.name)

    @property
    def owner(self) -> "Key":
        """The weight, given its gradient or one of its slots."""
        return Key.of_variable(self.weight, self.layer, "weight")

    @property
    def gradient(self) -> "Key":
        """Of this weight, or of the weight that has this slot."""
        return self.owner.under("gradient")

    @property
    def is_variable(self) -> bool:
        return self.check != "gradient" and self.role in ("weight", "buffer", "seed", "slot")

    @property
    def is_models_output(self) -> bool:
        return self.role in ("output", "training output")


LOSS = Key("loss", "loss", "loss", "loss")
REPORTED_LOSS = Key("loss", "reported loss", "reported loss", "loss")
