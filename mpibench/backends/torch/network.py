"""Lowers a layer tree to torch.nn modules. Images are (channels, height, width) here."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from mpibench.backends.torch import modules
from mpibench.errors import BadInput
from mpibench.runtime.watchdog import heartbeat
from mpibench.workload import layers
from mpibench.workload.tree import Node

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(layers.LEAKY_SLOPE),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
}


def build(network: Node | Callable[[], Any], *seed: int) -> nn.Module:
    if not isinstance(network, Node):
        module = network()
        if not isinstance(module, nn.Module):
            hint = " Pass --framework tensorflow." if hasattr(module, "trainable_variables") else ""
            raise BadInput(f"the model's network is a {type(module).__name__}, not a torch.nn.Module.{hint}")
        return module
    module = lower(network, cache(modules.Rotary))
    with torch.no_grad():
        for parameter, values in zip(trainable(module), network.initial_weights(*seed), strict=True):
            parameter.copy_(torch.from_numpy(values))
            heartbeat.beat()  # billions of weights take minutes to draw
    return module


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def lower(node: Node, rotary: Callable[..., modules.Rotary]) -> nn.Module:
    inputs, image = node.input_shape[-1], len(node.input_shape) == 3
    children = [lower(child, rotary) for child in node.children]
    match node.layer:
        case layers.Block():
            return modules.Block(*children)
        case layers.Sequence():
            return nn.Sequential(*children)
        case layers.Residual():
            return modules.Residual(*children)
        case layers.Concatenate():
            return modules.Concatenate(children, 1 if len(node.output_shape) == 3 else -1)
        case layers.Dense(units, bias):
            return nn.Linear(inputs, units, bias)
        case layers.Conv(filters, kernel, stride, pad, bias):
            return nn.Conv2d(inputs, filters, kernel, stride, pad, bias=bias)
        case layers.ConvTranspose(filters, kernel, stride, pad, bias):
            return nn.ConvTranspose2d(inputs, filters, kernel, stride, pad, bias=bias)
        case layers.MaxPool(kernel, stride, pad):
            return nn.MaxPool2d(kernel, stride, pad)
        case layers.AveragePool(kernel, stride):
            return nn.AvgPool2d(kernel, stride)
        case layers.GlobalAveragePool():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case layers.PaddedShortcut(channels, stride):
            return modules.PaddedShortcut(channels - inputs, stride)
        case layers.Reshape(shape):
            return modules.Reshape(shape)
        case layers.Activation(function):
            return _ACTIVATIONS[function]()
        case layers.Dropout(rate):
            return nn.Dropout(rate)
        case layers.BatchNorm():
            return (nn.BatchNorm2d if image else nn.BatchNorm1d)(inputs, layers.NORM_EPSILON)
        case layers.LayerNorm():
            return nn.LayerNorm(inputs, layers.NORM_EPSILON)
        case layers.RmsNorm():
            return modules.RmsNorm(inputs, layers.NORM_EPSILON)
        case layers.Gate():
            return modules.Gate(*children)
        case layers.ClassToken():
            return modules.ClassToken(inputs)
        case layers.FirstToken():
            return modules.FirstToken()
        case layers.Embedding(vocabulary, width):
            return nn.Embedding(vocabulary, width)
        case layers.TiedEmbedding(vocabulary, width):
            return modules.TiedEmbedding(vocabulary, width, *children)
        case layers.Positions():
            return modules.Positions(node.input_shape)
        case layers.Attention(rotary_base=base):
            return modules.Attention(node.layer, rotary(node.layer, node.input_shape) if base else None)
        case layers.Lstm(units):
            return modules.Lstm(inputs, units)
        case layers.Paced():
            return modules.Paced(node.layer, node.weights[0].shape)
        case layers.SparseDense(units):
            return modules.SparseDense(inputs, units)
    raise BadInput(f"{type(node.layer).__name__} is not one of the layers in mpibench.workload.layers.")
