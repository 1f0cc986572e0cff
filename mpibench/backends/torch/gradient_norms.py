"""Squared norms of gradients before and after they are averaged, for the noise scale."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from mpibench.backends.torch.state import local_part, squared_norms

Backward = Callable[[Sequence[list[Tensor]]], None]  # leaves the mean gradient of these passes, exchanged


@contextmanager
def arriving_norms(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Collects that of each gradient as it is computed, before it is added to others or sent."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(
                parameter.register_hook(lambda gradient: found.append(total_norm([gradient])))
            )
        yield found


def total_norm(gradients: Iterable[Tensor | None]) -> Tensor:
    """It stays on the device."""
    own = [local_part(each) for each in gradients if each is not None]
    own = [(each.coalesce().values() if each.is_sparse else each).float() for each in own]
    return squared_norms(own).sum() if own else torch.zeros(())


def of_replica(
    parameters: Sequence[Tensor], backward: Backward, passes: Sequence[list[Tensor]], divisor: int
) -> tuple[float, float]:
    """`divisor` is what `backward` divides each pass's loss by."""
    with arriving_norms(parameters) as parts:
        backward(passes)
    return float(sum(parts)) * divisor**2 / len(passes), float(total_norm(each.grad for each in parameters))


def of_shards(
    parameters: Sequence[Tensor], backward: Backward, passes: Sequence[list[Tensor]]
) -> tuple[float, float]:
    small, sums = 0.0, [torch.zeros_like(local_part(each)) for each in parameters]
    for batch in passes:
        backward([batch])
        small += float(total_norm(each.grad for each in parameters))
        for total, parameter in zip(sums, parameters, strict=True):
            total += 0 if parameter.grad is None else local_part(parameter.grad)
    return small / len(passes), float(total_norm(sums)) / len(passes) ** 2
