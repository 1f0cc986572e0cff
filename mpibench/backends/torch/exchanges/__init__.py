"""Gradient exchanges for PyTorch. Each module names its class as EXCHANGE."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mpibench.backends import Setup
from mpibench.backends.torch.devices import device_of
from mpibench.backends.torch.network import build, trainable
from mpibench.runtime.stopwatch import COMPUTE, Stopwatch


def gradient_in_memory_order(parameter: Tensor) -> Tensor:
    """A view of its gradient that is contiguous, also if the parameter is channels-last."""
    if parameter.grad is None:  # unused on this rank, but perhaps not on another
        parameter.grad = torch.zeros_like(parameter)
    return in_memory_order(parameter.grad, parameter)


def in_memory_order(tensor: Tensor, parameter: Tensor) -> Tensor:
    channels_last = parameter.ndim == 4 and not parameter.is_contiguous()
    return tensor.permute(0, 2, 3, 1) if channels_last else tensor


class Loss(nn.Module):
    """A loss as a module that owns only the network which it trains, as DDP needs for a GAN."""

    def __init__(
        self, network: nn.Module, function: Callable[..., Tensor], may_skip_parameters: bool, alone: bool
    ) -> None:
        """`alone` is false if the loss also passes through another network."""
        super().__init__()
        self.network, self._function = network, function
        self.may_skip_parameters, self.alone = may_skip_parameters, alone
        # From the trial pass: the parameters' places as their gradients came, and whether any came twice.
        self.order: Sequence[int] = ()
        self.repeats_gradients = False

    def forward(self, *batch: Tensor) -> Tensor:
        return self._function(*batch)


class Exchange:
    """After `backward` and `wait`, each gradient is the mean over all ranks and passes.

    By itself it exchanges nothing.
    """

    library: str | None = None
    staged = False  # a GPU's gradients go through host memory
    # Rather than averages. The loss is then divided by the ranks, which saves a pass over memory.
    sums = False

    def __init__(self, setup: Setup, loss: Loss, stopwatch: Stopwatch) -> None:
        self.setup, self.loss, self.stopwatch = setup, loss, stopwatch
        self.parameters = trainable(loss)
        self.gradient_bytes = sum(each.numel() * each.element_size() for each in self.parameters)
        self.metadata: dict[str, float] = {}  # for /exchange
        self.attach()

    @staticmethod
    def start(setup: Setup) -> None:
        """Start the library, once per process and before any network exists."""

    @staticmethod
    def build(setup: Setup, warnings: dict[str, str]) -> list[nn.Module]:
        """The workload's networks, on the rank's device."""
        networks = enumerate(setup.workload.networks())
        return [build(each, setup.settings.seed, n).to(device_of(setup.gpu)) for n, each in networks]

    def attach(self) -> None:
        """Hook into the network, and give every rank the weights of rank 0."""

    def backward(self, passes: Sequence[list[Tensor]], scale: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Compute the gradients, lap the compute phase, and return each pass's loss."""
        losses = [self.one_pass(self.loss, batch, scale, len(passes)) for batch in passes[:-1]]
        self.before_last_pass()
        losses.append(self.one_pass(self.loss, passes[-1], scale, len(passes)))
        self.stopwatch.lap(COMPUTE)
        return losses

    def before_last_pass(self) -> None:
        """From now on, each gradient that arrives is complete."""

    def divisor(self, passes: int) -> int:
        """Returns what each pass's loss is divided by."""
        return passes * (self.setup.world.size if self.sums else 1)

    def one_pass(
        self, module: nn.Module, batch: list[Tensor], scale: Callable[[Tensor], Tensor], passes: int
    ) -> Tensor:
        loss, divisor = module(*batch), self.divisor(passes)
        # `inputs` keeps a generator's loss from reaching the discriminator's gradients and their hooks.
        # Reentrant checkpointing does not allow it, so it is given only where it is needed.
        scaled = scale(loss / divisor if divisor > 1 else loss)
        if scaled.requires_grad:  # unless this step skipped every layer
            scaled.backward(inputs=None if self.loss.alone else self.parameters)
        return loss.detach()

    def wait(self) -> None:
        """Return once the gradients have arrived."""

    def sum_shards(self, values: Tensor) -> Tensor:
        """Sums them over the ranks that hold one replica together."""
        return values
