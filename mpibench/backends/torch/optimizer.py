"""torch.optim's update rules, through its functional interface.

Its classes run the same functions, but the first of them to be made imports torch._dynamo, which takes longer
than importing PyTorch itself.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from mpibench.backends import ADAM_EPSILON
from mpibench.workload.definition import Recipe


class Optimizer:
    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], fused: bool) -> None:
        self._recipe, self._parameters, self._fused = recipe, parameters, fused
        # Made now: torch 2.13's fused kernel leaves its own uninitialised if its first step overflows.
        self._slots = [self._zeros(parameter) for parameter in parameters]
        # What GradScaler reads of an optimizer.
        self.param_groups = [{"params": parameters}]
        self._step_supports_amp_scaling = fused

    @property
    def state(self) -> list[Tensor]:
        return [tensor for slots in self._slots for tensor in slots]

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self, learning_rate: float) -> None:
        rows = [
            (p, p.grad, *s) for p, s in zip(self._parameters, self._slots, strict=True) if p.grad is not None
        ]
        if not rows:
            return
        recipe, (parameters, gradients, *slots) = self._recipe, map(list, zip(*rows, strict=True))
        shared: dict[str, Any] = {
            "lr": learning_rate,
            "weight_decay": recipe.weight_decay,
            "maximize": False,
            "fused": self._fused or None,
            "grad_scale": getattr(self, "grad_scale", None),  # GradScaler sets these two around a step
            "found_inf": getattr(self, "found_inf", None),
        }
        with torch.no_grad():
            if recipe.optimizer == "sgd":
                momenta = slots[0] if slots else [None] * len(rows)
                sgd(
                    parameters,
                    gradients,
                    momenta,
                    momentum=recipe.momentum,
                    dampening=0,
                    nesterov=False,
                    **shared,
                )
            else:
                shared |= {
                    "beta1": recipe.momentum,
                    "beta2": recipe.beta2,
                    "eps": ADAM_EPSILON,
                    "amsgrad": False,
                }
                means, variances, steps = slots
                rule = adam if recipe.optimizer == "adam" else adamw
                rule(parameters, gradients, means, variances, [], steps, **shared)

    def _zeros(self, parameter: Tensor) -> list[Tensor]:
        if self._recipe.optimizer == "sgd":
            return [torch.zeros_like(parameter)] if self._recipe.momentum else []
        steps = torch.zeros((), dtype=torch.float32, device=parameter.device if self._fused else "cpu")
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]
