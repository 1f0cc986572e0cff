"""The layers from which a network is described once, for both frameworks."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import numpy as np

from mpibench.errors import BadInput, unknown
from mpibench.workload.tree import Init, Layer, Node, Shape, Weight

Function = Literal["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu"]
LEAKY_SLOPE = 0.20000000298023224  # 0.2 in single precision, which is how TensorFlow always holds it
NORM_EPSILON = 1e-5


class Sequence(Layer):
    """One layer after another; with none, the identity."""

    def __init__(self, *layers: Layer) -> None:
        self.layers = layers

    def trace(self, shape: Shape) -> Node:
        children, output = [], shape
        for layer in self.layers:
            children.append(layer.trace(output))
            output = children[-1].output_shape
        return Node(self, shape, output, children=tuple(children))


class Block(Sequence):
    """A sequence that is sharded, recomputed and compiled as one unit, such as a transformer's layer."""


@dataclass(frozen=True)
class Residual(Layer):
    """body(x) + shortcut(x); the shortcut defaults to x itself."""

    body: Layer
    shortcut: Layer | None = None

    def trace(self, shape: Shape) -> Node:
        body, shortcut = self.body.trace(shape), (self.shortcut or Sequence()).trace(shape)
        if body.output_shape != shortcut.output_shape:
            raise BadInput(f"a Residual cannot add shapes {body.output_shape} and {shortcut.output_shape}.")
        return Node(self, shape, body.output_shape, children=(body, shortcut))


class Concatenate(Layer):
    """Branches over the same input, joined along the channels."""

    def __init__(self, *branches: Layer) -> None:
        self.branches = branches

    def trace(self, shape: Shape) -> Node:
        children = tuple(branch.trace(shape) for branch in self.branches)
        shapes = [child.output_shape for child in children]
        if len({each[:-1] for each in shapes}) != 1:
            raise BadInput(f"Concatenate cannot join shapes {shapes}: only the channels may differ.")
        return Node(self, shape, (*shapes[0][:-1], sum(each[-1] for each in shapes)), children=children)


@dataclass(frozen=True)
class Dense(Layer):
    units: int
    bias: bool = True
    init: Init = "he"

    def trace(self, shape: Shape) -> Node:
        if len(shape) > 2:
            raise BadInput(f"Dense cannot take an image of shape {shape}. Put Flatten() before it.")
        weights = (Weight.drawn((self.units, shape[-1]), self.init), *_bias(self.bias, self.units))
        return Node(self, shape, (*shape[:-1], self.units), weights, math.prod(shape) * self.units)


@dataclass(frozen=True)
class Conv(Layer):
    filters: int
    kernel: int
    stride: int = 1
    pad: int = 0
    bias: bool = True
    init: Init = "he"

    def trace(self, shape: Shape) -> Node:
        sides = _slide(self, shape)
        kernel = Weight.drawn((self.filters, shape[2], self.kernel, self.kernel), self.init)
        weights = (kernel, *_bias(self.bias, self.filters))
        return Node(self, shape, (*sides, self.filters), weights, math.prod((*sides, *kernel.shape)))


@dataclass(frozen=True)
class ConvTranspose(Layer):
    filters: int
    kernel: int
    stride: int = 1
    pad: int = 0
    bias: bool = True
    init: Init = "he"

    def trace(self, shape: Shape) -> Node:
        height, width, channels = _image(self, shape)
        sides = [(side - 1) * self.stride + self.kernel - 2 * self.pad for side in (height, width)]
        kernel = Weight.drawn((channels, self.filters, self.kernel, self.kernel), self.init)
        weights = (kernel, *_bias(self.bias, self.filters))
        return Node(self, shape, (*sides, self.filters), weights, height * width * math.prod(kernel.shape))


@dataclass(frozen=True)
class MaxPool(Layer):
    kernel: int
    stride: int
    pad: int = 0

    def trace(self, shape: Shape) -> Node:
        return Node(self, shape, (*_slide(self, shape), shape[2]))


@dataclass(frozen=True)
class AveragePool(Layer):
    kernel: int
    stride: int

    def trace(self, shape: Shape) -> Node:
        return Node(self, shape, (*_slide(self, shape), shape[2]))


class GlobalAveragePool(Layer):
    def trace(self, shape: Shape) -> Node:
        return Node(self, shape, _image(self, shape)[2:])


