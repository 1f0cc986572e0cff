"""Builds a network that is too large for one rank, by keeping only the rank's own rows of each weight.

The network initialises itself as usual, with the usual random numbers. Whenever it moves on to another
weight, the memory of the other ranks' rows goes back to the system. Those rows then read as zeros.
On the meta device it would instead lose its initial values, as many initialisers skip meta tensors.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpibench.errors import BadInput

_LEAST_BYTES = 2**16


@contextmanager
def keeping_own_rows(index: int, shards: int, warnings: dict[str, str]) -> Iterator[None]:
    mode = _OwnRows(index, shards, warnings)
    with nn.modules.module.register_module_parameter_registration_hook(mode.register), mode:
        yield
    mode.move_on(None)
    mode.weights.clear()  # or each would outlive its shard


class _OwnRows(TorchDispatchMode):
    def __init__(self, index: int, shards: int, warnings: dict[str, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._index, self._shards, self._warnings = index, shards, warnings
        self.weights = dict[int, Tensor]()  # by address
        self._whole: Tensor | None = None

    def register(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        if weight is not None and is_lazy(weight):
            raise BadInput(f"--sync fsdp cannot shard a {type(module).__name__}. Give the layer a size.")
        if weight is not None and weight.is_cpu and weight.nbytes >= _LEAST_BYTES:
            if (known := self._weight_of(weight)) is None:
                known = self.weights[weight.data_ptr()] = weight.detach()
            self.move_on(known)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weights = list(map(self._weight_of, tree_leaves(args)))
        if operation is torch.ops.aten.clone.default and weights[0] is not None:  # as in copy.deepcopy
            copy = operation(*args, **(kwargs or {}))
            if copy.shape == weights[0].shape and copy.is_contiguous() and args[0].is_contiguous():
                self.weights[copy.data_ptr()] = copy
                self.move_on(copy)
                return copy
        if operation._schema.is_mutable and weights[0] is not None:
            self.move_on(weights.pop(0))
        reads = not operation.is_view and not str(operation).split(".")[1].startswith(
            ("new_", "empty", "zeros")
        )
        if reads and self._shards > 1 and any(e is not None and e is not self._whole for e in weights):
            self._warnings["partial_weights"] = (
                "the network computes initial weights from other weights, of which each rank keeps only its "
                "shard, so it may start from other values than without --sync fsdp. The timing is valid"
            )
        return operation(*args, **(kwargs or {}))

    def move_on(self, weight: Tensor | None) -> None:
        earlier, self._whole = self._whole, weight
        if earlier is None or earlier is weight or not (earlier.is_cpu and earlier.is_contiguous()):
            return
        # As torch.chunk cuts it, which FSDP does.
        start, part = earlier.data_ptr(), -(-len(earlier) // self._shards) * (earlier.nbytes // len(earlier))
        end = start + earlier.nbytes
        _release(start, min(end, start + self._index * part))
        _release(start + (self._index + 1) * part, end)

    def _weight_of(self, value: Any) -> Tensor | None:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return self.weights.get(value.untyped_storage().data_ptr())
        return None


def _release(start: int, end: int) -> None:
    """Frees the pages that lie wholly between these addresses."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
