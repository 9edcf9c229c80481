"""The first-order optimisers, with PyTorch's settings and arithmetic."""

from dataclasses import KW_ONLY
from typing import Any

from mindlayers._errors import SettingError
from mindlayers.compat.reference import optimizers as rules
from mindlayers.training._configured import Fraction, Rate
from mindlayers.training._descent import Descent


class SGD(Descent, type="SGD"):
    """Stochastic gradient descent, optionally with plain or Nesterov momentum.

    >>> import mindlayers as ml
    >>> weight = ml.Parameter([1.0, 2.0])
    >>> SGD(lr=0.5).step({weight: [1.0, -1.0]})
    >>> weight.numpy()
    array([0.5, 2.5])
    """

    momentum: Rate = 0.0
    dampening: Fraction = 0.0
    weight_decay: Rate = 0.0
    nesterov: bool = False

    _rule = rules.sgd_rule

    def _validate(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise SettingError(
                "nesterov: expected a momentum above 0 and no dampening, "
                f"found {self.momentum} and {self.dampening}"
            )

    def _moments(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.momentum else {}

    def _rule_settings(self) -> dict[str, Any]:
        return {
            "momentum": self.momentum or None,
            "dampening": self.dampening or None,
            "nesterov": self.nesterov,
        }


class Adam(Descent, type="Adam"):
    """Moves weights by the gradient's running mean, divided by its running root mean square."""

    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Rate = 1e-8
    weight_decay: Rate = 0.0
    amsgrad: bool = False
    _: KW_ONLY
    decoupled_weight_decay: bool = False

    _rule = rules.adam_rule

    def _validate(self) -> None:
        if 1 in self.betas:
            raise SettingError(f"betas: expected numbers below 1, found {self.betas}")

    def _moments(self) -> dict[str, float]:
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return dict.fromkeys(names if self.amsgrad else names[:2], 0.0)

    def _rule_settings(self) -> dict[str, Any]:
        return {
            "beta1": self.betas[0],
            "beta2": self.betas[1],
            "eps": self.eps,
            "amsgrad": self.amsgrad,
            "decoupled": self.decoupled_weight_decay,
        }


class AdamW(Adam, type="AdamW"):
    """`Adam` whose weight decay shrinks the weights directly, and not through the gradient."""

    weight_decay: Rate = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True


class RMSprop(Descent, type="RMSprop"):
    """Divides each gradient by the root of its running mean square (its variance if `centered`)."""

    lr: Rate = 1e-2
    alpha: Fraction = 0.99
    eps: Rate = 1e-8
    weight_decay: Rate = 0.0
    momentum: Rate = 0.0
    centered: bool = False

    _rule = rules.rmsprop_rule

    def _moments(self) -> dict[str, float]:
        kept = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0.0 for name, used in kept.items() if used}

    def _rule_settings(self) -> dict[str, Any]:
        return {
            "beta2": self.alpha,
            "eps": self.eps,
            "momentum": self.momentum or None,
            "centered": self.centered,
        }


class Adagrad(Descent, type="Adagrad"):
    """Divides each gradient by the square root of the sum of its squares so far."""

    lr: Rate = 1e-2
    lr_decay: Rate = 0.0
    weight_decay: Rate = 0.0
    initial_accumulator_value: Rate = 0.0
    eps: Rate = 1e-10

    _rule = rules.adagrad_rule

    def _moments(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def _rule_settings(self) -> dict[str, Any]:
        return {"lr_decay": self.lr_decay, "eps": self.eps}
