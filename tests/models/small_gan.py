"""Without batch norm: a shrunk dcgan learns within a test's time only for some seeds."""

from mpibench.workload import Adversarial, Recipe, Workload
from mpibench.workload.layers import Activation, Dense, Flatten, Reshape, Sequence


def workload():
    leaky = Activation("leaky_relu")
    generator = Sequence(Dense(128), leaky, Dense(256, init=0.02), Activation("tanh"), Reshape((16, 16, 1)))
    discriminator = Sequence(Flatten(), Dense(128), leaky, Dense(1))
    recipe = Recipe(optimizer="adam", lr=1e-3, momentum=0.5, batch_size=32, lr_scaling="none")
    return Workload(Adversarial((16, 16, 1), 16), generator, recipe, discriminator)
