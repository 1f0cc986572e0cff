"""Applies a Keras optimizer so that it gives the same updates as the one in torch.optim."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from mpibench.backends import ADAM_EPSILON, CLIP_EPSILON
from mpibench.backends.tensorflow.layerwise import OPTIMIZERS
from mpibench.workload.definition import Recipe

_FIRST_SCALE, _STEPS_BEFORE_DOUBLING = 65536.0, 2000  # as in PyTorch's GradScaler


def make_optimizer(recipe: Recipe) -> keras.Optimizer:
    if layerwise := OPTIMIZERS.get(recipe.optimizer):
        return layerwise(recipe)
    if recipe.optimizer == "sgd":
        return keras.optimizers.SGD(recipe.lr, recipe.momentum)
    decay = recipe.weight_decay if recipe.optimizer == "adamw" else 0  # in Keras it is always decoupled
    return keras.optimizers.Adam(recipe.lr, recipe.momentum, recipe.beta2, weight_decay=decay or None)


class Updater:
    """Loss scaling, clipping and the optimizer.

    Keras's LossScaleOptimizer is not used, because its tf.cond makes the host wait for a GPU in each step.
    """

    def __init__(self, recipe: Recipe, variables: Sequence[tf.Variable], scale_loss: bool) -> None:
        self._recipe, self._variables = recipe, list(variables)
        self.optimizer = make_optimizer(recipe)
        self.optimizer.build(self._variables)
        self._slots = [each.value for each in self.optimizer.variables[2:]]  # after the count and the rate
        self._steps = tf.Variable(0.0, dtype=tf.float64)
        self._scale = tf.Variable(_FIRST_SCALE) if scale_loss else None
        self._good_steps = tf.Variable(0, dtype=tf.int64)
        # Keras's updates are many small operations. XLA fuses them into one pass over the memory.
        self.apply = tf.function(self._apply, jit_compile=True, autograph=False)

    @property
    def state(self) -> list[tf.Variable]:
        return [*self._slots, self._steps, self._good_steps, *([] if self._scale is None else [self._scale])]

    def scaled(self, loss: tf.Tensor) -> tf.Tensor:
        """Keeps small fp16 gradients from vanishing."""
        return loss if self._scale is None else loss * self._scale

    def _apply(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> tf.Tensor:
        if self._scale is None:
            return self._update(gradients, rate)
        gradients = [gradient / self._scale for gradient in gradients]
        finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(gradient)) for gradient in gradients])
        before = [(each, each.read_value()) for each in (*self._variables, *self._slots, self._steps)]
        steps = self._update(gradients, rate)
        for variable, value in before:  # a step that overflowed changes nothing
            variable.assign(tf.where(finite, variable, value))
        good_steps = tf.where(finite, self._good_steps + 1, 0)
        doubles = good_steps == _STEPS_BEFORE_DOUBLING
        self._scale.assign(self._scale * tf.where(finite, tf.where(doubles, 2.0, 1.0), 0.5))
        self._good_steps.assign(tf.where(doubles, tf.zeros_like(good_steps), good_steps))
        return steps

    def _update(self, gradients: list[tf.Tensor], rate: tf.Tensor) -> tf.Tensor:
        recipe, optimizer, dtype = self._recipe, self.optimizer, gradients[0].dtype
        if recipe.clip_norm:
            factor = tf.minimum(recipe.clip_norm / (tf.linalg.global_norm(gradients) + CLIP_EPSILON), 1.0)
            gradients = [gradient * factor for gradient in gradients]
        if recipe.weight_decay and recipe.optimizer in ("sgd", "adam"):
            gradients = [g + recipe.weight_decay * v for g, v in zip(gradients, self._variables, strict=True)]
        optimizer.learning_rate.assign(tf.cast(rate, optimizer.learning_rate.dtype))
        optimizer.iterations.assign(tf.cast(self._steps, optimizer.iterations.dtype))
        steps = self._steps.assign_add(1)
        # Keras's Adam adds epsilon before the bias correction, and PyTorch's adds it afterwards.
        if recipe.optimizer in ("adam", "adamw"):
            # Given a Python float, Keras rounds beta2 to fp32 in the bias correction, and not in the mean.
            optimizer.beta_2 = tf.constant(recipe.beta2, dtype)
            optimizer.epsilon = tf.cast(ADAM_EPSILON * tf.sqrt(1 - recipe.beta2**steps), dtype)
        # Keras's SGD keeps its momentum multiplied by minus the learning rate, which matters when that
        # changes (Goyal et al., arXiv:1706.02677, section 3). Between steps we keep PyTorch's form.
        momenta, factor = self._slots if recipe.optimizer == "sgd" else [], -tf.cast(rate, dtype)
        for momentum in momenta:
            momentum.assign(momentum * factor)
        optimizer.apply(gradients, self._variables)
        for momentum in momenta:
            momentum.assign(tf.math.divide_no_nan(momentum, factor))
        return steps
