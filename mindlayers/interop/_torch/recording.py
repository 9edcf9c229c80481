"""What is learnt about a module, before it is assembled into a model."""

from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

from torch import nn

from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Program
from mindlayers._tree import leaves
from mindlayers.interop._torch.aliases import Sharing
from mindlayers.interop._torch.conditions import Condition
from mindlayers.interop._torch.example import Example, dtype_name


class Recording(NamedTuple):
    """One module's steps in one mode. A call of another recorded module has that as its target."""

    module: Any
    trace: Program
    conditions: list[Condition]
    lost_gradients: list[str]  # why its gradients differ from PyTorch's


class Draft(NamedTuple):
    """The recordings of a whole model, by the ids of the modules. Children precede parents."""

    inference: dict[int, Recording]
    training: dict[int, Recording]


@dataclass
class Concessions:
    """What earlier attempts had to give up, and later ones therefore do without."""

    fixed_axes: set[str] = field(default_factory=set)
    literal_axes: set[str] = field(default_factory=set)  # of size 1, which is not taken for 2
    # Whether to follow what `eval()` computes from weights, and the making of 16-bit constants.
    follows_constants: bool = False
    sharing: Sharing | None = None  # which calls give views, once that has had to be found out
    keeps_packed_shapes: bool = False  # whether unpacked sequences must fill their padding
    fuses_attention: bool = True
    skips_layers: bool = True  # whether a branch on a random number is taken for LayerDrop
    merged: set[Any] = field(default_factory=set)  # kinds that join their caller's graph
    # The kinds of module that act in training as in inference, each with the reason.
    inference_only: dict[Any, str] = field(default_factory=dict)

    def inputs(self, example: Example) -> dict[str, Input]:
        """The model's inputs, with each axis free unless it had to be fixed."""
        return {
            name: Input(
                [example.sizes[a] if a in self.fixed_axes else a for a in example.axes[name]],
                dtype_name(x.dtype),
            )
            for name, x in example.tensors.items()
        }


class ModuleFault(Exception):
    """A failure in one module, which giving something up for that module may cure."""

    def __init__(self, module: Any, reason: str = "") -> None:
        super().__init__(reason)
        self.module = module


class CannotStandAlone(ModuleFault):
    """A module cannot be a graph of its own: it is called twice, or passes more than tensors."""


def kind_of(module: Any) -> Any:
    """What a concession applies to: all modules of a class, but each `Sequential` by itself."""
    return id(module) if type(module) is nn.Sequential else type(module)


def only_tensors(outputs: Any, unwanted: Any = NoneType) -> Any:
    """Drop outputs such as the None of an optional one, since a graph gives only tensors."""
    if all(isinstance(leaf, Tensor) for leaf in leaves(outputs)):
        return outputs
    if isinstance(outputs, dict):
        kept = {key: item for key, item in outputs.items() if not isinstance(item, unwanted)}
        return {key: only_tensors(item, unwanted) for key, item in kept.items()}
    if isinstance(outputs, tuple | list):
        return tuple(only_tensors(y, unwanted) for y in outputs if not isinstance(y, unwanted))
    return outputs
