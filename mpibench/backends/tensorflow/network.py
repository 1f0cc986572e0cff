"""Lowers a layer tree to Keras layers. Images are (height, width, channels) here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mpibench.backends import EXTRA_OUTPUTS, prediction_in
from mpibench.backends.tensorflow import fused
from mpibench.errors import BadInput
from mpibench.workload import layers
from mpibench.workload.pacing import Pacer
from mpibench.workload.tree import Node

Forward = Callable[[Any, bool], Any]  # input, training
Axes = tuple[int, ...]

# How a weight of the layer tree is transposed into Keras's layout; all others are the same in both.
_MATRIX, _KERNEL = (1, 0), (2, 3, 1, 0)
_ACTIVATIONS = {
    "relu": tf.nn.relu,
    "leaky_relu": lambda x: tf.nn.leaky_relu(x, layers.LEAKY_SLOPE),
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "gelu": lambda x: tf.nn.gelu(x, approximate=True),
    "silu": tf.nn.silu,
}
_UNDRAWN = {"kernel_initializer": "zeros"}  # the layer tree supplies the values


@dataclass(frozen=True)
class Network:
    forward: Forward
    variables: Sequence[tf.Variable]  # the trainable ones
    layouts: Sequence[Axes | None]
    untrained: Sequence[keras.Variable]  # batch norm's statistics, and dropout's seeds

    def in_tree_layout(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(arrays, self.layouts, strict=True)
        return [array if axes is None else array.transpose(np.argsort(axes)) for array, axes in pairs]


def build(
    network: Node | Callable[[], Any],
    example: Any,
    *seed: int,
    on_gpu: bool,
    compiled: bool,
    warnings: dict[str, str],
) -> Network:
    """`example` is an input, on which a native model builds its weights. XLA cannot compile cuDNN's LSTM."""
    if not isinstance(network, Node):
        model = network()
        if not isinstance(model, keras.Layer):
            hint = " Pass --framework torch." if hasattr(model, "state_dict") else ""
            raise BadInput(f"the model's network is a {type(model).__name__}, not a Keras model.{hint}")
        if compiled:
            for layer in model._flatten_layers():
                if hasattr(layer, "use_cudnn"):
                    layer.use_cudnn = False

        def forward_native(x: Any, training: bool) -> tf.Tensor:
            if not tf.is_tensor(output := model(x, training=training)):
                warnings.update(EXTRA_OUTPUTS)
            return prediction_in(output, tf.is_tensor)

        forward_native(example, False)
        # Some layers are built only in training. Tracing builds them, and changes no statistics.
        tf.function(lambda: forward_native(example, True), autograph=False).get_concrete_function()
        variables = [variable.value for variable in model.trainable_variables]
        return Network(forward_native, variables, [None] * len(variables), model.non_trainable_variables)
    lowering = _Lowering(on_gpu, compiled)
    forward = lowering.lower(network)
    for variable, axes, values in zip(
        lowering.variables, lowering.layouts, network.initial_weights(*seed), strict=True
    ):
        variable.assign(values if axes is None else values.transpose(axes))
    return Network(forward, lowering.variables, lowering.layouts, lowering.untrained)


def _calling(layer: keras.Layer) -> Forward:
    return lambda x, training: layer(x, training=training)


