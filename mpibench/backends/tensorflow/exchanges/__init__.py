"""Gradient exchanges for TensorFlow. Each module names its class as EXCHANGE."""

import tensorflow as tf

from mpibench.backends import Setup


class Exchange:
    """By itself it exchanges nothing."""

    library: str | None = None
    # Rather than averages. The loss is then divided by the ranks, which saves a pass over memory.
    sums = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.metadata: dict[str, float] = {}  # for /exchange

    @staticmethod
    def start(setup: Setup) -> None:
        """Start the library, once per process and before any network exists."""

    def connect(self, gradient_bytes: int) -> None:
        """Collective, unlike construction."""

    def average(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Adds the exchange to the graph that is being traced."""
        if self.setup.world.size == 1:
            return gradients
        wire = tf.float16 if self.setup.settings.compression == "fp16" else tf.float32
        reduced = self.reduce([tf.cast(gradient, wire) for gradient in gradients])
        return [tf.cast(new, old.dtype) for new, old in zip(reduced, gradients, strict=True)]

    def reduce(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        return gradients
