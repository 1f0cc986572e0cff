"""A native Keras network, for --framework tensorflow."""

import keras
from keras import layers

from mpibench.workload import Classification, Recipe, Workload


def workload(width: int = 16) -> Workload:
    def network() -> keras.Model:  # takes (batch, height, width, channels), and returns logits
        return keras.Sequential(
            [layers.Conv2D(width, 3, 2, activation="relu"), layers.Flatten(), layers.Dense(10)]
        )

    return Workload(Classification(shape=(28, 28, 1), classes=10), network, Recipe(lr=0.01))
