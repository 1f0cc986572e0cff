"""fcn5 with Horovod's gradient tape in a tf.function, with nothing changed from the defaults."""

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from timed import time_steps

hvd.init()
hidden = [keras.layers.Dense(units, "sigmoid") for units in (2048, 4096, 1024)]
network = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
inputs, labels = tf.random.normal((128, 784)), tf.random.uniform((128,), 0, 10, tf.int64)
variables = [variable.value for variable in network.trainable_variables]  # Horovod predates Keras 3's
hvd.broadcast_variables(variables, root_rank=0)


@tf.function
def step() -> None:
    with tf.GradientTape() as tape:
        loss = loss_of(labels, network(inputs, training=True))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, variables)
    optimizer.apply(gradients, network.trainable_variables)


time_steps(step, lambda: hvd.allreduce(tf.zeros(1)))
