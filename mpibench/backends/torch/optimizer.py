"""Builds the optimizer that a recipe names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mpibench.backends import ADAM_EPSILON
from mpibench.backends.torch.layerwise import OPTIMIZERS
from mpibench.backends.torch.network import trainable
from mpibench.workload.definition import Recipe


def make_optimizer(
    recipe: Recipe, network: nn.Module, fused: bool, sum_shards: Callable[[torch.Tensor], torch.Tensor]
) -> torch.optim.Optimizer:
    """Its state exists from the start, so that a checkpoint has a fixed layout.

    In torch 2.13, fused SGD would also leave its state uninitialised if its first step overflows.
    """
    if layerwise := OPTIMIZERS.get(recipe.optimizer):
        return layerwise(recipe, network, fused, sum_shards)
    parameters = trainable(network)
    options: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, "fused": fused or None}
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(parameters, momentum=recipe.momentum, **options)
        if recipe.momentum:
            for parameter in parameters:
                sgd.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
        return sgd
    kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    adam = kind(parameters, betas=(recipe.momentum, recipe.beta2), eps=ADAM_EPSILON, **options)
    for parameter in parameters:
        adam.state[parameter] = {
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device if fused else "cpu"),
        }
    return adam
