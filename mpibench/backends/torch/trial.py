"""A trial pass, which counts the FLOPs, builds lazy layers and finds what an exchange cannot take."""

from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mpibench.backends import EXTRA_OUTPUTS, check_output_shape, prediction_in
from mpibench.backends.torch.network import trainable
from mpibench.backends.torch.operations import OperationCounter
from mpibench.errors import BadInput
from mpibench.runtime.timeline.flops import Cost
from mpibench.workload.tree import Shape


def keep_prediction(network: nn.Module, warnings: dict[str, str]) -> None:
    """Makes the network return one tensor from now on."""

    def hook(module: nn.Module, inputs: object, output: Any) -> Tensor:
        several = not isinstance(output, Tensor) and not (isinstance(output, Sized) and len(output) == 1)
        if several and not torch.compiler.is_compiling():
            warnings.update(EXTRA_OUTPUTS)
        return prediction_in(output, torch.is_tensor)

    network.register_forward_hook(hook)


@contextmanager
def checking_output(network: nn.Module, shape: Shape) -> Iterator[None]:
    wanted = (shape[2], *shape[:2]) if len(shape) == 3 else shape
    with network.register_forward_hook(
        lambda _, __, output: check_output_shape(tuple(output.shape[1:]), wanted)
    ):
        yield


@contextmanager
def leaving_no_trace(networks: nn.Module, gpu: Any) -> Iterator[None]:
    """On batch norm's statistics, the gradients and the random numbers. `gpu` is the device's module."""
    buffers = [(each, each.clone()) for each in networks.buffers() if not is_lazy(each)]
    states = [(module, module.get_rng_state()) for module in filter(None, (torch, gpu))]
    yield
    for buffer, values in buffers:
        buffer.detach().copy_(values)
    for module, state in states:
        module.set_rng_state(state)
    networks.zero_grad()


@contextmanager
def counting_flops(networks: nn.Module) -> Iterator[Cost]:
    """Recurrent layers run as plain products meanwhile, as their fused kernels cannot be counted."""
    cost, fused = Cost(), (torch.backends.mkldnn, torch.backends.cudnn)
    with ExitStack() as undo:
        if any(isinstance(each, nn.RNNBase) for each in networks.modules()):
            for library in fused:
                undo.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False  # type: ignore[attr-defined]
        with OperationCounter(cost):
            yield cost


def require_parameters(network: nn.Module) -> None:
    if unbuilt := [name for name, parameter in network.named_parameters() if is_lazy(parameter)]:
        raise BadInput(
            f"the lazy parameter {unbuilt[0]} was not used in a trial step. Give its layer a size."
        )
    if not trainable(network):
        raise BadInput("the network has no trainable parameters.")


def arrivals(network: nn.Module, backward: Callable[[], None]) -> Counter[str]:
    """How often each parameter gets a gradient in one backward pass, in the order in which they first do."""
    counts: Counter[str] = Counter()
    names = [name for name, each in network.named_parameters() if each.requires_grad]
    with ExitStack() as hooks:
        for name in names:
            hook = partial(lambda name, _: counts.update([name]), name)
            hooks.enter_context(network.get_parameter(name).register_post_accumulate_grad_hook(hook))
        backward()
    counts.update(dict.fromkeys(reversed(names), 0))
    return counts
