"""Measures when each gradient is ready, in warm-up steps. Prediction needs it to know what can overlap."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpibench.backends.torch.devices import module_of
from mpibench.hardware.accelerators.vendor import Gpu

_MOST_STEPS = 5
_MOST_GRADIENTS = 4096  # that an HDF5 attribute holds


class ReadyTimes:
    def __init__(self, parameters: Sequence[Tensor], gpu: Gpu | None) -> None:
        self._gpu, self._bytes = gpu, [each.numel() * each.element_size() for each in parameters]
        self._hooks = [
            each.register_post_accumulate_grad_hook(partial(self._on_gradient, place))
            for place, each in enumerate(parameters)
            if each.is_leaf and len(parameters) < _MOST_GRADIENTS
        ]
        self._began: Any = None
        self._arrivals: dict[int, Any] = {}
        self._steps: list[tuple[Any, dict[int, Any]]] = []

    def begin_pass(self) -> None:
        if self._began is None:
            self._began, self._arrivals = self._stamp(), {}

    def end_step(self) -> None:
        if self._began is not None and self._arrivals:
            self._steps = [*self._steps[1 - _MOST_STEPS :], (self._began, self._arrivals)]
        self._began = None

    def finish(self) -> dict[str, list[float]]:
        """Returns each gradient's size and the share of compute before it, in the order of arrival."""
        for hook in self._hooks:
            hook.remove()
        shares: dict[int, list[float]] = {}
        for began, arrivals in self._steps:
            spans = {place: self._between(began, stamp) for place, stamp in arrivals.items()}
            whole = max(spans.values())
            if whole > 0:
                for place, span in spans.items():
                    shares.setdefault(place, []).append(span / whole)
        if not shares:
            return {}
        # One that never came is sent last.
        ready = {place: statistics.median(shares.get(place, [1.0])) for place in range(len(self._bytes))}
        order = sorted(ready, key=ready.__getitem__)
        return {"ready_bytes": [self._bytes[n] for n in order], "ready_share": [ready[n] for n in order]}

    def _on_gradient(self, place: int, _: Tensor) -> None:
        if self._began is not None and (stamp := self._stamp()) is not None:
            self._arrivals[place] = stamp  # with accumulation, the last one counts

    def _stamp(self) -> Any:
        """None while a CUDA graph is captured, when nothing runs."""
        if not self._gpu:
            return time.perf_counter()
        if self._gpu.vendor.torch_device == "cuda" and torch.cuda.is_current_stream_capturing():
            return None
        event = module_of(self._gpu).Event(enable_timing=True)
        event.record(module_of(self._gpu).current_stream(self._gpu.index))
        return event

    def _between(self, first: Any, last: Any) -> float:
        if not self._gpu:
            return float(last - first)
        last.synchronize()
        return float(first.elapsed_time(last))
