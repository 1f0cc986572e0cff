"""LARS and LAMB (You et al., arXiv:1708.03888 and 1904.00962), on the kernels of torch.optim.

torch.optim has neither. Those of other libraries differ from the papers, or take the norm of a shard for the
norm of its layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from mpibench.backends.torch.state import local_part, squared_norms
from mpibench.workload.definition import Recipe
from mpibench.workload.optimizers import LAMB_EPSILON, LARS_TRUST


class Layerwise(torch.optim.Optimizer):
    """Biases and normalisation weights get neither a trust ratio nor weight decay."""

    def __init__(
        self, recipe: Recipe, network: nn.Module, fused: bool, sum_shards: Callable[[Tensor], Tensor]
    ) -> None:
        excluded = {
            parameter
            for module in network.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.ndim < 2 or "bias" in name or "Norm" in type(module).__name__
        }
        parameters = [each for each in network.parameters() if each.requires_grad]
        super().__init__(parameters, {"lr": recipe.lr})
        self._recipe, self._fused, self._sum_shards, self._excluded = recipe, fused, sum_shards, excluded
        for parameter in parameters:
            self.state[parameter] = self._first_state(local_part(parameter))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        used = [each for each in group["params"] if each.grad is not None]
        used.sort(key=self._excluded.__contains__)
        if used:
            weights, gradients = [local_part(each) for each in used], [local_part(each.grad) for each in used]
            state = {name: [self.state[each][name] for each in used] for name in self.state[used[0]]}
            layers = sum(each not in self._excluded for each in used)
            self._update(weights, gradients, layers, group["lr"], **state)

    def _norms(self, weights: list[Tensor], others: list[Tensor]) -> tuple[Tensor, ...]:
        """Returns the norms of whole layers, with one collective. They stay on the device."""
        return self._sum_shards(squared_norms([*weights, *others])).sqrt().chunk(2)

    def _first_state(self, weight: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _update(
        self, weights: list[Tensor], gradients: list[Tensor], layers: int, rate: float, **state: Any
    ) -> None:
        """The first `layers` of the tensors get a trust ratio."""
        raise NotImplementedError


class Lars(Layerwise):
    def _first_state(self, weight: Tensor) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(weight)} if self._recipe.momentum else {}

    def _update(
        self, weights: list[Tensor], gradients: list[Tensor], layers: int, rate: float, **state: Any
    ) -> None:
        recipe, decay = self._recipe, self._recipe.weight_decay
        factors = weights[0].new_full([len(weights)], rate)
        if layers:
            weight_norms, norms = self._norms(weights[:layers], gradients[:layers])
            ratios = weight_norms * (recipe.trust_coefficient or LARS_TRUST) / (norms + decay * weight_norms)
            factors[:layers] *= torch.where((weight_norms > 0) & (norms > 0), ratios, 1)
            torch._foreach_add_(gradients[:layers], weights[:layers], alpha=decay)
        torch._foreach_mul_(gradients, factors.unbind())  # the paper has the rate inside the momentum
        sgd(
            weights,
            gradients,
            state.get("velocity", []),
            fused=self._fused or None,
            lr=1,
            momentum=recipe.momentum,
            weight_decay=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


class Lamb(Layerwise):
    def _first_state(self, weight: Tensor) -> dict[str, Tensor]:
        steps = torch.zeros((), dtype=torch.float32, device=weight.device if self._fused else "cpu")
        return {
            "exp_avgs": torch.zeros_like(weight),
            "exp_avg_sqs": torch.zeros_like(weight),
            "state_steps": steps,
        }

    def _update(
        self, weights: list[Tensor], gradients: list[Tensor], layers: int, rate: float, **state: Any
    ) -> None:
        recipe = self._recipe
        # Adam subtracts its direction from these, which makes them minus the paper's r + λx.
        changes = list(
            torch._foreach_mul(weights, [-recipe.weight_decay * (n < layers) for n in range(len(weights))])
        )
        adam(
            changes,
            gradients,
            **state,
            max_exp_avg_sqs=[],
            fused=self._fused or None,
            lr=1,
            beta1=recipe.momentum,
            beta2=recipe.beta2,
            eps=LAMB_EPSILON,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )
        if layers:
            weight_norms, norms = self._norms(weights[:layers], changes[:layers])
            ratios = torch.where((weight_norms > 0) & (norms > 0), weight_norms / norms, 1)
            torch._foreach_mul_(changes[:layers], ratios.unbind())
        torch._foreach_add_(weights, changes, alpha=rate)


OPTIMIZERS = {"lars": Lars, "lamb": Lamb}
