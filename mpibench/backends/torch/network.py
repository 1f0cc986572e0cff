"""Lowers a layer tree to torch.nn modules. Images are (channels, height, width) here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpibench.errors import BadInput
from mpibench.workload import layers
from mpibench.workload.tree import Node

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(layers.LEAKY_SLOPE),
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "gelu": lambda: nn.GELU("tanh"),
}


def build(network: Node | Callable[[], Any], *seed: int) -> nn.Module:
    if not isinstance(network, Node):
        module = network()
        if not isinstance(module, nn.Module):
            hint = " Pass --framework tensorflow." if hasattr(module, "trainable_variables") else ""
            raise BadInput(f"the model's network is a {type(module).__name__}, not a torch.nn.Module.{hint}")
        return module
    module = lower(network)
    with torch.no_grad():
        for parameter, values in zip(trainable(module), network.initial_weights(*seed), strict=True):
            parameter.copy_(torch.from_numpy(values))
    return module


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def lower(node: Node) -> nn.Module:
    inputs, image = node.input_shape[-1], len(node.input_shape) == 3
    children = [lower(child) for child in node.children]
    match node.layer:
        case layers.Sequence():
            return nn.Sequential(*children)
        case layers.Residual():
            return Residual(*children)
        case layers.Concatenate():
            return Concatenate(children, 1 if len(node.output_shape) == 3 else -1)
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
            return PaddedShortcut(channels - inputs, stride)
        case layers.Reshape(shape):
            return Reshape(shape)
        case layers.Activation(function):
            return _ACTIVATIONS[function]()
        case layers.Dropout(rate):
            return nn.Dropout(rate)
        case layers.BatchNorm():
            return (nn.BatchNorm2d if image else nn.BatchNorm1d)(inputs, layers.NORM_EPSILON)
        case layers.LayerNorm():
            return nn.LayerNorm(inputs, layers.NORM_EPSILON)
        case layers.Embedding(vocabulary, width):
            return nn.Embedding(vocabulary, width)
        case layers.TiedEmbedding(vocabulary, width):
            return TiedEmbedding(vocabulary, width, *children)
        case layers.Positions():
            return Positions(node.input_shape)
        case layers.CausalAttention(heads):
            return CausalAttention(heads)
        case layers.Lstm(units):
            return Lstm(inputs, units)
        case layers.SparseDense(units):
            return SparseDense(inputs, units)
    raise BadInput(f"{type(node.layer).__name__} is not one of the layers in mpibench.workload.layers.")


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class Concatenate(nn.Module):
    def __init__(self, branches: list[nn.Module], axis: int) -> None:
        super().__init__()
        self.branches, self.axis = nn.ModuleList(branches), axis

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], self.axis)


class PaddedShortcut(nn.Module):
    def __init__(self, extra_channels: int, stride: int) -> None:
        super().__init__()
        self.extra_channels, self.stride = extra_channels, stride

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.extra_channels))


class Reshape(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        x = (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).reshape(-1, *self.shape)
        return x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x


class TiedEmbedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, body: nn.Module) -> None:
        super().__init__()
        self.embedding, self.body = nn.Embedding(vocabulary, width), body

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.linear(self.body(self.embedding(tokens)), self.embedding.weight)


class Positions(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class CausalAttention(nn.Module):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = x.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return attended.transpose(1, 2).flatten(2)


class Lstm(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        # PyTorch has two biases per gate; the second stays at zero.
        self.lstm.get_parameter("bias_hh_l0").requires_grad_(False).zero_()

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            # Given fp32, torch 2.13 picks oneDNN's kernel before it casts, and fails on CPUs without bf16.
            x = x.to(torch.get_autocast_dtype("cpu"))
        return self.lstm(x)[0]


class SparseDense(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.table, self.bias = nn.Parameter(torch.empty(inputs, units)), nn.Parameter(torch.empty(units))

    def forward(self, rows: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        offsets, columns, values = rows
        summed = functional.embedding_bag(
            columns, self.table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )
        return summed + self.bias