class _Lowering:
    """Collects variables in the tree's order: a node's own before its children's."""

    def __init__(self, on_gpu: bool, compiled: bool) -> None:
        self._on_gpu, self._compiled = on_gpu, compiled
        self.variables: list[tf.Variable] = []
        self.layouts: list[Axes | None] = []
        self.untrained: list[keras.Variable] = []

    def lower(self, node: Node) -> Forward:
        return self._composite(node) or self._image_layer(node) or self._other_layer(node)

    def _composite(self, node: Node) -> Forward | None:
        match node.layer:
            case layers.Sequence():
                return _chain(*map(self.lower, node.children))
            case layers.Residual():
                body, shortcut = map(self.lower, node.children)
                return lambda x, training: body(x, training) + shortcut(x, training)
            case layers.Concatenate():
                branches = list(map(self.lower, node.children))
                return lambda x, training: tf.concat([branch(x, training) for branch in branches], -1)
            case layers.Gate():
                activate, half = self.lower(node.children[0]), node.output_shape[-1]
                return lambda x, training: activate(x[..., :half], training) * x[..., half:]
            case layers.TiedEmbedding():
                embed, table = self._embedding(node), self.variables[-1]
                return _chain(embed, self.lower(node.children[0]), lambda x, _: _project(x, table))
        return None

    def _image_layer(self, node: Node) -> Forward | None:
        match node.layer:
            case layers.Conv(filters, kernel, stride, pad, bias):
                # TensorFlow's "same" pads unevenly at strides above one, so there the padding is explicit.
                same = stride == 1 and kernel == 2 * pad + 1
                mode = "same" if same else "valid"
                layer = keras.layers.Conv2D(filters, kernel, stride, mode, use_bias=bias, **_UNDRAWN)
                height, width, channels = node.input_shape
                padded = replace(node, input_shape=(height + 2 * pad, width + 2 * pad, channels))
                return _chain(_padding(0 if same else pad), self._built(layer, padded, _KERNEL))
            case layers.ConvTranspose(filters, kernel, stride, pad, bias):
                same = kernel - stride == 2 * pad
                mode = "same" if same else "valid"
                layer = keras.layers.Conv2DTranspose(filters, kernel, stride, mode, use_bias=bias, **_UNDRAWN)
                (height, width, _), start = node.output_shape, 0 if same else pad
                forward = self._built(layer, node, _KERNEL)
                return _chain(forward, lambda x, _: x[:, start : start + height, start : start + width])
            case layers.MaxPool(kernel, stride, pad):
                if stride == 1 and kernel == 2 * pad + 1:
                    return _calling(keras.layers.MaxPooling2D(kernel, 1, "same"))
                return _chain(_padding(pad, lowest=True), _calling(keras.layers.MaxPooling2D(kernel, stride)))
            case layers.AveragePool(kernel, stride):
                return _calling(keras.layers.AveragePooling2D(kernel, stride))
            case layers.GlobalAveragePool():
                return _calling(keras.layers.GlobalAveragePooling2D())
            case layers.PaddedShortcut(channels, stride):
                extra = [[0, 0]] * 3 + [[0, channels - node.input_shape[-1]]]
                return lambda x, _: tf.pad(x[:, ::stride, ::stride], extra)
        return None

    def _other_layer(self, node: Node) -> Forward:
        match node.layer:
            case layers.Dense(units, bias):
                return self._built(keras.layers.Dense(units, use_bias=bias, **_UNDRAWN), node, _MATRIX)
            case layers.Reshape(shape):
                return _calling(keras.layers.Reshape(shape))
            case layers.Activation(function):
                return _calling(keras.layers.Activation(_ACTIVATIONS[function]))
            case layers.Dropout(rate):
                return self._built(keras.layers.Dropout(rate), node)
            case layers.BatchNorm():  # PyTorch's momentum of 0.1
                layer = keras.layers.BatchNormalization(-1, 0.9, layers.NORM_EPSILON)
                plain = self._built(layer, node)
                return fused.fused_batch_norm(layer) if self._on_gpu and len(node.input_shape) == 3 else plain
            case layers.LayerNorm():
                return self._built(keras.layers.LayerNormalization(-1, layers.NORM_EPSILON), node)
            case layers.Embedding():
                return self._embedding(node)
            case layers.Positions():
                (table,) = self._plain_variables(node)
                return lambda x, _: x + tf.cast(table, x.dtype)
            case layers.RmsNorm():
                (gain,) = self._plain_variables(node)
                return lambda x, _: _rms_norm(x, gain)
            case layers.ClassToken():
                (token,) = self._plain_variables(node)
                return lambda x, _: tf.concat([tf.zeros_like(x[:, :1]) + tf.cast(token, x.dtype), x], 1)
            case layers.FirstToken():
                return lambda x, _: x[:, 0]
            case layers.Attention() as attention:
                attend = fused.fused_attention if self._on_gpu else fused.attend
                return lambda x, _: attend(x, attention)
            case layers.Lstm(units):
                cudnn = False if self._compiled else "auto"
                layer = keras.layers.LSTM(
                    units, return_sequences=True, recurrent_initializer="zeros", use_cudnn=cudnn, **_UNDRAWN
                )
                return self._built(layer, node, _MATRIX, _MATRIX)
            case layers.Paced(_, seconds, jitter):
                if self._compiled:
                    raise BadInput("XLA cannot compile a paced layer. Leave --compile out.")
                return _paced(self._plain_variables(node)[0], Pacer(seconds, jitter))
            case layers.SparseDense():
                table, offset = self._plain_variables(node)
                return lambda x, _: tf.sparse.sparse_dense_matmul(x, table) + offset
        raise BadInput(f"{type(node.layer).__name__} is not one of the layers in mpibench.workload.layers.")

    def _built(self, layer: keras.Layer, node: Node, *layouts: Axes) -> Forward:
        layer.build((None, *node.input_shape))
        self.variables += [variable.value for variable in layer.trainable_variables]
        self.untrained += layer.non_trainable_variables
        self.layouts += [*layouts, *[None] * (len(node.weights) - len(layouts))]
        return _calling(layer)

    def _embedding(self, node: Node) -> Forward:
        return self._built(
            keras.layers.Embedding(*node.weights[0].shape, embeddings_initializer="zeros"), node
        )

    def _plain_variables(self, node: Node) -> list[tf.Variable]:
        dtype = keras.config.dtype_policy().variable_dtype
        variables = [tf.Variable(tf.zeros(weight.shape, dtype)) for weight in node.weights]
        self.variables += variables
        self.layouts += [None] * len(variables)
        return variables


def _chain(*stages: Forward) -> Forward:
    def forward(x: Any, training: bool) -> Any:
        for stage in stages:
            x = stage(x, training)
        return x

    return forward


def _padding(pad: int, lowest: bool = False) -> Forward:
    sides = [[0, 0], [pad, pad], [pad, pad], [0, 0]]
    return lambda x, _: tf.pad(x, sides, constant_values=x.dtype.min if lowest else 0) if pad else x


def _paced(weight: tf.Variable, pacer: Pacer) -> Forward:
    def after(wait: Callable[[int], None], x: tf.Tensor) -> tf.Tensor:
        def call(values: Any) -> Any:
            wait(len(values))
            return values

        # Operations with state would run in the order of the program, and so before any exchange.
        return tf.ensure_shape(tf.numpy_function(call, [x], x.dtype, stateful=False), x.shape)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def waiting(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return after(pacer.forward, x), lambda upstream: after(lambda _: pacer.backward(), upstream)

    return lambda x, training: (waiting if training else tf.identity)(
        x + tf.cast(tf.reduce_mean(weight, 0), x.dtype)
    )


def _rms_norm(x: tf.Tensor, gain: tf.Variable) -> tf.Tensor:
    wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(wide), -1, keepdims=True) + layers.NORM_EPSILON)
    return tf.cast(wide * scale * tf.cast(gain, wide.dtype), x.dtype)


def _project(x: tf.Tensor, table: tf.Variable) -> tf.Tensor:
    flat = tf.matmul(tf.reshape(x, [-1, table.shape[1]]), tf.cast(table, x.dtype), transpose_b=True)
    return tf.reshape(flat, [-1, x.shape[1], table.shape[0]])
