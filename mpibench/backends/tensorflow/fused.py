"""Layers for GPUs, which Keras would otherwise run as many small operations."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mpibench.workload.layers import Attention

_QUERIES_AT_ONCE = 256


def attend(x: tf.Tensor, layer: Attention) -> tf.Tensor:
    """Over [batch, steps, inputs]. If it is causal, each block of queries meets only the keys so far."""
    steps, size = x.shape[1], x.shape[2] // sum(layer.split)
    heads = tf.transpose(tf.reshape(x, [-1, steps, sum(layer.split), size]), [0, 2, 1, 3])
    query, key, value = tf.split(heads, layer.split, 1)
    if layer.rotary_base:
        cosines, sines = (tf.cast(each, x.dtype) for each in layer.rotations(x.shape[1:]))
        query, key = (e * cosines + tf.concat(tf.split(e, 2, 3)[::-1], 3) * sines for e in (query, key))
    if (group := layer.split[0] // layer.split[1]) > 1:
        key, value = (tf.repeat(each, group, 1) for each in (key, value))
    blocks = []
    for start in range(0, steps, _QUERIES_AT_ONCE):
        end = min(steps, start + _QUERIES_AT_ONCE)
        seen, scaled = end if layer.is_causal else steps, query[:, :, start:end] * size**-0.5
        scores = tf.matmul(scaled, key[:, :, :seen], transpose_b=True)
        scores = tf.cast(scores, tf.float32) if x.dtype.size < 4 else scores
        if layer.is_causal:
            scores += np.triu(np.full((end - start, end), -1e9, np.float32), start + 1)
        blocks.append(tf.matmul(tf.cast(tf.nn.softmax(scores), x.dtype), value[:, :, :seen]))
    return tf.reshape(tf.transpose(tf.concat(blocks, 2), [0, 2, 1, 3]), [-1, steps, layer.heads * size])


def fused_attention(x: tf.Tensor, layer: Attention) -> tf.Tensor:
    """TensorFlow has no FlashAttention. Here XLA fuses the softmax, and no scores are kept between the
    passes: the backward pass computes them again."""

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def attention(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return _forward(x, layer), lambda upstream: _backward(x, upstream, layer)

    return attention(x)


def _attention_gradient(x: tf.Tensor, upstream: tf.Tensor, layer: Attention) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(x)
        attended = attend(x, layer)
    return tape.gradient(attended, x, upstream)


_forward, _backward = (
    tf.function(function, jit_compile=True, autograph=False) for function in (attend, _attention_gradient)
)


def fused_batch_norm(layer: keras.layers.BatchNormalization) -> Callable[[Any, bool], Any]:
    """Normalises with the layer's variables, through the one kernel that Keras 3 no longer calls."""
    scale, offset, mean, variance = (variable.value for variable in layer.weights)

    def forward(x: tf.Tensor, training: bool) -> tf.Tensor:
        y, new_mean, new_variance = tf.compat.v1.nn.fused_batch_norm(
            x,
            scale,
            offset,
            mean,
            variance,
            layer.epsilon,
            is_training=training,
            exponential_avg_factor=1 - layer.momentum,
        )
        if training:
            mean.assign(new_mean)
            variance.assign(new_variance)
        return y

    return forward
