"""Copies batches to a GPU beside the work on earlier ones."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpibench.workload.tasks import Batch


@dataclass(frozen=True)
class Upload:
    tensors: list[Tensor]
    arrived: torch.cuda.Event

    def claim(self) -> list[Tensor]:
        """The current stream waits for the copy, and the host does not."""
        stream = torch.cuda.current_stream()
        stream.wait_event(self.arrived)
        for tensor in self.tensors:
            tensor.record_stream(stream)  # or the allocator could hand it to the next copy while it is in use
        return list(self.tensors)


class Uploader:
    """Has a stream of its own, and may be called from any thread."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def __call__(self, batch: Batch) -> Upload:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # A copy from pageable memory would not overlap anything.
            pinned = [torch.from_numpy(array).pin_memory() for array in batch]
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in pinned]
            return Upload(tensors, self._stream.record_event())