@dataclass(frozen=True)
class PaddedShortcut(Layer):
    """Subsamples, and adds channels of zeros: option A of He et al., arXiv:1512.03385."""

    channels: int
    stride: int

    def trace(self, shape: Shape) -> Node:
        height, width, _ = _image(self, shape)
        return Node(self, shape, (-(-height // self.stride), -(-width // self.stride), self.channels))


@dataclass(frozen=True)
class Reshape(Layer):
    """Elements keep their (height, width, channels) order in both frameworks."""

    shape: Shape

    def trace(self, shape: Shape) -> Node:
        if math.prod(shape) != math.prod(self.shape):
            raise BadInput(f"Reshape cannot turn shape {shape} into {self.shape}.")
        return Node(self, shape, self.shape)


class Flatten(Layer):
    def trace(self, shape: Shape) -> Node:
        return Reshape((math.prod(shape),)).trace(shape)


@dataclass(frozen=True)
class Activation(Layer):
    function: Function

    def __post_init__(self) -> None:
        if self.function not in get_args(Function):
            raise unknown("activation", self.function, get_args(Function))


@dataclass(frozen=True)
class Gate(Layer):
    """Takes two halves side by side, and gives function(first) × second. With silu, this is SwiGLU."""

    function: Function = "silu"

    def trace(self, shape: Shape) -> Node:
        if len(shape) > 2 or shape[-1] % 2:
            raise BadInput(f"Gate takes sequences or vectors of an even width, but is given {shape}.")
        half = (*shape[:-1], shape[-1] // 2)
        return Node(self, shape, half, children=(Activation(self.function).trace(half),))


@dataclass(frozen=True)
class Dropout(Layer):
    """Each framework draws its own masks, so this is the one layer on which they differ."""

    rate: float

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise BadInput(f"a dropout rate must be from 0 to below 1, not {self.rate}.")


class BatchNorm(Layer):
    """Statistics stay per rank."""

    def trace(self, shape: Shape) -> Node:
        if len(shape) == 2:
            raise BadInput("BatchNorm takes images or vectors. Use LayerNorm on sequences.")
        return Node(self, shape, shape, _gain_and_bias(shape[-1]))


class LayerNorm(Layer):
    def trace(self, shape: Shape) -> Node:
        if len(shape) > 2:
            raise BadInput("LayerNorm takes sequences or vectors. Use BatchNorm on images.")
        return Node(self, shape, shape, _gain_and_bias(shape[-1]))


class RmsNorm(Layer):
    def trace(self, shape: Shape) -> Node:
        if len(shape) > 2:
            raise BadInput("RmsNorm takes sequences or vectors. Use BatchNorm on images.")
        return Node(self, shape, shape, _gain_and_bias(shape[-1])[:1])


@dataclass(frozen=True)
class Embedding(Layer):
    vocabulary: int
    width: int
    init: Init = 0.02

    def trace(self, shape: Shape) -> Node:
        table = Weight.drawn((self.vocabulary, self.width), self.init)
        return Node(self, shape, (*shape, self.width), (table,))


@dataclass(frozen=True)
class TiedEmbedding(Layer):
    """Embeds tokens, runs the body, and scores its output against the same table."""

    vocabulary: int
    width: int
    body: Layer
    init: Init = 0.02

    def trace(self, shape: Shape) -> Node:
        table = Weight.drawn((self.vocabulary, self.width), self.init)
        body = self.body.trace((*shape, self.width))
        work = math.prod((*shape, *table.shape))
        return Node(self, shape, (*shape, self.vocabulary), (table,), work, (body,))


@dataclass(frozen=True)
class Positions(Layer):
    """Adds a learned vector for each position of a sequence."""

    init: Init = 0.01

    def trace(self, shape: Shape) -> Node:
        return Node(self, shape, shape, (Weight.drawn(shape, self.init),))


@dataclass(frozen=True)
class ClassToken(Layer):
    """Puts a learned vector before a sequence."""

    init: Init = 0.02

    def trace(self, shape: Shape) -> Node:
        steps, width = _sequence(self, shape)
        return Node(self, shape, (steps + 1, width), (Weight.drawn((1, width), self.init),))


class FirstToken(Layer):
    def trace(self, shape: Shape) -> Node:
        return Node(self, shape, _sequence(self, shape)[1:])


@dataclass(frozen=True)
class Attention(Layer):
    """Takes queries, keys and values side by side. Groups of heads share each of `kv_heads`.

    With a `rotary_base`, queries and keys are rotated by their positions (Su et al., arXiv:2104.09864).
    """

    heads: int
    kv_heads: int | None = None
    rotary_base: float | None = None
    is_causal: ClassVar[bool] = False

    @property
    def split(self) -> tuple[int, int, int]:
        """The heads of the queries, the keys and the values."""
        return self.heads, self.kv_heads or self.heads, self.kv_heads or self.heads

    def trace(self, shape: Shape) -> Node:
        steps, inputs = _sequence(self, shape)
        if self.heads % self.split[1]:
            raise BadInput(f"{self.heads} attention heads cannot share {self.kv_heads} kv_heads evenly.")
        width = inputs * self.heads // sum(self.split)
        if inputs % sum(self.split):
            raise BadInput(f"a width of {width} cannot be shared evenly by {self.heads} attention heads.")
        if self.rotary_base and width // self.heads % 2:
            raise BadInput(f"rotary positions need an even width per head, not {width // self.heads}.")
        return Node(self, shape, (steps, width), multiply_adds=2 * steps * steps * width)

    def rotations(self, shape: Shape) -> np.ndarray:
        """The cosines and the sines for an input of this shape, each as [steps, width of a head].

        Element i of a head is paired with element i + half. The sines of the first half are negated.
        """
        half = shape[-1] // sum(self.split) // 2
        angles = np.outer(np.arange(shape[0]), (self.rotary_base or 1.0) ** (-np.arange(half) / half))
        cosines, sines = np.cos(angles), np.sin(angles)
        return np.array([np.hstack([cosines, cosines]), np.hstack([-sines, sines])], np.float32)


class CausalAttention(Attention):
    """Each position sees only itself and those before it."""

    is_causal = True


@dataclass(frozen=True)
class Lstm(Layer):
    """One bias per gate. Every sample starts from a zero state."""

    units: int

    def trace(self, shape: Shape) -> Node:
        gates, bound = 4 * self.units, self.units**-0.5
        kernels = [Weight((gates, inputs), "uniform", bound) for inputs in (shape[-1], self.units)]
        work = shape[0] * gates * (shape[-1] + self.units)
        return Node(self, shape, (shape[0], self.units), (*kernels, *_bias(True, gates)), work)


@dataclass(frozen=True)
class SparseDense(Layer):
    """A dense layer over sparse rows. `nonzeros`, their usual count, sets the initial scale and the FLOPs."""

    units: int
    nonzeros: int

    def trace(self, shape: Shape) -> Node:
        table = Weight((shape[0], self.units), "uniform", math.sqrt(1 / self.nonzeros))
        return Node(self, shape, (self.units,), (table, *_bias(True, self.units)), self.nonzeros * self.units)


@dataclass(frozen=True)
class Paced(Layer):
    """Waits instead of computing, and has a real gradient: it adds the mean row of its weights to its input.

    `seconds` are for one sample's forward and backward pass, and `jitter` is their relative standard
    deviation from pass to pass.
    """

    gradient_bytes: float
    seconds: float
    jitter: float = 0

    def trace(self, shape: Shape) -> Node:
        if not (self.gradient_bytes > 0 and 0 <= self.seconds <= 3600 and 0 <= self.jitter <= 1):
            raise BadInput("a paced layer needs some bytes, 0 to 3,600 seconds, and a jitter from 0 to 1.")
        rows = max(1, round(self.gradient_bytes / 4 / shape[-1]))
        return Node(self, shape, shape, (Weight((rows, shape[-1]), "constant", 0),))


def conv_norm(filters: int, kernel: int, stride: int = 1) -> Layer:
    """A padded convolution followed by batch norm, which makes its bias needless."""
    return Sequence(Conv(filters, kernel, stride, pad=kernel // 2, bias=False), BatchNorm())


def _bias(wanted: bool, units: int) -> tuple[Weight, ...]:
    return (Weight((units,), "constant", 0),) if wanted else ()


def _gain_and_bias(units: int) -> tuple[Weight, ...]:
    return (Weight((units,), "constant", 1), *_bias(True, units))


def _image(layer: Layer, shape: Shape) -> Shape:
    if len(shape) != 3:
        raise BadInput(f"{type(layer).__name__} takes (height, width, channels), but is given {shape}.")
    return shape


def _sequence(layer: Layer, shape: Shape) -> Shape:
    if len(shape) != 2:
        raise BadInput(f"{type(layer).__name__} takes (steps, width), but is given {shape}.")
    return shape


def _slide(layer: Conv | MaxPool | AveragePool, shape: Shape) -> Shape:
    pad = getattr(layer, "pad", 0)
    sides = tuple((side + 2 * pad - layer.kernel) // layer.stride + 1 for side in _image(layer, shape)[:2])
    if min(sides) < 1:
        raise BadInput(
            f"the input is too small: only {shape[0]}×{shape[1]} is left for a {layer.kernel}×{layer.kernel} "
            f"{type(layer).__name__}. Raise the resolution."
        )
    return sides
