"""What the ranks are told of the reference, so that they can match their module to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from parity.core.blocks import Layout, Shape, Split
from parity.core.keys import Key, Role
from parity.core.sides import State
from parity.subjects.torch.stepping import Groups


@dataclass(frozen=True)
class Survey:
    parameters: Mapping[str, Key]
    aliases: Mapping[str, str]
    """The further names of tied parameters, each with the first."""
    shapes: Mapping[Key, Shape]
    """Of the variables, the layers' outputs and the module's."""
    buffers: Mapping[str, Key] = field(default_factory=dict)
    """Those that a training step changes. The effect of a constant one shows in the outputs."""
    narrow: frozenset[Key] = frozenset()
    """The forward tensors that have 16 bits."""
    calls: Mapping[str, int] = field(default_factory=dict)
    call_of: Mapping[Key, int] = field(default_factory=dict)
    """Which call of its module gave a layer's output, from 1."""
    training: frozenset[str] | None = None
    """The only modules that stay in training mode; None leaves every mode alone."""
    splits: Sequence[Split] = ()
    batch_layouts: Mapping[str, Layout] = field(default_factory=dict)
    layouts: Mapping[Key, Layout] = field(default_factory=dict)
    """Of the forward tensors in which the blocks of the batch could be found."""
    loss_dtype: str = "float32"
    loss: float = 0.0
    """On the first batch, as is the next. They tell a sum over the blocks from a mean."""
    input_gradients: float = 0.0
    """Their norm."""
    schedule: Sequence[Groups] = ()
    """The optimizer's settings at each step, if they change."""
    schedule_states: Sequence[State] = ()
    """The scheduler's state before the first step and after each."""

    @property
    def weights(self) -> list[Key]:
        return [key for key in self.parameters.values() if key.role == "weight"]

    def with_role(self, role: Role) -> list[Key]:
        return [key for key in self.shapes if key.role == role]

    def shape_of(self, key: Key, ndim: int) -> Shape | None:
        """In the reference. A slot that its first step did not make is taken as weight-shaped."""
        if key in self.shapes:
            return self.shapes[key]
        weight = self.shapes.get(key.owner)
        return (
            weight if weight is not None and (len(weight) == ndim or key.role == "weight") else None
        )

    def set_modes(self, module: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        if self.training is not None:
            module.eval()
            for name in self.training & modules.keys():
                modules[name].training = True


def key_of(name: str, role: Role) -> Key:
    return Key.of_variable(name, name.rpartition(".")[0], role)


def parameters_of(module: nn.Module) -> Survey:
    first = {each: name for name, each in module.named_parameters()}
    keys = {
        each: key_of(name, "weight" if each.requires_grad else "buffer")
        for each, name in first.items()
    }
    return Survey(
        parameters={
            key.name: key for key in sorted(keys.values(), key=lambda k: k.role != "weight")
        },
        aliases={
            name: first[each]
            for name, each in module.named_parameters(remove_duplicate=False)
            if name != first[each]
        },
        shapes={key: tuple(each.shape) for each, key in keys.items()},
    )
