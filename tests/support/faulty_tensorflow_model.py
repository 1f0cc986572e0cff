import faults
import keras
import tensorflow as tf

from mpibench.workload import Classification, Workload


def strike():
    faults.strike("step")
    return 0.0


class Network(keras.layers.Dense):
    def call(self, x, training=False):
        return super().call(
            x + tf.ensure_shape(tf.py_function(strike, [], tf.float32), ()) if training else x
        )


def workload():
    return Workload(Classification((4,), 2), lambda: Network(2))
