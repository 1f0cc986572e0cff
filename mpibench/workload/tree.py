"""A network with its shapes worked out. Backends lower it; counts and initial weights come from it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mpibench.errors import BadInput

Shape = tuple[int, ...]  # of one sample; images are (height, width, channels)
Init = Literal["he", "xavier"] | float  # a number is the standard deviation of a normal distribution


@dataclass(frozen=True)
class Weight:
    """A trainable array, laid out as PyTorch does: (outputs, inputs, ...)."""

    shape: Shape
    distribution: Literal["constant", "uniform", "normal"]
    scale: float  # the constant, the bound or the standard deviation

    @classmethod
    def drawn(cls, shape: Shape, init: Init) -> "Weight":
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        if init == "he":  # He et al., arXiv:1502.01852
            return cls(shape, "uniform", math.sqrt(6 / fan_in))
        if init == "xavier":  # Glorot and Bengio, AISTATS 2010
            return cls(shape, "uniform", math.sqrt(6 / (fan_in + fan_out)))
        return cls(shape, "normal", float(init))

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        if self.distribution == "constant":
            return np.full(self.shape, self.scale, np.float32)
        if self.distribution == "normal":
            values = generator.standard_normal(self.shape, np.float32)
            values *= np.float32(self.scale)  # in place, as one table may take gigabytes
            return values
        return (generator.random(self.shape, np.float32) - 0.5) * np.float32(2 * self.scale)


MOST_LAYERS = 50_000
_layers_left: ContextVar[Iterator[int] | None] = ContextVar("layers_left", default=None)


@contextmanager
def limit_layers() -> Iterator[None]:
    """Stops the description of a network as soon as it is too large, as finishing it might take hours."""
    token = _layers_left.set(itertools.repeat(1, MOST_LAYERS))
    try:
        yield
    finally:
        _layers_left.reset(token)


class Layer:
    def trace(self, shape: Shape) -> "Node":
        """This layer applied to an input of the given shape."""
        return Node(self, shape, shape)


@dataclass(frozen=True)
class Node:
    layer: Layer
    input_shape: Shape
    output_shape: Shape
    weights: tuple[Weight, ...] = ()
    multiply_adds: int = 0  # in one sample's forward pass, without the children's
    children: tuple["Node", ...] = ()

    def __post_init__(self) -> None:
        if (left := _layers_left.get()) and not next(left, 0):
            raise BadInput(
                f"the network has more layers than the limit of {MOST_LAYERS:,}. Lower its --size."
            )

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for node in self.walk() for weight in node.weights)

    @property
    def forward_flops(self) -> int:
        return 2 * sum(node.multiply_adds for node in self.walk())

    def initial_weights(self, *seed: int) -> Iterator[np.ndarray]:
        """Yields them in the order of `walk`. NumPy draws them, so that all frameworks start alike."""
        generator = np.random.default_rng(seed)
        return (weight.draw(generator) for node in self.walk() for weight in node.weights)
