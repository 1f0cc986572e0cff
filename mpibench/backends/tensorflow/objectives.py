"""Each task's losses and predictions in TensorFlow. The PyTorch backend has their twins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from mpibench.backends import GREY
from mpibench.backends.tensorflow.network import Network
from mpibench.workload import tasks


@dataclass(frozen=True)
class Objectives:
    """A step makes one update per loss, in order, each of the network given with it."""

    losses: Sequence[tuple[Network, Callable[..., tf.Tensor]]]
    predict: Callable[..., tf.Tensor]


def prepare(task: tasks.Task, batch: Sequence[tf.Tensor]) -> list[Any]:
    """A batch as the network takes it."""
    if isinstance(task, tasks.MaskedMultiLabel):
        offsets, columns, values, labels = batch
        rows = tf.ragged.row_splits_to_segment_ids(offsets)
        shape = [tf.shape(labels, tf.int64)[0], task.features]
        return [tf.SparseTensor(tf.stack([rows, columns], 1), values, shape), labels]
    if isinstance(task, tasks.Classification | tasks.Adversarial):
        return [_network_input(batch[0], task.shape), batch[1]]
    return list(batch)


def example_inputs(task: tasks.Task) -> list[Any]:
    """One for each network."""
    if isinstance(task, tasks.MaskedMultiLabel):
        return [tf.SparseTensor([[0, 0]], [1.0], [2, task.features])]
    dtype = tf.int64 if isinstance(task, tasks.LanguageModelling) else tf.float32
    return [tf.zeros((2, *shape), dtype) for shape, _ in task.shapes]


def _network_input(pixels: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    x = tf.cast(pixels, tf.float32) / 127.5 - 1
    if len(shape) != 3:
        return x
    if (x.shape[3], shape[2]) == (3, 1):
        x = tf.reduce_sum(x * GREY, 3, keepdims=True)
    if x.shape[1:3] != shape[:2]:
        x = tf.image.resize(x, shape[:2], "bilinear")
    return x if x.shape[3] == shape[2] else tf.concat([x] * shape[2], 3)


def objectives(task: tasks.Task, networks: Sequence[Network]) -> Objectives:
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


def _output(network: Network, x: Any, training: bool = True) -> tf.Tensor:
    return tf.cast(network.forward(x, training), tf.float32)


def _classification(network: Network) -> Objectives:
    def loss(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, _output(network, images))
        )

    return Objectives([(network, loss)], lambda images, _: tf.argmax(_output(network, images, False), 1))


def _language_modelling(network: Network) -> Objectives:
    def per_sample(tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        logits = _output(network, tokens[:, :-1], training)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits), 1)

    return Objectives([(network, lambda tokens: tf.reduce_mean(per_sample(tokens, True)))], per_sample)


def _masked_multi_label(network: Network) -> Objectives:
    def loss(rows: tf.SparseTensor, labels: tf.Tensor) -> tf.Tensor:
        signs = tf.cast(labels, tf.float32)
        return tf.reduce_mean(
            tf.reduce_sum(tf.nn.softplus(-signs * _output(network, rows)) * tf.abs(signs), 1)
        )

    return Objectives([(network, loss)], lambda rows, _: _output(network, rows, False))


def _adversarial(generator: Network, discriminator: Network) -> Objectives:
    def cost(images: tf.Tensor, real: bool) -> tf.Tensor:
        logits = _output(discriminator, images)
        return tf.reduce_mean(tf.nn.softplus(-logits if real else logits))

    def discriminator_loss(images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return cost(images, real=True) + cost(tf.stop_gradient(generator.forward(noise, True)), real=False)

    def generator_loss(images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return cost(generator.forward(noise, True), real=True)

    def predict(images: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return tf.stack([_output(generator, noise, False), images], 1)

    return Objectives([(discriminator, discriminator_loss), (generator, generator_loss)], predict)
