"""Each task's losses and predictions in PyTorch. The TensorFlow backend has their twins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpibench.backends import GREY
from mpibench.workload import tasks


@dataclass(frozen=True)
class Objectives:
    """A step makes one update per loss, in order, each of the network given with it."""

    losses: Sequence[tuple[nn.Module, Callable[..., Tensor]]]
    predict: Callable[..., Tensor]


def network_input(
    pixels: Tensor, shape: tuple[int, ...], layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """Bytes to the network's input. Done on the device, so that only bytes cross the bus."""
    x = pixels.to(torch.get_default_dtype(), copy=True).div_(127.5).sub_(1)
    if len(shape) != 3:
        return x
    if (x.shape[3], shape[2]) == (3, 1):
        x = sum((x[..., i : i + 1] * GREY[i] for i in (1, 2)), x[..., :1] * GREY[0])
    x = x.permute(0, 3, 1, 2)
    if x.shape[2:] != shape[:2]:
        x = functional.interpolate(x, shape[:2], mode="bilinear")
    x = x.expand(-1, shape[2], -1, -1)
    # Convolutions keep their input's layout. With one channel, only the strides tell the two apart.
    ready = x.stride(1) == 1 if layout == torch.channels_last else x.stride(1) > 1
    return x.contiguous(memory_format=layout) if ready else x.clone(memory_format=layout)


def objectives(task: tasks.Task, networks: Sequence[nn.Module]) -> Objectives:
    match task:
        case tasks.Classification():
            return _classification(*networks)
        case tasks.LanguageModelling():
            return _language_modelling(*networks)
        case tasks.MaskedMultiLabel():
            return _masked_multi_label(*networks)
        case tasks.Adversarial():
            return _adversarial(*networks)
    raise TypeError(f"no objectives for {task}")


def _classification(network: nn.Module) -> Objectives:
    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(network(images).float(), labels)

    return Objectives([(network, loss)], lambda images, _: network(images).argmax(1))


def _language_modelling(network: nn.Module) -> Objectives:
    def per_sample(tokens: Tensor) -> Tensor:
        logits = network(tokens[:, :-1]).float().flatten(0, 1)
        losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1).mean(1)

    return Objectives([(network, lambda tokens: per_sample(tokens).mean())], per_sample)


def _masked_multi_label(network: nn.Module) -> Objectives:
    def predict(offsets: Tensor, columns: Tensor, values: Tensor, labels: Tensor) -> Tensor:
        return network((offsets, columns, values)).float()

    def loss(*batch: Tensor) -> Tensor:
        # Per sample, not per label: ranks hold different numbers of labels, and their losses must average.
        labels = batch[3].float()
        return (functional.softplus(-labels * predict(*batch)) * labels.abs()).sum(1).mean()

    return Objectives([(network, loss)], predict)


def _adversarial(generator: nn.Module, discriminator: nn.Module) -> Objectives:
    def cost(images: Tensor, real: bool) -> Tensor:
        logits = discriminator(images).float()
        return functional.softplus(-logits if real else logits).mean()

    def discriminator_loss(images: Tensor, noise: Tensor) -> Tensor:
        with torch.no_grad():
            fakes = generator(noise)
        return cost(images, real=True) + cost(fakes, real=False)

    def generator_loss(images: Tensor, noise: Tensor) -> Tensor:
        return cost(generator(noise), real=True)

    def predict(images: Tensor, noise: Tensor) -> Tensor:
        return torch.stack([generator(noise).float(), images], 1).permute(0, 1, 3, 4, 2)

    return Objectives([(discriminator, discriminator_loss), (generator, generator_loss)], predict)
