"""Takes the norms of a script's gradients in one step, for the noise scale."""

import math
from contextlib import ExitStack
from typing import Any, SupportsFloat

from torch import Tensor

from mpibench.backends.torch.gradient_norms import arriving_norms, total_norm


class GradientProbe:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._hooks = parameters, ExitStack()
        self._parts = self._hooks.enter_context(arriving_norms(parameters))
        self._passes = self._seen = 0
        self._whole: Tensor | float = math.nan
        self._scale: Tensor | float = 1.0

    def after_pass(self, scaler: Any) -> None:
        """DDP has averaged the gradients by the end of the last pass, and nothing has clipped them yet."""
        if len(self._parts) > self._seen:
            self._passes, self._seen = self._passes + 1, len(self._parts)
            self._whole = total_norm(each.grad for each in self._parameters)
            self._scale = 1.0 if (scale := getattr(scaler, "_scale", None)) is None else scale.clone()

    def finish(self) -> tuple[SupportsFloat, SupportsFloat, int]:
        """The passes' gradients add up to the step's, so each is that many times too small."""
        self._hooks.close()
        return sum(self._parts) * self._passes / self._scale**2, self._whole / self._scale**2, self._passes
