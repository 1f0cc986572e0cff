"""LARS and LAMB (You et al., arXiv:1708.03888 and 1904.00962), as Keras optimizers.

Keras has no LARS. Its Lamb decays the weights outside the trust ratio, and gives biases one too.
"""

import re
from typing import Any

import keras
import tensorflow as tf

from mpibench.workload.definition import Recipe
from mpibench.workload.optimizers import LAMB_EPSILON


def _is_excluded(variable: tf.Variable) -> bool:
    """Biases and normalisation weights get neither a trust ratio nor weight decay."""
    return len(variable.shape) < 2 or bool(re.search(r"(bias|gamma|beta)(:\d+)?$", variable.name))


class Lars(keras.optimizers.SGD):  # type: ignore[misc]
    """Keras's SGD has the learning rate inside the momentum, as the paper does."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.lr, recipe.momentum)
        self._trust, self._decay = recipe.trust_coefficient, recipe.weight_decay

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        if not _is_excluded(variable):
            weight_norm, norm = tf.norm(variable), tf.norm(gradient)
            ratio = self._trust * weight_norm / (norm + self._decay * weight_norm)
            ratio = tf.where((weight_norm > 0) & (norm > 0), ratio, tf.ones_like(ratio))
            gradient = ratio * (gradient + self._decay * variable)
        super().update_step(gradient, variable, learning_rate)


class Lamb(keras.optimizers.Lamb):  # type: ignore[misc]
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe.lr, recipe.momentum, recipe.beta2, LAMB_EPSILON)
        self._decay = recipe.weight_decay

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        index, steps = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float64)
        moments = []
        for slots, beta, new in (
            (self._momentums, self.beta_1, gradient),
            (self._velocities, self.beta_2, gradient**2),
        ):
            slots[index].assign(beta * slots[index] + (1 - beta) * new)
            moments.append(slots[index] / tf.cast(1 - beta**steps, gradient.dtype))
        change = moments[0] / (tf.sqrt(moments[1]) + self.epsilon)
        if not _is_excluded(variable):
            change += self._decay * variable
            weight_norm, norm = tf.norm(variable), tf.norm(change)
            change *= tf.where((weight_norm > 0) & (norm > 0), weight_norm / norm, tf.ones_like(norm))
        variable.assign_sub(tf.cast(learning_rate, change.dtype) * change)


OPTIMIZERS = {"lars": Lars, "lamb": Lamb}
